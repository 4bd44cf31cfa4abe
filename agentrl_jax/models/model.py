"""A model that is ready to run: its shape, its tokenizer, and its devices."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.models import lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.tensors import Tensors
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.parallel.sharding import EXPERT
from agentrl_jax.text.chat import Chat


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A language model, as `load_model` returns it. It holds no weights: `weights()` reads them."""

    config: ModelConfig  # With the adapter's settings.
    chat: Chat
    dtype: str  # Of matrix products.
    replicas: Replicas
    read_params: Callable[[Replicas], Params]  # In float32, and without a new adapter.
    folder: Path | None = None  # Holds the tokenizer's files.
    other_parts: Callable[[], Tensors] = tuple  # As in `tensors.other_parts`.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For a run to record.
    # From the name of another policy of its run to that one's `read_params`, if there is one.
    other_policy: Callable[[str], Callable[[Replicas], Params] | None] = lambda name: None

    def weights(self) -> Params:
        """Reads the weights onto the devices, as a dictionary of float32 arrays.

        With LoRA they include an adapter. A new one changes nothing until it is trained.
        """
        params = self.read_params(self.replicas)
        if self.config.lora_rank:
            params = lora.attach(params, lora.first_adapter(self.config, params, seed=0))
        return self.replicas.share(params)

    def __repr__(self) -> str:
        name = self.settings.get("model", self.config.model_type)
        sizes = self.replicas.shape.items()
        mesh = ",".join(f"{axis}={n}" for axis, n in sizes if axis != EXPERT or self.config.experts)
        adapter = f", lora_rank={self.config.lora_rank}" if self.config.lora_rank else ""
        return f"Model({name!r}, mesh={mesh!r}, dtype={self.dtype!r}{adapter})"
