"""Tree attention in three kernels: the output, the queries' gradient, and the keys' and values'.

A cell of the grid takes one head and one block of tokens, and loops over just the blocks that the
mask pairs it with. Arrays are [heads, blocks, block, E]. A TPU holds a whole head in its fast
memory, which is enough for 32,768 tokens in bfloat16.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from agentrl_jax.models.layers.kernels.launch import launch, pad_to, scalars
from agentrl_jax.models.layers.matmul import contract
from agentrl_jax.models.layers.softmax import HIDDEN, RunningSoftmax
from agentrl_jax.models.layers.tree_mask import TreeMask
from agentrl_jax.parallel.hardware import Chip

_BLOCK = {"tpu": 256, "gpu": 64}


def tree_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask, *, dtype: str, chip: Chip
) -> jax.Array:
    """See `models.layers.tree_attention`."""
    length, head, block = len(q), q.shape[-1], _BLOCK[str(chip.kernels)]
    if chip.kernels == "gpu" and dtype == "float32":
        block //= 2  # To fit shared memory.
    padded, wide = length + -length % block, chip.head_size(head)

    def blocked(x: jax.Array) -> jax.Array:
        x = pad_to(pad_to(x.reshape(length, -1, head), 0, padded), -1, wide)
        return x.swapaxes(0, 1).reshape(-1, padded // block, block, wide)

    out = _attention(dtype, chip, blocked(q), blocked(k), blocked(v), mask.blocked(block))
    return out.reshape(-1, padded, wide).swapaxes(0, 1)[:length, :, :head].reshape(q.shape)


def visible_blocks(mask: TreeMask) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The pairs of blocks that a blocked mask leaves.

    Returns:
      order: [blocks²]; row i starts with the key blocks that query block i sees.
      counts: [blocks] how many those are.
      reach: [blocks]; key block j is seen by no query block from reach[j] on.
    """
    visible = jax.vmap(mask.visible_blocks)(index := jnp.arange(len(mask.ends)))
    reach = jnp.where(visible, index[:, None] + 1, 0).max(axis=0)
    return jnp.argsort(~visible, axis=1).ravel(), visible.sum(axis=1), reach


def _scores(rows: Any, columns: Any, mask: TreeMask, i: Any, j: Any, query_axis: int) -> jax.Array:
    """Masked scores of query block i and key block j, with the queries along `query_axis`.

    The mask's parts are those of the cell's own block, as columns, or of all blocks, as rows.
    """
    scores = contract("ae,be->ab", rows, columns, rows.dtype.name)
    query = i * len(rows) + jax.lax.broadcasted_iota(jnp.int32, scores.shape, query_axis)
    key = j * len(rows) + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 1 - query_axis)
    of_queries, of_keys = (i, ...) if query_axis else (..., j)
    seen = (key <= query) & (query < mask.ends[of_keys])
    if mask.positions is not None:
        seen &= mask.positions[of_queries] < mask.horizons[of_keys]
    return jnp.where(seen, scores, HIDDEN)


def _output_kernel(order: Any, counts: Any, mask: Any, q: Any, k: Any, v: Any, *out: Any) -> None:
    i, queries = pl.program_id(1), q[...]

    def add(n: jax.Array, running: RunningSoftmax) -> RunningSoftmax:
        j = order[i * k.shape[0] + n]
        return running.add(_scores(queries, k[j], mask, i, j, 0), v[j], queries.dtype.name)

    running = jax.lax.fori_loop(0, counts[i], add, RunningSoftmax.start(queries))
    out[0][...], out[1][...] = running.output(), running.top + jnp.log(running.total)


def _query_kernel(order: Any, counts: Any, mask: Any, q: Any, k: Any, v: Any, *rest: Any) -> None:
    i, queries, dtype = pl.program_id(1), q[...], q.dtype.name
    d_out, log_total, mean = (ref[...] for ref in rest[:3])

    def add(n: jax.Array, d_q: jax.Array) -> jax.Array:
        j = order[i * k.shape[0] + n]
        probs = jnp.exp(_scores(queries, k[j], mask, i, j, 0) - log_total)
        d_scores = probs * (contract("qe,ke->qk", d_out, v[j], dtype) - mean)
        return d_q + contract("qk,ke->qe", d_scores, k[j], dtype)

    rest[3][...] = jax.lax.fori_loop(0, counts[i], add, jnp.zeros(q.shape))


