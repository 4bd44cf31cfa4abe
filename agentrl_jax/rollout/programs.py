"""The sampler's compiled programs: pure functions over fixed shapes, for one replica.

S counts slots, P the paths that sample in them, and C the tokens in a prefill slot.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models import decoder
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.layers.logprobs import capped
from agentrl_jax.models.layers.matmul import linear
from agentrl_jax.models.layers.paged_attention import NO_POSITION, paged_attention
from agentrl_jax.models.layers.state_pool import extend_states
from agentrl_jax.models.parts.scope import Pass
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.rollout.sampling import Sampling, sample, top_entropy
from agentrl_jax.text.stops import STOPPED

PREFILL_CHUNK = 32  # C.
DECODE_STEPS = 32  # The most tokens that one call samples per slot.
NO_SLOT = -1


class PrefillSlots(NamedTuple):
    """The tokens to cache.

    Attributes:
      tokens, positions: [S, C], padded on the right with `NO_POSITION`.
      tables: [S, M] their texts' pages.
      places: [S] of their texts' recurrent states, or None.
    """

    tokens: Any
    positions: Any
    tables: Any
    places: Any = None


class DecodeSlots(NamedTuple):
    """The texts to continue.

    Attributes:
      token: [S] the last of each text, which is not cached yet.
      position: [S] of that token.
      budget: [S] the most tokens to sample; 0 in unused slots.
      stop_state: [S] in the stop automaton.
      tables: [S, M] its pages, with room for `budget` more tokens.
      places: [S] of its recurrent state, or None.
    """

    token: Any
    position: Any
    budget: Any
    stop_state: Any
    tables: Any
    places: Any = None


class Paths(NamedTuple):
    """The paths that sample. Path i leads slot i, which goes on with its tokens.

    Attributes:
      slot: [P] where each one's text is, or `NO_SLOT`.
      tree, turn: [P] its tree's number and its turn's id, which choose the random numbers.
    """

    slot: Any
    tree: Any
    turn: Any


class Decoded(NamedTuple):
    """What was sampled.

    Attributes:
      tokens, logprobs: [P, `DECODE_STEPS`], of which each path's first `count` are its own.
      count: [P].
      stop_state: [P] in the stop automaton.
      top_entropies: like `logprobs`, each token's term of `Turns.head_entropy`; or None.
      routes: [S, `DECODE_STEPS`, layers, active experts] of the slots' inputs; or None.
    """

    tokens: Any
    logprobs: Any
    count: Any
    stop_state: Any
    top_entropies: Any
    routes: Any = None


class _Loop(NamedTuple):
    """`token` is each slot's next input. `lost` counts the steps that parted paths have waited."""

    step: jax.Array
    cache: Any
    token: jax.Array
    has_parted: jax.Array
    lost: jax.Array
    decoded: Decoded


def path_capacity(slots: int) -> int:
    """P, for a decode call with so many slots."""
    return slots + 64


def goes_on(active_slots: Any, used_slots: Any, lost_steps: Any) -> Any:
    """Whether a decode call takes another step.

    It ends when a quarter of its slots have paused, so that the host can refill them, or when
    parted paths have waited for an eighth of a step per slot, so that the host can give them slots.
    """
    return (4 * active_slots > 3 * used_slots) & (8 * lost_steps < used_slots)


def prefill(
    weights: decoder.Params,
    cache: Any,
    slots: PrefillSlots,
    *,
    config: ModelConfig,
    dtype: str,
    chip: Chip,
) -> tuple[Any, Any]:
    """Returns the cache with the tokens added, and their [S·C, layers, active] routes or None."""
    _, cache, routes = _extend(weights, cache, slots, config=config, dtype=dtype, chip=chip)
    return cache, routes


