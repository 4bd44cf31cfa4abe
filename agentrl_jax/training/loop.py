"""The loop that all training shares: steps, evaluations, records and checkpoints."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.progress import activity, progress
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.state import TrainState
from agentrl_jax.parallel import hardware, hosts, preemption
from agentrl_jax.parallel.preemption import Preempted
from agentrl_jax.runs.folder import WriteFailure
from agentrl_jax.runs.scores import EVAL_SET, best_steps, scores_by_step
from agentrl_jax.training import checkpoints, divergence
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


class Evaluator(Protocol):
    def __call__(self, state: TrainState) -> tuple[Record, list[Record]]:
        """Returns the scores, and a record of each episode if it plays any."""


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

        Whatever ends it early, the last whole step is saved first, unless training has diverged.

        Raises:
          Preempted, KeyboardInterrupt: after SIGTERM or Ctrl-C on any host.
          Halt: if a tool, scorer or world raised it, or if training has diverged.
        """
        if saved := self._folder.saved_steps():
            checkpoints.check_fits(self._folder, saved[-1], self._trainer.learner.abstract_state())
        with preemption.accepting_requests():
            with self._writer:
                self._start()
                with preemption.requesting_on_ctrl_c(), self._saving_on_a_stop():
                    with self._progress_lines(label) as advance:
                        self._train(advance)
                    self._writer.checkpoints.wait()
                    _stop_if_requested()
            _stop_if_requested()  # Only now is the first host's last record there for all to read.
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
        self._stuck_steps = 0

        # Only the first host has rewound the metrics.
        records = self._folder.read_metrics() if hosts.is_first() else []
        sampled = sum(record.get("sampled_tokens", 0) for record in records)
        scores = scores_by_step(records, self._options.keep_best) if self._options.keep_best else {}
        kept = {step: scores[step] for step in self._folder.saved_steps() if step in scores}
        shared = hosts.exchange((sampled, kept, self._writer.eval_set))[0]
        self._sampled, self._scores, self._eval_set = shared
        self._keep_the_best()

    def _train(self, advance: Callable[[Record], None]) -> None:
        options = self._options
        if self._progress.due and self._evaluator:
            self._evaluate_late()
        profiled = min(self._progress.step + 3, options.steps) if options.profile else None
        while not self._is_done():
            step = self._progress.step + 1
            of_all = "" if self._token_budget else f" of {options.steps}"
            with activity(f"step {step}{of_all}"):
                record = self._step(step, profile=step == profiled)
            self._stuck_steps = self._stuck_steps + 1 if divergence.is_stuck(record) else 0
            if self._stuck_steps == divergence.MOST_STUCK_STEPS:
                raise FloatingPointError(f"No update of {self._stuck_steps} steps was finite.")
            saves = self._writer.checkpoints
            saves.check()
            is_due = step % options.save_every == 0 and not self._stuck_steps
            if is_due or self._is_done() or step in saves.best:
                self._save()
            advance(record)
            self._writer.track(record)
            _stop_if_requested()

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
            summary, predictions = self._evaluator(self._state)
        if predictions and hosts.is_first():
            with self._folder.writing():
                self._folder.add_predictions(step, predictions)
        self._progress = self._trainer.observe(self._progress, summary)._replace(due=False)
        scores = {f"eval_{name}": value for name, value in summary.items()}
        if self._eval_set:
            scores[EVAL_SET] = self._eval_set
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
        self._writer.checkpoints.best = set(best_steps(self._scores).values())

    def _is_done(self) -> bool:
        is_spent = self._token_budget is not None and self._sampled >= self._token_budget
        return is_spent or self._progress.step >= self._options.steps

    def _save(self) -> None:
        with activity("saving a checkpoint"):
            self._writer.checkpoints.save(self._state, self._progress)
        self._saved = self._progress

    @contextlib.contextmanager
    def _saving_on_a_stop(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError as error:  # These weights must not push out a good checkpoint.
            self._writer.checkpoints.wait()
            step = self._progress.step - self._stuck_steps
            raise divergence.diverged(step, self._folder.saved_steps()) from error
        except BaseException as stop:
            if _allows_saving(stop):
                self._save_what_is_whole()
                _add_to_message(stop, f"The run resumes after step {self._saved.step}.")
            raise

    def _save_what_is_whole(self) -> None:
        """A fault between two updates of a step leaves no state of a whole step."""
        is_consumed = any(array.is_deleted() for array in jax.tree.leaves(self._state))
        if self._progress.step != self._saved.step and not is_consumed:
            self._save()
        self._writer.checkpoints.wait()

    def _progress_lines(self, label: str) -> contextlib.AbstractContextManager:
        if self._token_budget:
            return progress("tokens", self._token_budget, self._sampled, by="sampled_tokens")
        return progress(label, self._options.steps, self._progress.step)


def _stop_if_requested() -> None:
    """All hosts call it, and all stop if one was told to."""
    for stop in hosts.exchange(preemption.requested()):
        if stop:
            raise stop


def _allows_saving(stop: BaseException) -> bool:
    if isinstance(stop, WriteFailure):
        return False
    if isinstance(stop, Preempted | UsageError):  # These reach all hosts, which save together.
        return True
    is_second_ctrl_c = isinstance(stop, KeyboardInterrupt) and preemption.requested()
    return jax.process_count() == 1 and not is_second_ctrl_c


def _add_to_message(stop: BaseException, sentence: str) -> None:
    if isinstance(stop, Preempted | UsageError | KeyboardInterrupt):
        stop.args = (f"{stop} {sentence}".strip(),)
    else:
        stop.add_note(sentence)
