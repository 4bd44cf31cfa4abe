"""Grows a batch of trees for training."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import build, names_of, refuse_unknown
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, refuse_side_effects
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.rollout import arguments
from agentrl_jax.rollout.batch import Batch
from agentrl_jax.rollout.engine import Engine, EngineOptions
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.metrics import rollout_metrics
from agentrl_jax.rollout.sampling import Sampling


class Sampler:
    """Grows one tree of episodes per task."""

    def __init__(
        self,
        model: Model,
        env: Environment | Rules,
        growth: Growth,
        *,
        limits: Mapping[str, Any] | Limits | None = None,
        sampling: Mapping[str, Any] | Sampling | None = None,
        **options: Any,
    ):
        arguments.check_model(model)
        refuse_unknown(options, {*names_of(EngineOptions), "chat_template_args"}, "Sampler")
        self.model = model
        self.program = arguments.as_program(
            model, env, limits, options.get("chat_template_args"), growth.defaults
        )
        self.growth = growth.sized(self.program.depth)
        self.sampling = arguments.as_group(Sampling, sampling, "sampling", growth.defaults)
        self.options = build(EngineOptions, options)
        if self.sampling.temperature == 0:
            raise UsageError("`temperature=0` makes all paths equal. Training needs more than 0.")
        if self.growth.rounds and isinstance(env, Environment):
            refuse_side_effects(env)
        self._engine: Engine | None = None
        self._trees = 0
        self._other_bytes = 0

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self.reserve(1)
        assert self._engine is not None
        return self._engine

    def fits(self, task: Task) -> bool:
        return self.program.fits(task)

    def reserve(self, trees: int, other_bytes: int = 0) -> None:
        model = self.model
        self._trees = trees
        self._other_bytes = other_bytes
        self._engine = Engine(
            model.config,
            model.dtype,
            model.replicas,
            self.program,
            self.growth,
            self.sampling,
            self.options,
            trees,
            other_bytes,
        )

    def grow(
        self,
        weights: Params,
        tasks: Sequence[Task],
        key: Any,
        *,
        version: int = 0,
        max_turns: int | None = None,
        cut_after: int | None = None,
    ) -> Batch:
        tasks = arguments.as_task_list(tasks)
        key = arguments.as_raw_key(key)
        arguments.check_weights(weights, self.model.config)
        if len(tasks) > self._trees:
            self.reserve(len(tasks), self._other_bytes)
        program = self.program
        if max_turns or cut_after:
            program = program.capped(max_turns=max_turns, cut_after=cut_after)
        fitting = [task for task in tasks if self.fits(task)]
        weights = self.model.replicas.share(weights)
        grown, counts = self.engine.grow(weights, fitting, key, training=True, rules=program)
        counts["overlong_prompts"] += len(tasks) - len(fitting)
        decode = functools.partial(self.model.chat.tokenizer.decode, special=True)
        rollouts = tuple(
            dataclasses.replace(rollout, tree=rollout.tree.keep(rollout.scores), decode=decode)
            for rollout in grown
        )
        return Batch(
            rollouts=rollouts,
            metrics=rollout_metrics(rollouts, counts),
            counts=counts,
            temperature=self.sampling.temperature,
            response_limit=self.program.longest_response,
            capacity=len(tasks),
        )
