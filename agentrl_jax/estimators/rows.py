"""Turn ids and token weights: the two things that a loss needs to know about its rows."""

import chex
import jax
import jax.numpy as jnp

UNTRAINED = -1
AGGREGATIONS = (
    "token-mean",
    "seq-mean-token-mean",
    "seq-mean-token-sum",
    "seq-mean-token-sum-norm",
    "turn-mean",
)


def turn_ids_from_mask(mask: jax.Array) -> jax.Array:
    """Numbers each row's maximal runs of sampled tokens from 0.

    Args:
      mask: [R, W] 1 on sampled tokens.

    Returns:
      [R, W] turn ids; −1 where the mask is 0.
    """
    mask = jnp.asarray(mask, bool)
    chex.assert_rank(mask, 2)
    follows_sampled = jnp.pad(mask, ((0, 0), (1, 0)))[:, :-1]
    starts = mask & ~follows_sampled
    return jnp.where(mask, jnp.cumsum(starts, axis=1) - 1, UNTRAINED)


def token_weights(mask: jax.Array, aggregation: str) -> jax.Array:
    """Each token's share of the loss.

    Compute these over a whole mini-batch. The losses of any split of its rows then add up to the
    mini-batch's loss, and so do the gradients. With T a row's sampled tokens and B the number of
    rows that have any:

        token-mean               1/ΣT
        seq-mean-token-mean      1/(B·T)
        seq-mean-token-sum       1/B
        seq-mean-token-sum-norm  1/W
        turn-mean                1/(the number of turns · the tokens of its own turn)

    Args:
      mask: [R, W] 1 on sampled tokens.
      aggregation: a name from the table.

    Returns:
      [R, W] weights; 0 where the mask is.
    """
    if aggregation not in AGGREGATIONS:
        raise ValueError(f"aggregation is {aggregation!r}; choose from {', '.join(AGGREGATIONS)}.")
    mask = jnp.asarray(mask, bool)
    chex.assert_rank(mask, 2)
    divisor = _divisor(mask, aggregation)
    return mask / jnp.maximum(divisor, 1).astype(float)


def _divisor(mask: jax.Array, aggregation: str) -> jax.Array:
    tokens_in_row = mask.sum(axis=1, keepdims=True)
    rows = (tokens_in_row > 0).sum()
    if aggregation == "token-mean":
        return tokens_in_row.sum()
    if aggregation == "seq-mean-token-mean":
        return rows * tokens_in_row
    if aggregation == "seq-mean-token-sum":
        return rows
    if aggregation == "seq-mean-token-sum-norm":
        return jnp.asarray(mask.shape[1])
    turn_ids = turn_ids_from_mask(mask)
    turns = (turn_ids.max(axis=1) + 1).sum()
    return turns * jax.vmap(_tokens_in_turn)(turn_ids)


def _tokens_in_turn(turn_ids: jax.Array) -> jax.Array:
    """[W] for each token of one row, the length of its turn."""
    lengths = jax.ops.segment_sum(jnp.ones_like(turn_ids), turn_ids, len(turn_ids))
    return lengths[turn_ids]
