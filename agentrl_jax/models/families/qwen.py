"""Qwen2, which Qwen2.5 also uses, and Qwen3 with and without experts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from agentrl_jax.models.description import Experts, Layer, Mlp
from agentrl_jax.models.families.family import (
    Family,
    Settings,
    attention,
)

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig


def _qwen2_layer(config: ModelConfig, index: int) -> Layer:
    return Layer(attention(config, index, has_biases=True), Mlp(config.intermediate_size))


def _qwen3_layer(config: ModelConfig, index: int) -> Layer:
    return Layer(attention(config, index, normed="head"), Mlp(config.intermediate_size))


def _layer_with_experts(config: ModelConfig, index: int) -> Layer:
    dense = _qwen3_layer(config, index)
    is_skipped = (index + 1) % config.setting("decoder_sparse_step") != 0
    if is_skipped or index in config.setting("mlp_only_layers"):
        return dense
    experts = Experts(
        count=config.setting("num_experts"),
        active=config.setting("num_experts_per_tok"),
        size=config.setting("moe_intermediate_size"),
        renormalized=config.setting("norm_topk_prob"),
    )
    return Layer(dense.mixer, experts)


def _with_num_experts(settings: Settings) -> Settings:
    """transformers 5 saves it under another name."""
    if "num_local_experts" in settings:
        return settings | {"num_experts": settings["num_local_experts"]}
    return settings


QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    layer=_qwen2_layer,
    defaults={"max_position_embeddings": 32768},
)

QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    layer=_qwen3_layer,
    defaults={"max_position_embeddings": 32768, "head_dim": 128},
)

QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    layer=_layer_with_experts,
    defaults={"max_position_embeddings": 32768, "num_key_value_heads": 4},
    own={
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
        "mlp_only_layers": (),
    },
    respell=_with_num_experts,
    splits_experts=True,
)
