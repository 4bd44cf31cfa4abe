"""Carrying values along the turns of a tree's paths.

These methods were published for independent chains. On a tree, ours give a turn the mean of what
the rows through it would each get.
"""

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.tree.turns import NO_PARENT, Turns, checked, depths, is_leaf


def ancestry(parent: jax.Array) -> jax.Array:
    """[N, N] True at [i, j] if turn j is on the path to turn i, or is i. The root is no turn."""
    ids = jnp.arange(len(parent))

    def climb(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        above, ancestor = state
        return above | above[ancestor], ancestor[ancestor]

    start = (ids[:, None] == ids) & (parent != NO_PARENT), jnp.maximum(parent, 0)
    return jax.lax.fori_loop(0, len(parent).bit_length(), climb, start)[0]


def rows(parent: jax.Array) -> jax.Array:
    """[N, N] True at [leaf, turn] for each turn of each leaf's path."""
    return ancestry(parent) & is_leaf(parent)[:, None]


def row_mean(parent: jax.Array, values: jax.Array) -> jax.Array:
    """From [N, N] or [N, 1] values by leaf and turn to each turn's [N] mean over its rows."""
    through = rows(parent)
    return jnp.where(through, values, 0).sum(axis=0) / jnp.maximum(through.sum(axis=0), 1)


def sums_by_row(parent: jax.Array, x: jax.Array, gamma: float) -> jax.Array:
    """[N, N] at [leaf, turn]: Σ γ^k·x over that turn and those after it on the leaf's path."""
    depth = depths(parent)
    decay = jnp.where(ancestry(parent), gamma ** jnp.maximum(depth[:, None] - depth, 0), 0)
    return jnp.matmul(jnp.where(rows(parent), x, 0), decay.astype(x.dtype), precision="highest")


def discounted_sum(turns: Turns, x: jax.Array, gamma: float = 1.0) -> jax.Array:
    """[N] G(t) = Σ_{j≥t} γ^(j−t)·x(j), as a mean over the paths through turn t."""
    parent, x = checked(turns).parent, jnp.asarray(x)
    chex.assert_equal_shape([parent, x])
    return row_mean(parent, sums_by_row(parent, x, gamma))


def step_rewards(turns: Turns) -> jax.Array:
    """[N] what each turn was paid. A leaf also gets the rest of its episode's reward."""
    turns = checked(turns)
    paid = jnp.where(ancestry(turns.parent), turns.turn_reward, 0).sum(axis=1)
    own = jnp.where(turns.parent == NO_PARENT, 0, turns.turn_reward)
    return own + jnp.where(is_leaf(turns.parent), turns.reward - paid, 0)


def gae(turns: Turns, value: jax.Array, gamma: float, lam: float) -> jax.Array:
    """[N] A(t) = δ(t) + γλ·A(t+1), δ(t) = r(t) + γ·V(t+1) − V(t), with V before each turn."""
    through = rows(turns.parent).sum(axis=0)
    after = jax.ops.segment_sum(through * value, turns.parent, len(value)) / jnp.maximum(through, 1)
    return discounted_sum(turns, step_rewards(turns) + gamma * after - value, gamma * lam)
