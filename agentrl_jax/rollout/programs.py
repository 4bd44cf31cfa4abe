"""The compiled programs, prefill and decode: pure functions over fixed shapes, for one replica.

S counts slots, C the tokens in a prefill slot, D the model's width and V its vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models import decoder
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.layers.matmul import linear
from agentrl_jax.models.layers.paged_attention import NO_POSITION, PageTables, paged_attention
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.rollout.sampling import Sampling, sample, top_entropy
from agentrl_jax.text.stops import STOPPED

PREFILL_CHUNK = 32  # C.
DECODE_STEPS = 32  # The most tokens that one call samples per slot.


class PrefillSlots(NamedTuple):
    """[S, C] tokens and positions, padded on the right with `NO_POSITION`, and their tables."""

    tokens: Any
    positions: Any
    tables: PageTables


class DecodeSlots(NamedTuple):
    """The paths to continue.

    Attributes:
      hidden: [S, D] the state after each path's last token.
      position: [S] of the next token.
      budget: [S] the most tokens to sample; 0 in unused slots.
      stop_state: [S] in the stop automaton.
      stream: [S, 2] the task and node, which choose the random numbers.
      tables: with room for `budget` more tokens.
    """

    hidden: Any
    position: Any
    budget: Any
    stop_state: Any
    stream: Any
    tables: PageTables


class Decoded(NamedTuple):
    """What was sampled.

    Attributes:
      tokens, logprobs: [S, `DECODE_STEPS`], of which each slot's first `count` are its own.
      count: [S].
      hidden: [S, D] the state after each slot's last token.
      stop_state: [S] in the stop automaton.
      top_entropies: like `logprobs`, each token's term of `Turns.head_entropy`; or None.
    """

    tokens: Any
    logprobs: Any
    count: Any
    hidden: Any
    stop_state: Any
    top_entropies: Any


class _Loop(NamedTuple):
    step: jax.Array
    cache: Any
    decoded: Decoded


def prefill(
    weights: decoder.Params,
    cache: Any,
    slots: PrefillSlots,
    *,
    config: ModelConfig,
    dtype: str,
    chip: Chip,
) -> tuple[Any, jax.Array]:
    """Returns the cache with the tokens added, and [S, D] states after each slot's last token."""
    hidden, cache = _extend(weights, cache, slots, config=config, dtype=dtype, chip=chip)
    last = (slots.positions != NO_POSITION).sum(axis=1) - 1
    return cache, hidden[jnp.arange(len(last)), last]


def decode(
    weights: decoder.Params,
    stop_table: jax.Array,
    key: jax.Array,
    cache: Any,
    slots: DecodeSlots,
    *,
    config: ModelConfig,
    dtype: str,
    chip: Chip,
    sampling: Sampling,
    head_entropy: bool,
) -> tuple[Any, Decoded]:
    """Samples until a quarter of the paths have paused, so that the host can refill their slots.

    A token's random numbers depend only on `key`, its slot's stream and its position.

    Returns:
      The cache with the new tokens added, and those tokens.
    """
    positions = slots.position[:, None] + jnp.arange(DECODE_STEPS)
    uniforms = jax.vmap(functools.partial(_uniforms, key))(slots.stream, positions)

    def is_active(decoded: Decoded) -> jax.Array:
        return (decoded.count < slots.budget) & (decoded.stop_state != STOPPED)

    def most_are_active(loop: _Loop) -> jax.Array:
        active = jnp.count_nonzero(is_active(loop.decoded))
        return 4 * active > 3 * jnp.count_nonzero(slots.budget)

    def sample_one(loop: _Loop) -> _Loop:
        before = loop.decoded
        active = is_active(before)
        with jax.named_scope("logits"):
            shard = linear(before.hidden, weights["lm_head"], dtype)
            logits = sharding.gather(shard, sharding.TENSOR, 1)
        tokens, logprobs = sample(logits, uniforms[:, loop.step], sampling)
        position = jnp.where(active, slots.position + loop.step, NO_POSITION)
        new = PrefillSlots(tokens[:, None], position[:, None], slots.tables)
        hidden, cache = _extend(weights, loop.cache, new, config=config, dtype=dtype, chip=chip)
        top_entropies = None
        if head_entropy:
            terms = top_entropy(logits, tokens, sampling)
            top_entropies = before.top_entropies.at[:, loop.step].set(terms)
        after = Decoded(
            tokens=before.tokens.at[:, loop.step].set(tokens),
            logprobs=before.logprobs.at[:, loop.step].set(logprobs),
            count=jnp.where(active, before.count + 1, before.count),
            hidden=jnp.where(active[:, None], hidden[:, 0], before.hidden),
            stop_state=jnp.where(active, stop_table[before.stop_state, tokens], before.stop_state),
            top_entropies=top_entropies,
        )
        return _Loop(loop.step + 1, cache, after)

    nothing = Decoded(
        tokens=jnp.zeros(positions.shape, int),
        logprobs=jnp.zeros(positions.shape),
        count=jnp.zeros_like(slots.budget),
        hidden=slots.hidden,
        stop_state=slots.stop_state,
        top_entropies=jnp.zeros(positions.shape) if head_entropy else None,
    )
    end = jax.lax.while_loop(most_are_active, sample_one, _Loop(jnp.array(0), cache, nothing))
    return end.cache, end.decoded


def _uniforms(key: jax.Array, stream: jax.Array, positions: jax.Array) -> jax.Array:
    """Two random numbers for each of one turn's positions."""
    task_key = jax.random.fold_in(key, stream[0])
    turn_key = jax.random.fold_in(task_key, stream[1])

    def at(position: jax.Array) -> jax.Array:
        return jax.random.uniform(jax.random.fold_in(turn_key, position), (2,))

    return jax.vmap(at)(positions)


def _extend(
    weights: decoder.Params,
    cache: Any,
    new: PrefillSlots,
    *,
    config: ModelConfig,
    dtype: str,
    chip: Chip,
) -> tuple[jax.Array, Any]:
    """Runs the model on new tokens. Returns the state after each, and the cache with them."""
    attend = functools.partial(
        paged_attention, tables=new.tables, positions=new.positions, dtype=dtype, chip=chip
    )
    hidden, cache = decoder.forward_cached(
        config, weights, new.tokens.ravel(), new.positions.ravel(), attend, cache, dtype=dtype
    )
    return hidden.reshape(*new.tokens.shape, -1), cache
