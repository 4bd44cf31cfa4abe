"""The model families that the decoder can run, by the `model_type` of their `config.json`."""

from agentrl_jax.models.families.gemma import GEMMA3
from agentrl_jax.models.families.llama import LLAMA
from agentrl_jax.models.families.qwen import QWEN2, QWEN3

FAMILIES = {family.model_type: family for family in (LLAMA, QWEN2, QWEN3, GEMMA3)}
