"""Clipped policy losses on [R, W] rows.

All take the same arrays:

    logprobs      ℓ, under the current policy
    old_logprobs  ℓ_old, under the policy that sampled the rows
    advantages    A
    turn_ids      from 0 to W − 1 within each row; −1 on untrained tokens, where the other arrays
                  may hold anything, NaN included
    weights       w, from `token_weights`

Gradients flow through `logprobs` only. A `clip_scale` multiplies both clip widths, per token.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.estimators.rows import UNTRAINED

_MAX_LOG_RATIO = 10.0
_MAX_EXPONENT = 80.0  # Keeps exp finite in float32; an overflow would turn a 0 gradient into NaN.


class LossOutput(NamedTuple):
    """Three scalars.

    Attributes:
      loss: Σ w·l, to minimise.
      clip_fraction: share of trained tokens whose clipped term is the strictly larger one.
      approx_kl: mean of ℓ_old − ℓ over trained tokens.
    """

    loss: jax.Array
    clip_fraction: jax.Array
    approx_kl: jax.Array


def turn_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_low: float = 0.003,
    clip_high: float = 0.004,
    clip_scale: jax.Array | float = 1.0,
) -> LossOutput:
    """The turn-level objective (AT²PO, arXiv 2601.04767): one ratio, and one clip, per turn.

    With δ the mean of ℓ − ℓ_old over the token's turn, and sg a stopped gradient:

        s = exp(min(sg(δ) + ℓ − sg(ℓ), 10))
        l = max(−A·s, −A·clip(s, 1 − clip_low, 1 + clip_high))

    The paper's weights are `seq-mean-token-mean`.
    """
    log_ratio, advantages, weights, mask = _masked(
        logprobs, old_logprobs, advantages, turn_ids, weights
    )

    def turn_means(values: jax.Array, ids: jax.Array) -> jax.Array:
        totals = jax.ops.segment_sum(jnp.stack([values, jnp.ones_like(values)], 1), ids, len(ids))
        return (totals[:, 0] / jnp.maximum(totals[:, 1], 1))[ids]

    frozen = jax.lax.stop_gradient(log_ratio)
    exponent = jax.vmap(turn_means)(frozen, jnp.asarray(turn_ids)) + (log_ratio - frozen)
    ratio = jnp.exp(jnp.where(exponent > _MAX_LOG_RATIO, _MAX_LOG_RATIO, exponent))
    losses, clipped = _surrogate(ratio, advantages, clip_scale * clip_low, clip_scale * clip_high)
    return _output(losses, clipped, log_ratio, weights, mask)


def ppo_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
    clip_scale: jax.Array | float = 1.0,
    keep_gradient: bool = False,
) -> LossOutput:
    """PPO's token-level objective with a dual clip, as GRPO uses it.

    ρ = exp(ℓ − ℓ_old)
    u = max(−A·ρ, −A·clip(ρ, 1 − clip_low, 1 + clip_high))
    l = min(u, −A·dual_clip) if A < 0, else u

    With `keep_gradient`, as in AEPO, the upper bound is multiplied by ρ/sg(ρ).
    """
    log_ratio, advantages, weights, mask = _masked(
        logprobs, old_logprobs, advantages, turn_ids, weights
    )
    ratio = jnp.exp(jnp.minimum(log_ratio, _MAX_EXPONENT))
    losses, clipped = _surrogate(ratio, advantages, clip_scale * clip_low, clip_scale * clip_high)
    if keep_gradient:
        losses *= jnp.where(
            clipped & (ratio > 1), jnp.exp(log_ratio - jax.lax.stop_gradient(log_ratio)), 1
        )
    cap = -advantages * dual_clip
    losses = jnp.where((advantages < 0) & (losses > cap), cap, losses)
    return _output(losses, clipped, log_ratio, weights, mask)


def sequence_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    clip_scale: jax.Array | float = 1.0,
) -> LossOutput:
    """GSPO's objective (arXiv 2507.18071): `turn_loss`, with each row as one turn."""
    arrays = logprobs, old_logprobs, advantages, jnp.minimum(turn_ids, 0), weights
    return turn_loss(*arrays, clip_low=clip_low, clip_high=clip_high, clip_scale=clip_scale)


def kl_penalty(logprobs: jax.Array, reference_logprobs: jax.Array, weights: jax.Array) -> jax.Array:
    """Σ w·min(exp d − d − 1, 10) with d = ℓ_ref − ℓ: an estimate of KL(π ‖ π_ref).

    Tokens of weight 0 are not read.
    """
    chex.assert_equal_shape([logprobs, reference_logprobs, weights])
    d = jnp.where(weights != 0, jax.lax.stop_gradient(reference_logprobs) - logprobs, 0)
    d = jnp.minimum(d, _MAX_EXPONENT)
    return jnp.sum(weights * jnp.minimum(jnp.expm1(d) - d, 10))


def likelihood_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
) -> LossOutput:
    """l = −ℓ, for supervised training."""
    del old_logprobs, advantages
    loss = -jnp.sum(jnp.where(turn_ids != UNTRAINED, weights * logprobs, 0))
    return LossOutput(loss, jnp.zeros(()), jnp.zeros(()))


def _masked(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """ℓ − ℓ_old, A and w with zeros at untrained tokens, and the mask."""
    chex.assert_rank(logprobs, 2)
    chex.assert_equal_shape([logprobs, old_logprobs, advantages, turn_ids, weights])
    chex.assert_type([logprobs, old_logprobs, turn_ids], [float, float, int])
    mask = jnp.asarray(turn_ids) != UNTRAINED
    old_logprobs, advantages, weights = (
        jnp.where(mask, jax.lax.stop_gradient(x), 0) for x in (old_logprobs, advantages, weights)
    )
    return jnp.where(mask, logprobs, 0) - old_logprobs, advantages, weights, mask


def _surrogate(
    ratio: jax.Array,
    advantages: jax.Array,
    clip_low: jax.Array | float,
    clip_high: jax.Array | float,
) -> tuple[jax.Array, jax.Array]:
    plain = -advantages * ratio
    bounded = -advantages * jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    clipped = bounded > plain
    return jnp.where(clipped, bounded, plain), clipped


def _output(
    losses: jax.Array, clipped: jax.Array, log_ratio: jax.Array, weights: jax.Array, mask: jax.Array
) -> LossOutput:
    count = jnp.maximum(mask.sum(), 1)
    return LossOutput(jnp.sum(weights * losses), clipped.sum() / count, -log_ratio.sum() / count)
