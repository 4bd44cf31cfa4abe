"""Products in which each group of rows has a matrix of its own. Their cost follows the rows in use.

TPUs run `ragged_dot`, and GPUs a kernel of ours. Elsewhere, XLA would compute `ragged_dot` with
every matrix for every row, so a loop goes through the groups.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models.layers.matmul import contract, contract_rows, linear
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.sharding import FSDP

_LARGE_BLOCKS = (256, 64)  # The loop takes so many rows at a time, while a group has them left.


class Grouping(NamedTuple):
    """Each group's size is a multiple of `block`. `dtype` is that of the products' operands."""

    block: int
    dtype: str
    chip: Chip | None

    @property
    def kernels(self) -> str | None:
        return self.chip.kernels if self.chip else None


def block_size(mean_rows: float, chip: Chip | None) -> int:
    """For groups that have so many rows on average."""
    if chip and chip.kernels:
        return 1 if chip.kernels == "tpu" else 64 if mean_rows >= 64 else 16
    return 32 if mean_rows >= 48 else 16 if mean_rows >= 8 else 4


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def grouped_linear(
    grouping: Grouping, split: int, x: jax.Array, weights: jax.Array, sizes: jax.Array
) -> jax.Array:
    """[rows, in] times the transposes of [groups, out, in], in float32.

    Args:
      grouping: how to compute it.
      split: the dimension of `weights` that is split over `fsdp`.
      x: the groups' rows, one group after the other. Those after the last give 0.
      weights: this device's shard.
      sizes: [groups] their rows.
    """
    whole = sharding.gather(weights.astype(grouping.dtype), FSDP, split)
    return _product(grouping, x, whole, sizes, over=2)


def _forward(
    grouping: Grouping, split: int, x: jax.Array, weights: jax.Array, sizes: jax.Array
) -> tuple[jax.Array, tuple]:
    return grouped_linear(grouping, split, x, weights, sizes), (x, weights, sizes)


def _backward(grouping: Grouping, split: int, saved: tuple, cotangent: jax.Array) -> tuple:
    x, weights, sizes = saved
    whole = sharding.gather(weights.astype(grouping.dtype), FSDP, split)
    d_x = _product(grouping, cotangent, whole, sizes, over=1)
    d_whole = _outer_products(grouping, cotangent, x, sizes)
    return d_x, sharding.scatter_total(d_whole, FSDP, split), None


grouped_linear.defvjp(_forward, _backward)


def _product(
    grouping: Grouping, x: jax.Array, weights: jax.Array, sizes: jax.Array, *, over: int
) -> jax.Array:
    """It sums over the dimension `over` of the weights."""
    dtype = grouping.dtype
    if grouping.kernels == "tpu":
        return _ragged(x, weights, sizes, (((1,), (over,)), ((), ())), (0,), dtype)
    if _has_gpu_kernel(grouping, *weights.shape[1:]):
        from agentrl_jax.models.layers.kernels import grouped  # Pallas is slow to import.

        return grouped.product(x.astype(dtype), weights, sizes, over, grouping)

    def of_group(group: jax.Array, out: jax.Array) -> jax.Array:
        matrix = weights[group]

        def of_block(start: jax.Array, count: int, out: jax.Array) -> jax.Array:
            rows = jax.lax.dynamic_slice_in_dim(x, start, count)
            if over == 2:
                block = linear(rows, matrix, dtype, None)
            else:
                block = contract("to,oi->ti", rows, matrix, dtype)
            return jax.lax.dynamic_update_slice_in_dim(out, block, start, 0)

        return _over_blocks(grouping, len(x), sizes, group, of_block, out)

    return _over_groups(sizes, of_group, jnp.zeros((len(x), weights.shape[3 - over])))


def _outer_products(grouping: Grouping, a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
    """From [rows, m] and [rows, n] to [groups, m, n]: aᵀ·b within each group."""
    dtype = grouping.dtype
    if grouping.kernels == "tpu":
        return _ragged(a, b, sizes, (((0,), (0,)), ((), ())), (), dtype)
    if _has_gpu_kernel(grouping, a.shape[1], b.shape[1]):
        from agentrl_jax.models.layers.kernels import grouped

        return grouped.outer_products(a.astype(dtype), b.astype(dtype), sizes, grouping)

    def of_block(start: jax.Array, count: int, total: jax.Array) -> jax.Array:
        left, right = (jax.lax.dynamic_slice_in_dim(x, start, count) for x in (a, b))
        return total + contract_rows(left, right, dtype)

    def of_group(group: jax.Array, out: jax.Array) -> jax.Array:
        total = _over_blocks(grouping, len(a), sizes, group, of_block, jnp.zeros(out.shape[1:]))
        return jax.lax.dynamic_update_index_in_dim(out, total, group, 0)

    return _over_groups(sizes, of_group, jnp.zeros((len(sizes), a.shape[1], b.shape[1])))


def _has_gpu_kernel(grouping: Grouping, *dimensions: int) -> bool:
    """Its tiles have at least 16 elements on each side."""
    return grouping.kernels == "gpu" and math.gcd(16, *dimensions) == 16


def _ragged(
    a: jax.Array, b: jax.Array, sizes: jax.Array, dimensions: Any, grouped: tuple, dtype: str
) -> jax.Array:
    numbers = jax.lax.RaggedDotDimensionNumbers(dimensions, (0,), grouped)
    precision = jax.lax.Precision.HIGHEST if dtype == "float32" else None
    return jax.lax.ragged_dot_general(
        a.astype(dtype), b.astype(dtype), sizes, numbers, precision, jnp.float32
    )


def _over_groups(sizes: jax.Array, body: Callable, start: jax.Array) -> jax.Array:
    """Folds `body(group, state)` over the groups that have rows."""
    (used,) = jnp.nonzero(sizes, size=len(sizes))
    return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), lambda i, x: body(used[i], x), start)


def _over_blocks(
    grouping: Grouping, rows: int, sizes: jax.Array, group: jax.Array, body: Callable, state: Any
) -> Any:
    """Folds `body(first row, count, state)` over a group's rows, in the largest blocks that fit."""
    end = jnp.cumsum(sizes)[group]
    start = end - sizes[group]
    for count in (*(size for size in _LARGE_BLOCKS if size < rows), grouping.block):
        blocks = (end - start) // count

        def of_block(i: jax.Array, state: Any, start: Any = start, count: int = count) -> Any:
            return body(start + i * count, count, state)

        state = jax.lax.fori_loop(0, blocks, of_block, state)
        start += blocks * count
    return state
