"""The decoder's shape, and its form in a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models.families import FAMILIES
from agentrl_jax.models.families.family import Family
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
_SLIDING = "sliding_attention"
_FULL = "full_attention"
_NOT_IN_FILES = ("rope", "sliding", "lora_rank", "lora_alpha")


@dataclasses.dataclass(frozen=True)
class Sliding:
    """In the chosen `layers`, a token sees the last `window` tokens, with a `rope` of their own."""

    layers: tuple[bool, ...]
    window: int
    rope: Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A decoder's sizes and settings.

    Fields have Hugging Face's names, and its defaults for Llama, but for the last four.
    `model_type` names the family, which describes the rest.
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
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def context(self) -> int:
        """The most tokens that the model can read."""
        return max(self.max_position_embeddings, self.rope.reach())

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the dialects of transformers 4 and 5, and refuses what we do not implement."""
        config = _text_part(config)
        model_type = config.get("model_type")
        if model_type not in FAMILIES:
            known = ", ".join(FAMILIES)
            raise UsageError(f"model_type {model_type!r} is not supported; these are: {known}.")
        family = FAMILIES[model_type]
        given = {name: value for name, value in config.items() if value is not None}
        settings = {**family.defaults, **given}
        _refuse_unimplemented(settings, family)
        try:
            heads = settings["num_attention_heads"]
            settings.setdefault("num_key_value_heads", heads)
            settings.setdefault("head_dim", settings["hidden_size"] // heads)
            fields = {}
            for field in dataclasses.fields(cls):
                is_wanted = field.name in settings or field.default is dataclasses.MISSING
                if is_wanted and field.name not in _NOT_IN_FILES:
                    fields[field.name] = settings[field.name]
            sliding = _read_sliding(settings, family)
            return cls(**fields, rope=_read_rope(settings), sliding=sliding)
        except KeyError as missing:
            raise UsageError(f"config.json has no {missing}.") from None

    def to_hf(self, dtype: str) -> dict[str, Any]:
        """Writes both dialects: transformers 4 silently ignores the keys of version 5."""
        config: dict[str, Any] = {"architectures": [self.family.architecture]}
        for name, value in vars(self).items():
            if name not in _NOT_IN_FILES and value is not None:
                config[name] = value
        config.update(self.family.activation_setting)
        config["rope_theta"] = self.rope.theta
        config["rope_scaling"] = None if self.rope.kind == "default" else self.rope.scaling()
        if self.sliding:
            config["rope_parameters"] = {
                _FULL: self.rope.parameters(),
                _SLIDING: self.sliding.rope.parameters(),
            }
            config["rope_local_base_freq"] = self.sliding.rope.theta
            config["layer_types"] = [_SLIDING if x else _FULL for x in self.sliding.layers]
            config["sliding_window"] = self.sliding.window
        else:
            config["rope_parameters"] = self.rope.parameters()
        return config | {"dtype": dtype, "torch_dtype": dtype}

    def check_mesh(self, shape: Mapping[str, int]) -> None:
        """Refuses a mesh whose axes do not divide what they split."""
        splits = {
            FSDP: ["hidden_size"],
            TENSOR: ["num_key_value_heads", "intermediate_size", "vocab_size"],
        }
        for axis, names in splits.items():
            for name in names:
                size = getattr(self, name)
                if size % shape[axis] != 0:
                    raise UsageError(
                        f"`mesh`: {axis}={shape[axis]} must divide the model's {name}, {size}."
                    )


def _text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a model that also reads images, only the text model is used."""
    for family in FAMILIES.values():
        if family.multimodal_type and config.get("model_type") == family.multimodal_type:
            return {
                "model_type": family.model_type,
                **config.get("text_config", {}),
                "quantization_config": config.get("quantization_config"),
            }
    return config


def _refuse_unimplemented(settings: Mapping[str, Any], family: Family) -> None:
    implemented = {**_FIXED, **family.activation_setting, "architectures": [family.architecture]}
    for name, value in implemented.items():
        if name in settings and settings[name] != value:
            raise UsageError(f"{name}={settings[name]!r} in config.json is not supported.")


def _read_rope(settings: Mapping[str, Any]) -> Rope:
    """That of the full layers. A `rope_scaling` that a user adds to either dialect counts."""
    parameters = settings.get("rope_parameters", {})
    scaling = settings.get("rope_scaling", {})
    given = parameters.get(_FULL, parameters) | scaling
    if "type" in scaling:
        given["rope_type"] = scaling.get("rope_type", scaling["type"])
    return Rope.from_hf(given, settings.get("rope_theta", Rope.theta), _context(settings))


def _read_sliding(settings: Mapping[str, Any], family: Family) -> Sliding | None:
    count = settings["num_hidden_layers"]
    kinds = settings.get("layer_types") or _default_layer_types(settings, family)
    supported = {_FULL, _SLIDING} if family.has_sliding_layers else {_FULL}
    if len(kinds) != count or not supported.issuperset(kinds):
        raise UsageError(f"layer_types {sorted(set(kinds))} for {count} layers are not supported.")
    if not family.has_sliding_layers:
        return None
    parameters = settings.get("rope_parameters", {}).get(_SLIDING)
    rope = Rope.from_hf(parameters, settings["rope_local_base_freq"], _context(settings))
    if rope.kind != "default":  # transformers 4 could not be told of it.
        raise UsageError(f"rope_type {rope.kind!r} is not supported in sliding layers.")
    layers = tuple(kind == _SLIDING for kind in kinds)
    return Sliding(layers=layers, window=settings["sliding_window"], rope=rope)


def _default_layer_types(settings: Mapping[str, Any], family: Family) -> list[str]:
    count = settings["num_hidden_layers"]
    if not family.has_sliding_layers:
        return [_FULL] * count
    period = settings["sliding_window_pattern"]
    return [_FULL if number % period == 0 else _SLIDING for number in range(1, count + 1)]


def _context(settings: Mapping[str, Any]) -> int:
    return settings.get("max_position_embeddings", ModelConfig.max_position_embeddings)
