"""The decoder's shape, and its form in a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models.layers.rope import Rope
from agentrl_jax.parallel.sharding import FSDP, TENSOR

# Settings that change the computation, with the only value that the decoder implements.
_FIXED = {
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "use_sliding_window": False,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "auto_map": None,
}
GEMMA = "gemma3_text"
_ARCHITECTURES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", GEMMA: "Gemma3"}
_SLIDING, _FULL = "sliding_attention", "full_attention"
# What transformers assumes where a file is silent, if that differs from Llama's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    GEMMA: {
        **{"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4},
        **{"head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": True},
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256},
        **{"sliding_window": 4096, "sliding_window_pattern": 6},
    },
}
_NOT_IN_FILES = ("rope", "sliding", "lora_rank", "lora_alpha")


@dataclasses.dataclass(frozen=True)
class Sliding:
    """In the chosen `layers`, a token sees the last `window` tokens, with a `rope` of their own."""

    layers: tuple[bool, ...]
    window: int
    rope: Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Fields have Hugging Face's names, and its defaults for Llama, but for the last four.

    Qwen2 adds biases to the queries, keys and values. Qwen3 normalises each query and key head. So
    does Gemma 3, which also normalises each sublayer's output, and has sliding layers.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    model_type: str = "llama"
    query_pre_attn_scalar: float | None = None
    rope: Rope = dataclasses.field(default_factory=Rope)
    sliding: Sliding | None = None
    lora_rank: int = 0
    lora_alpha: float = 0.0

    @property
    def context(self) -> int:
        return max(self.max_position_embeddings, self.rope.reach())

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the dialects of transformers 4 and 5, and refuses what we do not implement."""
        if config.get("model_type") == "gemma3":  # With images. Only its text model is used.
            quantized = {"quantization_config": config.get("quantization_config")}
            config = {"model_type": GEMMA, **config.get("text_config", {}), **quantized}
        if (family := config.get("model_type")) not in _ARCHITECTURES:
            known = ", ".join(_ARCHITECTURES)
            raise UsageError(f"model_type {family!r} is not supported; these are: {known}.")
        given = {name: value for name, value in config.items() if value is not None}
        settings = _DEFAULTS.get(family, {}) | given
        own = [f"{_ARCHITECTURES[family]}ForCausalLM"]
        for name, value in {**_FIXED, **_activation(family), "architectures": own}.items():
            if settings.get(name, value) != value:
                raise UsageError(f"{name}={settings[name]!r} in config.json is not supported.")
        try:
            heads = settings["num_attention_heads"]
            settings.setdefault("num_key_value_heads", heads)
            settings.setdefault("head_dim", settings["hidden_size"] // heads)
            fields = [f for f in dataclasses.fields(cls) if f.name not in _NOT_IN_FILES]
            plain = {
                f.name: settings[f.name]
                for f in fields
                if f.name in settings or f.default is dataclasses.MISSING
            }
            return cls(**plain, **_positions(settings))
        except KeyError as missing:
            raise UsageError(f"config.json has no {missing}.") from None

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
        plain = {k: v for k, v in vars(self).items() if k not in _NOT_IN_FILES and v is not None}
        positions: dict[str, Any] = {
            "rope_theta": self.rope.theta,
            "rope_scaling": None if self.rope.kind == "default" else self.rope.scaling(),
            "rope_parameters": _parameters(self.rope),
        }
        if sliding := self.sliding:
            positions |= {
                "rope_local_base_freq": sliding.rope.theta,
                "rope_parameters": {
                    _FULL: _parameters(self.rope),
                    _SLIDING: _parameters(sliding.rope),
                },
                "layer_types": [_SLIDING if slides else _FULL for slides in sliding.layers],
                "sliding_window": sliding.window,
            }
        return {
            "architectures": [f"{_ARCHITECTURES[self.model_type]}ForCausalLM"],
            **plain,
            **_activation(self.model_type),
            **positions,
            "dtype": dtype,
            "torch_dtype": dtype,
        }


def _activation(family: str) -> dict[str, str]:
    return {"hidden_activation": "gelu_pytorch_tanh"} if family == GEMMA else {"hidden_act": "silu"}


def _parameters(rope: Rope) -> dict[str, Any]:
    return rope.scaling() | {"rope_theta": rope.theta}


def _positions(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`rope` and `sliding`. A `rope_scaling` that a user adds to either dialect counts."""
    is_gemma, layers = settings["model_type"] == GEMMA, settings["num_hidden_layers"]
    kinds = settings.get("layer_types") or [
        _SLIDING if is_gemma and (i + 1) % settings["sliding_window_pattern"] else _FULL
        for i in range(layers)
    ]
    if len(kinds) != layers or set(kinds) - {_FULL, *[_SLIDING] * is_gemma}:
        raise UsageError(f"layer_types {sorted(set(kinds))} for {layers} layers are not supported.")
    new, context = (
        settings.get("rope_parameters", {}),
        settings.get("max_position_embeddings", 2048),
    )
    given = new.get(_FULL, new) | settings.get("rope_scaling", {})
    if "type" in settings.get("rope_scaling", ()):
        given["rope_type"] = settings["rope_scaling"].get("rope_type", given["type"])
    rope = Rope.from_hf(given, settings.get("rope_theta", 1e4), context)
    if not is_gemma:
        return {"rope": rope}
    local = Rope.from_hf(new.get(_SLIDING), settings["rope_local_base_freq"], context)
    if local.kind != "default":  # transformers 4 could not be told of it.
        raise UsageError(f"rope_type {local.kind!r} is not supported in sliding layers.")
    slides = tuple(kind == _SLIDING for kind in kinds)
    return {"rope": rope, "sliding": Sliding(slides, settings["sliding_window"], local)}
