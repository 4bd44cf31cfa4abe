"""Weights as a stream of tensors with Hugging Face's names, to and from safetensors files."""

import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.parallel.sharding import PROJECTIONS

Tensors = Iterable[tuple[str, np.ndarray]]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_MODULES = {
    name: f"{'self_attn' if len(name.partition('_')[0]) == 1 else 'mlp'}.{name}"
    for name in (*PROJECTIONS, "q_norm", "k_norm")
}
_IN_A_LAYER = {
    **{name: f"{module}.weight" for name, module in _MODULES.items()},
    **{f"{x}_bias": f"self_attn.{x}_proj.bias" for x in "qkv"},
    **{f"{p}_{x.lower()}": f"{_MODULES[p]}.lora_{x}.weight" for p in PROJECTIONS for x in "AB"},
}
_NOT_NEEDED = re.compile(r"lm_head\.weight|.*inv_freq|(model\.)?(vision_tower|multi_modal_proj).*")
_TEXT_PART = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")  # Of Gemma 3's.


def places(params: Params) -> Iterator[tuple[str, tuple[str, ...], int | None]]:
    """Each tensor's name, the keys of its array in `params`, and its layer there."""
    if "embed_tokens" in params:
        yield "model.embed_tokens.weight", ("embed_tokens",), None
    for layer in range(jax.tree.leaves(params["layers"])[0].shape[0]):
        for name in params["layers"]:
            inner = _IN_A_LAYER.get(name, f"{name}.weight")
            yield f"model.layers.{layer}.{inner}", ("layers", name), layer
    for name, outer in (("norm", "model.norm"), ("lm_head", "lm_head")):
        if name in params:
            yield f"{outer}.weight", (name,), None


def named(params: Params) -> Iterator[tuple[str, Any]]:
    """Views of the arrays."""
    for name, (first, *rest), layer in places(params):
        yield name, params[first][rest[0]][layer] if rest else params[first]


def gather(tensors: Tensors, config: ModelConfig) -> Params:
    """Float32 weights on the host, from a stream that has them all."""
    params = jax.tree.map(lambda x: np.empty(x.shape, np.float32), param_shapes(config))
    views = dict(named(params))
    for name, tensor in tensors:
        views[name][...] = tensor
    return params


def read(folder: Path, config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    """The model's tensors, from one file or from shards. It raises unless they fit `config`."""
    import safetensors

    hollow = jax.tree.map(lambda x: np.broadcast_to(0, x.shape), param_shapes(config))
    missing = {name: view.shape for name, view in named(hollow)}
    try:
        for stored, tensor in read_files(_weight_files(folder)):
            if (name := _TEXT_PART.sub("", stored)) in missing:
                if tensor.shape != (shape := missing.pop(name)):
                    raise ValueError(
                        f"{name} has shape {tensor.shape}, but config.json says {shape}"
                    )
                if not np.isfinite(tensor).all():
                    raise ValueError(f"{name} holds NaN or infinity")
                yield name, tensor
            elif not _NOT_NEEDED.fullmatch(name):
                raise ValueError(f"config.json leaves no place for {name}")
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"Cannot read the weights in {folder}: {error}") from error
    if missing:
        raise UsageError(f"The weights in {folder} lack {next(iter(missing))}.")


def read_files(paths: Iterable[Path]) -> Iterator[tuple[str, np.ndarray]]:
    import safetensors

    for path in paths:
        with safetensors.safe_open(path, "np") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def write(
    folder: Path, tensors: Tensors, dtype: str, shard_bytes: float = np.inf
) -> dict[str, int]:
    """Holds one shard at a time. Returns each tensor's `checksum`."""
    sums, shard_of, total, shard = dict[str, int](), dict[str, int](), 0, dict[str, np.ndarray]()
    count = 1
    for name, given in tensors:
        # safetensors writes a view's memory as it lies, which scrambles one that is not contiguous.
        tensor = np.ascontiguousarray(given, dtype)
        if shard and sum(x.nbytes for x in (tensor, *shard.values())) > shard_bytes:
            write_file(folder / str(count), shard)
            count, shard = count + 1, {}
        shard[name], shard_of[name], sums[name] = tensor, count, checksum(tensor)
        total += tensor.nbytes
    write_file(folder / (_WEIGHTS if count == 1 else str(count)), shard)
    if count > 1:
        files = {i: f"model-{i:05d}-of-{count:05d}.safetensors" for i in range(1, count + 1)}
        for number, file in files.items():
            (folder / str(number)).rename(folder / file)
        weight_map = {name: files[number] for name, number in shard_of.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return sums


def write_file(path: Path, tensors: dict[str, np.ndarray]) -> None:
    import safetensors.numpy

    try:
        safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(None, str(error)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # It writes for the owner alone.


def checksum(tensor: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / _WEIGHTS]
    shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]
