"""A stage that spends the rollouts where a predictor expects both outcomes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.estimators import allocation
from agentrl_jax.methods.predictors import Predictor
from agentrl_jax.methods.stages.named import NamedStage, need_repeatable, positive
from agentrl_jax.methods.stages.stage import Context, Grow, Situation, lacking
from agentrl_jax.rollout.batch import Batch
from agentrl_jax.rollout.grafting import grafted
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.metrics import share
from agentrl_jax.rollout.starts import Start
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import ROOT

_LEAST_CHANCE = 0.02


@dataclasses.dataclass(frozen=True)
class Allocate(NamedStage):
    """Draws twice the usual prompts, and shares the rollouts out by their chances (after TRACE).

    Half of the budget goes to prompts, and the rest to the prefixes of their chains. The chance of
    a positive reward comes from a logistic head on the policy's state, which is fitted after each
    step to the share of successes below each node. It is this stage's state, and it is our design.

    Attributes:
      chains: the budget, for each of `prompts_per_step`.
      most_paths: that one tree gets in each of the two halves.
      predictor_rate, predictor_updates: the head's learning rate, and its updates per step.
    """

    comes_first: ClassVar[bool] = True
    chains: int
    most_paths: int = dataclasses.field(default=16, metadata={"low": 2})
    predictor_rate: float = 0.1
    predictor_updates: int = positive(50)

    def adapt_growth(self, growth: Growth) -> Growth:
        growth = super().adapt_growth(growth)
        return dataclasses.replace(growth, budget=max(growth.chains, self.most_paths))

    def check(self, situation: Situation) -> None:
        need_repeatable(situation)
        if situation.env.context:
            raise lacking("a context that grows, and this one is rebuilt each turn")
        if self.chains * situation.prompts_per_step < 4:
            raise lacking("at least four paths in a step; see `chains`")

    def around_growing(self, grow: Grow, state: Any, context: Context) -> Grow:
        def grow_where_unsure(tasks: Sequence[Task] | None = None, **limits: Any) -> Batch:
            if tasks is not None:  # Each of these must get its tree.
                return grow(tasks, **limits)
            tasks = [*context.draw(), *context.draw()]
            budget = self.chains * len(tasks) // 2
            chances = self._chances(state, context.prompt_states(tasks))
            counts = allocation.root_counts(chances, budget // 2, self.most_paths)
            chosen = [task for task, count in zip(tasks, counts, strict=True) if count]
            batch = grow(chosen, starts=[[Start()] * x for x in counts if x], **limits)
            batch = self._with_branches(batch, budget - sum(counts), state, context, limits)
            return dataclasses.replace(batch, capacity=len(tasks))

        return grow_where_unsure

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        features, targets, mixed = [], [], []
        for tree, states in zip(batch.trees, context.states(batch), strict=True):
            outcomes = _outcomes_below(tree)
            features += [states[node] for node in outcomes]
            targets += [np.mean(below) for below in outcomes.values()]
            mixed.append(len(set(outcomes.get(ROOT, ()))) > 1)
        loss = float("nan")
        if features:
            scaled, updates = _of_unit_length(features), self.predictor_updates
            state, loss = self._predictor.fit(state, scaled, targets, updates=updates)
        return batch.with_metrics(mixed_trees=share(mixed), predictor_loss=loss), state

    def _with_branches(
        self, batch: Batch, budget: int, state: Any, context: Context, limits: Any
    ) -> Batch:
        owners, next_turns, features, succeeded = [], [], [], []
        for i, (tree, states) in enumerate(zip(batch.trees, context.states(batch), strict=True)):
            for leaf in tree.leaves:
                for node in tree.paths[leaf][2:]:
                    owners.append(i)
                    next_turns.append(node)
                    features.append(states[tree.parent[node]])
                    succeeded.append(tree.reward[leaf] > 0)
        chances = np.array(self._chances(state, features) if features else [])
        repeats = np.where(succeeded, chances, 1 - chances).tolist()
        counts = allocation.prefix_counts(repeats, owners, budget, self.most_paths)
        forks: dict[int, list[int]] = {}
        for owner, node, count in zip(owners, next_turns, counts, strict=True):
            if count:
                forks.setdefault(owner, []).extend([node] * count)

        starts = [[batch[i].start_at(node) for node in nodes] for i, nodes in forks.items()]
        tasks = [batch[i].task for i in forks]
        grown = context.grow(tasks, starts=starts, **limits) if forks else ()
        branches = dict(zip(forks, grown, strict=True))
        joined = [grafted(x, branches.get(i), forks.get(i, ())) for i, x in enumerate(batch)]
        paths = sum(len(rollout.tree.leaves) for rollout in (*batch, *grown))
        lost = paths - sum(len(rollout.tree.leaves) for rollout in joined)
        return batch.with_rollouts(joined).with_metrics(diverged_branches=lost)

    @property
    def _predictor(self) -> Predictor:
        return Predictor(logistic=True, learning_rate=self.predictor_rate)

    def _chances(self, state: Any, features: Any) -> list[float]:
        (chances,) = self._predictor.predict(state, _of_unit_length(features))
        return np.clip(chances, _LEAST_CHANCE, 1 - _LEAST_CHANCE).tolist()


def _outcomes_below(tree: Tree) -> dict[int, list[bool]]:
    """For the root and each inner turn, whether each leaf below it is a success."""
    outcomes: dict[int, list[bool]] = {}
    for leaf in tree.leaves:
        for node in tree.paths[leaf][:-1]:
            outcomes.setdefault(node, []).append(bool(tree.reward[leaf] > 0))
    return outcomes


def _of_unit_length(features: Any) -> np.ndarray:
    """So that one learning rate suits models of any width."""
    return np.asarray(features) / (np.linalg.norm(features, axis=1, keepdims=True) + 1e-6)
