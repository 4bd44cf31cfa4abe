"""Keyed normalisation: comparing each item with those that share its key."""

import chex
import jax
import jax.numpy as jnp


def zscore(
    x: jax.Array,
    counts: jax.Array,
    key: jax.Array | int = 0,
    *,
    deviation: str | None = "sample",
    epsilon: float = 1e-6,
    keep_single: bool = False,
) -> jax.Array:
    """(x − μ)/(σ + ε) among the items with equal keys. Equal values give exactly 0.

    Args:
      x: [N] values.
      counts: [N] how often each item counts. Those with 0 or False are not read, and give 0.
      key: [N] integers, or one for all.
      deviation: "sample" (divisor n − 1), "population" (n), or None to subtract the mean only.
      epsilon: ε.
      keep_single: a set of one has μ = 0 and σ = 1. Otherwise it gives 0.
    """
    x, counts = jnp.asarray(x), jnp.asarray(counts)
    chex.assert_rank(x, 1)
    chex.assert_equal_shape([x, counts])
    if deviation not in ("sample", "population", None):
        raise ValueError(f'deviation is {deviation!r}; choose "sample", "population" or None.')
    centred, variance, size = centre(x, counts, key, sample=deviation == "sample")
    if keep_single:
        centred, variance = jnp.where(size == 1, x, centred), jnp.where(size == 1, 1, variance)
    return jnp.where(
        counts > 0, centred / (jnp.sqrt(variance) + epsilon) if deviation else centred, 0
    )


def centre(
    x: jax.Array, counts: jax.Array, key: jax.Array | int = 0, *, sample: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Per item: x − μ, and its set's variance and size.

    Equal values can differ from their rounded mean, and dividing by σ + 1e-6 would magnify that.
    Their offsets from one member are exactly 0.
    """
    keys, real = jnp.broadcast_to(key, x.shape), counts > 0
    group = jnp.where(real, jnp.searchsorted(jnp.sort(keys), keys), len(x))

    def total(values: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.where(real, counts * values, 0), group, len(x) + 1)[group]

    offset = jnp.where(real, x - jax.ops.segment_max(x, group, len(x) + 1)[group], 0)
    size = total(jnp.ones_like(x))
    centred = offset - total(offset) / jnp.maximum(size, 1)
    return centred, total(centred**2) / jnp.maximum(size - sample, 1), size


def over_batch(
    x: jax.Array, counts: jax.Array, axis_name: str | None
) -> tuple[jax.Array, jax.Array]:
    """[N] x − μ, and the [] sample deviation, over all the trees along a mapped axis."""
    if axis_name is None:
        whole, weights, own = x[None], counts[None], 0
    else:
        whole, weights = jax.lax.all_gather((x, counts), axis_name)
        own = jax.lax.axis_index(axis_name)  # type: ignore[assignment]
    centred, variance, _ = centre(whole.ravel(), weights.ravel(), sample=True)
    return centred.reshape(whole.shape)[own], jnp.sqrt(variance.max())
