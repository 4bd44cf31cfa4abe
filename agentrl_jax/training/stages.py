"""Parts of a step that go turn by turn: the order of its updates, and the entropy corridor."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agentrl_jax.estimators import groups
from agentrl_jax.learner.update import TrainState
from agentrl_jax.learner.updater import Example
from agentrl_jax.methods.options import ScheduleOptions
from agentrl_jax.training.metrics import mean
from agentrl_jax.tree.tree import Tree

Metrics = dict[str, float]
_WEIGHT_CLIP = 0.2
_TOTALS = ("skipped_trees", "skipped_updates", "packed_tokens")


def last_turn_first(
    train: Callable[[TrainState, Sequence[Example]], tuple[TrainState, Metrics]],
    score: Callable[[TrainState, Sequence[Tree]], list[np.ndarray]],
    state: TrainState,
    examples: Sequence[Example],
) -> tuple[TrainState, Metrics]:
    """Trains one depth of the chains at a time, and weighs each by how its later turns moved."""
    trees = [example.tree for example in examples]
    weights, records = [np.ones(len(tree.parent)) for tree in trees], []
    deepest = max((len(path) - 1 for tree in trees for path in tree.paths.values()), default=0)
    before = score(state, trees)
    for depth in range(max(deepest, 1), 0, -1):
        stage = [
            _at_depth(example, own, depth) for example, own in zip(examples, weights, strict=True)
        ]
        state, record = train(state, stage)
        records.append(record)
        after = score(state, trees) if depth > 1 else before
        for tree, own, new, old in zip(trees, weights, after, before, strict=True):
            for leaf, turn in _turns_at(tree, depth).items():
                if len(change := (new - old)[tree.span(turn)][tree.sampled[tree.span(turn)]]):
                    own[leaf] = groups.carried_weight(own[leaf], change, _WEIGHT_CLIP)
        before = after
    return state, {
        n: (sum if n in _TOTALS else mean)(r.get(n, 0) for r in records) for n in records[0]
    }


def corridor(
    trees: Sequence[Tree],
    entropies: Sequence[np.ndarray],
    history: Sequence[Sequence[float]],
    options: ScheduleOptions,
    max_turns: int,
) -> tuple[float, list[list[float]]]:
    """The share of tokens whose entropy is unusual for their depth, and the new history.

    The history has, per depth, the sum of the past steps' mean entropies and their number. As
    published, the share is 0 unless some turn is in the second half of the limit.
    """
    by_depth: dict[int, list[np.ndarray]] = {}
    for tree, entropy in zip(trees, entropies, strict=True):
        for node, path in tree.paths.items():
            if len(own := entropy[tree.span(node)][tree.sampled[tree.span(node)]]):
                by_depth.setdefault(len(path) - 2, []).append(own)
    totals, outside, count = [[*pair] for pair in history], 0, 0
    totals += [[0.0, 0] for _ in range(len(totals), max(by_depth, default=-1) + 1)]
    for depth, parts in by_depth.items():
        (total, steps), values = totals[depth], np.concatenate(parts)
        if steps:
            bounds = options.corridor_low, options.corridor_high
            outside += int(groups.outside_corridor(values, np.array(total / steps), *bounds).sum())
        totals[depth], count = [total + float(values.mean()), steps + 1], count + len(values)
    return outside / count if max(by_depth, default=-1) >= max_turns // 2 else 0.0, totals


def _turns_at(tree: Tree, depth: int) -> dict[int, int]:
    return {leaf: tree.paths[leaf][depth] for leaf in tree.leaves if len(tree.paths[leaf]) > depth}


def _at_depth(example: Example, weights: np.ndarray, depth: int) -> Example:
    """The chains cut after that depth, with only its turns trained."""
    tree, credit = example.tree, example.credit
    assert credit
    turns, sampled = _turns_at(tree, depth), np.zeros_like(tree.sampled)
    advantage: Any = np.zeros_like(credit.turn_advantage)
    for leaf, turn in turns.items():
        sampled[tree.span(turn)] = tree.sampled[tree.span(turn)]
        advantage[turn] = weights[leaf] * (credit.turn_advantage[turn] + credit.row_advantage[leaf])
    cut = dataclasses.replace(tree.keep(turns.values()), sampled=sampled)
    credit = dataclasses.replace(credit, turn_advantage=advantage, row_advantage=0 * advantage)
    return example._replace(tree=cut, credit=credit)
