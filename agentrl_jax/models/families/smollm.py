"""SmolLM3. It is Llama, with some layers that do not rotate their queries and keys."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentrl_jax.models.description import Layer, Mlp
from agentrl_jax.models.families.family import (
    Family,
    attention,
)
from agentrl_jax.models.layers.rope import NO_ROTATION

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig


def _layer(config: ModelConfig, index: int) -> Layer:
    rotates = (index + 1) % config.setting("no_rope_layer_interval") != 0
    if listed := config.setting("no_rope_layers"):
        rotates = listed[index]  # Despite its name, the list has 1 for the layers with RoPE.
    mixer = attention(config, index, rope=config.rope if rotates else NO_ROTATION)
    return Layer(mixer, Mlp(config.intermediate_size))


SMOLLM3 = Family(
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    layer=_layer,
    defaults={
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
    },
    own={"no_rope_layers": None, "no_rope_layer_interval": 4},
)
