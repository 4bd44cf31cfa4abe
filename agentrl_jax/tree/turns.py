"""The shape of a tree of turns: all that branching and credit need to see."""

import dataclasses
from typing import Any

import chex
import jax
import jax.numpy as jnp

ROOT = 0
NO_PARENT = NO_CONTEXT = NO_PICK = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Turns:
    """One prompt's rollouts, as N node slots.

    Node 0 is the root, which stands for the prompt. Every other node is a turn, and a turn without
    children is a leaf: it ends an episode. Siblings are ordered by id.

    Attributes:
      parent: [N] int. `NO_PARENT` (−1) at the root and in unused slots.
      entropy: [N] float. Mean of −log π over the turn's sampled tokens; 0 at the root.
      reward: [N] float. The episode's reward, read at leaves only.
      turn_reward: [N] float. What a world paid for the turn; by default, `reward` includes it.
      tokens: [N] int. How many the turn sampled.
      called: [N] bool. Whether it called a tool.
      invalid: [N] bool. Whether its call was invalid, or it ended a malformed episode.
      ended: [N] bool. Whether an episode ended, and was scored, here. A retry may follow.
      state: [N] int. Equal for turns that saw the same observation, or the same annotated "state".
      path: [N] int. The number of the chain or branch that sampled it, from 0.
      round: [N] int. The round of branching that began that path; 0 for the first chains.
      origin: [N] int. The first path among those that it was branched from.
      head_entropy: [N] float. Σ −p·ln p/ln V over the ten likeliest tokens and the sampled one, at
        its first 20 positions. Only `adaptive` branching measures it.
      signal: [N] float. From the method's scoring pass, for credit only.
      annotations: [N] floats by name, from the environment's `annotate`; 0 where one is missing.
      role: [N] int. The number of the role that sampled it; 0 if there is only one.
      version: [N] int. How many steps the weights that sampled it had been trained for.
      original: [N] int. The first turn that has the same tokens after equal earlier turns. It may
        be this one. 0 also stands for the turn itself.

    In a tree made by hand, any field after `reward` may be left out.
    """

    parent: jax.Array
    entropy: jax.Array
    reward: jax.Array
    turn_reward: Any = None
    tokens: Any = None
    called: Any = None
    invalid: Any = None
    ended: Any = None
    state: Any = None
    path: Any = None
    round: Any = None
    origin: Any = None
    head_entropy: Any = None
    signal: Any = None
    annotations: dict[str, Any] = dataclasses.field(default_factory=dict)
    role: Any = None
    version: Any = None
    original: Any = None


# The types of the optional fields.
NODE_DATA = {
    **dict.fromkeys(("turn_reward", "head_entropy", "signal"), float),
    **dict.fromkeys(("tokens", "state", "path", "round", "origin"), int),
    **dict.fromkeys(("role", "version", "original"), int),
    **dict.fromkeys(("called", "invalid", "ended"), bool),
}


def checked(turns: Turns) -> Turns:
    """`turns` as JAX arrays, after checking shapes and types. Missing fields are zeros."""
    turns = jax.tree.map(jnp.asarray, turns, is_leaf=lambda x: isinstance(x, list))
    chex.assert_rank(turns.parent, 1)
    chex.assert_equal_shape(jax.tree.leaves(turns))
    chex.assert_type([turns.parent, turns.entropy, turns.reward], [int, float, float])
    missing = {name: kind for name, kind in NODE_DATA.items() if getattr(turns, name) is None}
    zeros: Any = {name: jnp.zeros(len(turns.parent), kind) for name, kind in missing.items()}
    return dataclasses.replace(turns, **zeros)


def child_counts(parent: jax.Array) -> jax.Array:
    """[N] number of children."""
    return jax.ops.segment_sum(jnp.ones_like(parent), parent, len(parent))


def is_leaf(parent: jax.Array) -> jax.Array:
    """[N] True for the turns that end an episode."""
    return (parent != NO_PARENT) & (child_counts(parent) == 0)


def depths(parent: jax.Array) -> jax.Array:
    """[N] distance from the root; 0 in unused slots."""

    def climb(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        distance, ancestor = state
        return distance + distance[ancestor], ancestor[ancestor]

    # Each pass doubles the jump towards the root.
    start = (parent != NO_PARENT).astype(parent.dtype), jnp.maximum(parent, ROOT)
    return jax.lax.fori_loop(0, len(parent).bit_length(), climb, start)[0]


def breadth_first_ranks(parent: jax.Array) -> jax.Array:
    """[N] keys that sort the nodes breadth-first, siblings by id."""
    depth, ids = depths(parent), jnp.arange(len(parent))

    def settle_next_level(_: int, rank: jax.Array) -> jax.Array:
        order = jnp.lexsort((jnp.where(depth > 0, rank[parent], 0), depth))
        return ids.at[order].set(ids)

    return jax.lax.fori_loop(0, depth.max(), settle_next_level, ids)
