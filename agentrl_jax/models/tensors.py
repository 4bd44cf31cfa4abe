"""Weights as a stream of tensors with Hugging Face's names, to and from safetensors files."""

import collections
import contextlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.models.naming import Place, places
from agentrl_jax.parallel.reading import Index, Keys, read_shards
from agentrl_jax.parallel.replicas import Replicas

Tensors = Iterable[tuple[str, np.ndarray]]
OTHER_PARTS = "other_parts.safetensors"  # In a run, what `other_parts` found.
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NOT_NEEDED = re.compile(r"lm_head\.weight|.*inv_freq")
_OTHER_PART = re.compile(
    r"(model\.)?(vision_tower|audio_tower|visual|multi_modal_proj|embed_vision|embed_audio|mtp).*"
)
_TEXT_PART = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


class Change(NamedTuple):
    """An adapter's addition to a weight: the product of [out, r] and [r, in]."""

    up: np.ndarray
    down: np.ndarray


Changes = Mapping[str, Change] | None  # By `plain_name`.


def plain_name(name: str) -> str:
    """A tensor's name as it would be in a model that reads only text."""
    return _TEXT_PART.sub("", name)


def read(folder: Path, config: ModelConfig, changes: Changes = None) -> Tensors:
    """The model's tensors, from one file or from shards. It raises unless they fit `config`."""
    with explained(folder):
        for place, stored in _find_tensors(folder, config, changes):
            tensor = stored.read()
            _check_finite(place.name, np.isfinite(tensor).all())
            yield place.name, tensor


def read_onto(
    replicas: Replicas, folder: Path, config: ModelConfig, changes: Changes = None
) -> Params:
    """As `read`, but as float32 weights on the devices, of which this host reads only its parts."""
    shapes = param_shapes(config)
    with explained(folder):
        found = _find_tensors(folder, config, changes)
        by_array = collections.defaultdict(list)
        for place, stored in found:
            by_array[place.keys].append((place, stored))

        def read_part(keys: Keys, index: Index) -> np.ndarray:
            first_place, _ = by_array[keys][0]
            return _assembled(by_array[keys], first_place.array_in(shapes).shape, index)

        params = read_shards(replicas, shapes, read_part)
        # Checked on the devices, so that all hosts come to the same end.
        finite_rows = jax.device_get(_finite_rows(params))
        for place, _ in found:
            _check_finite(place.name, place.array_in(finite_rows)[place.where].all())
    return params


def other_parts(folder: Path, config: ModelConfig) -> Tensors:
    """Of a model that stays whole, the tensors that are not trained, such as those for images."""
    import safetensors

    if not config.whole:
        return
    kept = folder / OTHER_PARTS
    with explained(folder):
        for path in [kept] if kept.exists() else _weight_files(folder):
            with safetensors.safe_open(path, "np") as file:
                for name in filter(_OTHER_PART.fullmatch, file.keys()):
                    yield name, file.get_tensor(name)


def read_files(paths: Iterable[Path]) -> Iterator[tuple[str, np.ndarray]]:
    import safetensors

    for path in paths:
        with safetensors.safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def write(
    folder: Path, tensors: Tensors, dtype: str, shard_bytes: float = np.inf
) -> dict[str, int]:
    """Writes one safetensors file, or shards with an index. It holds one shard at a time.

    Args:
      folder: where to write.
      tensors: names with their arrays.
      dtype: of the files.
      shard_bytes: the most that a file holds, unless a single tensor is larger.

    Returns:
      Each tensor's `checksum`.
    """
    checksums = {}
    shard_of = {}
    total_bytes = 0
    shard: dict[str, np.ndarray] = {}
    shard_number = 1
    for name, given in tensors:
        # safetensors writes a view's memory as it lies, which scrambles one that is not contiguous.
        tensor = np.ascontiguousarray(given, dtype)
        held_bytes = sum(held.nbytes for held in shard.values())
        if shard and held_bytes + tensor.nbytes > shard_bytes:
            write_file(folder / str(shard_number), shard)
            shard = {}
            shard_number += 1
        shard[name] = tensor
        shard_of[name] = shard_number
        checksums[name] = checksum(tensor)
        total_bytes += tensor.nbytes
    if shard_number == 1:
        write_file(folder / _WEIGHTS, shard)
    else:
        write_file(folder / str(shard_number), shard)
        _index_shards(folder, shard_of, total_bytes)
    return checksums


