"""Reading and writing the configuration and weights of a Hugging Face folder."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agentrl_jax.errors import UsageError
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LAYER_NAMES = {
    **{name: f"self_attn.{name}.weight" for name in ("o_proj", "q_norm", "k_norm")},
    **{f"{x}_proj": f"self_attn.{x}_proj.weight" for x in "qkv"},
    **{f"{x}_bias": f"self_attn.{x}_proj.bias" for x in "qkv"},
    **{f"{x}_proj": f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")},
    **{f"{x}_layernorm": f"{x}_layernorm.weight" for x in ("input", "post_attention")},
}


def find_folder(name: str, flag: str, *, with_weights: bool = True) -> Path:
    """A local folder, or a download from the hub. Without a network, an earlier download serves."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UsageError(f"{flag}={name} is neither a folder nor a name on the hub.")
    import huggingface_hub

    files = [
        "*.json",
        "*.jinja",
        "*.txt",
        "tokenizer.model",
        *["model*.safetensors"] * with_weights,
    ]
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"{flag}={name} is no folder, and the hub said: {reason}") from error


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        return ModelConfig.from_hf(json.loads(path.read_bytes()))
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"Cannot use {path}: {error}") from error


def config_files(config: ModelConfig, eos_ids: Sequence[int], dtype: str) -> dict[str, str]:
    """The texts of `config.json` and `generation_config.json`."""
    tokens = {"bos_token_id": None, "eos_token_id": eos_ids[0] if len(eos_ids) == 1 else eos_ids}
    files = {"config.json": config.to_hf(dtype) | tokens, "generation_config.json": tokens}
    return {name: json.dumps(content, indent=2) + "\n" for name, content in files.items()}


def write_config(folder: Path, config: ModelConfig, eos_ids: Sequence[int], dtype: str) -> None:
    for name, text in config_files(config, eos_ids, dtype).items():
        (folder / name).write_text(text)


def read_weights(folder: Path, config: ModelConfig) -> Params:
    """Float32 weights on the host, from one safetensors file or from shards."""
    import safetensors

    params = jax.tree.map(lambda x: np.empty(x.shape, np.float32), param_shapes(config))
    missing = dict(_named(params))
    try:
        for path in _weight_files(folder):
            with safetensors.safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118
                    if name in missing:
                        _fill(missing.pop(name), file.get_tensor(name), name)
                    elif name != "lm_head.weight" and not name.endswith("inv_freq"):
                        raise ValueError(f"config.json leaves no place for {name}")
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise UsageError(f"Cannot read the weights in {folder}: {error}") from error
    if missing:
        raise UsageError(f"The weights in {folder} lack {next(iter(missing))}.")
    return params


def write_weights(folder: Path, params: Params, dtype: str) -> None:
    import safetensors.numpy

    # safetensors writes a view's memory as it lies, which scrambles one that is not contiguous.
    tensors = {name: np.ascontiguousarray(x, dtype) for name, x in _named(jax.device_get(params))}
    safetensors.numpy.save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [folder / _WEIGHTS]
    shards = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]


def _fill(target: np.ndarray, tensor: np.ndarray, name: str) -> None:
    if tensor.shape != target.shape:
        raise ValueError(f"{name} has shape {tensor.shape}, but config.json says {target.shape}")
    target[...] = tensor
    if not np.isfinite(target).all():
        raise ValueError(f"{name} holds NaN or infinity")


def _named(params: Params) -> Iterator[tuple[str, Any]]:
    """Each tensor under its Hugging Face name, as a view."""
    yield "model.embed_tokens.weight", params["embed_tokens"]
    for name, stacked in params["layers"].items():
        for layer, tensor in enumerate(stacked):
            yield f"model.layers.{layer}.{_LAYER_NAMES[name]}", tensor
    yield "model.norm.weight", params["norm"]
    if "lm_head" in params:
        yield "lm_head.weight", params["lm_head"]
