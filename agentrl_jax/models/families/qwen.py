"""Qwen2, which Qwen2.5 also uses, and Qwen3. Each is Llama with one change to its attention."""

import dataclasses

from agentrl_jax.models.families.llama import LLAMA

QWEN2 = dataclasses.replace(
    LLAMA,
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults={"max_position_embeddings": 32768},
    has_qkv_biases=True,
)

QWEN3 = dataclasses.replace(
    LLAMA,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={"max_position_embeddings": 32768, "head_dim": 128},
    has_head_norms=True,
)
