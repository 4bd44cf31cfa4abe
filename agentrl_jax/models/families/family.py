"""All that the decoder needs to know of a model family, beyond its sizes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """How one family's layers are built, and how its `config.json` is read.

    Attributes:
      model_type: its name in `config.json`.
      architecture: the name of its class in transformers.
      multimodal_type: the `model_type` of a model with images whose text part is of this family.
      defaults: what transformers assumes where a file is silent, if that differs from Llama's.
      activation: the function on the MLP's gate.
      activation_setting: the key and value that name this function in `config.json`.
      has_qkv_biases: whether queries, keys and values get a bias.
      has_head_norms: whether each head of the queries and keys is normalised.
      has_sliding_layers: whether layers may attend to a window only.
      attention_output_norm: the name of the norm on the attention's output, if there is one.
      mlp_input_norm: the name of the norm before the MLP.
      mlp_output_norm: the name of the norm on the MLP's output, if there is one.
      norms_add_one: whether a norm multiplies by 1 + its weight, which then starts at 0.
      scales_embeddings: whether embeddings are multiplied by the root of the hidden size.
    """

    model_type: str
    architecture: str
    multimodal_type: str | None = None
    defaults: Mapping[str, Any]
    activation: Callable[[jax.Array], jax.Array]
    activation_setting: Mapping[str, str]
    has_qkv_biases: bool = False
    has_head_norms: bool = False
    has_sliding_layers: bool = False
    attention_output_norm: str | None = None
    mlp_input_norm: str
    mlp_output_norm: str | None = None
    norms_add_one: bool = False
    scales_embeddings: bool = False
