"""The loop that all training shares: steps, records, checkpoints and resuming."""

import contextlib
import dataclasses
import logging
import math
import re
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple, Protocol

from agentrl_jax.base.errors import Halt, UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.evaluation.evaluator import Evaluation
from agentrl_jax.learner.update import TrainState
from agentrl_jax.learner.updater import Updater
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel import hardware, hosts, preemption
from agentrl_jax.parallel.preemption import Preempted
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.runs.folder import RunFolder, scores_by_step
from agentrl_jax.training.checkpoints import Checkpoints, Progress, restore
from agentrl_jax.training.policy import Policy
from agentrl_jax.training.profiling import traced

_log = logging.getLogger(__name__)
_SCORE_NAME = r"(eval_)?(by_benchmark\.|by_source\..+\.)?(em|f1|reward(_.+)?)"


@dataclasses.dataclass(frozen=True)
class RunOptions(Options):
    run_dir: str | None = option(
        None, "A folder or gs:// path. If it holds a run, that run resumes."
    )
    steps: int = option(100, "In total, so raising it continues a finished run.", low=1)
    seed: int = option(0, "For the order of tasks, and for sampling.", low=0)
    save_every: int = option(50, "Steps between checkpoints. The last is always saved.", low=1)
    keep_checkpoints: int = option(2, "How many of the newest to keep.", low=1)
    eval_every: int = option(0, "Steps between greedy evaluations. 0: none.", low=0)
    keep_best: str | None = option(None, "Also keep the step with the best such score, as em.")
    profile: bool = option(False, "Write a JAX trace of this launch's third step, or its last.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_best and not self.eval_every:
            raise UsageError("--keep_best needs --eval_every=N.")
        if self.keep_best and not re.fullmatch(_SCORE_NAME, self.keep_best):
            raise UsageError(
                f"--keep_best={self.keep_best}: name a score, as em or by_benchmark.f1."
            )


class StepResult(NamedTuple):
    """The new state and place in the stream of tasks, and what to record."""

    state: TrainState
    position: int
    metrics: dict[str, Any]
    trees: list[dict[str, Any]]


class Trainer(Protocol):
    """`memory` is a method's state beside the weights. It is JSON, and is replaced, not changed."""

    updater: Updater
    memory: Mapping[str, Any]

    def observe(self, scores: Mapping[str, Any]) -> None:
        """Takes in an evaluation."""

    def step(self, state: TrainState, step: int, position: int) -> StepResult:
        """Runs the `step`-th step, from 1. Unless it is `Preempted`, it consumes `state`."""


def train(
    trainer: Trainer,
    policy: Policy,
    replicas: MeshReplicas,
    run: RunFolder,
    options: RunOptions,
    evaluate: Callable[[Params], Evaluation] | None = None,
    token_budget: int | None = None,
) -> Generator[dict[str, Any], None, None]:
    """Trains from the run's latest checkpoint, or from `policy`, and yields each step's metrics.

    With a `token_budget`, the step that brings the run's sampled tokens to it is the last.

    Raises:
      Preempted: after SIGTERM to any host, once the last whole step is saved.
      Halt: likewise, if a tool, scorer or world raised it.
    """
    # In this order, a SIGTERM cannot cut short the wait for the last save.
    with (
        preemption.listening(),
        Checkpoints(run, options.keep_checkpoints, trainer.updater.config) as checkpoints,
    ):
        state, progress = _start(trainer.updater, policy, replicas, run, checkpoints, options.seed)
        saved, profiled = progress, options.profile and min(progress.step + 3, options.steps)
        trainer.memory = progress.memory or {}
        unspent = token_budget - sampled_tokens(run, progress.step) if token_budget else math.inf
        best = _best_so_far(run, options.keep_best)
        checkpoints.best = max(best, key=best.__getitem__, default=None)

        def scores() -> dict[str, Any]:
            """Evaluates the last step."""
            nonlocal progress
            assert evaluate
            summary, predictions = evaluate(state.policy)
            if hosts.is_first():
                with run.writing():
                    run.add_predictions(progress.step, predictions)
            trainer.observe(found := {f"eval_{name}": value for name, value in summary.items()})
            progress = progress._replace(memory=trainer.memory, due=False)
            if options.keep_best:
                best.update(_scores([{"step": progress.step, **found}], options.keep_best))
                checkpoints.best = max(best, key=best.__getitem__, default=None)
            return found

        try:
            if progress.due and evaluate and (late := scores()) and hosts.is_first():
                with run.writing():
                    run.amend(progress.step, late)
            saved = progress
            for step in range(progress.step + 1, options.steps + 1):
                if unspent <= 0:
                    break
                with traced(run) if step == profiled else contextlib.nullcontext():
                    began, compiled = time.perf_counter(), hardware.compilations()
                    state, position, metrics, trees = trainer.step(state, step, progress.position)
                    due = bool(evaluate) and step % options.eval_every == 0
                    progress = Progress(step, position, trainer.memory, due)
                    record = {"step": step, **metrics, "step_s": time.perf_counter() - began}
                try:
                    record |= scores() if due else {}
                finally:  # The step is done all the same.
                    record["compiles"] = hardware.compilations() - compiled
                    _record(run, record, trees)
                checkpoints.check()
                unspent -= record.get("sampled_tokens", 0)
                is_last = step == options.steps or unspent <= 0
                if is_last or step % options.save_every == 0 or step == checkpoints.best:
                    checkpoints.save(state, saved := progress)
                yield record
                if any(hosts.exchange(preemption.requested())):
                    raise Preempted
        except (Preempted, Halt) as stop:
            if progress != saved:
                checkpoints.save(state, progress)
            resumes = f"The run resumes after step {progress.step}."
            raise type(stop)(f"{stop} {resumes}".strip()) from stop.__cause__


def sampled_tokens(run: RunFolder, step: int) -> int:
    """By the end of `step`. All hosts must call it, and only the first reads the metrics."""
    records = run.read_metrics() if hosts.is_first() else []
    return hosts.exchange(sum(r["sampled_tokens"] for r in records if r["step"] <= step))[0]


def _start(
    updater: Updater,
    policy: Policy,
    replicas: MeshReplicas,
    run: RunFolder,
    saves: Checkpoints,
    seed: int,
) -> tuple[TrainState, Progress]:
    if steps := run.saved_steps():
        _log.info("Resuming %s after step %d.", run.path, steps[-1])
        state, progress = restore(run, steps[-1], replicas.abstract(updater.state_shapes()))
    else:
        state, progress = updater.start(policy.read_params(), seed), Progress()
        if state.reference:
            saves.save_reference(state.reference)
    if hosts.is_first():
        with run.writing():
            if not steps:
                policy.describe(run.model)
            run.rewind(progress.step)
    return state, progress


def _best_so_far(run: RunFolder, name: str | None) -> dict[int, float]:
    """The scores of the saved steps. Only the first host has rewound the metrics."""
    scores = scores_by_step(run.read_metrics(), name) if name and hosts.is_first() else {}
    saved = run.saved_steps()
    return hosts.exchange({step: score for step, score in scores.items() if step in saved})[0]


def _scores(records: list[dict[str, Any]], name: str) -> dict[int, float]:
    if not (scores := scores_by_step(records, name)):
        _log.warning("--keep_best=%s: this evaluation has no such score.", name)
    return scores


def _record(run: RunFolder, record: dict[str, Any], trees: list[dict[str, Any]]) -> None:
    if hosts.is_first():
        with run.writing():
            if trees:
                run.add_trees(record["step"], trees)
            run.add_metrics(record)
