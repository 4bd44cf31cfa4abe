"""A run folder for a training loop that you write yourself."""

import os
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from agentrl_jax.base.arguments import expect, path_text, whole_number
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import build, fields_of, names_of, refuse_unknown
from agentrl_jax.learner.state import TrainState
from agentrl_jax.models.model import Model
from agentrl_jax.rollout.batch import Batch
from agentrl_jax.runs import settings as flag_file
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training import checkpoints
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.models import LoraOptions, ModelOptions
from agentrl_jax.training.options import RunOptions, TrainOptions
from agentrl_jax.training.settings import refuse_changes
from agentrl_jax.training.tracking import TrackingOptions
from agentrl_jax.training.writer import RunWriter

_COMMAND = "python"


class Run:
    """A run folder: checkpoints, metrics and a report. Use it in a `with` block.

    `load_model`, `export` and the commands read the folder as they do that of `train`. With several
    hosts, all must make the same calls.

    Args:
      path: a local folder or a gs:// path. If it holds a run of this model, `restore` resumes it.
      model: from `load_model`.
      **options: `keep_checkpoints`, how many of the newest to keep (2); `tensorboard`, whether to
        write its events (True); and `wandb`, an [ENTITY/]PROJECT to send the metrics to.
    """

    def __init__(self, path: str | os.PathLike, model: Model, **options: Any):
        expect("model", model, Model, "what load_model returns")
        refuse_unknown(options, {"keep_checkpoints", *names_of(TrackingOptions)}, "Run")
        self._folder = RunFolder(path_text(path, "path"))
        self._folder.check_usable(_COMMAND)
        if self._folder.saved_steps():
            fields = fields_of(ModelOptions, LoraOptions)
            recorded = flag_file.read(self._folder.read_flags(), fields)
            recorded = {"continue_adapter": False} | recorded  # Older runs do not name it.
            refuse_changes(self._folder, recorded, model.settings)
        self._writer = RunWriter(
            self._folder,
            _COMMAND,
            model,
            dict(model.settings),
            keep_checkpoints=build(RunOptions, options).keep_checkpoints,
            tracking=build(TrackingOptions, options),
        )
        self._is_open = self._is_restored = False
        self._logged = self._saved = 0

    def __enter__(self) -> Self:
        self._writer.__enter__()
        self._is_open, self._is_restored = True, False
        return self

    def __exit__(self, *error: Any) -> None:
        self._is_open = False
        self._writer.__exit__(*error)

    def restore(self, state: TrainState) -> tuple[TrainState, int]:
        """Returns the latest checkpoint's state and step, or `state` and 0 if there is none.

        Call it before `save` and `log`. It forgets what was logged after that checkpoint.

        Args:
          state: from `Learner.init`. If there is a checkpoint, it is consumed to make room.
        """
        self._check_open()
        expect("state", state, TrainState, "what Learner.init returns")
        step = max(self._folder.saved_steps(), default=0)
        if step:
            like = jax.tree.map(_abstract, state)
            checkpoints.check_fits(self._folder, step, like)
            for array in jax.tree.leaves(state):
                array.delete()
            state, _ = self._writer.resume(like)
        else:
            self._writer.begin(state)
        self._is_restored = True
        self._logged = self._saved = step
        return state, step

    def save(self, step: int, state: TrainState) -> None:
        """Writes a checkpoint in the background. Leaving the `with` block waits for it.

        Args:
          step: from 1, and above the last that was saved.
          state: after that step.
        """
        self._check_restored()
        expect("state", state, TrainState, "what Learner.update returns")
        step = whole_number(step, "step", low=self._saved + 1)
        self._writer.checkpoints.save(state, Progress(step))
        self._saved = step

    def log(self, step: int, metrics: Mapping[str, Any], batch: Batch | None = None) -> None:
        """Adds one line to `metrics.jsonl`, and updates the report and the trackers.

        Args:
          step: from 1, and above the last that was logged.
          metrics: numbers by name, such as `batch.metrics | metrics`.
          batch: if given, its first trees are kept for the report. It must have its credit.
        """
        self._check_restored()
        expect("metrics", metrics, Mapping, "a dictionary of numbers")
        step = whole_number(step, "step", low=self._logged + 1)
        record = {"step": step} | {key: _plain(key, x) for key, x in metrics.items()}
        record["step"] = step
        trees = []
        if batch is not None:
            expect("batch", batch, Batch, "what give_credit returns")
            if any("value" not in rollout.per_turn for rollout in batch):
                raise UsageError("`batch` has no credit. Log the one that give_credit returned.")
            trees = [x.described() for x in batch.rollouts[: TrainOptions.log_trees]]
        self._writer.log(record, trees)
        self._writer.track(record)
        self._logged = step

    def __repr__(self) -> str:
        return f"Run({str(self._folder.path)!r}, saved_steps={self._folder.saved_steps()})"

    def _check_open(self) -> None:
        if not self._is_open:
            raise UsageError("Use a Run in a `with` block: with Run(path, model) as run: ...")

    def _check_restored(self) -> None:
        self._check_open()
        if not self._is_restored:
            raise UsageError("First call state, done = run.restore(learner.init()).")


def _abstract(array: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)


def _plain(name: str, value: Any) -> Any:
    """A metric as JSON can hold it."""
    if isinstance(value, Mapping):
        return {key: _plain(name, inner) for key, inner in value.items()}
    if isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0:
        return value.item()
    if isinstance(value, list | tuple):
        return [_plain(name, inner) for inner in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise UsageError(f"`metrics` must hold single numbers, and {name!r} is {value!r:.60}.")
