"""Gemma 3's text model. It has a norm on both sides of each part, and sliding layers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax

from agentrl_jax.models.description import Ends, Layer, Mlp, Norms
from agentrl_jax.models.families.family import (
    FULL,
    SLIDING,
    Family,
    attention,
)

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig

NORMS = Norms(
    before_mixer="input_layernorm",
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def _layer(config: ModelConfig, index: int) -> Layer:
    return Layer(attention(config, index, normed="head"), Mlp(config.intermediate_size), NORMS)


GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    layer=_layer,
    ends=lambda config: Ends(embedding_scale=config.hidden_size**0.5),
    activation=jax.nn.gelu,
    norms_add_one=True,
    defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    fixed={"hidden_activation": "gelu_pytorch_tanh"},
    layer_types=(FULL, SLIDING),
    multimodal_type="gemma3",
)
