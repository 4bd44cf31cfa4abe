"""Reading and writing LoRA adapters in PEFT's format."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import lora, naming, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_HALF = re.compile(r"(.*)\.lora_([AB])\.weight")
# They change what an adapter computes, and must be off.
_NOT_IMPLEMENTED = (
    *("use_dora", "use_qalora", "lora_bias", "fan_in_fan_out", "rank_pattern", "alpha_pattern"),
    *("target_parameters", "modules_to_save", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "arrow_config", "use_bdlora"),
)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A PEFT folder. It adds alpha/rank·B·A to some weights of the model called `base`."""

    folder: Path
    base: str
    rank: int
    alpha: float

    @classmethod
    def find(cls, folder: Path) -> "Adapter | None":
        """None if the folder holds a whole model."""
        path = folder / CONFIG
        if (folder / "config.json").exists() or not path.exists():
            return None
        try:
            settings = json.loads(path.read_bytes())
            _refuse_unimplemented(settings)
            rank, alpha = settings["r"], settings["lora_alpha"]
            if settings.get("use_rslora"):  # It divides by the root of the rank.
                alpha *= math.sqrt(rank)
            if not settings.get("base_model_name_or_path"):
                raise ValueError("it has no base_model_name_or_path")
            return cls(folder, settings["base_model_name_or_path"], rank, alpha)
        except KeyError as missing:
            raise UsageError(f"{path} has no {missing}.") from None
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise UsageError(f"Cannot use {path}: {error}") from error

    def changes(self) -> dict[str, tensors.Change]:
        """By the `tensors.plain_name` of the weight that each is added to."""
        scale = self.alpha / self.rank
        return {
            name: tensors.Change(scale * up, down) for name, (down, up) in self._pairs().items()
        }

    def as_params(self, config: ModelConfig) -> Params:
        """In the form that is trained. Projections that it leaves alone get a new adapter."""
        params = lora.init_adapter(config, seed=0)
        pairs = self._pairs()
        unplaced = set(pairs)
        for place in naming.places(params, config):
            module, half = _HALF.findall(place.name)[0]
            name = tensors.plain_name(f"{module}.weight")
            if name not in pairs:
                continue
            tensor, target = pairs[name]["AB".index(half)], place.array_in(params)[place.where]
            if tensor.shape != target.shape:
                raise UsageError(f"The adapter of {name} does not fit its base, {self.base}.")
            target[...] = place.as_ours(tensor)
            unplaced.discard(name)
        if unplaced:
            raise UsageError(
                f"The adapter changes {min(unplaced)}, which LoRA does not train here. "
                "Remove `continue_adapter`, and it is merged into its base."
            )
        return params

    def _pairs(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        halves: dict[tuple[str, str], np.ndarray] = {}
        with tensors.explained(self.folder):
            for stored, tensor in tensors.read_files([self.folder / WEIGHTS]):
                name = tensors.plain_name(stored.removeprefix(_PREFIX))
                if not (found := _HALF.fullmatch(name)):
                    raise ValueError(f"{name} is no LoRA matrix of a linear layer")
                halves[f"{found[1]}.weight", found[2]] = tensor.astype(np.float32)
            return {name: (halves[name, "A"], halves[name, "B"]) for name, _ in halves}


def write(
    folder: Path,
    named: Iterable[tuple[str, np.ndarray]],
    config: ModelConfig,
    base: str,
    dtype: str,
) -> dict[str, int]:
    """Writes an adapter's two files, and returns each tensor's checksum."""
    weights = {_PREFIX + name: np.ascontiguousarray(tensor, dtype) for name, tensor in named}
    tensors.write_file(folder / WEIGHTS, weights)
    modules = {_HALF.findall(name)[0][0].rpartition(".")[2] for name in weights}
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": config.lora_rank,
        "lora_alpha": config.lora_alpha,
        "target_modules": sorted(modules),
    }
    (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    return {name: tensors.checksum(tensor) for name, tensor in weights.items()}


def _refuse_unimplemented(settings: dict) -> None:
    for name, value in (("peft_type", "LORA"), ("bias", "none")):
        if settings.get(name, value) != value:
            raise ValueError(f"{name}={settings[name]!r} is not supported")
    for name in _NOT_IMPLEMENTED:
        if settings.get(name):
            raise ValueError(f"{name}={settings[name]!r} is not supported")
    start = settings.get("init_lora_weights")
    if isinstance(start, str) and start.startswith(("pissa", "olora", "corda", "loftq")):
        raise ValueError(f"init_lora_weights={start!r} changes the base, and is not supported")
