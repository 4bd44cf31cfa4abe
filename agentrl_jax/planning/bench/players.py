"""One player for each kind of workload. It plays a step, and returns that step's figures."""

import abc
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from agentrl_jax.agents.program import Program
from agentrl_jax.base.options import Values, build
from agentrl_jax.data.tasks import Task
from agentrl_jax.learner.learner import Learner, LearnerOptions
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.methods.presets import preset
from agentrl_jax.methods.stages.stage import Stage
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import hosts
from agentrl_jax.planning.bench import flops, slow_tools
from agentrl_jax.planning.bench.host_only import HostOnly
from agentrl_jax.planning.bench.models import model_to_time
from agentrl_jax.planning.bench.options import BenchOptions
from agentrl_jax.planning.bench.sft_task import SftTask
from agentrl_jax.planning.bench.tree_sizes import TreeSizes
from agentrl_jax.planning.bench.workloads import (
    PaperWorkload,
    SampledWorkload,
    SlowToolsWorkload,
    Workload,
)
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.options import TrainOptions
from agentrl_jax.training.reinforce import Reinforce

_FROM_THE_STEP = (
    *("rollout_s", "update_s", "sampled_tokens", "prefilled_tokens", "packed_tokens"),
    *("tokens_saved", "merged_samples", "merged_tokens", "packing_overhead"),
    *("skipped_trees", "slot_use", "logprob_gap"),
)
_OF_SAMPLED_TREES = ("sampled_per_path", "tokens_per_path", "calls_per_path")


def make_player(values: Values) -> "Player | HostOnly":
    options = build(BenchOptions, values)
    workload = options.sized_workload()
    if options.host_only:
        assert isinstance(workload, Workload)
        return HostOnly(workload, values)
    return _PLAYERS[type(workload)](workload, values)


class Player(abc.ABC):
    """Holds the trainer that `train` would use, and its state. It trains on every tree."""

    def __init__(
        self,
        workload: Workload | SampledWorkload,
        values: Values,
        model: Model,
        program: Program,
        tasks: Callable[[int], Task],
        stages: Sequence[Stage] = (),
    ):
        self.model = model
        self.device = f"{math.prod(model.replicas.shape.values())} x {jax.devices()[0].device_kind}"
        trees = workload.prompts_per_step
        method = preset(workload.method, **workload.overrides)
        objective = dataclasses.replace(method.objective, needs_advantage=False)
        method = dataclasses.replace(method, objective=objective, stages=(*method.stages, *stages))
        engine = dataclasses.asdict(build(EngineOptions, values))
        sampler = Sampler(model, program, method.growth, **engine)
        sampler.reserve(trees)
        optimizer = build(OptimizerOptions, values).over(values["steps"])
        memory = dataclasses.asdict(build(LearnerOptions, values))
        self._trainer = Reinforce(
            method=method,
            sampler=sampler,
            learner=Learner(model, objective, optimizer.build(), **memory),
            tasks=tasks,
            options=TrainOptions(
                prompts_per_step=trees, mini_batch_prompts=workload.trees_per_update, log_trees=0
            ),
            optimizer_args=optimizer.at_step,
        )
        self._state = self._trainer.learner.init()
        self._progress = Progress()

    @abc.abstractmethod
    def play(self) -> dict[str, float]:
        """The figures of the next step."""

    def _train(self, *more_metrics: str) -> dict[str, float]:
        """Takes a step, and returns its time with some of its metrics."""
        began = time.perf_counter()
        result = self._trainer.step(self._state, self._progress)
        seconds = time.perf_counter() - began
        self._state, self._progress = result.state, result.progress
        kept = {name: result.metrics[name] for name in (*_FROM_THE_STEP, *more_metrics)}
        return {"step_s": seconds, **kept}


class _Fixed(Player):
    """Trains on paths of fixed lengths."""

    def __init__(self, workload: Workload, values: Values):
        model = model_to_time(values)
        self._rules = workload.rules(model.config.vocab_size)
        super().__init__(workload, values, model, self._rules, self._rules.task)

    def play(self) -> dict[str, float]:
        record = self._train()
        by_host = hosts.exchange(self._rules.take_counts())
        one_pass = flops.forward_flops(
            self.model.config,
            tokens=sum(tokens for tokens, _ in by_host),
            sampled=int(record["sampled_tokens"]),
            attended=sum(attended for _, attended in by_host),
        )
        return record | {"tflop": _step_tflop(one_pass)}


class _SlowTools(_Fixed):
    """Grows paths of fixed lengths while their tools wait, and trains on none."""

    def __init__(self, workload: Workload, values: Values):
        super().__init__(workload, values)
        self._scale = values["latency_scale"]
        self._carrying = None
        if staleness := values["max_staleness"]:
            self._carrying = slow_tools.Carrying(self._trainer.sampler, self._rules, staleness)

    def play(self) -> dict[str, float]:
        step = self._progress.step + 1
        self._progress = Progress(step)
        engine, trees = self._trainer.sampler.engine, self._trainer.options.prompts_per_step
        weights = self._state.policy
        record = slow_tools.measure(engine, self._rules, weights, trees, step, self._scale)
        if self._carrying:
            record |= self._carrying.measure(weights, trees, step)
        return record


class _Sampled(Player):
    """Trains a warm start on the task that it has learnt."""

    def __init__(self, workload: SampledWorkload, values: Values):
        task = SftTask(values["model"])
        model = model_to_time(values)
        rules = task.rules(model.chat, model.config.context)
        super().__init__(workload, values, model, rules, task.tasks.at, [TreeSizes(model.config)])

    def play(self) -> dict[str, float]:
        record = self._train(*_OF_SAMPLED_TREES, "forward_flops")
        one_pass = record.pop("forward_flops")
        return record | {"tflop": _step_tflop(one_pass)}


_PLAYERS: dict[type, Callable[[Any, Values], Player]] = {
    Workload: _Fixed,
    PaperWorkload: _Fixed,
    SlowToolsWorkload: _SlowTools,
    SampledWorkload: _Sampled,
}


def _step_tflop(one_pass: float) -> float:
    """A rollout needs one pass, and an update three."""
    return 4 * one_pass / 1e12