def write_file(path: Path, tensors: dict[str, np.ndarray]) -> None:
    import safetensors.numpy

    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # It writes for the owner alone.


def checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)


class _Stored(NamedTuple):
    """A tensor's file, its name there, and what an adapter adds to it."""

    path: Path
    name: str
    change: Change | None

    def read(self, index: Index = (slice(None),)) -> np.ndarray:
        import safetensors

        with safetensors.safe_open(self.path, "np") as file:
            tensor = file.get_slice(self.name)[index]
        if self.change is None:
            return tensor
        rows, *columns = index
        return tensor.astype(np.float32) + self.change.up[rows] @ self.change.down[:, *columns]


def _assembled(
    pieces: Sequence[tuple[Place, _Stored]], shape: tuple[int, ...], index: Index
) -> np.ndarray:
    """A part of one of our arrays, from the tensors that make it up."""
    spans = [range(size)[part] for size, part in zip(shape, index, strict=True)]
    found: list[tuple[Any, np.ndarray]] = []
    for place, stored in pieces:
        leading = list(zip(place.leading, spans, strict=False))
        if any(number not in span for number, span in leading):
            continue
        rows, *others = index[len(leading) :]
        if place.order is None:
            values = stored.read((rows, *others))
        else:
            values = stored.read((slice(None), *others))[place.order[rows]]
        found.append(((*(span.index(number) for number, span in leading), place.rows), values))
    dtype = np.result_type(*{values.dtype for _, values in found})
    part = np.empty([len(span) for span in spans], dtype)
    for target, values in found:
        part[target] = values
    return part


def _find_tensors(
    folder: Path, config: ModelConfig, changes: Changes
) -> list[tuple[Place, _Stored]]:
    """It reads only the files' headers, and raises unless those fit `config`."""
    import safetensors

    held, shapes = {}, {}
    for path in _weight_files(folder):
        with safetensors.safe_open(path, "np") as file:
            for stored in file.keys():  # noqa: SIM118
                name = plain_name(stored)
                held[name] = _Stored(path, stored, (changes or {}).get(name))
                shapes[name] = tuple(file.get_slice(stored).get_shape())

    hollow = jax.tree.map(lambda x: np.broadcast_to(0, x.shape), param_shapes(config))
    are_experts_split = any(name.startswith("model.") and ".experts.0." in name for name in held)
    wanted = {plain_name(x.name): x for x in places(hollow, config, are_experts_split)}
    for name, shape in shapes.items():
        if name in wanted:
            needed = wanted[name].array_in(hollow)[wanted[name].where].shape
            if shape != needed:
                raise ValueError(f"{name} has shape {shape}, but config.json says {needed}")
        elif not _is_unused(name, config):
            raise ValueError(f"config.json leaves no place for {name}")
    for name in wanted:
        if name not in held:
            raise UsageError(f"The weights in {folder} lack {name}.")
    for name, (up, down) in (changes or {}).items():
        if name not in wanted or shapes[name] != (len(up), down.shape[1]):
            raise UsageError(
                f"The adapter changes {name}, which does not fit the model in {folder}."
            )
    return [(place, held[name]) for name, place in wanted.items()]


def _is_unused(name: str, config: ModelConfig) -> bool:
    patterns = (_NOT_NEEDED, _OTHER_PART, config.family.unused_tensors)
    return any(re.fullmatch(pattern, name) for pattern in patterns)


@contextlib.contextmanager
def explained(folder: Path) -> Iterator[None]:
    """Turns a failure to read the folder's weights into a `UsageError`."""
    import safetensors

    try:
        yield
    except UsageError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read the weights in {folder}: {error}") from error


@jax.jit
def _finite_rows(params: Params) -> Params:
    """Each array with its last axis reduced to whether that is finite."""
    return jax.tree.map(lambda x: jnp.isfinite(x).all(axis=-1, keepdims=True), params)


def _check_finite(name: str, is_finite: Any) -> None:
    if not is_finite:
        raise ValueError(f"{name} holds NaN or infinity")


def _index_shards(folder: Path, shard_of: dict[str, int], total_bytes: int) -> None:
    """Gives the numbered shards their names, which tell how many there are, and lists them."""
    count = max(shard_of.values())
    files = {i: f"model-{i:05d}-of-{count:05d}.safetensors" for i in range(1, count + 1)}
    for number, file in files.items():
        (folder / str(number)).rename(folder / file)
    weight_map = {name: files[number] for name, number in shard_of.items()}
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / _WEIGHTS]
    shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]
