"""Qwen3.5, with and without experts. Most of its layers have DeltaNet in place of attention."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from agentrl_jax.models.description import Attention, DeltaNet, Experts, Layer, Mlp
from agentrl_jax.models.families.family import (
    FULL,
    LINEAR,
    Family,
    Settings,
    attention,
    every_nth_full,
)

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig

_SHARE = "partial_rotary_factor"


def _mixer(config: ModelConfig, index: int) -> Attention | DeltaNet:
    usual = every_nth_full(index + 1, config.setting("full_attention_interval"), LINEAR)
    if (config.setting("layer_types") or usual)[index] == FULL:
        return attention(config, index, normed="head", has_output_gate=True)
    return DeltaNet(
        key_heads=config.setting("linear_num_key_heads"),
        value_heads=config.setting("linear_num_value_heads"),
        key_size=config.setting("linear_key_head_dim"),
        value_size=config.setting("linear_value_head_dim"),
        taps=config.setting("linear_conv_kernel_dim"),
    )


def _layer(config: ModelConfig, index: int) -> Layer:
    return Layer(_mixer(config, index), Mlp(config.intermediate_size))


def _layer_with_experts(config: ModelConfig, index: int) -> Layer:
    experts = Experts(
        count=config.setting("num_experts"),
        active=config.setting("num_experts_per_tok"),
        size=config.setting("moe_intermediate_size"),
        shared=Mlp(config.setting("shared_expert_intermediate_size")),
    )
    return Layer(_mixer(config, index), experts)


def _with_share_in_rope(settings: Settings) -> Settings:
    settings = dict(settings)
    share = {_SHARE: settings.pop(_SHARE, 0.25)}
    return settings | {"rope_parameters": share | settings.get("rope_parameters", {})}


QWEN3_5 = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    layer=_layer,
    norms_add_one=True,
    defaults={"max_position_embeddings": 32768, "head_dim": 256, "num_key_value_heads": 4},
    own={
        "layer_types": None,
        "full_attention_interval": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
    fixed={"hidden_act": "silu", "attn_output_gate": True, "mlp_only_layers": []},
    respell=_with_share_in_rope,
    layer_types=(FULL, LINEAR),
    rope_settings=(_SHARE, "mrope_section", "mrope_interleaved"),  # The last two concern images.
    is_in_transformers_4=False,
    multimodal_type="qwen3_5",
    stays_whole=True,
)

QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    layer=_layer_with_experts,
    defaults={**QWEN3_5.defaults, "num_key_value_heads": 2, "intermediate_size": 0},
    own={
        **QWEN3_5.own,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    multimodal_type="qwen3_5_moe",
    tensor_names={
        name: f"mlp.shared_expert.{name}.weight" for name in ("gate_proj", "up_proj", "down_proj")
    },
)
