"""The decoder's shape, and its form in a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentrl_jax.errors import UsageError
from agentrl_jax.sharding import FSDP, TENSOR

# Settings that change the computation, with the only value that the decoder implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "use_sliding_window": False,
}
_ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Fields have Hugging Face's names, and its defaults for Llama.

    Qwen2 adds biases to the queries, keys and values. Qwen3 normalises each query and key head.
    """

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
    model_type: str = "llama"

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the dialects of transformers 4 and 5, and refuses what we do not implement."""
        if (family := config.get("model_type")) not in _ARCHITECTURES:
            known = ", ".join(_ARCHITECTURES)
            raise UsageError(f"model_type {family!r} is not supported; these are: {known}.")
        if other := set(config.get("layer_types") or ()) - {"full_attention"}:
            raise UsageError(f"layer_types {sorted(other)} in config.json are not supported.")
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        settings = {key: value for key, value in {**config, **rope}.items() if value is not None}
        for name, value in {**_FIXED, "rope_type": "default", "type": "default"}.items():
            if settings.get(name, value) != value:
                raise UsageError(f"{name}={settings[name]!r} in config.json is not supported.")
        try:
            heads = settings["num_attention_heads"]
            settings.setdefault("num_key_value_heads", heads)
            settings.setdefault(
                "head_dim", 128 if family == "qwen3" else settings["hidden_size"] // heads
            )
            fields = dataclasses.fields(cls)
            required = {
                f.name: settings[f.name] for f in fields if f.default is dataclasses.MISSING
            }
        except KeyError as missing:
            raise UsageError(f"config.json has no {missing}.") from None
        return cls(**{f.name: settings[f.name] for f in fields if f.name in settings} | required)

    def check_mesh(self, shape: Mapping[str, int]) -> None:
        """Refuses a mesh whose axes do not divide what they split."""
        splits = {
            FSDP: ["hidden_size"],
            TENSOR: ["num_key_value_heads", "intermediate_size", "vocab_size"],
        }
        for axis, names in splits.items():
            for name in names:
                if (size := getattr(self, name)) % shape[axis]:
                    raise UsageError(
                        f"--mesh: {axis}={shape[axis]} must divide the model's {name}, {size}."
                    )

    def to_hf(self, dtype: str) -> dict[str, Any]:
        """Writes both dialects: transformers 4 silently ignores the keys of version 5."""
        return {
            "architectures": [f"{_ARCHITECTURES[self.model_type]}ForCausalLM"],
            **dataclasses.asdict(self),
            "hidden_act": "silu",
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "dtype": dtype,
            "torch_dtype": dtype,
        }
