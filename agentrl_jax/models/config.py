"""The decoder's shape, and its form in a Hugging Face `config.json`."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models.description import Attention, DeltaNet, Ends, Experts, Layer, Mlp
from agentrl_jax.models.families import FAMILIES
from agentrl_jax.models.families.family import FULL, SLIDING, Family, every_nth_full
from agentrl_jax.models.layers.rope import Rope
from agentrl_jax.parallel.sharding import EXPERT, FSDP, TENSOR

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
    "output_router_logits": False,  # It would add a loss that balances the experts.
}
_NOT_IN_FILES = ("rope", "sliding", "own", "whole", "lora_rank", "lora_alpha", "lora_base")
_FIRST_STACK = "layers"


def is_stack(key: str) -> bool:
    """Whether a key of the parameters holds layers."""
    return key.startswith(_FIRST_STACK)


@dataclasses.dataclass(frozen=True)
class Sliding:
    """In the chosen `layers`, a token sees the last `window` tokens, with a `rope` of their own."""

    layers: tuple[bool, ...]
    window: int
    rope: Rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A decoder's sizes and settings.

    Most fields have Hugging Face's names, and its defaults for Llama. `model_type` names the
    family, which describes the layers.

    Attributes:
      own: sorted pairs of the settings that only this family has.
      whole: if it is the text part of a model that is exported whole, that model's `config.json`.
      lora_base: if training continues an adapter, the name of the model that it adapts.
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
    own: tuple[tuple[str, Any], ...] = ()
    whole: str | None = dataclasses.field(default=None, compare=False, repr=False)
    lora_rank: int = 0
    lora_alpha: float = 0.0
    lora_base: str | None = None

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def setting(self, name: str) -> Any:
        """One of the family's own."""
        return dict(self.own).get(name, self.family.own[name])

    @functools.cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(self.family.layer(self, index) for index in range(self.num_hidden_layers))

    @functools.cached_property
    def stacks(self) -> dict[str, tuple[int, ...]]:
        """The layers whose weights are stacked, by their key: "layers", "layers_2" and so on."""
        kinds = [layer.without_positions() for layer in self.layers]
        stacks = {}
        for number, kind in enumerate(dict.fromkeys(kinds), start=1):
            key = _FIRST_STACK if number == 1 else f"{_FIRST_STACK}_{number}"
            stacks[key] = tuple(index for index, other in enumerate(kinds) if other == kind)
        return stacks

    @property
    def rows(self) -> list[tuple[str, int]]:
        """For each layer, the key of its stack and its place in that."""
        by_index = {
            index: (key, row)
            for key, stack in self.stacks.items()
            for row, index in enumerate(stack)
        }
        return [by_index[index] for index in range(self.num_hidden_layers)]

    @property
    def ends(self) -> Ends:
        return self.family.ends(self)

    @property
    def experts(self) -> Experts | None:
        """All layers that have any have as many."""
        return next((x.mlp for x in self.layers if isinstance(x.mlp, Experts)), None)

    @property
    def route_type(self) -> np.dtype:
        """Holds an expert's number plus 1."""
        return np.min_scalar_type(self.experts.count if self.experts else 0)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNet) for layer in self.layers)

    @property
    def context(self) -> int:
        """The most tokens that the model can read."""
        return max(self.max_position_embeddings, self.rope.reach())

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank

    def without_adapter(self) -> "ModelConfig":
        return dataclasses.replace(self, lora_rank=0, lora_alpha=0.0, lora_base=None)

    @classmethod
    def from_hf(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the dialects of transformers 4 and 5, and refuses what we do not implement."""
        text = _text_part(config)
        model_type = text.get("model_type")
        if model_type not in FAMILIES:
            known = ", ".join(FAMILIES)
            raise UsageError(f"model_type {model_type!r} is not supported; these are: {known}.")
        family = FAMILIES[model_type]
        given = {name: value for name, value in text.items() if value is not None}
        try:
            settings = family.respell({**family.defaults, **given})
            _refuse_unimplemented(settings, family)
            heads = settings["num_attention_heads"]
            settings.setdefault("num_key_value_heads", heads)
            settings.setdefault("head_dim", settings["hidden_size"] // heads)
            fields = {}
            for field in dataclasses.fields(cls):
                is_wanted = field.name in settings or field.default is dataclasses.MISSING
                if is_wanted and field.name not in _NOT_IN_FILES:
                    fields[field.name] = settings[field.name]
            read = cls(
                **fields,
                rope=_read_rope(settings, family),
                sliding=_read_sliding(settings, family),
                own=_read_own(settings, family),
                whole=json.dumps(config) if family.stays_whole and text is not config else None,
            )
        except KeyError as missing:
            raise UsageError(f"config.json has no {missing}.") from None
        _check_layers(read)
        return read

    def to_hf(self, dtype: str) -> dict[str, Any]:
        """Writes both dialects: transformers 4 silently ignores the keys of version 5."""
        family = self.family
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        settings = {name: value for name, value in fields.items() if name not in _NOT_IN_FILES}
        settings |= {name: self.setting(name) for name in family.own}
        config = {name: value for name, value in settings.items() if value is not None}
        config |= {**family.fixed, "rope_parameters": self.rope.parameters()}
        if self.sliding:
            config["rope_parameters"] = {
                FULL: self.rope.parameters(),
                SLIDING: self.sliding.rope.parameters(),
            }
            config["layer_types"] = [SLIDING if x else FULL for x in self.sliding.layers]
            config["sliding_window"] = self.sliding.window
        if family.is_in_transformers_4:
            config["rope_theta"] = self.rope.theta
            config["rope_scaling"] = None if self.rope.kind == "default" else self.rope.scaling()
            if self.sliding:
                config["rope_local_base_freq"] = self.sliding.rope.theta
        types = {"dtype": dtype, "torch_dtype": dtype}
        if not self.whole:
            return {"architectures": [family.architecture]} | config | types
        whole = json.loads(self.whole)
        for part in whole.values():
            if isinstance(part, dict) and "dtype" in part:
                part["dtype"] = dtype
        return whole | {"text_config": whole["text_config"] | config | types} | types

    def check_mesh(self, shape: Mapping[str, int]) -> None:
        """Refuses a mesh whose axes do not divide what they split."""
        splits = [(FSDP, "hidden_size", self.hidden_size)]
        for layer in self.layers:
            splits += [(TENSOR, name, size) for name, size in _split_over_tensor(layer).items()]
        splits.append((TENSOR, "vocab_size", self.vocab_size))
        if own_input_size := self.layers[0].own_input_size:
            splits.append((FSDP, "hidden_size_per_layer_input", own_input_size))
        for axis, name, size in splits:
            if size % shape[axis] != 0:
                raise UsageError(
                    f"`mesh`: {axis}={shape[axis]} must divide the model's {name}, {size}."
                )
        if not self.experts and shape[EXPERT] > 1:
            raise UsageError(f"`mesh`: expert={shape[EXPERT]} needs a model with experts.")
        if self.experts and self.experts.count % (shape[EXPERT] * shape[TENSOR]):
            raise UsageError(
                f"`mesh`: expert={shape[EXPERT]} times tensor={shape[TENSOR]} must divide the "
                f"model's {self.experts.count} experts."
            )


def _split_over_tensor(layer: Layer) -> dict[str, int]:
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, Attention):
        sizes = {"num_key_value_heads": mixer.kv_heads}
    else:
        sizes = {"linear_num_key_heads": mixer.key_heads}
    dense = mlp if isinstance(mlp, Mlp) else mlp.shared or mlp.beside
    return sizes | ({"intermediate_size": dense.size} if dense else {})


def _check_layers(config: ModelConfig) -> None:
    try:
        layers = config.layers
    except IndexError:
        raise UsageError("A list in config.json has fewer entries than there are layers.") from None
    stored = set()
    for mixer in (layer.mixer for layer in layers if isinstance(layer.mixer, Attention)):
        if mixer.reads_shared and mixer.shared_as not in stored:
            raise UsageError("num_kv_shared_layers leaves a layer with no keys to reuse.")
        stored.add(mixer.shared_as)
    experts = config.experts
    if experts and not (experts.size and 0 < (experts.active or 0) <= (experts.count or 0)):
        raise UsageError(
            f"config.json has {experts.active} active experts of {experts.count}, "
            f"with the size {experts.size}."
        )


def _text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of a model that also reads images, only the text model is used."""
    for family in FAMILIES.values():
        if family.multimodal_type and config.get("model_type") == family.multimodal_type:
            tying = {name: config[name] for name in ["tie_word_embeddings"] if name in config}
            return {
                "model_type": family.model_type,
                **config.get("text_config", {}),
                **(tying if family.stays_whole else {}),
                "quantization_config": config.get("quantization_config"),
            }
    return config


def _refuse_unimplemented(settings: Mapping[str, Any], family: Family) -> None:
    implemented = {**_FIXED, **family.fixed, "architectures": [family.architecture]}
    for name, value in implemented.items():
        if name in settings and settings[name] != value and name not in family.own:
            raise UsageError(f"{name}={settings[name]!r} in config.json is not supported.")


def _read_own(settings: Mapping[str, Any], family: Family) -> tuple[tuple[str, Any], ...]:
    values = {name: settings.get(name, default) for name, default in sorted(family.own.items())}
    return tuple((name, tuple(x) if isinstance(x, list) else x) for name, x in values.items())


def _read_rope(settings: Mapping[str, Any], family: Family) -> Rope:
    """That of the full layers. A `rope_scaling` that a user adds to either dialect counts."""
    parameters = settings.get("rope_parameters", {})
    scaling = settings.get("rope_scaling", {})
    given = parameters.get(FULL, parameters) | scaling
    if "type" in scaling:
        given["rope_type"] = scaling.get("rope_type", scaling["type"])
    theta = settings.get("rope_theta", Rope.theta)
    return Rope.from_hf(given, theta, _context(settings), family.rope_settings)


def _read_sliding(settings: Mapping[str, Any], family: Family) -> Sliding | None:
    count = settings["num_hidden_layers"]
    slides = SLIDING in family.layer_types
    period = settings["sliding_window_pattern"] if slides else 1
    kinds = settings.get("layer_types") or every_nth_full(count, period, SLIDING)
    if len(kinds) != count or not set(kinds) <= set(family.layer_types):
        raise UsageError(f"layer_types {sorted(set(kinds))} for {count} layers are not supported.")
    if not slides:
        return None
    parameters = settings.get("rope_parameters", {}).get(SLIDING)
    theta = settings.get("rope_local_base_freq", settings["rope_theta"])
    rope = Rope.from_hf(parameters, theta, _context(settings))
    if rope.kind != "default":  # transformers 4 could not be told of it.
        raise UsageError(f"rope_type {rope.kind!r} is not supported in sliding layers.")
    layers = tuple(kind == SLIDING for kind in kinds)
    return Sliding(layers=layers, window=settings["sliding_window"], rope=rope)


def _context(settings: Mapping[str, Any]) -> int:
    return settings.get("max_position_embeddings", ModelConfig.max_position_embeddings)
