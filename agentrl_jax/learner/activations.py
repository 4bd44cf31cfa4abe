"""The memory of the backward pass, and the lengths of sequences that it allows."""

from collections.abc import Mapping
from typing import NamedTuple

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.description import Attention, Layer, Mlp
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.parallel.sharding import EXPERT, TENSOR
from agentrl_jax.rollout.capacity import weight_bytes

_LEAST_SHARE_OF_MEMORY = 1 / 4
_SHARE_OF_SPARE_MEMORY = 0.6
_TRAINED_COPIES = 5  # The weights, Adam's two moments, a gradient, and the sum of gradients.
_SHARE_OF_CPU_MEMORY = 1 / 6  # Tools, data and other programs need it too.
_DEFAULT_LENGTHS = (2048, 4096, 8192, 16384)


class Lengths(NamedTuple):
    """In tokens.

    Attributes:
      budget, longest: as in `packing.pack`.
      kept: longer sequences recompute each layer in the backward pass.
    """

    budget: int
    longest: int
    kept: int


def choose_lengths(
    config: ModelConfig, replicas: Replicas, budget: int | None, rematerialize: bool | None
) -> Lengths:
    """What the two flags leave unset follows from a share of the chip's memory."""
    memory = _for_activations(config, replicas)
    kept = int(memory / token_bytes(config, replicas.shape, kept=True))
    if rematerialize is not None:
        kept = 0 if rematerialize else 2**31
    if budget:
        return Lengths(budget, budget, kept)
    room = memory / token_bytes(config, replicas.shape, kept=rematerialize is False)
    usual = _DEFAULT_LENGTHS[0]
    return Lengths(usual, max((n for n in _DEFAULT_LENGTHS if n <= room), default=usual), kept)


def _for_activations(config: ModelConfig, replicas: Replicas) -> float:
    """Bytes of each device. On an accelerator, the KV pool is freed before the update."""
    memory = replicas.chip.memory
    if replicas.chip.platform == "cpu":
        return _SHARE_OF_CPU_MEMORY * memory
    copy = weight_bytes(config, "float32", replicas)
    spare = memory - _TRAINED_COPIES * copy.trained - copy.whole  # There may be a reference.
    return max(_SHARE_OF_SPARE_MEMORY * spare, _LEAST_SHARE_OF_MEMORY * memory)


def layer_bytes(config: ModelConfig, mesh: Mapping[str, int]) -> int:
    """Roughly what the largest layer works with, per token and device."""
    return 4 * max(_working_numbers(config, layer, mesh) for layer in config.layers)


def token_bytes(config: ModelConfig, mesh: Mapping[str, int], *, kept: bool) -> int:
    """Roughly what the backward pass needs per token and device, with activations kept or not."""
    numbers = 0
    for layer in config.layers:
        numbers += config.hidden_size + layer.own_input_size  # Its inputs.
        numbers += _kept_numbers(config, layer, mesh) if kept else 0
    return 2 * layer_bytes(config, mesh) + 4 * numbers


def _working_numbers(config: ModelConfig, layer: Layer, mesh: Mapping[str, int]) -> int:
    hidden, mixer, mlp = config.hidden_size, layer.mixer, layer.mlp
    split = 6 * (hidden + _dense_size(layer))
    if not isinstance(mixer, Attention):  # Its chunks' padding and states included.
        split += 24 * mixer.value_heads * mixer.value_size
    whole = 6 * hidden
    if not isinstance(mlp, Mlp):  # Each device has rows for the worst case.
        whole += mesh[EXPERT] * mlp.active * (2 * hidden + 4 * mlp.size)
    return whole + split // mesh[TENSOR]


def _kept_numbers(config: ModelConfig, layer: Layer, mesh: Mapping[str, int]) -> int:
    """See `layers.kept`."""
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, Attention):
        heads = (3 if mixer.has_output_gate else 2) * mixer.heads + 2 * mixer.kv_heads
        split = heads * mixer.head_size
    else:
        split = mixer.key_heads * mixer.channels + 2 * mixer.value_heads * mixer.value_size
    split += 2 * _dense_size(layer)
    whole = (2 if layer.norms.after_mlp else 1) * config.hidden_size
    if not isinstance(mlp, Mlp):
        whole += mesh[EXPERT] * mlp.active * 2 * mlp.size
    return whole + split // mesh[TENSOR]


def _dense_size(layer: Layer) -> int:
    dense = layer.mlp if isinstance(layer.mlp, Mlp) else layer.mlp.shared or layer.mlp.beside
    return dense.size if dense else 0
