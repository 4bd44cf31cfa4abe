"""Prefill and decode: pure functions over fixed shapes, each for one replica."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models import decoder
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.matmul import linear
from agentrl_jax.models.paged_attention import NO_POSITION, PageTables, paged_attention
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.rollout.sampling import Sampling, sample, top_entropy
from agentrl_jax.text.stops import STOPPED

PREFILL_CHUNK = 32  # C, the tokens in a prefill slot.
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
    """[S, `DECODE_STEPS`] tokens and log-probabilities, [S] counts, and the slots' new states.

    `tops`, if asked for, has each token's term of `Turns.head_entropy`.
    """

    tokens: Any
    logprobs: Any
    count: Any
    hidden: Any
    stop_state: Any
    tops: Any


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
    hidden, cache = _extend(config, dtype, chip, weights, cache, *slots)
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
    """

    def draw(stream: jax.Array, position: jax.Array) -> jax.Array:
        path_key = jax.random.fold_in(jax.random.fold_in(key, stream[0]), stream[1])
        keys = jax.vmap(functools.partial(jax.random.fold_in, path_key))(position)
        return jax.vmap(lambda key: jax.random.uniform(key, (2,)))(keys)

    uniforms = jax.vmap(draw)(slots.stream, slots.position[:, None] + jnp.arange(DECODE_STEPS))

    def is_active(out: Decoded) -> jax.Array:
        return (out.count < slots.budget) & (out.stop_state != STOPPED)

    def goes_on(state: tuple[jax.Array, Any, Decoded]) -> jax.Array:
        return 4 * is_active(state[2]).sum() > 3 * (slots.budget > 0).sum()

    def step(state: tuple[jax.Array, Any, Decoded]) -> tuple[jax.Array, Any, Decoded]:
        i, cache, out = state
        active = is_active(out)
        with jax.named_scope("logits"):
            own = linear(out.hidden, weights["lm_head"], dtype)
            logits = sharding.gather(own, sharding.TENSOR, 1)
        tokens, logprobs = sample(logits, uniforms[:, i], sampling)
        positions = jnp.where(active, slots.position + i, NO_POSITION)
        hidden, cache = _extend(
            config, dtype, chip, weights, cache, tokens[:, None], positions[:, None], slots.tables
        )
        out = Decoded(
            out.tokens.at[:, i].set(tokens),
            out.logprobs.at[:, i].set(logprobs),
            out.count + active,
            jnp.where(active[:, None], hidden[:, 0], out.hidden),
            jnp.where(active, stop_table[out.stop_state, tokens], out.stop_state),
            out.tops.at[:, i].set(top_entropy(logits, tokens, sampling)) if head_entropy else None,
        )
        return i + 1, cache, out

    empty = jnp.zeros((len(slots.budget), DECODE_STEPS))
    out = Decoded(
        empty.astype(int),
        empty,
        0 * slots.budget,
        slots.hidden,
        slots.stop_state,
        empty if head_entropy else None,
    )
    return jax.lax.while_loop(goes_on, step, (jnp.array(0), cache, out))[1:]


def _extend(
    config: ModelConfig,
    dtype: str,
    chip: Chip,
    weights: decoder.Params,
    cache: Any,
    tokens: jax.Array,
    positions: jax.Array,
    tables: PageTables,
) -> tuple[jax.Array, Any]:
    attend = functools.partial(
        paged_attention, tables=tables, positions=positions, dtype=dtype, chip=chip
    )
    hidden, cache = decoder.forward_cached(
        config, weights, tokens.ravel(), positions.ravel(), attend, cache, dtype=dtype
    )
    return hidden.reshape(*tokens.shape, -1), cache
