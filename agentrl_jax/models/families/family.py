"""All that the decoder needs to know of a model family, beyond its sizes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax

from agentrl_jax.models.description import Attention, Ends, Layer

if TYPE_CHECKING:
    from agentrl_jax.models.config import ModelConfig

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
Settings = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """How one family's layers are built, and how its files are read and written.

    Attributes:
      model_type: its name in `config.json`.
      architecture: the name of its class in transformers.
      layer: describes the layer with an index.
      ends: describes the embeddings and the logits.
      activation: the function on an MLP's gate.
      norms_add_one: whether a norm multiplies by 1 + its weight, which then starts at 0.
      defaults: what transformers assumes where a file is silent, if that differs from Llama's.
      own: the settings that only this family reads, with their defaults.
      fixed: settings with the only value that we implement. They are written too.
      respell: rewrites other spellings of its settings.
      layer_types: those that `config.json` may name.
      rope_settings: those that it takes with any kind of RoPE.
      is_in_transformers_4: whether that dialect of `config.json` is written too.
      multimodal_type: the `model_type` of a model with images whose text part is of this family.
      stays_whole: whether such a model is exported with its other parts.
      tensor_names: by parameter, names in a layer that differ from those of `naming`.
      splits_experts: whether its files hold each expert's matrices apart.
      unused_tensors: a pattern for names that its files may hold in vain.
    """

    model_type: str
    architecture: str
    layer: Callable[["ModelConfig", int], Layer]
    ends: Callable[["ModelConfig"], Ends] = lambda config: Ends()
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    norms_add_one: bool = False
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    own: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=lambda: {"hidden_act": "silu"})
    respell: Callable[[Settings], Settings] = dict
    layer_types: tuple[str, ...] = (FULL,)
    rope_settings: tuple[str, ...] = ()
    is_in_transformers_4: bool = True
    multimodal_type: str | None = None
    stays_whole: bool = False
    tensor_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    splits_experts: bool = False
    unused_tensors: str = ""


def attention(config: "ModelConfig", index: int, **changes: Any) -> Attention:
    """Llama's attention, with the window of the layer `index` if it slides, and with `changes`."""
    fields: dict[str, Any] = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_size": config.head_dim,
        "scale": (config.query_pre_attn_scalar or config.head_dim) ** -0.5,
        "rope": config.rope,
    }
    if config.sliding and config.sliding.layers[index]:
        fields |= {"rope": config.sliding.rope, "window": config.sliding.window}
    return Attention(**fields | changes)


def every_nth_full(count: int, period: int, other: str) -> list[str]:
    """The `layer_types` of a file that names none."""
    return [FULL if number % period == 0 else other for number in range(1, count + 1)]
