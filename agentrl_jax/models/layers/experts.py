"""Sending tokens to their experts, and adding up what those return. No token is dropped.

The T·A pairs of a token and an expert are sorted by expert into rows. Each expert's rows are padded
to whole blocks. There is room for the worst case, and the products skip what is not in use.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models.layers.grouped import Grouping, block_size, grouped_linear
from agentrl_jax.models.layers.kept import kept
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.sharding import EXPERT, TENSOR


class _Seating(NamedTuple):
    """An index past the end stands for none.

    Attributes:
      row: [T, A] of each pair whose expert is on this device.
      pair: [rows] the flat index of the pair in each row.
      sizes: [experts] their rows, with the padding.
    """

    row: jax.Array
    pair: jax.Array
    sizes: jax.Array


def mix(
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    *,
    gate_up: jax.Array,
    down: jax.Array,
    activation: Callable[[jax.Array], jax.Array],
    dtype: str,
    chip: Chip | None,
) -> jax.Array:
    """For each token, Σₐ weightₐ·MLPₐ(x) over those of its experts that this `tensor` device has.

    The devices along the `expert` axis have different tokens, and run their experts for them all.

    Args:
      x: [L, D] states.
      experts: [L, A] numbers. One that no expert has is skipped.
      weights: [L, A] of those experts.
      gate_up, down: this device's shards of [experts, 2·size, D] and [experts, D, size].
      activation: on the gates.
      dtype: of the products' operands.
      chip: decides how they are computed.
    """
    x, experts, weights = (sharding.gather(each, EXPERT, 0) for each in (x, experts, weights))
    count = len(gate_up)
    shard = sharding.index(TENSOR) * sharding.size(EXPERT) + sharding.index(EXPERT)
    all_experts = count * sharding.size(TENSOR) * sharding.size(EXPERT)
    grouping = Grouping(block_size(experts.size / all_experts, chip), dtype, chip)
    seating = _seat(experts - shard * count, count, grouping.block)

    rows = _spread(x, seating)
    gate, up = jnp.split(kept(grouped_linear(grouping, 2, rows, gate_up, seating.sizes)), 2, axis=1)
    # Weighted here, the experts' outputs need not be kept for the backward pass.
    gated = activation(gate) * up * _take(weights.reshape(-1, 1), seating.pair)
    out = _collect(grouped_linear(grouping, 1, gated, down, seating.sizes), seating)
    return sharding.scatter_total(out, EXPERT, 0)


def _seat(experts: jax.Array, count: int, block: int) -> _Seating:
    tokens, active = experts.shape
    pairs = tokens * active
    most_pairs = tokens * min(active, count)
    rows = block * (most_pairs // block + min(count, most_pairs))
    flat = jnp.where((experts >= 0) & (experts < count), experts, count).ravel()
    loads = jnp.bincount(flat, length=count + 1)[:count]
    sizes = loads + -loads % block
    padding_before = jnp.cumsum(sizes - loads) - (sizes - loads)

    order = jnp.argsort(flat, stable=True)
    rank = jnp.zeros(pairs, int).at[order].set(jnp.arange(pairs), unique_indices=True)
    row = jnp.where(flat < count, rank + padding_before[flat], rows)
    pair = jnp.full(rows, pairs).at[row].set(jnp.arange(pairs), mode="drop")
    return _Seating(row.reshape(tokens, active), pair, sizes)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="fill", fill_value=0)


# Each of these two is the other's transpose. Autodiff would scatter, in no fixed order on a GPU.
@jax.custom_vjp
def _spread(x: jax.Array, seating: _Seating) -> jax.Array:
    """From [T, D] to [rows, D], with zeros in the padding."""
    return _take(x, seating.pair // seating.row.shape[1])


@jax.custom_vjp
def _collect(rows: jax.Array, seating: _Seating) -> jax.Array:
    """From [rows, D] to each token's sum."""
    parts = [_take(rows, row) for row in seating.row.T]
    return sum(parts[1:], parts[0])


_spread.defvjp(lambda x, s: (_spread(x, s), s), lambda s, d: (_collect(d, s), None))
_collect.defvjp(lambda x, s: (_collect(x, s), s), lambda s, d: (_spread(d, s), None))
