"""Spending a budget of rollouts where outcomes are likeliest to differ (TRACE, arXiv 2606.11119).

The aims are the paper's, and the solvers are ours. They run on the host, in NumPy.
"""

import collections
import heapq
from collections.abc import Hashable, Sequence

import numpy as np


def root_counts(chances: Sequence[float], budget: int, most: int) -> list[int]:
    """How many rollouts each prompt gets, so that most prompts have both outcomes.

        maximise Σ 1 − v^m − (1 − v)^m

    One rollout alone is worth nothing, so a greedy rule fails. This is dynamic programming.

    Args:
      chances: v, each prompt's chance of success.
      budget: the most rollouts in all.
      most: for one prompt.

    Returns:
      m, which is 0 or from 2 to `most`.
    """
    counts = np.array([0, *range(2, most + 1)])
    left = np.arange(budget + 1)[:, None] - counts  # [budget, choice]
    best, choices = np.zeros(budget + 1), []
    for chance in chances:
        worth = np.where(counts, 1 - chance**counts - (1 - chance) ** counts, 0)
        totals = np.where(left >= 0, best[np.maximum(left, 0)] + worth, -np.inf)
        choices.append(counts[totals.argmax(axis=1)])
        best = totals.max(axis=1)
    allotted = []
    for choice in reversed(choices):
        allotted.append(int(choice[budget]))
        budget -= allotted[-1]
    return allotted[::-1]


def prefix_counts(
    repeats: Sequence[float], trees: Sequence[Hashable], budget: int, most: int
) -> list[int]:
    """How many continuations each prefix gets, so that most prefixes see the other outcome.

        maximise Σ 1 − q^n

    Each further one is worth less than the last, so the greedy rule is the best.

    Args:
      repeats: q, for each prefix the chance that a continuation ends as its own rollout did.
      trees: the tree of each prefix.
      budget: the most continuations in all.
      most: for one tree.
    """
    counts, per_tree = [0] * len(repeats), collections.Counter[Hashable]()
    offers = [(-(1 - chance), i) for i, chance in enumerate(repeats)]
    heapq.heapify(offers)
    while offers and budget:
        negative_gain, i = heapq.heappop(offers)
        if per_tree[trees[i]] < most:
            counts[i] += 1
            per_tree[trees[i]] += 1
            budget -= 1
            heapq.heappush(offers, (negative_gain * repeats[i], i))
    return counts
