"""Tree attention in three kernels: the output, the queries' gradient, and the keys' and values'.

A cell of the grid takes one head and one block of tokens, and loops over just the blocks that the
mask pairs it with. Arrays are [heads, blocks, block, E]. A TPU holds a whole head in its fast
memory, which is enough for 32,768 tokens in bfloat16.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from agentrl_jax.models.layers.kept import kept
from agentrl_jax.models.layers.kernels.launch import Ref, launch, pad_to, scalars
from agentrl_jax.models.layers.matmul import contract
from agentrl_jax.models.layers.softmax import HIDDEN, RunningSoftmax
from agentrl_jax.models.layers.tree_mask import TreeMask
from agentrl_jax.parallel.hardware import Chip

_BLOCK = {"tpu": 256, "gpu": 64}


class VisibleBlocks(NamedTuple):
    """The pairs of blocks that a mask leaves.

    Attributes:
      order: [blocks²]; row i starts with the key blocks that query block i sees.
      counts: [blocks] how many those are.
      reach: [blocks]; key block j is seen by no query block from reach[j] on.
    """

    order: jax.Array
    counts: jax.Array
    reach: jax.Array


class _Input(NamedTuple):
    """An array, or a mask of arrays, and the part of it that a cell sees."""

    array: Any
    spec: Any


def tree_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask, *, dtype: str, chip: Chip
) -> jax.Array:
    """Attention of [L, K, G, E] scaled queries over [L, K, E] keys and values, under `mask`."""
    length = len(q)
    head = q.shape[-1]
    block = _BLOCK[str(chip.kernels)]
    if chip.kernels == "gpu":  # To fit shared memory.
        block //= (2 if dtype == "float32" else 1) * (2 if head > 256 else 1)
    padded_length = length + -length % block
    padded_head = chip.head_size(head)

    def blocked(x: jax.Array) -> jax.Array:
        x = pad_to(x.reshape(length, -1, head), 0, padded_length)
        x = pad_to(x, -1, padded_head)
        return x.swapaxes(0, 1).reshape(-1, padded_length // block, block, padded_head)

    out = _attention(dtype, chip, blocked(q), blocked(k), blocked(v), mask.blocked(block))
    out = out.reshape(-1, padded_length, padded_head).swapaxes(0, 1)
    return out[:length, :, :head].reshape(q.shape)


def visible_blocks(mask: TreeMask) -> VisibleBlocks:
    """Which blocks the kernels must visit, for a mask that is already blocked."""
    index = jnp.arange(len(mask.ends))
    visible = jax.vmap(mask.visible_blocks)(index)
    reach = jnp.where(visible, index[:, None] + 1, 0).max(axis=0)
    order = jnp.argsort(~visible, axis=1).ravel()
    return VisibleBlocks(order=order, counts=visible.sum(axis=1), reach=reach)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    dtype: str, chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask
) -> jax.Array:
    out, _ = _forward(dtype, chip, q, k, v, mask)
    return out


def _forward(
    dtype: str, chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask
) -> tuple[jax.Array, tuple]:
    q = q.astype(dtype)
    k = k.astype(dtype)
    v = v.astype(dtype)
    inputs = _inputs_by_query(chip, q, k, v, mask)
    out, log_total = _run(_output_kernel, chip, q, inputs, widths=[q.shape[-1], 1])
    out = kept(out)
    return out, (q, k, v, mask, out, kept(log_total[..., 0]))


def _backward(dtype: str, chip: Chip, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, mask, out, log_total = saved
    mean = jnp.sum(d_out * out, axis=-1)  # Per query, of the gradients of its probabilities.
    d_out = d_out.astype(dtype)
    group = len(q) // len(k)
    width = q.shape[-1]

    per_query = [_one_block(d_out), _one_block(log_total[..., None]), _one_block(mean[..., None])]
    inputs = _inputs_by_query(chip, q, k, v, mask) + per_query
    (d_q,) = _run(_query_kernel, chip, q, inputs, widths=[width])

    inputs = [
        _Input(visible_blocks(mask).reach, scalars(chip)),
        _mask_input(mask, len(q), by_query=False),
        _all_blocks(q),
        _one_block(k, group),
        _one_block(v, group),
        _all_blocks(d_out),
        _all_blocks(log_total[..., None, :]),
        _all_blocks(mean[..., None, :]),
    ]
    d_k, d_v = _run(_key_kernel, chip, q, inputs, widths=[width, width])

    def summed_over_group(x: jax.Array) -> jax.Array:
        return x.reshape(len(k), group, *k.shape[1:]).sum(axis=1)

    return d_q, summed_over_group(d_k), summed_over_group(d_v), None


_attention.defvjp(_forward, _backward)


def _output_kernel(
    order: Ref, counts: Ref, mask: TreeMask, q: Ref, k: Ref, v: Ref, out: Ref, log_total: Ref
) -> None:
    i = pl.program_id(1)
    queries = q[...]

    def add_block(n: jax.Array, running: RunningSoftmax) -> RunningSoftmax:
        j = order[i * k.shape[0] + n]
        scores = _scores(queries, k[j], mask, i, j, by_query=True)
        return running.add(scores, v[j], queries.dtype.name)

    running = jax.lax.fori_loop(0, counts[i], add_block, RunningSoftmax.start(queries))
    out[...], log_total[...] = running.output(), running.log_total()


def _query_kernel(
    order: Ref,
    counts: Ref,
    mask: TreeMask,
    q: Ref,
    k: Ref,
    v: Ref,
    d_out_ref: Ref,
    log_total_ref: Ref,
    mean_ref: Ref,
    d_q: Ref,
) -> None:
    i = pl.program_id(1)
    queries = q[...]
    d_out = d_out_ref[...]
    log_total = log_total_ref[...]
    mean = mean_ref[...]
    dtype = q.dtype.name

    def add_block(n: jax.Array, total: jax.Array) -> jax.Array:
        j = order[i * k.shape[0] + n]
        probs = jnp.exp(_scores(queries, k[j], mask, i, j, by_query=True) - log_total)
        d_scores = probs * (contract("qe,ke->qk", d_out, v[j], dtype) - mean)
        return total + contract("qk,ke->qe", d_scores, k[j], dtype)

    d_q[...] = jax.lax.fori_loop(0, counts[i], add_block, jnp.zeros(q.shape))


def _key_kernel(
    reach: Ref,
    mask: TreeMask,
    q: Ref,
    k: Ref,
    v: Ref,
    d_out: Ref,
    log_total: Ref,
    mean: Ref,
    d_k: Ref,
    d_v: Ref,
) -> None:
    j = pl.program_id(1)
    keys = k[...]
    values = v[...]
    dtype = k.dtype.name

    def add_block(i: jax.Array, totals: tuple) -> tuple:
        d_keys, d_values = totals
        probs = jnp.exp(_scores(keys, q[i], mask, i, j, by_query=False) - log_total[i])
        d_scores = probs * (contract("ke,qe->kq", values, d_out[i], dtype) - mean[i])
        d_keys += contract("kq,qe->ke", d_scores, q[i], dtype)
        d_values += contract("kq,qe->ke", probs, d_out[i], dtype)
        return d_keys, d_values

    end = reach[j]
    zeros = jnp.zeros(k.shape)
    d_k[...], d_v[...] = jax.lax.fori_loop(j, end, add_block, (zeros, zeros))


def _scores(
    rows: jax.Array, columns: jax.Array, mask: TreeMask, i: Any, j: Any, *, by_query: bool
) -> jax.Array:
    """Masked scores of query block i and key block j. The rows are those of the cell's block."""
    scores = contract("ae,be->ab", rows, columns, rows.dtype.name)
    query_axis, key_axis = (0, 1) if by_query else (1, 0)
    query = i * len(rows) + jax.lax.broadcasted_iota(jnp.int32, scores.shape, query_axis)
    key = j * len(rows) + jax.lax.broadcasted_iota(jnp.int32, scores.shape, key_axis)
    # The mask holds just one block for the cell's side, and all blocks for the other.
    of_queries = ... if by_query else i
    of_keys = j if by_query else ...
    is_seen = (key <= query) & (query < mask.ends[of_keys])
    if mask.positions is not None:
        is_seen &= mask.positions[of_queries] < mask.horizons[of_keys]
    return jnp.where(is_seen, scores, HIDDEN)


