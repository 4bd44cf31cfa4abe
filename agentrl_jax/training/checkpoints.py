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
from agentrl_jax.envs.roles import POLICY
from agentrl_jax.learner.state import VALUE_HEAD, TrainState
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout.carrying import Seat
from agentrl_jax.runs.folder import RUN_FORMAT, RunFolder, check_format
from agentrl_jax.training import migrations


class Progress(NamedTuple):
    """What a checkpoint holds beside the weights and the optimiser's state.

    Attributes:
      step: how many are done.
      position: in the stream of tasks.
      stages: each stage's state, as JSON, by its name.
      due: whether the evaluation of the last step was cut short.
      carried: the trees that go on growing in the next step.
    """

    step: int = 0
    position: int = 0
    stages: Mapping[str, Any] = {}
    due: bool = False
    carried: Sequence[Seat] = ()


class Checkpoints:
    """Writes `checkpoints/STEP` in the background. Use as a context manager.

    It keeps the newest `keep` and the steps `best`. It deletes one only once a new one is whole.
    """

    def __init__(self, run: RunFolder, keep: int, config: ModelConfig):
        self._lora: dict[str, Any] = {
            "lora_rank": config.lora_rank,
            "lora_alpha": config.lora_alpha,
        }
        if config.lora_base:
            self._lora["lora_base"] = config.lora_base
        self._run, self._keep = run, keep
        self.best: set[int] = set()
        self._is_save_unconfirmed = False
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
        self._confirm_save()

    def save(self, state: TrainState, progress: Progress) -> None:
        self.wait()
        optimizer = _named_leaves(state.optimizer)
        stages = {name: x for name, x in progress.stages.items() if x is not None}
        record: dict[str, Any] = {
            "format_version": RUN_FORMAT,
            "step": progress.step,
            "position": progress.position,
            "due": progress.due,
            "carried": len(progress.carried),
            "stages": list(stages),
            "stateless_stages": [name for name in progress.stages if name not in stages],
            "optimizer": _layout(optimizer),
            "checksums": {"reference": checksum_of(state.reference)},
            "policies": list(state.others),
            "lora": self._lora,
            "critic": VALUE_HEAD in state.params,
        }
        items: dict[str, Any] = {"progress": ocp.args.JsonSave(record)}
        for policy in (POLICY, *state.others):
            own = state.of(policy)
            params, moments = item_name("params", policy), item_name("optimizer", policy)
            record["checksums"][params] = checksum_of(own.params)
            record["checksums"][moments] = checksum_of(own.optimizer)
            items[params] = ocp.args.StandardSave(own.params, _by_layer(own.params))
            if optimizer:  # Plain gradient descent has no state, and Orbax saves no empty tree.
                items[moments] = ocp.args.StandardSave(_named_leaves(own.optimizer))
        if progress.carried:
            items["carried"] = ocp.args.JsonSave({"seats": [x._asdict() for x in progress.carried]})
        for name, stage_state in stages.items():
            items[f"stage_{name}"] = ocp.args.JsonSave({"state": stage_state})
        with self._explained():
            self._manager.save(progress.step, args=ocp.args.Composite(**items), force=True)
        self._is_save_unconfirmed = True

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks this as a save begins, with the new step among `checkpoints`."""
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in (*self.best, *sorted(steps)[-self._keep :]) for step in steps]

    def save_reference(self, reference: Params) -> None:
        """The frozen weights never change, so the run holds one copy for all its checkpoints."""
        with self._explained(), ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(
                self._run.reference, reference, save_args=_by_layer(reference), force=True
            )

    def check(self) -> None:
        """Raises if a save has failed."""
        # `check_for_errors` could hide the error from the thread that deletes old checkpoints.
        if not self._manager.is_saving_in_progress():
            self.wait()

    def wait(self) -> None:
        """Waits for a save that is under way, and raises if it fails."""
        with self._explained():
            self._manager.wait_until_finished()
        self._confirm_save()

    def _confirm_save(self) -> None:
        if self._is_save_unconfirmed and hosts.is_first():
            with self._run.writing():
                self._run.note_saved()
        self._is_save_unconfirmed = False

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax passes on its storage layers' errors, of any class.
            raise self._run.write_failure(_reason(error)) from error


def restore(run: RunFolder, step: int, like: TrainState) -> tuple[TrainState, Progress]:
    """The state after `step`, with the shapes and shardings of the abstract state `like`."""
    folder = run.checkpoints / str(step)
    with reading(run, step) as record:
        sums = record["checksums"]
        if record["format_version"] == 1:
            adam = _read(folder / "optimizer", migrations.adam_like(like.params), sums["optimizer"])
            optimizer = migrations.optimizer_state(adam, like.optimizer)
            stages = migrations.stage_states(record["memory"])
        else:
            optimizer = _read_optimizer(folder, like.optimizer, record)
            stages = {name: _read_stage(folder, name) for name in record["stages"]}
            stages |= dict.fromkeys(record.get("stateless_stages", ()))
        params = _read(folder / "params", like.params, sums["params"])
        reference = like.reference and _read(run.reference, like.reference, sums["reference"])
        carried = _read_carried(folder) if record.get("carried") else ()
        progress = Progress(record["step"], record["position"], stages, record["due"], carried)
        others = {name: _read_policy(folder, name, x, record) for name, x in like.others.items()}
        return TrainState(params, optimizer, reference, others), progress


def item_name(part: str, policy: str) -> str:
    """Of the folder in a checkpoint that holds a policy's "params" or its "optimizer"."""
    return part if policy == POLICY else f"{part}_{policy}"


