"""Branching and credit for trees in which equal turns count as one. The method is our own.

Paths often repeat each other word for word. A pool is a set of turns that have the same tokens
after the same earlier turns, so the episodes through any of them all tell what that turn is worth.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.credit import Credit
from agentrl_jax.estimators.normalization import zscore
from agentrl_jax.estimators.propagation import rows
from agentrl_jax.estimators.turn_credit import credit_of
from agentrl_jax.tree.turns import NO_PARENT, ROOT, Turns, checked, depths, is_leaf


class Pools(NamedTuple):
    """For each of N nodes, what it shares with its equals. The root's pool has all episodes.

    Attributes:
      id: [N] the pool's number, which is below N.
      size: [N] how many turns it has; 0 in unused slots.
      episodes: [N] how many pass through it.
      total: [N] the sum of their outcomes.
    """

    id: jax.Array
    size: jax.Array
    episodes: jax.Array
    total: jax.Array

    @property
    def mean(self) -> jax.Array:
        return self.total / jnp.maximum(self.episodes, 1)


def doubt_branching(turns: Turns, key: jax.Array, *, count: int) -> jax.Array:
    """Branches where the outcome is open, and a new sample is likely to be a new turn.

    A pool p is drawn in proportion to q · (1 − q) · novelty, and one of its next turns is picked.

        q = (Σ outcomes through p + the tree's mean outcome) / (episodes through p + 1)
        novelty = 1 − Σ π(turn), over the different turns that have followed p

    An outcome is the reward, scaled to [0, 1] within the tree. If all rewards are equal, or if no
    sample could be new, each pick starts a new chain.

    Args:
      turns: one tree, with `original` and `tokens`.
      key: consumed.
      count: how many picks to make, with replacement.

    Returns:
      [count] node ids.
    """
    turns = checked(turns)
    pools = pools_of(turns, _scaled_rewards(turns))
    success = (pools.total + pools.mean[ROOT]) / (pools.episodes + 1)
    doubt = success * (1 - success)
    likelihood = jnp.exp(-turns.entropy * turns.tokens)
    seen = _sum_over_siblings(turns, pools, likelihood / jnp.maximum(pools.size, 1))
    novelty = jnp.clip(1 - seen, 0, 1)
    return draw_turns(turns, pools, doubt[turns.parent] * novelty, key, count)


def rival_credit(turns: Turns) -> Credit:
    """Compares a turn's pool with the episodes that left its path, most of all the last to leave.

    A turn's rivals are the episodes that pass through its parent's pool, but not through its own.

        V(n) = the mean outcome of the episodes through n's pool
        b(n) = (Σ outcomes of n's rivals + b(parent)) / (rivals + 1),    b(root) = 0
        A(n) = V(n) − b(n)

    An outcome is the reward, standardised within the tree by the population deviation. Equal turns
    get equal advantages. A turn without rivals keeps its parent's baseline, and so its advantage.

    Args:
      turns: one tree, with `original`.

    Returns:
      V as the value of each node, and A as the advantage of each turn.
    """
    turns = checked(turns)
    parent, depth = turns.parent, depths(turns.parent)
    outcome = zscore(turns.reward, is_leaf(parent), deviation="population")
    pools = pools_of(turns, outcome)
    rivals = pools.episodes[parent] - pools.episodes
    total_of_rivals = pools.total[parent] - pools.total

    def fill_level(level: int, baseline: jax.Array) -> jax.Array:
        own = (total_of_rivals + baseline[parent]) / (rivals + 1)
        return jnp.where(depth == level, own, baseline)

    baseline = jax.lax.fori_loop(1, depth.max() + 1, fill_level, jnp.zeros_like(pools.total))
    return credit_of(turns, turn=pools.mean - baseline, value=pools.mean)


def pools_of(turns: Turns, outcome: jax.Array) -> Pools:
    """Pools the checked `turns`. `outcome` is [N], and is read at the leaves."""
    ids = jnp.arange(len(turns.parent))
    pool = jnp.where(turns.original > 0, turns.original, ids)
    is_used = (turns.parent != NO_PARENT).at[ROOT].set(True)
    passes = rows(turns.parent).at[:, ROOT].set(is_leaf(turns.parent))  # By leaf and node.

    def pooled(values: jax.Array) -> jax.Array:
        return jnp.where(is_used, jax.ops.segment_sum(values, pool, len(ids))[pool], 0)

    return Pools(
        id=pool,
        size=pooled(is_used.astype(int)),
        episodes=pooled(passes.sum(axis=0)),
        total=pooled(jnp.where(passes, outcome[:, None], 0).sum(axis=0)),
    )


def draw_turns(
    turns: Turns, pools: Pools, weight: jax.Array, key: jax.Array, count: int
) -> jax.Array:
    """[count] turns. Those that follow one pool share their [N] weight. Without any, the root."""
    sharers = _sum_over_siblings(turns, pools, jnp.ones_like(turns.parent))
    share = jnp.where(turns.parent == NO_PARENT, 0, weight / jnp.maximum(sharers, 1))
    picks = jax.random.categorical(key, jnp.log(share), shape=(count,))
    return jnp.where(share.sum() > 0, picks, ROOT)


def _sum_over_siblings(turns: Turns, pools: Pools, values: jax.Array) -> jax.Array:
    """[N] for each turn, the sum over all turns whose parents are in the pool of its own."""
    before = pools.id[turns.parent]
    of_turns = jnp.where(turns.parent == NO_PARENT, 0, values)
    return jax.ops.segment_sum(of_turns, before, len(before))[before]


def _scaled_rewards(turns: Turns) -> jax.Array:
    """[N] 0 at the worst leaf and 1 at the best, or 0 everywhere if they are equal."""
    leaf = is_leaf(turns.parent)
    worst = jnp.where(leaf, turns.reward, jnp.inf).min()
    best = jnp.where(leaf, turns.reward, -jnp.inf).max()
    return jnp.where(best > worst, (turns.reward - worst) / (best - worst), 0)
