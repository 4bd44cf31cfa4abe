"""The shape of a tree of turns: all that branching and credit need to see."""

import dataclasses

import chex
import jax
import jax.numpy as jnp

ROOT = 0
NO_PARENT = -1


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
      turn_reward: [N] float. What a world paid for the turn itself; by default, `reward` includes
        it. None stands for zeros.
    """

    parent: jax.Array
    entropy: jax.Array
    reward: jax.Array
    turn_reward: jax.Array | None = None


def checked(turns: Turns) -> Turns:
    """`turns` as JAX arrays, after checking shapes and types."""
    paid = jnp.zeros(len(turns.parent)) if turns.turn_reward is None else turns.turn_reward
    arrays = [jnp.asarray(x) for x in (turns.parent, turns.entropy, turns.reward, paid)]
    chex.assert_rank(arrays[0], 1)
    chex.assert_equal_shape(arrays)
    chex.assert_type(arrays, [int, float, float, float])
    return Turns(*arrays)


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
