"""The model families that the decoder can run, by the `model_type` of their `config.json`."""

from agentrl_jax.models.families import (
    gemma,
    gemma4,
    granite,
    llama,
    olmo,
    qwen,
    qwen_hybrid,
    smollm,
)

_ALL = (
    llama.LLAMA,
    smollm.SMOLLM3,
    olmo.OLMO3,
    granite.GRANITE_MOE,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
    qwen_hybrid.QWEN3_5,
    qwen_hybrid.QWEN3_5_MOE,
    gemma.GEMMA3,
    gemma4.GEMMA4,
)
FAMILIES = {family.model_type: family for family in _ALL}
