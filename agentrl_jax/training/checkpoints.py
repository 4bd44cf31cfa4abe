"""A run's Orbax checkpoints."""

import shutil
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from agentrl_jax.errors import UsageError
from agentrl_jax.models.decoder import Params
from agentrl_jax.runs.folder import FORMAT_VERSION, RunFolder, check_format
from agentrl_jax.training.update import TrainState


class Progress(NamedTuple):
    """The steps done, and the place in the stream of tasks."""

    step: int = 0
    position: int = 0


class Checkpoints:
    """Writes `checkpoints/STEP`, keeping the newest `keep`. Use as a context manager."""

    def __init__(self, run: RunFolder, keep: int):
        self._run = run
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(run.checkpoints, options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()  # Waits for a save that is under way.

    def save(self, state: TrainState, progress: Progress) -> None:
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params),
            optimizer=ocp.args.StandardSave(state.optimizer),
            progress=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **progress._asdict()}),
        )
        self._manager.save(progress.step, args=items, force=True)

    def save_reference(self, reference: Params) -> None:
        """The frozen weights never change, so the run holds one copy for all its checkpoints."""
        shutil.rmtree(self._run.reference, ignore_errors=True)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(self._run.reference, reference)


def restore(run: RunFolder, step: int, like: TrainState) -> tuple[TrainState, Progress]:
    """The state after `step`, with the shapes and shardings of the abstract state `like`."""
    progress, folder = _read_progress(run, step), run.checkpoints / str(step)
    state = TrainState(
        _read(folder / "params", like.params),
        _read(folder / "optimizer", like.optimizer),
        like.reference and _read(run.reference, like.reference),
    )
    return state, progress


def restore_params(run: RunFolder, step: int, shapes: Params) -> Params:
    """The weights after `step`, on the host."""
    _read_progress(run, step)
    like = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
    return _read(run.checkpoints / str(step) / "params", like)


def _read_progress(run: RunFolder, step: int) -> Progress:
    path = run.checkpoints / str(step) / "progress"
    try:
        progress = ocp.Checkpointer(ocp.JsonCheckpointHandler()).restore(path)
        version = progress["format_version"]
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error}") from error
    check_format(version, path.parent)
    return Progress(progress["step"], progress["position"])


def _read(path: Any, like: Any) -> Any:
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(path, like)
    except Exception as error:  # Orbax wraps its storage layer's errors in the base class.
        raise UsageError(f"Cannot read the checkpoint {path}: {str(error)[:300]}") from error
