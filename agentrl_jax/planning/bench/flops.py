"""The arithmetic that a step needs, and the rate that a device offers."""

import functools
import timeit

import jax
import jax.numpy as jnp

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.matmul import contract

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
    hidden, head = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    weights = hidden * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    layers = config.num_hidden_layers * (tokens * weights + attended * 2 * queries)
    return 2 * (layers + sampled * hidden * config.vocab_size)


def peak_flops(devices: int, dtype: str) -> tuple[float, str]:
    """FLOP/s of so many devices together, and where that figure comes from."""
    device = jax.local_devices()[0]
    if dtype == "bfloat16" and device.device_kind in _PUBLISHED:
        return devices * _PUBLISHED[device.device_kind] * 1e12, "data sheet"
    # The CPU devices of a host share its cores.
    size, count = (1024, jax.process_count()) if device.platform == "cpu" else (8192, devices)
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.dtype(dtype))
    product = jax.jit(functools.partial(contract, "ij,jk->ik", dtype=dtype))
    seconds = min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=30))
    return count * 2 * size**3 / seconds, "measured product"
