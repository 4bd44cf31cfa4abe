"""OLMo 3. Its norms follow the mixer and the MLP, and most of its layers slide."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentrl_jax.models.description import Layer, Mlp, Norms
from agentrl_jax.models.families.family import (
    FULL,
    SLIDING,
    Family,
    attention,
)

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig

_NORMS = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")


def _layer(config: ModelConfig, index: int) -> Layer:
    return Layer(attention(config, index, normed="all"), Mlp(config.intermediate_size), _NORMS)


OLMO3 = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    layer=_layer,
    defaults={
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "sliding_window": 4096,
        "sliding_window_pattern": 4,
    },
    layer_types=(FULL, SLIDING),
)
