"""Granite's mixtures of experts. They have Llama's attention, and four constant factors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentrl_jax.models.description import Ends, Experts, Layer
from agentrl_jax.models.families.family import (
    Family,
    attention,
)

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig


def _layer(config: ModelConfig, index: int) -> Layer:
    experts = Experts(
        count=config.setting("num_local_experts"),
        active=config.setting("num_experts_per_tok"),
        size=config.intermediate_size,
    )
    mixer = attention(config, index, scale=config.setting("attention_multiplier"))
    return Layer(mixer, experts, residual_scale=config.setting("residual_multiplier"))


def _ends(config: ModelConfig) -> Ends:
    return Ends(config.setting("embedding_multiplier"), config.setting("logits_scaling"))


GRANITE_MOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    layer=_layer,
    ends=_ends,
    own={
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "embedding_multiplier": 1.0,
        "logits_scaling": 1.0,
    },
    tensor_names={
        "router": "block_sparse_moe.router.layer.weight",
        "experts_gate_up": "block_sparse_moe.input_linear.weight",
        "experts_down": "block_sparse_moe.output_linear.weight",
    },
)
