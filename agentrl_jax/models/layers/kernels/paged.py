"""Attention over the KV pool. A cell takes one head of one slot, and reads only its pages."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from agentrl_jax.models.layers.kernels.launch import launch, pad_to, scalars
from agentrl_jax.models.layers.matmul import contract
from agentrl_jax.models.layers.softmax import HIDDEN, RunningSoftmax, sees
from agentrl_jax.parallel.hardware import Chip

_PAGES_PER_BLOCK = {"tpu": 16, "gpu": 4}
_MOST_QUERIES = {"tpu": 256, "gpu": 32}  # Per cell. Both need at least 16.


def attend_to_pages(
    q: jax.Array,
    positions: jax.Array,
    cache: tuple[jax.Array, jax.Array],
    pages: jax.Array,
    held: jax.Array,
    used: jax.Array,
    window: int | None,
    *,
    chip: Chip,
) -> jax.Array:
    """Each query attends to the keys of its slot whose positions are not after its own.

    Args:
      q: [K, S, Q, E] scaled queries.
      positions: [S, Q] theirs.
      cache: keys and values, each [K, pages, PAGE, E].
      pages: [S, M] each slot's.
      held: [S, M, PAGE] the position at each place of those.
      used: [S] how many of the M entries any query can see.
      window: the most keys that a query sees.
      chip: chooses the kernel.

    Returns:
      Outputs shaped like `q`.
    """
    (heads, slots, count, head), page, platform = q.shape, held.shape[-1], str(chip.kernels)
    per_block = _PAGES_PER_BLOCK[platform]
    entries = pages.shape[1] + -pages.shape[1] % per_block
    pages = pad_to(pages, 1, entries)
    held = pad_to(held, 1, entries, jnp.iinfo(held.dtype).max).reshape(
        slots, -1, 1, per_block * page
    )
    size = min(max(pl.next_power_of_2(count), 16), _MOST_QUERIES[platform])
    q = pad_to(q.astype(cache[0].dtype), 2, count + -count % size)
    positions = pad_to(positions, 1, q.shape[2])[..., None]

    def of_slot(x: jax.Array, **options: Any) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, *x.shape[1:]), lambda h, s, i: (s, *[0] * (x.ndim - 1)), **options
        )

    kernel, scratch = _gpu_kernel, list[Any]()
    if platform == "tpu":
        kernel, table = _tpu_kernel, pages[:, None]
        table_spec, pool = (
            of_slot(table, memory_space=pltpu.SMEM),
            pl.BlockSpec(memory_space=pl.ANY),
        )
        buffers = pltpu.VMEM((2, per_block * page, head), q.dtype)
        scratch = [buffers, buffers, pltpu.SemaphoreType.DMA((2,))]
    else:
        table = (pages[..., None] * page + jnp.arange(page)).reshape(slots, -1, per_block * page)
        cache = cache[0].reshape(heads, -1, head), cache[1].reshape(heads, -1, head)
        table_spec = of_slot(table)
        pool = pl.BlockSpec((None, *cache[0].shape[1:]), lambda h, s, i: (h, 0, 0))
    queries = pl.BlockSpec((None, None, size, head), lambda h, s, i: (h, s, i, 0))
    their_positions = pl.BlockSpec((None, size, 1), lambda h, s, i: (s, i, 0))
    out = launch(
        functools.partial(kernel, window),
        chip,
        grid=(heads, slots, q.shape[2] // size),
        in_specs=[scalars(chip), table_spec, pool, pool, queries, their_positions, of_slot(held)],
        out_specs=queries,
        out_shape=jax.ShapeDtypeStruct(q.shape, jnp.float32),
        scratch_shapes=scratch,
    )(-(-used // per_block), table, *cache, q, positions, held)
    return out[:, :, :count]


def _attend(
    window: int | None,
    blocks: jax.Array,
    fetch: Callable,
    q: Any,
    positions: Any,
    held: Any,
    out: Any,
) -> None:
    queries, own, dtype = q[...], positions[...], q.dtype.name

    def add(n: jax.Array, running: RunningSoftmax) -> RunningSoftmax:
        keys, values = fetch(n)
        scores = jnp.where(
            sees(own, held[n], window), contract("qe,ke->qk", queries, keys, dtype), HIDDEN
        )
        return running.add(scores, values, dtype)

    out[...] = jax.lax.fori_loop(0, blocks, add, RunningSoftmax.start(queries)).output()


def _gpu_kernel(window: Any, counts: Any, table: Any, keys: Any, values: Any, *rest: Any) -> None:
    _attend(
        window, counts[pl.program_id(1)], lambda n: (keys[table[n], :], values[table[n], :]), *rest
    )


def _tpu_kernel(window: Any, counts: Any, table: Any, keys: Any, values: Any, *rest: Any) -> None:
    """Copies the next block's pages into one buffer while it works on the other."""
    *rest_of_attend, key_buffers, value_buffers, arrived = rest
    head, blocks, page = pl.program_id(0), counts[pl.program_id(1)], keys.shape[2]
    per_block = key_buffers.shape[1] // page

    def each_copy(n: Any, action: str) -> None:
        side = jax.lax.rem(n, 2)

        def one_page(i: jax.Array, _: None) -> None:
            place = pl.ds(pl.multiple_of(i * page, page), page)
            for pool, buffers in ((keys, key_buffers), (values, value_buffers)):
                source = pool.at[head, table[0, n * per_block + i]]
                copy = pltpu.make_async_copy(source, buffers.at[side, place], arrived.at[side])
                getattr(copy, action)()

        jax.lax.fori_loop(0, per_block, one_page, None)

    def fetch(n: jax.Array) -> tuple[jax.Array, jax.Array]:
        pl.when(n + 1 < blocks)(functools.partial(each_copy, n + 1, "start"))
        each_copy(n, "wait")
        return key_buffers[jax.lax.rem(n, 2)], value_buffers[jax.lax.rem(n, 2)]

    pl.when(blocks > 0)(functools.partial(each_copy, 0, "start"))
    _attend(window, blocks, fetch, *rest_of_attend)
