"""Llama, and the models that share its layers, such as SmolLM2."""

import jax

from agentrl_jax.models.families.family import Family

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    defaults={},
    activation=jax.nn.silu,
    activation_setting={"hidden_act": "silu"},
    mlp_input_norm="post_attention_layernorm",
)