def _key_kernel(reach: Any, mask: Any, q: Any, k: Any, v: Any, *rest: Any) -> None:
    j, keys, values, dtype = pl.program_id(1), k[...], v[...], k.dtype.name
    d_out, log_total, mean, d_k, d_v = rest

    def add(i: jax.Array, sums: tuple) -> tuple:
        probs = jnp.exp(_scores(keys, q[i], mask, i, j, 1) - log_total[i])
        d_scores = probs * (contract("ke,qe->kq", values, d_out[i], dtype) - mean[i])
        return (
            sums[0] + contract("kq,qe->ke", d_scores, q[i], dtype),
            sums[1] + contract("kq,qe->ke", probs, d_out[i], dtype),
        )

    d_k[...], d_v[...] = jax.lax.fori_loop(j, reach[j], add, (jnp.zeros(k.shape),) * 2)


def _block(x: Any, group: int = 1) -> pl.BlockSpec:
    """The cell's own block. `group` query heads share each head of `x`."""
    return pl.BlockSpec((None, None, *x.shape[2:]), lambda h, i: (jax.lax.div(h, group), i, 0, 0))


def _head(x: Any, group: int = 1) -> pl.BlockSpec:
    """All blocks of the cell's head."""
    return pl.BlockSpec((None, *x.shape[1:]), lambda h, i: (jax.lax.div(h, group), 0, 0, 0))


def _run(kernel: Any, chip: Chip, q: jax.Array, inputs: list[tuple], widths: list[int]) -> Any:
    """`inputs` pairs arrays with their specs. Each output is [heads, blocks, block, width]."""
    arrays, specs = zip(*inputs, strict=True)
    shapes = [jax.ShapeDtypeStruct((*q.shape[:3], width), jnp.float32) for width in widths]
    return launch(
        kernel,
        chip,
        held_bytes=2 * q.size // len(q) * q.dtype.itemsize,
        grid=q.shape[:2],
        in_specs=specs,
        out_specs=[_block(shape) for shape in shapes],
        out_shape=shapes,
    )(*arrays)


def _mask_input(mask: TreeMask, heads: int, *, by_query: bool) -> tuple[TreeMask, TreeMask]:
    def laid_out(x: jax.Array | None, is_own: bool) -> tuple:
        if x is None:
            return None, None
        x = x[None, :, :, None] if is_own else x[None, :, None, :]
        return x, (_block if is_own else _head)(x, heads)

    arrays, specs = zip(*map(laid_out, mask, (not by_query, by_query, not by_query)), strict=True)
    return TreeMask(*arrays), TreeMask(*specs)


def _by_query(chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask) -> list[tuple]:
    """The first inputs of the kernels whose cells are blocks of queries."""
    group, steering = len(q) // len(k), [(x, scalars(chip)) for x in visible_blocks(mask)[:2]]
    shared = [(x, _head(x, group)) for x in (k, v)]
    return [*steering, _mask_input(mask, len(q), by_query=True), (q, _block(q)), *shared]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    dtype: str, chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask
) -> jax.Array:
    return _forward(dtype, chip, q, k, v, mask)[0]


def _forward(
    dtype: str, chip: Chip, q: jax.Array, k: jax.Array, v: jax.Array, mask: TreeMask
) -> tuple[jax.Array, tuple]:
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    out, log_total = _run(_output_kernel, chip, q, _by_query(chip, q, k, v, mask), [q.shape[-1], 1])
    return out, (q, k, v, mask, out, log_total[..., 0])


def _backward(dtype: str, chip: Chip, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, mask, out, log_total = saved
    per_query, d_out = (log_total, jnp.sum(d_out * out, axis=-1)), d_out.astype(dtype)
    group, width = len(q) // len(k), q.shape[-1]

    own = [(x, _block(x)) for x in (d_out, *(x[..., None] for x in per_query))]
    (d_q,) = _run(_query_kernel, chip, q, _by_query(chip, q, k, v, mask) + own, [width])

    inputs = [(visible_blocks(mask)[2], scalars(chip)), _mask_input(mask, len(q), by_query=False)]
    inputs += [(q, _head(q)), (k, _block(k, group)), (v, _block(v, group))]
    inputs += [(x, _head(x)) for x in (d_out, *(x[..., None, :] for x in per_query))]
    d_kv = _run(_key_kernel, chip, q, inputs, [width, width])
    return d_q, *(x.reshape(len(k), group, *k.shape[1:]).sum(axis=1) for x in d_kv), None


_attention.defvjp(_forward, _backward)
