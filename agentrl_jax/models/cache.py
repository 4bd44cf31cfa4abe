"""What the sampler keeps for each layer: pages of keys and values, recurrent states, or nothing.

Every array has this device's heads on its first axis, and pages or states on its second.
"""

from typing import Any

import jax
import jax.numpy as jnp

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.description import DeltaNet
from agentrl_jax.models.layers.paged_attention import empty_pages
from agentrl_jax.models.layers.state_pool import States, empty_states
from agentrl_jax.parallel.hardware import Chip


def empty_cache(
    config: ModelConfig, pages: int, dtype: str, chip: Chip, states: int = 0
) -> list[Any]:
    """With room for so many pages and states."""
    caches: list[Any] = []
    for mixer in (layer.mixer for layer in config.layers):
        if isinstance(mixer, DeltaNet):
            caches.append(empty_states(mixer, states))
        else:
            caches.append(() if mixer.reads_shared else empty_pages(mixer, pages, dtype, chip))
    return caches


def copy_pages(cache: list[Any], sources: jax.Array, targets: jax.Array) -> list[Any]:
    """The cache with each page of `sources` copied to its target, unless that is past the pool."""
    return [x if isinstance(x, States) else _copied(x, sources, targets) for x in cache]


def copy_states(cache: list[Any], sources: jax.Array, targets: jax.Array) -> list[Any]:
    """As `copy_pages`, for the states."""
    return [_copied(x, sources, targets) if isinstance(x, States) else x for x in cache]


def _copied(layer: Any, sources: jax.Array, targets: jax.Array) -> Any:
    def copy(pool: jax.Array) -> jax.Array:
        heads = jnp.arange(len(pool))[:, None]
        # Fused with the write, the read would need a copy of the whole pool on a GPU.
        held = jax.lax.optimization_barrier(pool[heads, sources])
        return pool.at[heads, targets].set(held, mode="drop")

    return jax.tree.map(copy, layer)
