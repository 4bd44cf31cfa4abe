"""Attention over the KV pool. A cell takes one head of one slot, and reads only its pages."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from agentrl_jax.models.layers.kernels.launch import Ref, launch, pad_to, scalars
from agentrl_jax.models.layers.matmul import contract
from agentrl_jax.models.layers.softmax import HIDDEN, RunningSoftmax, sees
from agentrl_jax.parallel.hardware import Chip

_PAGES_PER_BLOCK = {"tpu": 16, "gpu": 4}
_MOST_QUERIES = {"tpu": 256, "gpu": 32}  # Per cell. Both need at least 16.


class _Reader(NamedTuple):
    """How one platform reads the pool: its kernel, and the inputs that only it lays out so."""

    kernel: Callable
    table: jax.Array
    table_spec: pl.BlockSpec
    pools: tuple[jax.Array, jax.Array]
    pool_spec: pl.BlockSpec
    scratch: list[Any]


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
    heads, slots, count, head = q.shape
    page = held.shape[-1]
    platform = str(chip.kernels)

    pages_per_block = _PAGES_PER_BLOCK[platform]
    entries = pages.shape[1] + -pages.shape[1] % pages_per_block
    pages = pad_to(pages, 1, entries)
    held = pad_to(held, 1, entries, jnp.iinfo(held.dtype).max)
    held = held.reshape(slots, -1, 1, pages_per_block * page)

    per_cell = min(max(pl.next_power_of_2(count), 16), _MOST_QUERIES[platform])
    padded_count = count + -count % per_cell
    q = pad_to(q.astype(cache[0].dtype), 2, padded_count)
    positions = pad_to(positions, 1, padded_count)[..., None]
    query_spec = pl.BlockSpec((None, None, per_cell, head), lambda h, s, i: (h, s, i, 0))
    position_spec = pl.BlockSpec((None, per_cell, 1), lambda h, s, i: (s, i, 0))

    reader = _tpu_reader(cache, pages) if platform == "tpu" else _gpu_reader(cache, pages)
    call = launch(
        functools.partial(reader.kernel, window),
        chip,
        grid=(heads, slots, padded_count // per_cell),
        in_specs=[
            scalars(chip),
            reader.table_spec,
            reader.pool_spec,
            reader.pool_spec,
            query_spec,
            position_spec,
            _slot_spec(held),
        ],
        out_specs=query_spec,
        out_shape=jax.ShapeDtypeStruct(q.shape, jnp.float32),
        scratch_shapes=reader.scratch,
    )
    block_counts = -(-used // pages_per_block)
    out = call(block_counts, reader.table, *reader.pools, q, positions, held)
    return out[:, :, :count]


def _slot_spec(x: jax.Array, **options: Any) -> pl.BlockSpec:
    """All that `x` holds for the cell's slot."""
    rest = (0,) * (x.ndim - 1)
    return pl.BlockSpec((None, *x.shape[1:]), lambda h, s, i: (s, *rest), **options)


def _gpu_reader(cache: tuple[jax.Array, jax.Array], pages: jax.Array) -> _Reader:
    """A GPU gathers single tokens, so its table lists their places in a flat pool."""
    key_pool, value_pool = cache
    heads, page_count, page, head = key_pool.shape
    places = pages[..., None] * page + jnp.arange(page)
    table = places.reshape(len(pages), -1, _PAGES_PER_BLOCK["gpu"] * page)
    return _Reader(
        kernel=_gpu_kernel,
        table=table,
        table_spec=_slot_spec(table),
        pools=(key_pool.reshape(heads, -1, head), value_pool.reshape(heads, -1, head)),
        pool_spec=pl.BlockSpec((None, page_count * page, head), lambda h, s, i: (h, 0, 0)),
        scratch=[],
    )


def _tpu_reader(cache: tuple[jax.Array, jax.Array], pages: jax.Array) -> _Reader:
    """A TPU leaves the pool in its main memory, and copies whole pages into buffers."""
    key_pool, _ = cache
    _, _, page, head = key_pool.shape
    table = pages[:, None]
    buffers = pltpu.VMEM((2, _PAGES_PER_BLOCK["tpu"] * page, head), key_pool.dtype)
    return _Reader(
        kernel=_tpu_kernel,
        table=table,
        table_spec=_slot_spec(table, memory_space=pltpu.SMEM),
        pools=cache,
        pool_spec=pl.BlockSpec(memory_space=pl.ANY),
        scratch=[buffers, buffers, pltpu.SemaphoreType.DMA((2,))],
    )


def _gpu_kernel(
    window: int | None,
    block_counts: Ref,
    table: Ref,
    keys: Ref,
    values: Ref,
    q: Ref,
    positions: Ref,
    held: Ref,
    out: Ref,
) -> None:
    def fetch(n: jax.Array) -> tuple[jax.Array, jax.Array]:
        return keys[table[n], :], values[table[n], :]

    blocks = block_counts[pl.program_id(1)]
    out[...] = _attend(window, blocks, fetch, q, positions, held)


def _tpu_kernel(
    window: int | None,
    block_counts: Ref,
    table: Ref,
    keys: Ref,
    values: Ref,
    q: Ref,
    positions: Ref,
    held: Ref,
    out: Ref,
    key_buffers: Ref,
    value_buffers: Ref,
    arrived: Ref,
) -> None:
    """Copies the next block's pages into one buffer while it works on the other."""
    head = pl.program_id(0)
    blocks = block_counts[pl.program_id(1)]
    page = keys.shape[2]
    pages_per_block = key_buffers.shape[1] // page

    def for_each_copy(n: Any, act: Callable[[Any], None]) -> None:
        side = jax.lax.rem(n, 2)

        def one_page(i: jax.Array, _: None) -> None:
            place = pl.ds(pl.multiple_of(i * page, page), page)
            for pool, buffers in ((keys, key_buffers), (values, value_buffers)):
                source = pool.at[head, table[0, n * pages_per_block + i]]
                act(pltpu.make_async_copy(source, buffers.at[side, place], arrived.at[side]))

        jax.lax.fori_loop(0, pages_per_block, one_page, None)

    def start_copying(n: Any) -> None:
        for_each_copy(n, lambda copy: copy.start())

    def fetch(n: jax.Array) -> tuple[jax.Array, jax.Array]:
        pl.when(n + 1 < blocks)(functools.partial(start_copying, n + 1))
        for_each_copy(n, lambda copy: copy.wait())
        return key_buffers[jax.lax.rem(n, 2)], value_buffers[jax.lax.rem(n, 2)]

    pl.when(blocks > 0)(functools.partial(start_copying, 0))
    out[...] = _attend(window, blocks, fetch, q, positions, held)


def _attend(
    window: int | None, blocks: jax.Array, fetch: Callable, q: Ref, positions: Ref, held: Ref
) -> jax.Array:
    """The cell's output, over the blocks of keys and values that `fetch` gives by number."""
    queries = q[...]
    query_positions = positions[...]
    dtype = q.dtype.name

    def add_block(n: jax.Array, running: RunningSoftmax) -> RunningSoftmax:
        keys, values = fetch(n)
        is_seen = sees(query_positions, held[n], window)
        scores = jnp.where(is_seen, contract("qe,ke->qk", queries, keys, dtype), HIDDEN)
        return running.add(scores, values, dtype)

    return jax.lax.fori_loop(0, blocks, add_block, RunningSoftmax.start(queries)).output()
