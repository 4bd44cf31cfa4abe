"""Where to grow a tree next (AT²PO, arXiv 2601.04767).

A branching function picks nodes. Each pick gets a new sibling, sampled afresh from the same
context and continued to a leaf; picking the root starts a new chain, and −1 starts nothing. Here
the candidates are the root and every turn that is not a leaf.
"""

import jax
import jax.numpy as jnp

from agentrl_jax.tree.turns import ROOT, Turns, breadth_first_ranks, checked, child_counts


def expansion_scores(turns: Turns, *, penalty: float = 0.05) -> jax.Array:
    """How much each node deserves a sibling.

        score(n) = H(n) − α·(children of n's parent − 1)

    The root counts its own children. This follows the authors' code; the paper words the penalty
    as one on nodes that were already expanded.

    Args:
      turns: one tree.
      penalty: α.

    Returns:
      [N] scores; −∞ where the node is no candidate.
    """
    turns = checked(turns)
    siblings = child_counts(turns.parent)[jnp.maximum(turns.parent, ROOT)] - 1
    return jnp.where(_is_candidate(turns), turns.entropy - penalty * siblings, -jnp.inf)


def entropy_branching(
    turns: Turns, key: jax.Array | None = None, *, count: int, penalty: float = 0.05
) -> jax.Array:
    """The `count` best nodes by `expansion_scores`, ties in breadth-first order.

    With too few candidates the ranked list repeats. `key` is not used.

    Returns:
      [count] node ids, best first.
    """
    del key
    turns = checked(turns)
    scores = expansion_scores(turns, penalty=penalty)
    ranked = jnp.lexsort((breadth_first_ranks(turns.parent), -scores))
    return ranked[jnp.arange(count) % _is_candidate(turns).sum()]


def random_branching(turns: Turns, key: jax.Array, *, count: int) -> jax.Array:
    """`count` uniform draws, with replacement only if there are too few candidates.

    Consumes `key`.

    Returns:
      [count] node ids.
    """
    candidate = _is_candidate(checked(turns))
    shuffle_key, draw_key = jax.random.split(key)
    shuffled = jnp.lexsort((jax.random.uniform(shuffle_key, candidate.shape), ~candidate))
    draws = jax.random.randint(draw_key, (count,), 0, candidate.sum())
    return shuffled[jnp.where(candidate.sum() < count, draws, jnp.arange(count))]


def _is_candidate(turns: Turns) -> jax.Array:
    return (child_counts(turns.parent) > 0).at[ROOT].set(True)
