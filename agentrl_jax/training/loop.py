"""The loop that all training shares: steps, records, checkpoints and resuming."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from agentrl_jax import hardware
from agentrl_jax.models.decoder import Params
from agentrl_jax.options import Options, option
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.checkpoints import Checkpoints, Progress, restore
from agentrl_jax.training.policy import Policy
from agentrl_jax.training.update import TrainState
from agentrl_jax.training.updater import Updater

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RunOptions(Options):
    run_dir: str | None = option(None, "The run's folder. If it holds a run, that run resumes.")
    steps: int = option(100, "In total, so raising it continues a finished run.", low=1)
    seed: int = option(0, "For the order of tasks, and for sampling.", low=0)
    save_every: int = option(50, "Steps between checkpoints. The last is always saved.", low=1)
    keep_checkpoints: int = option(2, "How many of the newest to keep.", low=1)
    eval_every: int = option(0, "Steps between greedy evaluations. 0: none.", low=0)


class StepResult(NamedTuple):
    """The new state and place in the stream of tasks, and what to record."""

    state: TrainState
    position: int
    metrics: dict[str, Any]
    trees: list[dict[str, Any]]


class Trainer(Protocol):
    updater: Updater

    def step(self, state: TrainState, step: int, position: int) -> StepResult:
        """Runs the `step`-th step, counted from 1. `state` is consumed."""


def train(
    trainer: Trainer,
    policy: Policy,
    run: RunFolder,
    options: RunOptions,
    evaluate: Callable[[Params], dict[str, Any]] | None = None,
) -> Iterator[dict[str, Any]]:
    """Trains from the run's latest checkpoint, or from `policy`, and yields each step's metrics."""
    with Checkpoints(run, options.keep_checkpoints) as checkpoints:
        if saved := run.saved_steps():
            _log.info("Resuming %s after step %d.", run.path, saved[-1])
            state, progress = restore(run, saved[-1], trainer.updater.abstract_state())
        else:
            state, progress = trainer.updater.start(policy.read_params()), Progress()
            policy.describe(run.model)
            if state.reference:
                checkpoints.save_reference(state.reference)
        run.rewind(progress.step)
        for step in range(progress.step + 1, options.steps + 1):
            began, compiled = time.perf_counter(), hardware.compilations()
            state, position, metrics, trees = trainer.step(state, step, progress.position)
            progress = Progress(step, position)
            record = {"step": step, **metrics, "step_s": time.perf_counter() - began}
            if evaluate and step % options.eval_every == 0:
                scores = evaluate(state.params)
                record |= {f"eval_{name}": scores[name] for name in ("n", "em", "f1", "by_source")}
            record["compiles"] = hardware.compilations() - compiled
            if trees:
                run.add_trees(step, trees)
            run.add_metrics(record)
            if step % options.save_every == 0 or step == options.steps:
                checkpoints.save(state, progress)
            yield record
