"""The shapes of known models, for planning and benchmarks without their files.

Settings that change no shape, such as RoPE's base, keep their defaults.
"""

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.layers.rope import Rope

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    SMOLLM2_135M: ModelConfig(
        model_type="llama",
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        head_dim=64,
        vocab_size=49152,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    ),
    "Qwen/Qwen3-0.6B": ModelConfig(
        model_type="qwen3",
        num_hidden_layers=28,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
    ),
    "Qwen/Qwen3-4B": ModelConfig(
        model_type="qwen3",
        num_hidden_layers=36,
        hidden_size=2560,
        intermediate_size=9728,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        max_position_embeddings=40960,
        tie_word_embeddings=True,
    ),
    "Qwen/Qwen3-8B": ModelConfig(
        model_type="qwen3",
        num_hidden_layers=36,
        hidden_size=4096,
        intermediate_size=12288,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
        max_position_embeddings=40960,
    ),
    "Qwen/Qwen2.5-7B": ModelConfig(
        model_type="qwen2",
        num_hidden_layers=28,
        hidden_size=3584,
        intermediate_size=18944,
        num_attention_heads=28,
        num_key_value_heads=4,
        head_dim=128,
        vocab_size=152064,
        max_position_embeddings=131072,
    ),
    "Qwen/Qwen3-30B-A3B": ModelConfig(
        model_type="qwen3_moe",
        num_hidden_layers=48,
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        vocab_size=151936,
        max_position_embeddings=40960,
        own=(("norm_topk_prob", True),),  # It has the family's 128 experts of 768 units, 8 active.
    ),
    "ibm-granite/granite-3.1-1b-a400m-instruct": ModelConfig(
        model_type="granitemoe",
        num_hidden_layers=24,
        hidden_size=1024,
        intermediate_size=512,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=64,
        vocab_size=49155,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        own=(("num_experts_per_tok", 8), ("num_local_experts", 32)),
    ),
    # No published model. It has Qwen3.5's layers and heads, at a size that a CPU can time.
    "small-hybrid": ModelConfig(
        model_type="qwen3_5_text",
        num_hidden_layers=4,
        hidden_size=512,
        intermediate_size=1792,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=256,
        vocab_size=49152,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        rope=Rope(settings=(("partial_rotary_factor", 0.25),)),
        own=(("linear_num_key_heads", 8), ("linear_num_value_heads", 8)),
    ),
}
