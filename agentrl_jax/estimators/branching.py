"""Where to grow a tree next (AT²PO, arXiv 2601.04767).

A branching function picks nodes. Each pick gets a new sibling, sampled afresh from the same
context and continued to a leaf; picking the root starts a new chain, and −1 starts nothing. Here
the candidates are the root and every turn that is not a leaf.
"""

import jax
import jax.numpy as jnp

from agentrl_jax.tree.turns import ROOT, Turns, breadth_first_ranks, checked, child_counts


def expansion_scores(turns: Turns, *, penalty: float = 0.05) -> jax.Array:
    """How much each node deserves a sibling (AT²PO, arXiv 2601.04767).

        score = entropy − penalty · (the children of the node's parent − 1)

    The root counts its own children. This follows the authors' code; the paper words the penalty
    as one on nodes that were already expanded.

    Args:
      turns: one tree.
      penalty: what each sibling takes from the score.

    Returns:
      [N] scores; −∞ at the leaves and in unused slots.
    """
    turns = checked(turns)
    parent = jnp.maximum(turns.parent, ROOT)
    siblings = child_counts(turns.parent)[parent] - 1
    return jnp.where(_is_candidate(turns), turns.entropy - penalty * siblings, -jnp.inf)


def entropy_branching(
    turns: Turns, key: jax.Array | None = None, *, count: int, penalty: float = 0.05
) -> jax.Array:
    """Picks the most uncertain turns, to sample them again (AT²PO, arXiv 2601.04767).

        score = entropy − penalty · (the children of the node's parent − 1)

    The candidates are the root, which starts a new chain, and every turn that is not a leaf. Ties
    go in breadth-first order. With too few candidates the ranked list repeats.

    Args:
      turns: one tree.
      key: not used.
      count: how many picks to make.
      penalty: what each sibling takes from the score.

    Returns:
      [count] node ids, best first.
    """
    del key
    turns = checked(turns)
    scores = expansion_scores(turns, penalty=penalty)
    ranked = jnp.lexsort((breadth_first_ranks(turns.parent), -scores))
    candidates = _is_candidate(turns).sum()
    return ranked[jnp.arange(count) % candidates]


def random_branching(turns: Turns, key: jax.Array, *, count: int) -> jax.Array:
    """Picks turns uniformly, to sample them again.

    The candidates are the root, which starts a new chain, and every turn that is not a leaf. They
    are drawn with replacement only if there are too few.

    Args:
      turns: one tree.
      key: consumed.
      count: how many picks to make.

    Returns:
      [count] node ids.
    """
    is_candidate = _is_candidate(checked(turns))
    candidates = is_candidate.sum()
    shuffle_key, draw_key = jax.random.split(key)
    noise = jax.random.uniform(shuffle_key, is_candidate.shape)
    shuffled = jnp.lexsort((noise, ~is_candidate))  # The candidates come first.
    with_replacement = jax.random.randint(draw_key, (count,), 0, candidates)
    without_replacement = jnp.arange(count)
    return shuffled[jnp.where(candidates < count, with_replacement, without_replacement)]


def _is_candidate(turns: Turns) -> jax.Array:
    return (child_counts(turns.parent) > 0).at[ROOT].set(True)
