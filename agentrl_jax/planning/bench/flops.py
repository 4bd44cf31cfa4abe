"""The arithmetic that a step needs, and the rate that a device offers."""

import functools
import math
import timeit

import jax
import jax.numpy as jnp

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import param_shapes
from agentrl_jax.models.description import Attention, Experts
from agentrl_jax.models.layers.matmul import contract

# Dense bfloat16 TFLOP/s from the makers' data sheets, by JAX's name for the device.
_PUBLISHED = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
}


def forward_flops(config: ModelConfig, *, tokens: int, sampled: int, attended: int) -> int:
    """Of the products in one pass. A rollout needs this much, and an update three times as much.

    Args:
      config: the model.
      tokens: unique ones. Padding, repeated prefixes and recomputation are not counted.
      sampled: those of them that need logits.
      attended: pairs of a token and one that it sees.
    """
    shapes = param_shapes(config)
    per_token = per_pair = 0
    for layer, (stack, _) in zip(config.layers, config.rows, strict=True):
        for name, weight in shapes[stack].items():
            numbers = math.prod(weight.shape[1:]) if weight.ndim >= 3 else 0
            if isinstance(layer.mlp, Experts) and name.startswith("experts"):
                numbers = numbers // layer.mlp.count * layer.mlp.active
            per_token += numbers
        mixer = layer.mixer
        if isinstance(mixer, Attention):
            per_pair += 2 * mixer.heads * mixer.head_size
        else:  # It reads its state twice, and writes it.
            per_token += 3 * mixer.value_heads * mixer.key_size * mixer.value_size
    logits = sampled * config.hidden_size * config.vocab_size
    multiplications = tokens * per_token + attended * per_pair + logits
    return 2 * multiplications  # Each comes with an addition.


def peak_flops(devices: int, dtype: str) -> tuple[float, str]:
    """FLOP/s of so many devices together, and where that figure comes from."""
    device = jax.local_devices()[0]
    if dtype == "bfloat16" and device.device_kind in _PUBLISHED:
        return devices * _PUBLISHED[device.device_kind] * 1e12, "data sheet"
    is_cpu = device.platform == "cpu"
    size = 1024 if is_cpu else 8192
    count = jax.process_count() if is_cpu else devices  # A host's CPU devices share its cores.
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))
    product = jax.jit(functools.partial(contract, "ij,jk->ik", dtype=dtype))
    seconds = min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=30))
    return count * 2 * size**3 / seconds, "measured product"
