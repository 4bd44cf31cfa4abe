"""Llama, and the models that share its layers, such as SmolLM2."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentrl_jax.models.description import Layer, Mlp
from agentrl_jax.models.families.family import (
    Family,
    attention,
)

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig


def _layer(config: ModelConfig, index: int) -> Layer:
    return Layer(attention(config, index), Mlp(config.intermediate_size))


LLAMA = Family(model_type="llama", architecture="LlamaForCausalLM", layer=_layer)
