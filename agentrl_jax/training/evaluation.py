"""Scoring a policy on tasks, with one path each."""

import collections
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.reward import Score
from agentrl_jax.envs.rules import Rules
from agentrl_jax.errors import UsageError
from agentrl_jax.methods.method import Growth
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.replicas import Replicas
from agentrl_jax.rollout.engine import Engine, EngineOptions, step_key
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training.metrics import mean_scores, rollout_metrics

_log = logging.getLogger(__name__)


class Evaluator:
    """A prompt over the limit counts as wrong. A task whose scorer fails is left out of `n`."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        replicas: Replicas,
        rules: Rules,
        tasks: Sequence[Task],
        sampling: Sampling,
        options: EngineOptions,
    ):
        fits = [rules.fits(task) for task in tasks]
        self.tasks = [task for task, fit in zip(tasks, fits, strict=True) if fit]
        self._overlong = [task for task, fit in zip(tasks, fits, strict=True) if not fit]
        problem = f"are longer than {rules.longest_prompt} tokens (see --max_prompt_tokens)"
        if not self.tasks:
            raise UsageError(f"All evaluation prompts {problem}.")
        if self._overlong:
            _log.warning(
                "%d evaluation prompts %s and count as wrong.", len(self._overlong), problem
            )
        self._engine = Engine(
            config, dtype, replicas, rules, Growth(), sampling, options, len(self.tasks)
        )

    def __call__(
        self, params: Params, seed: int = 0, on_task: Callable[[], None] = lambda: None
    ) -> dict[str, Any]:
        rollouts, counts = self._engine.grow(
            params, self.tasks, step_key(seed, 0), training=False, on_tree=on_task
        )
        by_source = collections.defaultdict[str, list[Score]](list)
        for rollout in rollouts:
            by_source[rollout.task.source] += rollout.scores.values()
        for task in self._overlong:
            by_source[task.source].append(Score(math.nan))
        overall = _summary([score for scores in by_source.values() for score in scores])
        details = rollout_metrics(rollouts, counts)
        return {
            **overall,
            **{
                name: x
                for name, x in details.items()
                if name not in (*overall, "equal_reward_trees")
            },
            "overlong_prompts": len(self._overlong),
            "by_source": {source: _summary(by_source[source]) for source in sorted(by_source)},
        }


def _summary(scores: Sequence[Score]) -> dict[str, Any]:
    return {"n": len(scores), **mean_scores(scores)}
