"""Carrying values along the turns of a tree's paths.

A row is one episode: the path from the root to a leaf. These methods were published for
independent chains. On a tree, ours give a turn the mean of what the rows through it would each get.
"""

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.tree.turns import NO_PARENT, ROOT, Turns, checked, depths, is_leaf


def ancestry(parent: jax.Array) -> jax.Array:
    """[N, N] True at [i, j] if turn j is on the path to turn i, or is i. The root is no turn."""
    ids = jnp.arange(len(parent))

    def double_the_reach(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        on_path, ancestor = state
        return on_path | on_path[ancestor], ancestor[ancestor]

    itself = (ids[:, None] == ids) & (parent != NO_PARENT)
    start = (itself, jnp.maximum(parent, ROOT))
    on_path, _ = jax.lax.fori_loop(0, len(parent).bit_length(), double_the_reach, start)
    return on_path


def rows(parent: jax.Array) -> jax.Array:
    """[N, N] True at [leaf, turn] for each turn of each leaf's path."""
    return ancestry(parent) & is_leaf(parent)[:, None]


def visit_counts(parent: jax.Array) -> jax.Array:
    """[N] how many rows pass through each turn; 0 at the root and in unused slots."""
    return rows(parent).sum(axis=0)


def turns_between(parent: jax.Array) -> jax.Array:
    """[N, N] at [i, j], by how many turns i is deeper than j; 0 if it is not deeper."""
    depth = depths(parent)
    return jnp.maximum(depth[:, None] - depth, 0)


def row_mean(parent: jax.Array, values: jax.Array) -> jax.Array:
    """Averages, for each turn, what the rows through it give it.

    Args:
      parent: [N] each node's parent.
      values: [N, N] by leaf and turn, or [N, 1] by leaf.

    Returns:
      [N] means; 0 at the root and in unused slots.
    """
    total = jnp.where(rows(parent), values, 0).sum(axis=0)
    return total / jnp.maximum(visit_counts(parent), 1)


def sums_by_row(parent: jax.Array, x: jax.Array, gamma: float) -> jax.Array:
    """Each row's discounted sums, before they are averaged over rows.

        S(leaf, t) = Σ gamma^(j−t) · x(j), over the turns j from t to the leaf

    Args:
      parent: [N] each node's parent.
      x: [N] a value for each turn.
      gamma: the discount per turn.

    Returns:
      [N, N] S.
    """
    discounts = jnp.where(ancestry(parent), gamma ** turns_between(parent), 0)
    x_by_row = jnp.where(rows(parent), x, 0)
    return jnp.matmul(x_by_row, discounts.astype(x.dtype), precision="highest")


def discounted_sum(turns: Turns, x: jax.Array, gamma: float = 1.0) -> jax.Array:
    """Sums a value over each turn and the turns after it, as a return sums rewards.

        G(t) = Σ_{j≥t} gamma^(j−t) · x(j)

    Where several episodes pass through a turn, it gets the mean of their sums.

    Args:
      turns: one tree.
      x: [N] a value for each turn.
      gamma: the discount per turn.

    Returns:
      [N] G; 0 at the root and in unused slots.
    """
    parent = checked(turns).parent
    x = jnp.asarray(x)
    chex.assert_equal_shape([parent, x])
    return row_mean(parent, sums_by_row(parent, x, gamma))


def step_rewards(turns: Turns) -> jax.Array:
    """Splits each episode's reward among its turns.

    A turn gets its `turn_reward`. A leaf also gets the rest of the episode's reward, so the turns
    of an episode add up to it.

    Args:
      turns: one tree.

    Returns:
      [N] rewards; 0 at the root and in unused slots.
    """
    turns = checked(turns)
    paid_so_far = jnp.where(ancestry(turns.parent), turns.turn_reward, 0).sum(axis=1)
    paid_here = jnp.where(turns.parent == NO_PARENT, 0, turns.turn_reward)
    rest = jnp.where(is_leaf(turns.parent), turns.reward - paid_so_far, 0)
    return paid_here + rest


def gae(turns: Turns, value: jax.Array, gamma: float, lam: float) -> jax.Array:
    """Generalised advantage estimation, with a turn as one step.

        δ(t) = r(t) + gamma · V(t+1) − V(t)
        A(t) = δ(t) + gamma · lam · A(t+1)

    r is `step_rewards`. V and A are 0 after an episode's last turn.

    Args:
      turns: one tree.
      value: [N] V, the value of the state before each turn.
      gamma: the discount per turn.
      lam: λ. At 0 the advantage is δ, and at 1 it is the return less V.

    Returns:
      [N] A.
    """
    visits = visit_counts(turns.parent)
    total_of_children = jax.ops.segment_sum(visits * value, turns.parent, len(value))
    next_value = total_of_children / jnp.maximum(visits, 1)
    delta = step_rewards(turns) + gamma * next_value - value
    return discounted_sum(turns, delta, gamma * lam)
