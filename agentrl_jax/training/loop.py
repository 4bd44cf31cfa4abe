"""The loop that all training shares: steps, evaluations, records and checkpoints."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax

from agentrl_jax.base.errors import Halt
from agentrl_jax.base.progress import activity, progress
from agentrl_jax.evaluation.evaluator import Evaluator
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.state import TrainState
from agentrl_jax.parallel import hardware, hosts, preemption
from agentrl_jax.parallel.preemption import Preempted
from agentrl_jax.runs.folder import scores_by_step
from agentrl_jax.training import checkpoints
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.options import RunOptions
from agentrl_jax.training.profiling import traced
from agentrl_jax.training.writer import RunWriter

_log = logging.getLogger(__name__)
Record = dict[str, Any]


class StepResult(NamedTuple):
    """The state and progress after a step, and what to record of it."""

    state: TrainState
    progress: Progress
    metrics: Record
    trees: list[dict[str, Any]]


class Trainer(Protocol):
    @property
    def learner(self) -> Learner: ...

    def step(self, state: TrainState, progress: Progress) -> StepResult:
        """Runs the step after `progress`. Unless it is `Preempted`, it consumes `state`."""

    def observe(self, progress: Progress, scores: Mapping[str, Any]) -> Progress:
        """Takes in an evaluation."""


class Loop:
    """Trains from the run's latest checkpoint, or else from the model.

    With a `token_budget`, the step that brings the run's sampled tokens to it is the last.
    """

    def __init__(
        self,
        trainer: Trainer,
        writer: RunWriter,
        options: RunOptions,
        evaluator: Evaluator | None = None,
        token_budget: int | None = None,
    ):
        self._trainer, self._writer, self._options = trainer, writer, options
        self._evaluator, self._token_budget = evaluator, token_budget
        self._folder = writer.folder

    def run(self, label: str) -> Record:
        """Returns the last step's metrics. `label` begins the lines of progress.

        Raises:
          Preempted: after a request to any host, once the last whole step is saved.
          Halt: likewise, if a tool, scorer or world raised it.
        """
        if saved := self._folder.saved_steps():
            checkpoints.check_fits(self._folder, saved[-1], self._trainer.learner.abstract_state())
        # In this order, a request to stop cannot cut short the wait for the last save.
        with preemption.accepting_requests(), self._writer:
            self._start()
            try:
                with self._progress_lines(label) as advance:
                    self._train(advance)
            except (Preempted, Halt) as stop:
                self._save_what_is_whole()
                message = f"{stop} The run resumes after step {self._saved.step}."
                raise type(stop)(message.strip()) from stop.__cause__
        hosts.exchange(None)  # Only now is the first host's last record there for all to read.
        last = {"step": self._saved.step, "run_dir": str(self._folder.path)}
        return last | self._writer.data_report | next(iter(self._folder.read_metrics()[-1:]), {})

    def _start(self) -> None:
        learner = self._trainer.learner
        if self._folder.saved_steps():
            self._state, self._progress = self._writer.resume(learner.abstract_state())
        else:
            self._state, self._progress = learner.init(self._options.seed), Progress()
            self._writer.begin(self._state)
        self._saved = self._progress

        # Only the first host has rewound the metrics.
        records = self._folder.read_metrics() if hosts.is_first() else []
        sampled = sum(record.get("sampled_tokens", 0) for record in records)
        scores = scores_by_step(records, self._options.keep_best) if self._options.keep_best else {}
        kept = {step: scores[step] for step in self._folder.saved_steps() if step in scores}
        self._sampled, self._scores = hosts.exchange((sampled, kept))[0]
        self._keep_the_best()

    def _train(self, advance: Callable[[Record], None]) -> None:
        options = self._options
        if self._progress.due and self._evaluator:
            self._evaluate_late()
        profiled = min(self._progress.step + 3, options.steps) if options.profile else None
        while not self._is_done():
            step = self._progress.step + 1
            with activity(f"step {step} of {options.steps}"):
                record = self._step(step, profile=step == profiled)
            saves = self._writer.checkpoints
            saves.check()
            if self._is_done() or step % options.save_every == 0 or step == saves.best:
                self._save()
            advance(record)
            self._writer.track(record)
            if any(hosts.exchange(preemption.requested())):
                raise Preempted

    def _step(self, step: int, *, profile: bool) -> Record:
        """Trains, evaluates if that is due, and logs."""
        with traced(self._folder) if profile else contextlib.nullcontext():
            began, compiled = time.perf_counter(), hardware.compilations()
            result = self._trainer.step(self._state, self._progress)
            record = {"step": step, **result.metrics, "step_s": time.perf_counter() - began}
        is_due = self._evaluator is not None and step % self._options.eval_every == 0
        self._state, self._progress = result.state, result.progress._replace(due=is_due)
        self._sampled += record.get("sampled_tokens", 0)
        try:
            if is_due:
                record |= self._evaluate()
        finally:  # The step is done all the same.
            record["compiles"] = hardware.compilations() - compiled
            self._writer.log(record, result.trees)
        return record

    def _evaluate(self) -> Record:
        """Scores the last step."""
        assert self._evaluator
        step, keep_best = self._progress.step, self._options.keep_best
        with activity("evaluating"):
            summary, predictions = self._evaluator(self._state.policy)
        if hosts.is_first():
            with self._folder.writing():
                self._folder.add_predictions(step, predictions)
        self._progress = self._trainer.observe(self._progress, summary)._replace(due=False)
        scores = {f"eval_{name}": value for name, value in summary.items()}
        if keep_best:
            found = scores_by_step([{"step": step, **scores}], keep_best)
            if not found:
                _log.warning("`keep_best=%s`: this evaluation has no such score.", keep_best)
            self._scores |= found
            self._keep_the_best()
        return scores

    def _evaluate_late(self) -> None:
        """Makes up for an evaluation that was cut short."""
        scores = self._evaluate()
        if hosts.is_first():
            with self._folder.writing():
                self._folder.amend(self._progress.step, scores)
        self._saved = self._progress

    def _keep_the_best(self) -> None:
        best = max(self._scores, key=self._scores.__getitem__, default=None)
        self._writer.checkpoints.best = best

    def _is_done(self) -> bool:
        is_spent = self._token_budget is not None and self._sampled >= self._token_budget
        return is_spent or self._progress.step >= self._options.steps

    def _save(self) -> None:
        with activity("saving a checkpoint"):
            self._writer.checkpoints.save(self._state, self._progress)
        self._saved = self._progress

    def _save_what_is_whole(self) -> None:
        """A fault between two updates of a step leaves no state of a whole step."""
        is_consumed = any(array.is_deleted() for array in jax.tree.leaves(self._state))
        if self._progress.step != self._saved.step and not is_consumed:
            self._save()

    def _progress_lines(self, label: str) -> contextlib.AbstractContextManager:
        if self._token_budget:
            return progress("tokens", self._token_budget, self._sampled, by="sampled_tokens")
        return progress(label, self._options.steps, self._progress.step)
