"""One step of reinforcement learning: grow trees, apply the stages, give credit, update."""

import collections
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.base.errors import Halt, UsageError
from agentrl_jax.base.options import warn_of_setting
from agentrl_jax.base.progress import activity
from agentrl_jax.data.stream import draw
from agentrl_jax.data.tasks import Task
from agentrl_jax.learner import metrics as update_metrics
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.metrics import Metrics
from agentrl_jax.learner.state import TrainState
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.methods.method import Method
from agentrl_jax.methods.stages.stage import Context, Frozen, Grow, Update, applied, as_saved
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.rollout.carrying import CarryingSampler
from agentrl_jax.rollout.engine import step_key
from agentrl_jax.rollout.failures import halt_if_most_failed
from agentrl_jax.rollout.metrics import rollout_metrics, staleness
from agentrl_jax.rollout.policies import Weights
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.runs.store import Store
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.loop import StepResult
from agentrl_jax.training.options import TrainOptions

_MOST_PASSED_OVER = 10_000  # Tasks in a row.


@dataclasses.dataclass(frozen=True)
class Reinforce:
    """A `loop.Trainer`.

    Attributes:
      tasks: the task at each position of an endless stream.
      optimizer_args: for a step, what its updates tell the optimiser. They are recorded too.
      frozen, store: for the stages' `Context`.
    """

    method: Method
    sampler: Sampler
    learner: Learner
    tasks: Callable[[int], Task]
    options: TrainOptions
    optimizer_args: Callable[[int], dict[str, Any]]
    seed: int = 0
    frozen: Mapping[str, Frozen] = dataclasses.field(default_factory=dict)
    store: Store | None = None

    def step(self, state: TrainState, progress: Progress) -> StepResult:
        step, stages = progress.step + 1, self.method.stages
        states = self._stage_states(progress)

        def accepts(task: Task) -> bool:
            return all(stage.accepts(task, states[stage.name], context) for stage in stages)

        waves = _Waves(self, state.policies, progress, accepts)
        context = self._context(step, state, waves)

        grow: Grow = waves.grow
        update: Update = functools.partial(self._update, step)
        for stage in stages:
            grow = stage.around_growing(grow, states[stage.name], context)
            update = stage.around_updates(update, context)

        began = time.perf_counter()
        batch = grow()
        grown = time.perf_counter()
        for stage in stages:
            batch, states[stage.name] = applied(stage, batch, states[stage.name], context)
        batch = give_credit(batch, self.method.credit)
        state, updated = update(state, batch)

        metrics = batch.metrics | waves.metrics(kept=len(batch)) | updated
        metrics |= _speeds(metrics, grown - began, time.perf_counter() - grown)
        trees = [rollout.described() for rollout in batch.rollouts[: self.options.log_trees]]
        progress = Progress(step, waves.position, states, carried=waves.carried)
        return StepResult(state, progress, metrics, trees)

    def observe(self, progress: Progress, scores: Mapping[str, Any]) -> Progress:
        states = self._stage_states(progress)
        for stage in self.method.stages:
            states[stage.name] = as_saved(stage, stage.observe(states[stage.name], scores))
        return progress._replace(stages=states)

    def _update(self, step: int, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        learner, optimizer_args = self.learner, self.optimizer_args(step)
        parts = learner.pack(batch, trees=self.options.mini_batch_prompts)
        # The first update is of the weights that sampled, so its own pass will do.
        parts[1:] = [learner.score(state.policy, part, "old") for part in parts[1:]]
        records = []
        for i, part in enumerate(parts):
            with activity(f"update {i + 1} of {len(parts)}"):
                state, record = learner.update(state, part, on_policy=i == 0, **optimizer_args)
            records.append(record)
        return state, optimizer_args | update_metrics.combined(parts, records)

    def _context(self, step: int, state: TrainState, waves: "_Waves") -> Context:
        return Context(
            step=step,
            rng=np.random.default_rng([self.seed, step]),
            train_state=state,
            scorer=self.learner.scorer,
            rules=self.sampler.program,  # type: ignore[arg-type]
            frozen=self.frozen,
            store=self.store,
            grown=waves.rollouts,
            draw=waves.draw,
            grow=waves.grow,
        )

    def _stage_states(self, progress: Progress) -> dict[str, Any]:
        return {
            stage.name: progress.stages.get(stage.name, stage.init())
            for stage in self.method.stages
        }


class _Waves:
    """All growing within one step. Each wave of it has random numbers of its own.

    Attributes:
      position: in the stream, after the tasks drawn so far.
      carried: the trees that are still growing.
      rollouts: all that have been grown. The list grows with them.
    """

    def __init__(
        self,
        trainer: Reinforce,
        weights: Weights,
        progress: Progress,
        accepts: Callable[[Task], bool],
    ):
        self._trainer, self._weights, self._version = trainer, weights, progress.step
        self.position = progress.position
        self.carried = progress.carried
        self._accepts = accepts
        self._waves = 0
        self.rollouts: list[Rollout] = []
        self._counts = collections.Counter[str]()

    def draw(self) -> list[Task]:
        if self._trainer.options.max_staleness:
            warn_of_setting("`max_staleness` carries over no tree whose task a stage has drawn.")
        return list(self._draw(self._trainer.options.prompts_per_step).values())

    def grow(self, tasks: Sequence[Task] | None = None, **limits: Any) -> Batch:
        if tasks is not None:
            return self._wave(tasks, limits)
        if "starts" in limits:
            raise UsageError("`starts` needs the tasks that they are for. See context.draw().")
        size = self._trainer.options.prompts_per_step
        if isinstance(self._trainer.sampler, CarryingSampler):
            batch = self._carrying_wave(self._trainer.sampler, size, limits)
        else:
            batch = self._wave(list(self._draw(size).values()), limits)
        # Only a reset shows whether a world's first observation makes the prompt too long.
        while len(batch) < size:
            more = self._wave(list(self._draw(size - len(batch)).values()), limits)
            batch = batch.with_rollouts([*batch, *more])
        return batch

    def metrics(self, kept: int) -> dict[str, Any]:
        """Of all that was grown, of which `kept` trees were trained on."""
        metrics = rollout_metrics(self.rollouts, self._counts)
        metrics["dropped_trees"] = len(self.rollouts) - kept
        if self.carried:
            metrics["staleness"] = staleness(self.rollouts, self._version)
            metrics["restarted_trees"] = self._counts["restarted_trees"]
        return metrics

    def _wave(self, tasks: Sequence[Task], limits: Mapping[str, Any]) -> Batch:
        sampler = self._trainer.sampler
        batch = sampler.grow(self._weights, tasks, self._key(), version=self._version, **limits)
        return self._counted(batch)

    def _carrying_wave(
        self, sampler: CarryingSampler, size: int, limits: Mapping[str, int]
    ) -> Batch:
        batch, self.carried = sampler.grow_on(
            self._weights,
            self.carried,
            self._draw,
            self._key(),
            trees=size,
            version=self._version,
            **limits,
        )
        return self._counted(batch)

    def _key(self) -> np.ndarray:
        return step_key(self._trainer.seed, self._version + 1 + (self._waves << 32))

    def _counted(self, batch: Batch) -> Batch:
        self._waves += 1
        self.rollouts += batch.rollouts
        self._counts.update(batch.counts)
        halt_if_most_failed(self.rollouts)
        return batch

    def _draw(self, size: int) -> dict[int, Task]:
        """The stream's next tasks that the stages accept and whose prompts fit, by position."""
        sampler = self._trainer.sampler

        def if_it_fits(_: int) -> tuple[int, Task] | None:
            position, task = self._next_accepted()
            return (position, task) if sampler.fits(task) else None

        hint = f"Prompts may have {sampler.program.longest_prompt} tokens; see `max_prompt_tokens`."
        tasks, tried = draw(if_it_fits, 0, size, hint)
        self._counts["overlong_prompts"] += tried - size
        return dict(tasks)

    def _next_accepted(self) -> tuple[int, Task]:
        for position in range(self.position, self.position + _MOST_PASSED_OVER):
            task = self._trainer.tasks(position)
            if self._accepts(task):
                self.position = position + 1
                return position, task
        raise Halt(
            f"The stages passed over {_MOST_PASSED_OVER} tasks in a row. "
            "With `retire_at`, that means that the tasks are solved."
        )


def _speeds(metrics: Mapping[str, Any], rollout_s: float, update_s: float) -> dict[str, float]:
    return {
        "rollout_s": rollout_s,
        "update_s": update_s,
        "sampled_tokens_per_s": metrics["sampled_tokens"] / rollout_s,
        "packed_tokens_per_s": metrics["packed_tokens"] / update_s,
    }
