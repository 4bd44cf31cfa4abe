"""Other ways to grow a tree than AT²PO's.

A branching function picks nodes. Each pick gets a new sibling, sampled afresh from the same
context. Picking the root starts a new chain, and `NO_PICK` (−1) starts nothing.
"""

import math

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.propagation import ancestry
from agentrl_jax.tree.turns import NO_PARENT, NO_PICK, ROOT, Turns, checked, depths, is_leaf

_ENTROPY_RISE_WEIGHT = 0.2


def subtree_branching(turns: Turns, key: jax.Array, *, count: int, chains: int) -> jax.Array:
    """Branches at random, equally often below each first chain (Tree-GRPO, AMAP-ML/Tree-GRPO).

    Each first chain and its branches form a subtree. A pick continues from its root or from one
    of its inner turns, uniformly and with replacement.

    Args:
      turns: one tree, with `origin`.
      key: consumed.
      count: how many picks to make. They go to the subtrees in turn.
      chains: how many first chains the tree has.

    Returns:
      [count] node ids.
    """
    turns = checked(turns)
    ids = jnp.arange(len(turns.parent))
    # To continue from a node is to give its child a sibling. Its eldest child stands for it.
    same_parent = turns.parent[:, None] == turns.parent
    same_subtree = turns.origin[:, None] == turns.origin
    eldest_sibling = jnp.argmax(same_parent & same_subtree, axis=1)
    is_eldest = (turns.parent != NO_PARENT) & (eldest_sibling == ids)

    subtree_of_pick = jnp.arange(count) % chains
    is_candidate = is_eldest & (turns.origin == subtree_of_pick[:, None])
    return jax.random.categorical(key, jnp.where(is_candidate, 0.0, -jnp.inf))


def every_turn_branching(turns: Turns, key: jax.Array, *, count: int, each: int) -> jax.Array:
    """Gives every turn so far new siblings (after TL-GRPO, arXiv 2601.16480).

    Args:
      turns: one tree.
      key: not used.
      count: the most picks.
      each: how many siblings a turn gets.

    Returns:
      [count] node ids, padded with −1.
    """
    del key
    is_turn = checked(turns).parent != NO_PARENT
    return _repeated_ids(is_turn, count, each)


def failure_branching(turns: Turns, key: jax.Array, *, count: int, each: int) -> jax.Array:
    """Retries every episode whose reward is not positive (after MURPHY, arXiv 2511.07833).

    Args:
      turns: one tree, with `ended`.
      key: not used.
      count: the most picks.
      each: how many retries a failure gets.

    Returns:
      [count] ids of leaves, padded with −1.
    """
    del key
    turns = checked(turns)
    has_failed = is_leaf(turns.parent) & turns.ended & (turns.reward <= 0)
    return _repeated_ids(has_failed, count, each)


def adaptive_branching(
    turns: Turns,
    key: jax.Array,
    *,
    count: int,
    round: jax.Array,
    budget: int,
    damping: float = 0.0,
    split_budget: bool = False,
) -> jax.Array:
    """Copies a path after an observation, more readily if its entropy has risen.

    This is ARPO (arXiv 2507.19849), with the damping and the split budget of AEPO (arXiv
    2510.14545). The authors advance all paths in lock-step, and copy between two steps. A copy
    needs nothing later, so here round r makes the copies of step r after the paths have ended.
    A path that goes on after that step is copied if

        (u + 0.2 · rise) · max(0, 1 − damping · streak) ≥ ½

    where u is uniform, the rise is that of `head_entropy` since the first turn that the path itself
    sampled, and the streak counts the steps in a row that added a path. If no path goes on, a new
    chain starts.

    Args:
      turns: one tree, with `head_entropy`, `path` and `round`.
      key: consumed.
      count: the most picks.
      round: the number of this round, from 1.
      budget: the most paths that the tree may have.
      damping: how much each step of a streak lowers the chance of a copy.
      split_budget: whether round 1 only starts chains, until there are
        ⌊budget · sigmoid((h(first turn) − mean h) / 2)⌋ + 1. Here h is `head_entropy` along the
        first chain. Round r then makes the copies of step r − 1.

    Returns:
      [count] node ids, padded with −1.
    """
    turns = checked(turns)
    is_turn = turns.parent != NO_PARENT
    paths_so_far = jnp.where(is_turn, turns.path, -1).max() + 1
    path_of_pick = paths_so_far + jnp.arange(count)

    rounds_without_copies = 1 if split_budget else 0
    step = round - rounds_without_copies
    begun_after_step = jnp.maximum(turns.round - rounds_without_copies, 0)
    picks = _copies(turns, key, step, begun_after_step, count=count, damping=damping)
    if split_budget:
        new_chains = jnp.where(path_of_pick < _chains_wanted(turns, budget), ROOT, NO_PICK)
        picks = jnp.where(round == 1, new_chains, picks)
    return jnp.where(path_of_pick < budget, picks, NO_PICK)


