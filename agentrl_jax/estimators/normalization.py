"""Keyed normalisation: comparing each item with those that share its key."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp


class Moments(NamedTuple):
    """For each of N items: its distance from its set's mean, and that set's variance and size."""

    centred: jax.Array
    variance: jax.Array
    size: jax.Array


def zscore(
    x: jax.Array,
    counts: jax.Array,
    key: jax.Array | int = 0,
    *,
    deviation: str | None = "sample",
    epsilon: float = 1e-6,
    keep_single: bool = False,
) -> jax.Array:
    """Standardises each item among those that have the same key.

        z = (x − mean) / (deviation + epsilon)

    Equal values give exactly 0.

    Args:
      x: [N] values.
      counts: [N] how often each item counts. Those with 0 or False are not read, and give 0.
      key: [N] integers, or one for all.
      deviation: "sample" (divisor n − 1), "population" (n), or None to subtract the mean only.
      epsilon: added to the deviation.
      keep_single: whether a set of one has mean 0 and deviation 1. Otherwise it gives 0.

    Returns:
      [N] z.
    """
    x = jnp.asarray(x)
    counts = jnp.asarray(counts)
    chex.assert_rank(x, 1)
    chex.assert_equal_shape([x, counts])
    if deviation not in ("sample", "population", None):
        raise ValueError(f'deviation is {deviation!r}; choose "sample", "population" or None.')
    centred, variance, size = centre(x, counts, key, sample=deviation == "sample")
    if keep_single:
        centred = jnp.where(size == 1, x, centred)
        variance = jnp.where(size == 1, 1, variance)
    if deviation is None:
        return jnp.where(counts > 0, centred, 0)
    return jnp.where(counts > 0, centred / (jnp.sqrt(variance) + epsilon), 0)


def centre(x: jax.Array, counts: jax.Array, key: jax.Array | int = 0, *, sample: bool) -> Moments:
    """Subtracts from each item the mean of those that have the same key.

    Args:
      x: [N] values.
      counts: [N] how often each item counts. Those with 0 or False are not read.
      key: [N] integers, or one for all.
      sample: whether the variance has the divisor n − 1, or n.
    """
    keys = jnp.broadcast_to(key, x.shape)
    is_counted = counts > 0
    # Sets are numbered below N, and the items that do not count form one more.
    set_id = jnp.where(is_counted, jnp.searchsorted(jnp.sort(keys), keys), len(x))
    sets = len(x) + 1

    def set_total(values: jax.Array) -> jax.Array:
        weighted = jnp.where(is_counted, counts * values, 0)
        return jax.ops.segment_sum(weighted, set_id, sets)[set_id]

    # Equal values can differ from their rounded mean, and dividing by a deviation near 0 would
    # magnify that. Their offsets from one member are exactly 0.
    anchor = jax.ops.segment_max(x, set_id, sets)[set_id]
    offset = jnp.where(is_counted, x - anchor, 0)
    size = set_total(jnp.ones_like(x))
    centred = offset - set_total(offset) / jnp.maximum(size, 1)
    divisor = size - 1 if sample else size
    variance = set_total(centred**2) / jnp.maximum(divisor, 1)
    return Moments(centred=centred, variance=variance, size=size)


def over_batch(
    x: jax.Array, counts: jax.Array, axis_name: str | None
) -> tuple[jax.Array, jax.Array]:
    """Centres one tree's items by the mean over all trees of a batch.

    Args:
      x: [N] this tree's values.
      counts: [N] how often each counts.
      axis_name: the mapped axis along which the batch's trees lie. None makes this tree the batch.

    Returns:
      [N] x less the batch's mean, and the batch's sample deviation.
    """
    if axis_name is None:
        moments = centre(x, counts, sample=True)
        return moments.centred, jnp.sqrt(moments.variance.max())
    all_x, all_counts = jax.lax.all_gather((x, counts), axis_name)
    moments = centre(all_x.ravel(), all_counts.ravel(), sample=True)
    this_tree = jax.lax.axis_index(axis_name)
    return moments.centred.reshape(all_x.shape)[this_tree], jnp.sqrt(moments.variance.max())
