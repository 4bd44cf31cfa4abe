"""Grouped products on a GPU. Each block of rows belongs to one group, and a cell makes one tile."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from agentrl_jax.models.layers.kernels.launch import Ref, launch
from agentrl_jax.models.layers.matmul import contract

_TILE = 128  # The most columns that a cell makes.
_DEPTH = 64  # The most terms that it adds at a time.


def product(x: jax.Array, weights: jax.Array, sizes: jax.Array, over: int, grouping: Any) -> Any:
    """Each group's rows times its matrix, summed over the dimension `over` of the weights."""
    block = grouping.block
    rows, depth = x.shape
    width = weights.shape[3 - over]
    tile = math.gcd(width, _TILE)
    starts = block * jnp.arange(rows // block)
    groups = jnp.sum(jnp.cumsum(sizes) <= starts[:, None], axis=1)  # Past the last, if unused.
    call = launch(
        functools.partial(_product_kernel, over),
        grouping.chip,
        grid=(rows // block, width // tile),
        in_specs=[
            pl.BlockSpec(),
            pl.BlockSpec((block, depth), lambda i, j: (i, 0)),
            pl.BlockSpec(),
        ],
        out_specs=pl.BlockSpec((block, tile), lambda i, j: (i, j)),
        out_shape=jax.ShapeDtypeStruct((rows, width), jnp.float32),
    )
    return call(groups, x, weights)


def outer_products(a: jax.Array, b: jax.Array, sizes: jax.Array, grouping: Any) -> jax.Array:
    """From [rows, m] and [rows, n] to [groups, m, n]: aᵀ·b within each group."""
    height, width = a.shape[1], b.shape[1]
    tile = (math.gcd(height, _DEPTH), math.gcd(width, _TILE))
    bounds = jnp.cumulative_sum(sizes // grouping.block, include_initial=True)
    call = launch(
        functools.partial(_outer_kernel, grouping.block),
        grouping.chip,
        grid=(len(sizes), height // tile[0], width // tile[1]),
        in_specs=[pl.BlockSpec(), pl.BlockSpec(), pl.BlockSpec()],
        out_specs=pl.BlockSpec((None, *tile), lambda group, i, j: (group, i, j)),
        out_shape=jax.ShapeDtypeStruct((len(sizes), height, width), jnp.float32),
    )
    return call(bounds, a, b)


def _product_kernel(over: int, groups: Ref, x: Ref, weights: Ref, out: Ref) -> None:
    group = groups[pl.program_id(0)]
    columns = pl.ds(pl.program_id(1) * out.shape[1], out.shape[1])
    depth = math.gcd(x.shape[1], _DEPTH)

    def add(step: jax.Array, total: jax.Array) -> jax.Array:
        terms = pl.ds(step * depth, depth)
        if over == 2:
            part = contract("ti,oi->to", x[:, terms], weights[group, columns, terms], x.dtype.name)
        else:
            part = contract("to,oi->ti", x[:, terms], weights[group, terms, columns], x.dtype.name)
        return total + part

    steps = (group < weights.shape[0]).astype(jnp.int32) * (x.shape[1] // depth)
    out[...] = jax.lax.fori_loop(jnp.int32(0), steps, add, jnp.zeros(out.shape))


def _outer_kernel(block: int, bounds: Ref, a: Ref, b: Ref, out: Ref) -> None:
    group = pl.program_id(0)
    height, width = out.shape
    of_a = pl.ds(pl.program_id(1) * height, height)
    of_b = pl.ds(pl.program_id(2) * width, width)

    def add(step: jax.Array, total: jax.Array) -> jax.Array:
        rows = pl.ds(step * block, block)
        return total + contract("mr,rn->mn", a[rows, of_a].T, b[rows, of_b], a.dtype.name)

    out[...] = jax.lax.fori_loop(bounds[group], bounds[group + 1], add, jnp.zeros(out.shape))
