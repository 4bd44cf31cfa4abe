"""Attention over a pool of KV pages, which any number of paths can share.

A slot's table lists its pages in order: position p is at place p % page of entry p // page. What
lies past a slot's last position may be another path's, and is hidden by the causal mask.
"""

import jax
import jax.numpy as jnp

from agentrl_jax.models.description import Attention
from agentrl_jax.models.layers.page_reading import Reader
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip

NO_POSITION = -1
LayerCache = tuple[jax.Array, ...]


def empty_pages(spec: Attention, pages: int, dtype: str, chip: Chip) -> LayerCache:
    """One layer's keys and values of shape [K, pages, page, E], for this device's heads.

    Without kernels they hold the bits of `dtype` as integers. To scatter into or gather from a
    bfloat16 array, XLA's CPU back end converts all of it to float32 and back.

    For a TPU's kernel a layer has one array, [1, pages, page, 2·K, E], in which each head's value
    follows its key. So one transfer brings a whole page.
    """
    heads = spec.kv_heads // sharding.size(sharding.TENSOR)
    head = chip.head_size(spec.head_size)
    kind = dtype if chip.kernels else f"uint{8 * jnp.dtype(dtype).itemsize}"
    shapes: list[tuple[int, ...]] = [(heads, pages, chip.page, head)] * 2
    if chip.kernels == "tpu":
        shapes = [(1, pages, chip.page, 2 * _tiled_heads(heads), head)]
    return tuple(jnp.zeros(shape, kind) for shape in shapes)


def paged_attention(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    cache: LayerCache,
    window: int | None = None,
    *,
    tables: jax.Array,
    positions: jax.Array,
    dtype: str,
    chip: Chip,
) -> tuple[jax.Array, LayerCache]:
    """Writes new keys and values into the cache, then attends causally to each slot's context.

    All writes come first, so consecutive chunks of one path can be slots of the same call.

    Args:
      q: [S·C, K, G, E] scaled queries.
      k, v: [S·C, K, E] keys and values, or None if the cache has them already.
      cache: one layer's.
      window: if set, a token sees only so many, itself included.
      tables: [S, M] each slot's pages. M is a multiple of `page_reading.PAGES_PER_BLOCK`.
      positions: [S, C] consecutive in a slot. `NO_POSITION` pads them, and writes nothing.
      dtype: of the cache and the products' operands.
      chip: if it has kernels, they do the reading.

    Returns:
      Outputs shaped like `q`, and the new cache.
    """
    _, kv_heads, _, head = q.shape
    tables = jnp.asarray(tables, jnp.int32)
    positions = jnp.asarray(positions)
    if k is not None and v is not None:
        cache = _written(cache, k, v, tables, positions, dtype, chip)
    q = _padded(q, -1, chip.head_size(head))
    if chip.kernels == "tpu":
        from agentrl_jax.models.layers.kernels import ragged  # Pallas is slow to import.

        q = _padded(q, 1, _tiled_heads(kv_heads))
        out = ragged.attend_to_pages(q, positions, cache[0][0], tables, window, chip=chip)
    else:
        out = _attend_by_head(q, positions, cache, tables, window, dtype, chip)
    return out[:, :kv_heads, :, :head], cache


def _written(
    cache: LayerCache,
    k: jax.Array,
    v: jax.Array,
    tables: jax.Array,
    positions: jax.Array,
    dtype: str,
    chip: Chip,
) -> LayerCache:
    k, v = (_padded(x, -1, chip.head_size(x.shape[-1])) for x in (k, v))
    page_count = cache[0].shape[1]
    page = jnp.take_along_axis(tables, positions // chip.page, axis=1)
    page = jnp.where(positions == NO_POSITION, page_count, page)  # That write is dropped.
    offset = positions % chip.page

    def write(pool: jax.Array, x: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(x.astype(dtype), pool.dtype)
        places = (jnp.arange(len(pool)), page.reshape(-1, 1), offset.reshape(-1, 1))
        return pool.at[places].set(bits, mode="drop")

    if chip.kernels != "tpu":
        key_pool, value_pool = cache
        return write(key_pool, k), write(value_pool, v)
    k, v = (_padded(x, 1, _tiled_heads(x.shape[1])) for x in (k, v))
    pairs = jnp.stack([k, v], axis=2).reshape(len(k), 1, -1, k.shape[-1])
    return (write(cache[0], pairs),)


def _attend_by_head(
    q: jax.Array,
    positions: jax.Array,
    cache: LayerCache,
    tables: jax.Array,
    window: int | None,
    dtype: str,
    chip: Chip,
) -> jax.Array:
    """Puts together the queries of a slot that read the same head."""
    slots, chunk = positions.shape
    _, kv_heads, group, head = q.shape
    q = q.reshape(slots, chunk, kv_heads, group, head).transpose(2, 0, 1, 3, 4)
    q = q.reshape(kv_heads, slots, chunk * group, head)
    positions = jnp.repeat(positions, group, axis=1)
    if chip.kernels:
        from agentrl_jax.models.layers.kernels import paged

        out = paged.attend_to_pages(q, positions, cache, tables, window, chip=chip)
    else:
        reader = Reader(cache, dtype, window)
        attend = reader.decode if chunk == 1 else reader.prefill
        out = attend(q, positions, tables)
    out = out.reshape(kv_heads, slots, chunk, group, head).transpose(1, 2, 0, 3, 4)
    return out.reshape(-1, kv_heads, group, head)


def _tiled_heads(heads: int) -> int:
    """The least number of heads, from `heads` up, that a TPU stores without gaps."""
    return min(1 << (heads - 1).bit_length(), heads + -heads % 8)


def _padded(x: jax.Array, axis: int, size: int) -> jax.Array:
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, padding)
