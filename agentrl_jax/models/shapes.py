"""The shapes of known models, for planning and benchmarks without their files."""

from agentrl_jax.models.config import ModelConfig

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COLUMNS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
    "tie_word_embeddings",
)
_ROWS = {
    SMOLLM2_135M: ("llama", 30, 576, 1536, 9, 3, 64, 49152, 8192, True),
    "Qwen/Qwen3-4B": ("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, 40960, True),
    "Qwen/Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960, False),
    "Qwen/Qwen2.5-7B": ("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 131072, False),
}
# Settings that change no shape, such as RoPE's base, keep their defaults.
SHAPES = {
    name: ModelConfig.from_hf(dict(zip(_COLUMNS, row, strict=True))) for name, row in _ROWS.items()
}
