"""Attention over a pool of KV pages, which any number of paths can share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.matmul import contract
from agentrl_jax.models.softmax import HIDDEN, RunningSoftmax

PAGE = 16  # Tokens per page.
PAGES_PER_BLOCK = 4  # Pages that attention reads at a time.
NO_POSITION = -1
NEVER = 2**30  # The start of a table's unused entries.


class PageTables(NamedTuple):
    """Where the context of each of S slots lives.

    Entry m holds the positions from starts[m] up to starts[m + 1]. That can be less than its page
    holds, so a fork shares its parent's last page without seeing what the parent wrote later.

    Attributes:
      pages: [S, M] pages of the pool. M is a multiple of `PAGES_PER_BLOCK`.
      starts: [S, M + 1] increasing positions, then `NEVER`.
    """

    pages: Any
    starts: Any


def empty_cache(config: ModelConfig, pages: int, dtype: str) -> list[tuple[jax.Array, jax.Array]]:
    """Per layer, keys and values of shape [K, pages, PAGE, E].

    They hold the bits of `dtype` as integers. To scatter into or gather from a bfloat16 array,
    XLA's CPU back end converts all of it to float32 and back.
    """
    shape = config.num_key_value_heads, pages, PAGE, config.head_dim
    bits = f"uint{8 * jnp.dtype(dtype).itemsize}"
    return [
        (jnp.zeros(shape, bits), jnp.zeros(shape, bits)) for _ in range(config.num_hidden_layers)
    ]


def paged_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: tuple[jax.Array, jax.Array],
    *,
    tables: PageTables,
    positions: jax.Array,
    dtype: str,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Writes new keys and values into the cache, then attends causally to each slot's context.

    All writes come first, so consecutive chunks of one path can be slots of the same call.

    Args:
      q: [S·C, K, G, E] scaled queries.
      k: [S·C, K, E] keys.
      v: [S·C, K, E] values.
      cache: one layer's.
      tables: they cover `positions`.
      positions: [S, C]; `NO_POSITION` marks padding, which writes nothing.
      dtype: of the cache and the products' operands.

    Returns:
      Outputs shaped like `q`, and the new cache.
    """
    (slots, chunk), (_, kv_heads, group, head) = positions.shape, q.shape
    entry = jnp.sum(tables.starts[:, None, :] <= positions[..., None], axis=-1) - 1
    page = jnp.where(entry < 0, cache[0].shape[1], jnp.take_along_axis(tables.pages, entry, 1))
    offset = positions - jnp.take_along_axis(tables.starts, entry, 1)

    def write(pool: jax.Array, x: jax.Array) -> jax.Array:
        bits = jax.lax.bitcast_convert_type(x.astype(dtype), pool.dtype)
        where = jnp.arange(kv_heads), page.reshape(-1, 1), offset.reshape(-1, 1)
        return pool.at[where].set(bits, mode="drop")

    keys, values = write(cache[0], k), write(cache[1], v)
    q = q.reshape(slots, chunk, kv_heads, group, head).transpose(2, 0, 1, 3, 4)
    q = q.reshape(kv_heads, slots, chunk * group, head)
    query_positions = jnp.repeat(positions, group, axis=1)[..., None]

    # Decoding has too few queries per key to repay a bfloat16 product.
    product_type = "float32" if chunk == 1 else dtype

    def add_block(i: int, running: RunningSoftmax) -> RunningSoftmax:
        def entries(x: jax.Array, shift: int = 0) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, i * PAGES_PER_BLOCK + shift, PAGES_PER_BLOCK, 1)

        def read(pool: jax.Array) -> jax.Array:
            where = jnp.arange(kv_heads)[:, None, None], entries(tables.pages)
            bits = pool.at[where].get(mode="promise_in_bounds").reshape(kv_heads, slots, -1, head)
            return jax.lax.bitcast_convert_type(bits, dtype)

        held = entries(tables.starts)[..., None] + jnp.arange(PAGE)
        held = jnp.where(held < entries(tables.starts, 1)[..., None], held, NEVER)
        scores = contract("hsqe,hske->hsqk", q, read(keys), product_type)
        scores = jnp.where(held.reshape(slots, 1, -1) <= query_positions, scores, HIDDEN)
        return running.add(scores, read(values), product_type)

    blocks = entry.max() // PAGES_PER_BLOCK + 1
    out = jax.lax.fori_loop(0, blocks, add_block, RunningSoftmax.start(q)).output()
    out = out.reshape(kv_heads, slots, chunk, group, head).transpose(1, 2, 0, 3, 4)
    return out.reshape(-1, kv_heads, group, head), (keys, values)
