"""A run's Orbax checkpoints. Every host calls these, and reads or writes only its own shards."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp

from agentrl_jax.base.errors import UsageError
from agentrl_jax.learner.update import VALUE_HEAD, TrainState
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.runs.folder import FORMAT_VERSION, RunFolder, check_format


class Progress(NamedTuple):
    """The steps done, the place in the stream of tasks, and the method's state as JSON.

    An evaluation is `due` if that of the last step was cut short.
    """

    step: int = 0
    position: int = 0
    memory: Mapping[str, Any] | None = None
    due: bool = False


class Checkpoints:
    """Writes `checkpoints/STEP` in the background. Use as a context manager.

    It keeps the newest `keep` and the step `best`. It deletes one only once a new one is whole.
    """

    def __init__(self, run: RunFolder, keep: int, config: ModelConfig):
        self._lora = {"lora_rank": config.lora_rank, "lora_alpha": config.lora_alpha}
        self._run, self._keep = run, keep
        self.best: int | None = None
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self, cleanup_tmp_directories=True
        )
        with self._explained():
            self._manager = ocp.CheckpointManager(run.checkpoints, options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        with self._explained():
            self._manager.close()  # Waits for a save that is under way.

    def save(self, state: TrainState, progress: Progress) -> None:
        sums = {name: _checksum(part) for name, part in state._asdict().items()}
        record = {
            "format_version": FORMAT_VERSION,
            **progress._asdict(),
            "checksums": sums,
            "lora": self._lora,
            "critic": VALUE_HEAD in state.params,
        }
        items = ocp.args.Composite(
            params=ocp.args.StandardSave(state.params, _by_layer(state.params)),
            optimizer=ocp.args.StandardSave(state.optimizer),
            progress=ocp.args.JsonSave(record),
        )
        with self._explained():
            self._manager.save(progress.step, args=items, force=True)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks this as a save begins, with the new step among `checkpoints`."""
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in (self.best, *sorted(steps)[-self._keep :]) for step in steps]

    def save_reference(self, reference: Params) -> None:
        """The frozen weights never change, so the run holds one copy for all its checkpoints."""
        with self._explained(), ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(
                self._run.reference, reference, save_args=_by_layer(reference), force=True
            )

    def check(self) -> None:
        """Raises if a save has failed."""
        with self._explained():
            # `check_for_errors` could hide the error from the thread that deletes old checkpoints.
            if not self._manager.is_saving_in_progress():
                self._manager.wait_until_finished()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on its storage layers' errors, of any class.
            raise self._run.write_failure(_reason(error)) from error


def restore(run: RunFolder, step: int, like: TrainState) -> tuple[TrainState, Progress]:
    """The state after `step`, with the shapes and shardings of the abstract state `like`."""
    with reading(run, step) as record:
        folder = run.checkpoints / str(step)
        paths = folder / "params", folder / "optimizer", run.reference
        parts = zip(TrainState._fields, paths, like, strict=True)
        state: Any = (
            part and _read(path, part, record["checksums"][name]) for name, path, part in parts
        )
        return TrainState(*state), Progress(*(record[name] for name in Progress._fields))


@contextlib.contextmanager
def reading(run: RunFolder, step: int) -> Iterator[dict[str, Any]]:
    """Yields the checkpoint's record. It never falls back by itself: the fault may be passing."""
    folder = run.checkpoints / str(step)
    try:
        record = json.loads((folder / "progress/metadata").read_bytes())
        check_format(record["format_version"], folder)
        yield record
    except UsageError:
        raise
    except Exception as error:
        advice = "There is no earlier one."
        if earlier := [saved for saved in run.saved_steps() if saved < step]:
            advice = f"If it is damaged, move it out of the run, and step {earlier[-1]} is used."
        message = f"Cannot read the checkpoint {folder} ({_reason(error)}). {advice}"
        raise UsageError(message) from error


def _read(path: Any, like: Any, checksum: int) -> Any:
    with ocp.StandardCheckpointer() as checkpointer:
        values = checkpointer.restore(path, like)
    check_sum(path, _checksum(values), checksum)
    return values


def check_sum(path: Any, found: int, saved: int) -> None:
    if found % 2**32 != saved:
        raise ValueError(f"{path} does not hold the numbers that were saved")


def _by_layer(weights: Params) -> Any:
    """Small chunks, cut along the layers first, so that one tensor can be read alone."""
    return jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2**24, shard_axes=(0,)), weights)


def _checksum(values: Any) -> int:
    """The sum of all 32-bit words, which is the same on any mesh."""
    return sum(map(int, jax.jit(word_sums)(jax.tree.leaves(values)))) % 2**32


def word_sums(leaves: list[Any]) -> list[Any]:
    return [x.view("uint32").sum(dtype="uint32") for x in leaves]


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).split()) or type(error).__name__
    code = re.search(r"(?:OS error |os_error_code=')(\d+)", text)  # After some long paths.
    return os.strerror(int(code[1])) if code else text[:200]
