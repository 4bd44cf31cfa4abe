"""The decoder's shape, and its form in a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentrl_jax.errors import UsageError

# Settings that change the computation, with the only value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A Llama decoder. Fields have Hugging Face's names and defaults."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the dialects of transformers 4 and 5, and refuses what we do not implement."""
        if config.get("model_type") != "llama":
            raise UsageError(f"model_type {config.get('model_type')!r} is not supported; llama is.")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        settings = {key: value for key, value in {**config, **rope}.items() if value is not None}
        for name, value in {**_FIXED, "rope_type": "default", "type": "default"}.items():
            if settings.get(name, value) != value:
                raise UsageError(f"{name}={settings[name]!r} in config.json is not supported.")
        try:
            heads = settings["num_attention_heads"]
            settings.setdefault("num_key_value_heads", heads)
            settings.setdefault("head_dim", settings["hidden_size"] // heads)
            fields = dataclasses.fields(cls)
            required = {
                f.name: settings[f.name] for f in fields if f.default is dataclasses.MISSING
            }
        except KeyError as missing:
            raise UsageError(f"config.json has no {missing}.") from None
        return cls(**{f.name: settings[f.name] for f in fields if f.name in settings} | required)

    def to_hf(self, dtype: str) -> dict[str, Any]:
        """Writes both dialects: transformers 4 silently ignores the keys of version 5."""
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            **dataclasses.asdict(self),
            "hidden_act": "silu",
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "dtype": dtype,
            "torch_dtype": dtype,
        }
