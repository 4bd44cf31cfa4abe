"""Gemma 3's text model. It has a norm on both sides of each sublayer, and sliding layers."""

import jax

from agentrl_jax.models.families.family import Family

GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    multimodal_type="gemma3",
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
    activation=jax.nn.gelu,
    activation_setting={"hidden_activation": "gelu_pytorch_tanh"},
    has_head_norms=True,
    has_sliding_layers=True,
    attention_output_norm="post_attention_layernorm",
    mlp_input_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
    norms_add_one=True,
    scales_embeddings=True,
)
