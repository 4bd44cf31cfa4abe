"""A checkpoint's weights, read a tensor at a time on one CPU, whatever mesh wrote them."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorstore
from etils import epath

from agentrl_jax.learner.state import VALUE_HEAD
from agentrl_jax.models import lora, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import is_remote
from agentrl_jax.training.checkpoints import check_sum, reading, word_sums


@dataclasses.dataclass(frozen=True)
class SavedWeights:
    """Streams of named tensors. Each raises at its end, unless it read what was saved.

    Attributes:
      base: the model's configuration, without an adapter.
    """

    run: RunFolder
    step: int
    base: ModelConfig

    @functools.cached_property
    def config(self) -> ModelConfig:
        """With the adapter's settings, if the run has one."""
        with reading(self.run, self.step) as record:
            return dataclasses.replace(self.base, **record["lora"])

    def merged(self) -> Iterator[tuple[str, np.ndarray]]:
        """The policy's weights, with any adapter added to them."""
        if not self.config.lora_rank:
            yield from self._read("params", param_shapes(self.base))
            return
        adapter = dict(self.adapter())
        for name, weight in self._read("reference", param_shapes(self.base)):
            if name.endswith("_proj.weight"):
                down = adapter[name.replace(".weight", ".lora_A.weight")]
                up = adapter[name.replace(".weight", ".lora_B.weight")]
                weight = weight + self.config.lora_scale * (up @ down)
            yield name, weight

    def adapter(self) -> Iterator[tuple[str, np.ndarray]]:
        return self._read("params", lora.adapter_shapes(self.config))

    def _read(self, part: str, shapes: Params) -> Iterator[tuple[str, np.ndarray]]:
        if part == "reference":
            folder = self.run.reference
        else:
            folder = self.run.checkpoints / str(self.step) / part
        total = 0
        with reading(self.run, self.step) as record:
            open_array = functools.cache(functools.partial(_open, folder))
            for name, keys, layer in tensors.places(shapes):
                array = open_array(keys)
                if layer is not None:
                    array = array[layer]
                tensor = array.read().result()
                total += _word_sum(tensor)
                yield name, tensor
            if part == "params" and record["critic"]:
                total += _word_sum(open_array((VALUE_HEAD,)).read().result())
            check_sum(folder, total, record["checksums"][part])


def _word_sum(tensor: np.ndarray) -> int:
    return int(word_sums([tensor])[0])


def _open(folder: epath.Path, keys: tuple[str, ...]) -> Any:
    """Orbax restores only whole arrays, and each of ours has all layers."""
    is_version_3 = json.loads((folder / "_METADATA").read_bytes())["use_zarr3"]
    base = os.fspath(folder) if is_remote(folder) else {"driver": "file", "path": f"{folder}/"}
    store = {"driver": "ocdbt", "base": base, "path": ".".join(keys)}
    spec = {"driver": "zarr3" if is_version_3 else "zarr", "kvstore": store}
    return tensorstore.open(spec, read=True).result()
