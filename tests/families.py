"""Small models of each family, as their `config.json` would describe them."""

from agentrl_jax.models.config import ModelConfig

SMALL = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
SMALL |= {"bos_token_id": None, "pad_token_id": None}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_THETA = {"rope_theta": 5e5}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [1, 1, 0]},
}
_GEMMA4 = {"model_type": "gemma4_text", "head_dim": 8, "global_head_dim": 16, "sliding_window": 24}

# These also exist in transformers 4.
OLDER = {
    "llama": {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 256}, **_THETA},
    "qwen2": _THETA,
    "qwen3": {"rope_scaling": _YARN, "head_dim": 16, "tie_word_embeddings": True, **_THETA},
    "gemma3_text": {
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "layer_types": [SLIDING, FULL, SLIDING],
        **{"head_dim": 16, "sliding_window": 24, "query_pre_attn_scalar": 10, **_THETA},
    },
}
NEWER = {
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo3": {"layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 24, "rope_scaling": _YARN},
    "granitemoe": {
        **{"num_local_experts": 8, "num_experts_per_tok": 3, "tie_word_embeddings": True},
        **{"attention_multiplier": 0.2, "residual_multiplier": 0.4},
        **{"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    },
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True, "head_dim": 16},
    "qwen3_moe_partly_dense": {**_EXPERTS, "model_type": "qwen3_moe", "mlp_only_layers": [1]},
    "qwen3_5_text": {**_HYBRID, "num_hidden_layers": 6, "layer_types": [LINEAR, LINEAR, FULL] * 2},
    "qwen3_5_moe_text": {
        **_HYBRID,
        **_EXPERTS,
        **{"shared_expert_intermediate_size": 24, "layer_types": [LINEAR, FULL, LINEAR]},
    },
    "gemma4_small": {
        **_GEMMA4,
        **{"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2},
        **{"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 288},
        **{"use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    },
    "gemma4_experts": {
        **_GEMMA4,
        **{"layer_types": [SLIDING, SLIDING, FULL], "hidden_size_per_layer_input": 0},
        **{"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2},
        **{"enable_moe_block": True, "top_k_experts": 2},
        **{"num_experts": 8, "moe_intermediate_size": 16},
    },
}


def settings(name):
    return SMALL | {"model_type": name} | (OLDER | NEWER)[name]


def config(name, **changes):
    return ModelConfig.from_hf(settings(name) | changes)
