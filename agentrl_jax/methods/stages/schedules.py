"""Stages that go by the step or by the turn."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.estimators import groups
from agentrl_jax.learner.metrics import TOTALS, Metrics
from agentrl_jax.learner.state import TrainState
from agentrl_jax.methods.stages.stage import Context, Grow, Situation, Stage, Update
from agentrl_jax.rollout.batch import ADVANTAGE, Batch, Rollout
from agentrl_jax.rollout.metrics import mean
from agentrl_jax.tree.tree import Tree

_WEIGHT_CLIP = 0.2  # Of the weight that later turns pass on to earlier ones.


@dataclasses.dataclass(frozen=True)
class TurnCaps(Stage):
    """Raises the limit on turns through `turn_caps`, every `cap_steps` steps (ScalingInter-RL)."""

    turn_caps: str
    cap_steps: int

    def check(self, situation: Situation) -> None:
        if max(self._caps) > situation.limits.max_turns:
            raise UsageError(f"`turn_caps` passes `max_turns={situation.limits.max_turns}`.")

    def around_growing(self, grow: Grow, state: Any, context: Context) -> Grow:
        return functools.partial(grow, max_turns=self.at_step(context.step))

    def at_step(self, step: int) -> int:
        return groups.turn_cap(self._caps, self.cap_steps, step)

    @property
    def _caps(self) -> list[int]:
        return [int(cap) for cap in self.turn_caps.split(",")]


@dataclasses.dataclass(frozen=True)
class GrowingHorizon(Stage):
    """Cuts episodes short, one turn later every `steps_per_turn` steps (TCOD)."""

    steps_per_turn: int

    def around_growing(self, grow: Grow, state: Any, context: Context) -> Grow:
        return functools.partial(grow, cut_after=1 + context.step // self.steps_per_turn)


@dataclasses.dataclass(frozen=True)
class Corridor(Stage):
    """Counts the tokens whose entropy is unusual for their depth, and adds that to the loss (EPO).

    As published, the penalty has no gradient, and it is 0 unless some turn is in the second half of
    the limit. The state has, per depth, the sum of the past steps' mean entropies and their number.

    Attributes:
      caps: if set, they give each step's limit, in place of `max_turns`.
    """

    corridor_penalty: float
    corridor_low: float
    corridor_high: float
    corridor_steps: int
    entropy_weight: float
    caps: TurnCaps | None = None

    def init(self) -> Any:
        return []

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        policy = context.train_state.policy
        entropies = context.scorer.trees(policy, batch.trees, batch.temperature, "entropy")
        by_depth = _by_depth(batch.trees, entropies)
        deepest = max(by_depth, default=-1)
        history = [*state, *[[0.0, 0]] * (deepest + 1 - len(state))]
        outside = 0
        for depth, values in by_depth.items():
            total, steps = history[depth]
            if steps:
                usual = np.array(total / steps)
                bounds = self.corridor_low, self.corridor_high
                outside += int(groups.outside_corridor(values, usual, *bounds).sum())
            history[depth] = [total + float(values.mean()), steps + 1]
        share = 0.0
        limit = self.caps.at_step(context.step) if self.caps else context.rules.limits.max_turns
        if deepest >= limit // 2:
            share = outside / sum(len(values) for values in by_depth.values())
        return batch.with_metrics(outside_corridor=share), history

    def around_updates(self, update: Update, context: Context) -> Update:
        weight = self.entropy_weight * groups.phase_weight(context.step, self.corridor_steps)

        def update_with_penalty(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            state, metrics = update(state, batch)
            penalty = weight * self.corridor_penalty * batch.metrics["outside_corridor"]
            return state, metrics | {"loss": metrics["loss"] + penalty}

        return update_with_penalty


@dataclasses.dataclass(frozen=True)
class LastTurnFirst(Stage):
    """Trains one depth of the chains at a time, weighed by how its later turns moved (SeeUPO)."""

    def around_updates(self, update: Update, context: Context) -> Update:
        def update_by_depth(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            trees = batch.trees
            weights = [np.ones(len(tree.parent)) for tree in trees]
            deepest = max((len(path) - 1 for x in trees for path in x.paths.values()), default=0)
            before = context.scorer.trees(state.policy, trees, batch.temperature)
            records = []
            for depth in range(max(deepest, 1), 0, -1):
                cut = map(functools.partial(_at_depth, depth), batch, weights)
                state, record = update(state, batch.with_rollouts(cut))
                records.append(record)
                if depth > 1:
                    after = context.scorer.trees(state.policy, trees, batch.temperature)
                    changes = map(np.subtract, after, before)
                    weights = list(map(functools.partial(_carried, depth), trees, weights, changes))
                    before = after
            return state, _over_depths(records)

        return update_by_depth


def _by_depth(trees: Sequence[Tree], values: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """The values of all sampled tokens, by the depth of their turn, from 0."""
    parts = collections.defaultdict(list)
    for tree, per_token in zip(trees, values, strict=True):
        for node, path in tree.paths.items():
            of_turn = tree.at_sampled(node, per_token)
            if len(of_turn):
                parts[len(path) - 2].append(of_turn)
    return {depth: np.concatenate(arrays) for depth, arrays in parts.items()}


def _turns_at(tree: Tree, depth: int) -> dict[int, int]:
    """By leaf, its turn at that depth, if it has one."""
    return {leaf: tree.paths[leaf][depth] for leaf in tree.leaves if len(tree.paths[leaf]) > depth}


def _at_depth(depth: int, rollout: Rollout, weights: np.ndarray) -> Rollout:
    """The chains cut after that depth, with only its turns trained, each by its leaf's weight."""
    tree, turns = rollout.tree, _turns_at(rollout.tree, depth)
    by_turn, by_row = rollout.per_turn[ADVANTAGE], rollout.per_row[ADVANTAGE]
    sampled = np.zeros_like(tree.sampled)
    advantage = np.zeros_like(by_turn)
    for leaf, turn in turns.items():
        sampled[tree.span(turn)] = tree.sampled[tree.span(turn)]
        advantage[turn] = weights[leaf] * (by_turn[turn] + by_row[leaf])
    return dataclasses.replace(
        rollout,
        tree=dataclasses.replace(tree.keep(turns.values()), sampled=sampled),
        per_turn={**rollout.per_turn, ADVANTAGE: advantage},
        per_row={**rollout.per_row, ADVANTAGE: np.zeros_like(by_row)},
    )


def _carried(depth: int, tree: Tree, weights: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The leaves' weights after an update that changed the log-probabilities by `change`."""
    weights = weights.copy()
    for leaf, turn in _turns_at(tree, depth).items():
        log_ratios = tree.at_sampled(turn, change).tolist()
        if log_ratios:
            weights[leaf] = groups.carried_weight(weights[leaf], log_ratios, _WEIGHT_CLIP)
    return weights


def _over_depths(records: Sequence[Metrics]) -> Metrics:
    metrics: Metrics = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record[name] for record in records if name in record]
        metrics[name] = sum(values) if name in TOTALS else mean(values)
    return metrics