def _run(
    kernel: Callable, chip: Chip, q: jax.Array, inputs: list[_Input], *, widths: list[int]
) -> Any:
    """Runs a cell per head and block of `q`. Each output is [heads, blocks, block, width]."""
    heads, blocks, block, _ = q.shape
    shapes = [jax.ShapeDtypeStruct((heads, blocks, block, width), jnp.float32) for width in widths]
    bytes_per_head = q.size // heads * q.dtype.itemsize
    call = launch(
        kernel,
        chip,
        held_bytes=2 * bytes_per_head,
        grid=(heads, blocks),
        in_specs=[item.spec for item in inputs],
        out_specs=[_one_block(shape).spec for shape in shapes],
        out_shape=shapes,
    )
    return call(*[item.array for item in inputs])


def _inputs_by_query(
    chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask
) -> list[_Input]:
    """The first inputs of the kernels whose cells are blocks of queries."""
    group = len(q) // len(k)
    visible = visible_blocks(mask)
    return [
        _Input(visible.order, scalars(chip)),
        _Input(visible.counts, scalars(chip)),
        _mask_input(mask, len(q), by_query=True),
        _one_block(q),
        _all_blocks(k, group),
        _all_blocks(v, group),
    ]


def _mask_input(mask: TreeMask, heads: int, *, by_query: bool) -> _Input:
    """The mask's parts: for the cell's side its block as a column, for the other all as rows."""

    def laid_out(x: jax.Array | None, *, is_cell_side: bool) -> _Input:
        if x is None:
            return _Input(None, None)
        if is_cell_side:
            return _one_block(x[None, :, :, None], heads)
        return _all_blocks(x[None, :, None, :], heads)

    ends = laid_out(mask.ends, is_cell_side=not by_query)
    positions = laid_out(mask.positions, is_cell_side=by_query)
    horizons = laid_out(mask.horizons, is_cell_side=not by_query)
    return _Input(
        array=TreeMask(ends.array, positions.array, horizons.array),
        spec=TreeMask(ends.spec, positions.spec, horizons.spec),
    )


def _one_block(x: Any, group: int = 1) -> _Input:
    """A cell sees its block of its head. `group` query heads share each head of `x`."""
    shape = (None, None, *x.shape[2:])
    return _Input(x, pl.BlockSpec(shape, lambda h, i: (jax.lax.div(h, group), i, 0, 0)))


def _all_blocks(x: Any, group: int = 1) -> _Input:
    """A cell sees all blocks of its head. `group` query heads share each head of `x`."""
    shape = (None, *x.shape[1:])
    return _Input(x, pl.BlockSpec(shape, lambda h, i: (jax.lax.div(h, group), 0, 0, 0)))