def _copies(
    turns: Turns,
    key: jax.Array,
    step: jax.Array,
    begun_after_step: jax.Array,
    *,
    count: int,
    damping: float,
) -> jax.Array:
    """[count] the picks after one step. `begun_after_step` has, by turn, when its path began."""
    ids = jnp.arange(len(turns.parent))
    is_turn = turns.parent != NO_PARENT
    depth = depths(turns.parent)
    # A chain that starts late takes all its turns, and those of its copies, that much later.
    is_first_turn_above = ancestry(turns.parent) & (depth == 1)
    delay = jnp.where(is_first_turn_above, begun_after_step, 0).sum(axis=1)

    same_path = (turns.path[:, None] == turns.path) & is_turn
    is_next_turn = same_path & (turns.parent == ids[:, None])
    goes_on = is_turn & (depth + delay == step) & is_next_turn.any(axis=1)

    first_of_path = jnp.argmax(same_path, axis=1)
    rise = turns.head_entropy - turns.head_entropy[first_of_path]
    chance = jax.random.uniform(key, ids.shape) + _ENTROPY_RISE_WEIGHT * rise
    streak = _streak(step, jnp.where(is_turn, begun_after_step, 0))
    is_copied = goes_on & (chance * jnp.maximum(0, 1 - damping * streak) >= 0.5)

    # To copy a path after a turn is to give its next turn a sibling.
    copied = _repeated_ids(is_copied, count, each=1)
    next_turn = jnp.argmax(is_next_turn, axis=1)
    picks = jnp.where(copied == NO_PICK, NO_PICK, next_turn[copied])
    one_new_chain = jnp.where(jnp.arange(count) == 0, ROOT, NO_PICK)
    return jnp.where(goes_on.any(), picks, one_new_chain)


def _streak(step: jax.Array, begun_after_step: jax.Array) -> jax.Array:
    """How many steps in a row, just before `step`, added a path."""
    earlier_steps = step - 1 - jnp.arange(len(begun_after_step))
    added_a_path = (earlier_steps > 0) & jnp.isin(earlier_steps, begun_after_step)
    return jnp.cumprod(added_a_path).sum()


def _chains_wanted(turns: Turns, budget: int) -> jax.Array:
    """AEPO's split of the budget, from the entropies along the first chain."""
    in_first_chain = (turns.parent != NO_PARENT) & (turns.path == 0)
    at_first_turn = turns.head_entropy[jnp.argmax(in_first_chain)]
    on_average = jnp.mean(turns.head_entropy, where=in_first_chain)
    share = jax.nn.sigmoid(0.5 * (at_first_turn - on_average))
    return jnp.floor(budget * share) + 1


def _repeated_ids(is_chosen: jax.Array, count: int, each: int) -> jax.Array:
    """[count] the ids of the chosen nodes, `each` times each, padded with `NO_PICK`."""
    (nodes,) = jnp.nonzero(is_chosen, size=math.ceil(count / each), fill_value=NO_PICK)
    return jnp.repeat(nodes, each)[:count]
