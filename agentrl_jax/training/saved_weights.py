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

from agentrl_jax.learner.update import VALUE_HEAD
from agentrl_jax.models import lora, tensors
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import is_remote
from agentrl_jax.training.checkpoints import check_sum, reading, word_sums


@dataclasses.dataclass(frozen=True)
class SavedWeights:
    """Each stream raises at its end, unless it read the numbers that were saved."""

    run: RunFolder
    step: int
    base: ModelConfig

    @functools.cached_property
    def config(self) -> ModelConfig:
        """With the adapter's settings, if the run has one."""
        with reading(self.run, self.step) as record:
            return dataclasses.replace(self.base, **record["lora"])

    def merged(self) -> Iterator[tuple[str, np.ndarray]]:
        if not self.config.lora_rank:
            yield from self._read("params", param_shapes(self.base))
            return
        adapter = dict(self.adapter())
        for name, weight in self._read("reference", param_shapes(self.base)):
            if name.endswith("_proj.weight"):
                a, b = (adapter[name.replace(".weight", f".lora_{x}.weight")] for x in "AB")
                weight = weight + self.config.lora_scale * (b @ a)
            yield name, weight

    def adapter(self) -> Iterator[tuple[str, np.ndarray]]:
        return self._read("params", lora.adapter_shapes(self.config))

    def _read(self, part: str, shapes: Params) -> Iterator[tuple[str, np.ndarray]]:
        own = self.run.checkpoints / str(self.step) / part
        folder, total = self.run.reference if part == "reference" else own, 0
        with reading(self.run, self.step) as record:
            stored = functools.cache(functools.partial(_open, folder))
            for name, keys, layer in tensors.places(shapes):
                tensor = stored(keys)[... if layer is None else layer].read().result()
                total += int(word_sums([tensor])[0])
                yield name, tensor
            if part == "params" and record["critic"]:
                total += int(word_sums([stored((VALUE_HEAD,)).read().result()])[0])
            check_sum(folder, total, record["checksums"][part])


def _open(folder: epath.Path, keys: tuple[str, ...]) -> Any:
    """Orbax restores only whole arrays, and each of ours has all layers."""
    is_version_3 = json.loads((folder / "_METADATA").read_bytes())["use_zarr3"]
    base = os.fspath(folder) if is_remote(folder) else {"driver": "file", "path": f"{folder}/"}
    store = {"driver": "ocdbt", "base": base, "path": ".".join(keys)}
    spec = {"driver": "zarr3" if is_version_3 else "zarr", "kvstore": store}
    return tensorstore.open(spec, read=True).result()