def decode(
    weights: decoder.Params,
    stop_table: jax.Array,
    key: jax.Array,
    cache: Any,
    slots: DecodeSlots,
    paths: Paths,
    *,
    config: ModelConfig,
    dtype: str,
    chip: Chip,
    sampling: Sampling,
    head_entropy: bool,
) -> tuple[Any, Decoded]:
    """Samples for all paths, and runs the model once for each slot.

    A path that draws another token than its slot's leader parts from it, and pauses.

    A token's random numbers depend only on `key`, its tree, its turn and its position.

    Returns:
      The cache with the slots' inputs added, and what was sampled.
    """
    positions = slots.position[paths.slot, None] + 1 + jnp.arange(DECODE_STEPS)
    uniforms = jax.vmap(functools.partial(_uniforms, key))(paths.tree, paths.turn, positions)
    budget = jnp.where(paths.slot == NO_SLOT, 0, slots.budget[paths.slot])
    leaders = slice(len(slots.budget))
    used_slots = jnp.count_nonzero(slots.budget)

    def wants_more(decoded: Decoded) -> jax.Array:
        return (decoded.count < budget) & (decoded.stop_state != STOPPED)

    def slot_is_active(decoded: Decoded) -> jax.Array:
        return (slots.budget > 0) & wants_more(decoded)[leaders]

    def has_next_step(loop: _Loop) -> jax.Array:
        active_slots = jnp.count_nonzero(slot_is_active(loop.decoded))
        return goes_on(active_slots, used_slots, loop.lost)

    def sample_one(loop: _Loop) -> _Loop:
        before = loop.decoded
        position = jnp.where(slot_is_active(before), slots.position + loop.step, NO_POSITION)
        new = PrefillSlots(loop.token[:, None], position[:, None], slots.tables, slots.places)
        hidden, cache, routes = _extend(
            weights, loop.cache, new, config=config, dtype=dtype, chip=chip
        )
        with jax.named_scope("logits"):
            shard = linear(hidden, weights["lm_head"], dtype)
            logits = capped(sharding.gather(shard, sharding.TENSOR, 1), config.ends.logit_cap)
        tokens, logprobs = sample(logits, paths.slot, uniforms[:, loop.step], sampling)
        top_entropies = None
        if head_entropy:
            terms = top_entropy(logits, paths.slot, tokens, sampling)
            top_entropies = before.top_entropies.at[:, loop.step].set(terms)
        active = wants_more(before) & ~loop.has_parted
        after = Decoded(
            tokens=before.tokens.at[:, loop.step].set(tokens),
            logprobs=before.logprobs.at[:, loop.step].set(logprobs),
            count=jnp.where(active, before.count + 1, before.count),
            stop_state=jnp.where(active, stop_table[before.stop_state, tokens], before.stop_state),
            top_entropies=top_entropies,
            routes=None if routes is None else before.routes.at[:, loop.step].set(routes),
        )
        token = tokens[leaders]
        has_parted = loop.has_parted | (tokens != token[paths.slot])
        lost = loop.lost + jnp.count_nonzero(has_parted & wants_more(after))
        return _Loop(loop.step + 1, cache, token, has_parted, lost, after)

    nothing = Decoded(
        tokens=jnp.zeros(positions.shape, int),
        logprobs=jnp.zeros(positions.shape),
        count=jnp.zeros_like(budget),
        stop_state=slots.stop_state[paths.slot],
        top_entropies=jnp.zeros(positions.shape) if head_entropy else None,
        routes=decoder.no_routes(config, len(slots.budget), DECODE_STEPS),
    )
    start = _Loop(
        step=jnp.array(0),
        cache=cache,
        token=slots.token,
        has_parted=jnp.zeros(budget.shape, bool),
        lost=jnp.array(0),
        decoded=nothing,
    )
    end = jax.lax.while_loop(has_next_step, sample_one, start)
    return end.cache, end.decoded


def _uniforms(key: jax.Array, tree: jax.Array, turn: jax.Array, positions: jax.Array) -> jax.Array:
    """Two random numbers for each of one turn's positions."""
    task_key = jax.random.fold_in(key, tree)
    turn_key = jax.random.fold_in(task_key, turn)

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
) -> tuple[jax.Array, Any, Any]:
    """Runs the model on new tokens. Returns [S·C, D] states, the cache with them, and routes."""
    positions = new.positions.ravel()
    current = Pass(
        positions=positions,
        is_real=positions != NO_POSITION,
        attend=functools.partial(
            paged_attention, tables=new.tables, positions=new.positions, dtype=dtype, chip=chip
        ),
        recur=functools.partial(extend_states, places=new.places, positions=new.positions),
        chip=chip,
    )
    return decoder.forward_cached(config, weights, new.tokens.ravel(), current, cache, dtype=dtype)