def check_fits(run: RunFolder, step: int, like: TrainState) -> None:
    """Raises if the checkpoint was saved with another optimiser or objective than `like` has."""
    with reading(run, step) as record:
        layout = _layout(_named_leaves(like.optimizer))
        has_reference = run.reference.exists()
        if record["critic"] != (VALUE_HEAD in like.params) or (
            like.reference and not has_reference
        ):
            differing = "objective"
        elif sorted(record.get("policies", ())) != sorted(like.others):
            differing = "set of policies"
        elif record.get("optimizer", layout) != layout:
            differing = "optimiser"
        else:
            return
    raise UsageError(
        f"{run.path} was trained with another {differing} than `state` has. Undo that to resume "
        "it, or start a new run from its weights."
    )


@contextlib.contextmanager
def reading(run: RunFolder, step: int) -> Iterator[dict[str, Any]]:
    """Yields the checkpoint's record. It never falls back by itself: the fault may be passing."""
    folder = run.checkpoints / str(step)
    try:
        record = json.loads((folder / "progress/metadata").read_bytes())
        check_format(record["format_version"], folder, RUN_FORMAT)
        yield record
    except UsageError:
        raise
    except Exception as error:
        advice = "There is no earlier one."
        earlier = [saved for saved in run.saved_steps() if saved < step]
        if earlier:
            advice = f"If it is damaged, move it out of the run, and step {earlier[-1]} is used."
        message = f"Cannot read the checkpoint {folder} ({_reason(error)}). {advice}"
        raise UsageError(message) from error


def _read(path: Any, like: Any, checksum: int) -> Any:
    with ocp.StandardCheckpointer() as checkpointer:
        values = checkpointer.restore(path, like)
    check_sum(path, checksum_of(values), checksum)
    return values


def _read_policy(folder: Any, name: str, like: TrainState, record: Mapping[str, Any]) -> TrainState:
    item = item_name("params", name)
    params = _read(folder / item, like.params, record["checksums"][item])
    return TrainState(params, _read_optimizer(folder, like.optimizer, record, name))


def _read_optimizer(folder: Any, like: Any, record: Mapping[str, Any], policy: str = POLICY) -> Any:
    named = _named_leaves(like)
    if not named:
        return like
    item = item_name("optimizer", policy)
    restored = _read(folder / item, named, record["checksums"][item])
    return jax.tree.unflatten(jax.tree.structure(like), [restored[name] for name in named])


def stage_states(run: RunFolder, step: int) -> dict[str, Any]:
    """By name, the states of the stages that have one. A checkpoint of format 1 lists none."""
    with reading(run, step) as record:
        folder = run.checkpoints / str(step)
        return {name: _read_stage(folder, name) for name in record.get("stages", ())}


def _read_stage(folder: Any, name: str) -> Any:
    return json.loads((folder / f"stage_{name}/metadata").read_bytes())["state"]


def _read_carried(folder: Any) -> list[Seat]:
    seats = json.loads((folder / "carried/metadata").read_bytes())["seats"]
    return [Seat(**seat) for seat in seats]


def _named_leaves(optimizer_state: Any) -> dict[str, Any]:
    """Any optimiser's state as one flat dictionary, in which its empty parts take no place."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="-") or "state": leaf
        for path, leaf in jax.tree.leaves_with_path(optimizer_state)
    }


def _layout(leaves: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in leaves.items()}


def check_sum(path: Any, found: int, saved: int) -> None:
    if found % 2**32 != saved:
        raise ValueError(f"{path} does not hold the numbers that were saved")


def _by_layer(weights: Params) -> Any:
    """Small chunks, cut along the layers first, so that one tensor can be read alone."""
    return jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2**24, shard_axes=(0,)), weights)


def checksum_of(values: Any) -> int:
    """The sum of all 32-bit words, which is the same on any mesh."""
    return sum(map(int, jax.jit(word_sums)(jax.tree.leaves(values)))) % 2**32


def word_sums(leaves: list[Any]) -> list[Any]:
    """Each leaf's bits, summed as unsigned numbers of its own width."""
    sums = []
    for leaf in leaves:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        words = leaf.view(f"uint{8 * min(leaf.dtype.itemsize, 4)}")
        sums.append(words.sum(dtype="uint32"))
    return sums


def _reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).split()) or type(error).__name__
    code = re.search(r"(?:OS error |os_error_code=')(\d+)", text)  # After some long paths.
    return os.strerror(int(code[1])) if code else text[:200]
