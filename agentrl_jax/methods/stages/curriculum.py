"""Stages about which tasks a run trains on, and how the parts of a mix are doing."""

import collections
import dataclasses
import hashlib
import json
import math
import statistics
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.mix import Mix
from agentrl_jax.methods.stages.stage import Context, Stage
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.rollout.metrics import rollout_metrics

_MEMORY = 0.5  # The weight of the earlier success, beside that of the latest step.
_LEAST_CHANCE = 0.1  # So that a task which is not retired is looked at again.
_CHANCES = {
    "uniform": lambda success: 1.0,
    "hard": lambda success: 1 - success,
    "frontier": lambda success: 4 * success * (1 - success),
}
_OF_A_PART = ("reward", "em", "calls_per_path", "response_tokens", "failed_episodes")


@dataclasses.dataclass(frozen=True)
class CurriculumOptions(Options):
    curriculum: str = option(
        "uniform",
        "Which tasks are drawn more often: hard ones, those at the frontier, which are solved half "
        "of the time, or none.",
        choices=list(_CHANCES),
    )
    retire_at: float | None = option(
        None,
        "Never draw a task again once this share of its recent episodes is solved.",
        low=1e-6,
        high=1,
    )
    solved_reward: float = option(1.0, "An episode with at least this reward counts as solved.")
    curriculum_by: str = option(
        "task",
        "What the curriculum remembers success for. Use source if tasks are generated, and so "
        "never come again.",
        choices=["task", "source"],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("solved_reward", "curriculum_by"):
            if not self.is_on and getattr(self, name) != getattr(CurriculumOptions, name):
                raise UsageError(f"`{name}` needs a `curriculum` or `retire_at`.")

    @property
    def is_on(self) -> bool:
        return self.curriculum != "uniform" or self.retire_at is not None


@dataclasses.dataclass(frozen=True)
class Curriculum(Stage):
    """Passes over tasks of the stream at random, by how often they were solved of late.

    Its state is that share, for each task or source that has been played. Others are always drawn.
    """

    options: CurriculumOptions

    def init(self) -> dict[str, float]:
        return {}

    def accepts(self, task: Task, state: dict[str, float], context: Context) -> bool:
        success = state.get(self._key(task))
        if success is None:
            return True
        if self._is_retired(success):
            return False
        chance = _CHANCES[self.options.curriculum](success)
        return bool(context.rng.random() < max(chance, _LEAST_CHANCE))

    def apply(self, batch: Batch, state: dict[str, float], context: Context) -> tuple[Batch, Any]:
        solved = collections.defaultdict(list)
        for rollout in context.grown:
            for score in rollout.scores.values():
                if not math.isnan(score.reward):  # A path that was cut has none.
                    is_solved = score.reward >= self.options.solved_reward
                    solved[self._key(rollout.task)].append(is_solved)
        state = dict(state)
        for key, outcomes in solved.items():
            latest = statistics.fmean(outcomes)
            state[key] = _MEMORY * state.get(key, latest) + (1 - _MEMORY) * latest
        retired = sum(map(self._is_retired, state.values()))
        return batch.with_metrics(known_tasks=len(state), retired_tasks=retired), state

    def _is_retired(self, success: float) -> bool:
        return self.options.retire_at is not None and success >= self.options.retire_at

    def _key(self, task: Task) -> str:
        if self.options.curriculum_by == "source":
            return task.source
        content = json.dumps([task.question, task.history, dict(task.columns)], default=str)
        return hashlib.sha256(content.encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class MixMetrics(Stage):
    """Adds the main metrics of each part, over all the trees that were grown for it."""

    mix: Mix

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        by_part: dict[str, list[Rollout]] = {name: [] for name in self.mix.parts}
        for rollout in context.grown:
            name, _ = self.mix.part_of(rollout.task)
            by_part[name].append(rollout)
        metrics = {}
        for name, rollouts in by_part.items():
            own = rollout_metrics(rollouts, collections.Counter())
            metrics[f"env_{name}_trees"] = len(rollouts)
            metrics |= {f"env_{name}_{metric}": own[metric] for metric in _OF_A_PART}
        return batch.with_metrics(**metrics), state
