"""How weights are split over a mesh, and the collectives that a body needs for that.

    data    replicas with their own trees and a whole copy of the weights
    fsdp    replicas with their own trees, that share one copy and gather each matrix to use it
    expert  replicas with their own trees, that each hold some experts and run them for all
    tensor  devices that act as one replica: each has some heads, MLP, experts and vocabulary

A body sees one device's shards. Over an axis that is absent or has one device, every function here
does nothing, so the same body runs on any mesh and under `jax.pmap`.
"""

import math
from typing import Any

import jax
from jax.sharding import PartitionSpec

DATA, FSDP, EXPERT, TENSOR = AXES = "data", "fsdp", "expert", "tensor"
REPLICA = DATA, FSDP, EXPERT

# Projections of one input. A sampler joins each device's shards of them into one matrix.
JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj": ("in_proj_qkv", "in_proj_z", "in_proj_beta", "in_proj_decay"),
}
_INTO_HEADS = tuple(name for parts in JOINED.values() for name in parts)
_OUT_OF_HEADS = ("o_proj", "down_proj", "out_proj")
PROJECTIONS = (*_INTO_HEADS, *_OUT_OF_HEADS)
_TABLES = ("embed_tokens", "embed_tokens_per_layer", "lm_head")
_BY_HEAD = ("q_bias", "k_bias", "v_bias", "q_wide_norm", "k_wide_norm", "log_rate", "step_bias")
# The axes over a parameter's last dimensions. Those not listed are whole on every device.
SPLITS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys((*_TABLES, *_INTO_HEADS, *JOINED), (TENSOR, FSDP)),
    **dict.fromkeys(_OUT_OF_HEADS, (FSDP, TENSOR)),
    **dict.fromkeys(_BY_HEAD, (TENSOR,)),
    "conv1d": (TENSOR, None, None),
    "experts_gate_up": ((TENSOR, EXPERT), None, FSDP),
    "experts_down": ((TENSOR, EXPERT), FSDP, None),
    "per_layer_model_projection": (None, FSDP),
    "per_layer_input_gate": (None, FSDP),
    "per_layer_projection": (FSDP, None),
    # Of an adapter's two small matrices, the one on the side of the heads.
    **{f"{name}_b": (TENSOR, None) for name in _INTO_HEADS},
    **{f"{name}_a": (None, TENSOR) for name in _OUT_OF_HEADS},
}


def specs(values: Any, *, in_replica: bool = False) -> Any:
    """A `PartitionSpec` per leaf of a pytree of weights, by the leaf's name.

    With `in_replica`, they are those of a copy that each replica has for itself.
    """

    def spec(path: tuple, leaf: Any) -> PartitionSpec:
        axes = list(_split(path))
        if in_replica:
            axes = [TENSOR if TENSOR in _listed(each) else None for each in axes]
        return PartitionSpec(*[None] * (leaf.ndim - len(axes)), *axes) if axes else PartitionSpec()

    return jax.tree.map_with_path(spec, values)


def specs_like(values: Any, params: Any) -> Any:
    """For an optimiser's state: a leaf with a parameter's name and shape is split as that is."""
    shapes = {(path[-1], leaf.shape) for path, leaf in jax.tree.leaves_with_path(params)}

    def spec(path: tuple, leaf: Any, by_name: PartitionSpec) -> PartitionSpec:
        return by_name if path and (path[-1], leaf.shape) in shapes else PartitionSpec()

    return jax.tree.map_with_path(spec, values, specs(values))


def size(axis: str | None) -> int:
    try:
        return jax.lax.axis_size(axis) if axis else 1
    except NameError:
        return 1


def index(axis: str) -> jax.Array | int:
    return jax.lax.axis_index(axis) if size(axis) > 1 else 0


def shard_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """What one device holds of one layer's parameter."""
    if name not in SPLITS:
        return shape
    shards = (math.prod(map(size, _listed(axes))) for axes in SPLITS[name])
    return tuple(n // count for n, count in zip(shape, shards, strict=True))


def total(x: jax.Array, *axes: str) -> jax.Array:
    """The sum over `axes`. To differentiate through one, use `fan_in`."""
    live = tuple(axis for axis in axes if size(axis) > 1)
    return jax.lax.psum(x, live) if live else x


def gather(x: jax.Array, axis: str, dimension: int | None) -> jax.Array:
    """Joins the shards of all devices along `axis`. Without a dimension, `x` is whole already."""
    if size(axis) == 1 or dimension is None:
        return x
    return jax.lax.all_gather(x, axis, axis=dimension % x.ndim, tiled=True)


def scatter_total(x: jax.Array, axis: str, dimension: int | None) -> jax.Array:
    """This device's shard of the sum over `axis`: the gradient of `gather`."""
    if size(axis) == 1 or dimension is None:
        return x
    return jax.lax.psum_scatter(x, axis, scatter_dimension=dimension, tiled=True)


@jax.custom_vjp
def fan_out(x: jax.Array) -> jax.Array:
    """Hands a value to the `tensor` devices, whose gradients add up (Shoeybi et al., 2019)."""
    return x


@jax.custom_vjp
def fan_in(x: jax.Array) -> jax.Array:
    """Adds up the parts from the `tensor` devices, which each get the whole gradient."""
    return total(x, TENSOR)


fan_out.defvjp(lambda x: (x, None), lambda _, cotangent: (total(cotangent, TENSOR),))
fan_in.defvjp(lambda x: (total(x, TENSOR), None), lambda _, cotangent: (cotangent,))


def gather_weights(params: Any) -> Any:
    """The weights without their splits between replicas."""

    def whole(path: tuple, x: jax.Array) -> jax.Array:
        split = _split(path)
        for dimension, axes in enumerate(split, start=-len(split)):
            for axis in _listed(axes):
                x = gather(x, axis, dimension) if axis in REPLICA else x
        return x

    return jax.tree.map_with_path(whole, params)


def replica_totals(values: Any) -> Any:
    """Sums over replicas. A gradient that is split over an axis is already summed over it."""

    def over_others(path: tuple, x: jax.Array) -> jax.Array:
        summed = {axis for axes in _split(path) for axis in _listed(axes)}
        return total(x, *(axis for axis in REPLICA if axis not in summed))

    return jax.tree.map_with_path(over_others, values)


def _split(path: tuple) -> tuple[Any, ...]:
    return SPLITS.get(getattr(path[-1], "key", ""), ()) if path else ()


def _listed(axes: Any) -> tuple[Any, ...]:
    """Those over one dimension."""
    return axes if isinstance(axes, tuple) else (axes,)
