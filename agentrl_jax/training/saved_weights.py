"""A checkpoint's weights, a tensor at a time or onto devices, whatever mesh wrote them."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorstore
from etils import epath

from agentrl_jax.base.bound import Bound
from agentrl_jax.envs.roles import POLICY
from agentrl_jax.learner.state import VALUE_HEAD
from agentrl_jax.models import lora, naming
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.reading import read_shards
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.runs.card import base_model_of
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.settings import IN_PYTHON
from agentrl_jax.runs.storage import is_remote
from agentrl_jax.training.checkpoints import check_sum, checksum_of, item_name, reading, word_sums


@dataclasses.dataclass(frozen=True)
class SavedWeights:
    """Streams of named tensors. Each raises at its end, unless it read what was saved.

    Attributes:
      base: the model's configuration, without an adapter.
      policy: which of the run's to read.
    """

    run: RunFolder
    step: int
    base: ModelConfig
    policy: str = POLICY

    @property
    def _params(self) -> str:
        return item_name("params", self.policy)

    @functools.cached_property
    def config(self) -> ModelConfig:
        """With the adapter's settings, if the run has one."""
        with reading(self.run, self.step) as record:
            return dataclasses.replace(self.base, **record["lora"])

    def continued(self) -> ModelConfig | None:
        """The configuration with which another run would go on with its adapter, if it has one."""
        if not self.config.lora_rank:
            return None
        base = self.config.lora_base or base_model_of(self.run) or IN_PYTHON
        return dataclasses.replace(self.config, lora_base=base)

    def merged(self) -> Iterator[tuple[str, np.ndarray]]:
        """The policy's weights, with any adapter added to them."""
        if not self.config.lora_rank:
            yield from self._read(self._params, param_shapes(self.base))
            return
        adapter = dict(self.adapter())
        for name, weight in self._read("reference", lora.starting_shapes(self.config)):
            down = adapter.get(name.removesuffix("weight") + "lora_A.weight")
            if down is not None:
                up = adapter[name.removesuffix("weight") + "lora_B.weight"]
                weight = weight + self.config.lora_scale * (up @ down)
            if name not in adapter:  # The reference may have the adapter that the run began with.
                yield name, weight

    def adapter(self) -> Iterator[tuple[str, np.ndarray]]:
        return self._read(self._params, lora.adapter_shapes(self.config))

    def adapted_shards(self, replicas: Replicas) -> Params:
        """The base and the adapter on the devices, of which this host reads only its parts."""
        base = self._read_shards(replicas, "reference", lora.starting_shapes(self.config))
        adapter = self._read_shards(replicas, self._params, lora.adapter_shapes(self.config))
        return lora.attach(base, adapter)

    def merged_shards(self, replicas: Replicas) -> Params:
        """As `adapted_shards`, for the weights of `merged`."""
        shapes = param_shapes(self.base)
        if not self.config.lora_rank:
            return self._read_shards(replicas, self._params, shapes)
        weights = self.adapted_shards(replicas)
        base = lora.part_of(weights, shapes)
        adapter = lora.part_of(weights, lora.adapter_shapes(self.config))
        specs = sharding.specs(base)
        merge = Bound(lora.merge, scale=self.config.lora_scale)
        program = replicas.compile_whole(merge, (specs, sharding.specs(adapter)), specs, donate=[0])
        return program(base, adapter)

    def _read(self, part: str, shapes: Params) -> Iterator[tuple[str, np.ndarray]]:
        total = 0
        with reading(self.run, self.step) as record:
            open_array = functools.cache(functools.partial(_open, self._folder(part)))
            for place in naming.places(shapes, self.base):
                tensor = open_array(place.keys)[place.where].read().result()
                total += _word_sum(tensor)
                yield place.name, place.as_in_file(tensor)
            self._check_total(part, total, record)

    def _read_shards(self, replicas: Replicas, part: str, shapes: Params) -> Params:
        with reading(self.run, self.step) as record:
            open_array = functools.cache(functools.partial(_open, self._folder(part)))
            weights = read_shards(
                replicas, shapes, lambda keys, index: open_array(keys)[index].read().result()
            )
            self._check_total(part, checksum_of(weights), record)
        return weights

    def _check_total(self, part: str, total: int, record: Mapping[str, Any]) -> None:
        """`total` lacks any value head, which is no part of the policy."""
        if part == self._params and record["critic"]:
            total += _word_sum(_open(self._folder(part), (VALUE_HEAD,)).read().result())
        check_sum(self._folder(part), total, record["checksums"][part])

    def _folder(self, part: str) -> epath.Path:
        if part == "reference":
            return self.run.reference
        return self.run.checkpoints / str(self.step) / part


def _word_sum(tensor: np.ndarray) -> int:
    return int(word_sums([tensor])[0])


def _open(folder: epath.Path, keys: tuple[str, ...]) -> Any:
    """Orbax restores only whole arrays, and each of ours has all layers."""
    is_version_3 = json.loads((folder / "_METADATA").read_bytes())["use_zarr3"]
    base = os.fspath(folder) if is_remote(folder) else {"driver": "file", "path": f"{folder}/"}
    store = {"driver": "ocdbt", "base": base, "path": ".".join(keys)}
    spec = {"driver": "zarr3" if is_version_3 else "zarr", "kvstore": store}
    return tensorstore.open(spec, read=True).result()
