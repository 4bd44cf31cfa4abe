"""Log-probabilities of given tokens, without ever holding all their logits."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.models.layers.matmul import contract, contract_rows
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.sharding import FSDP, TENSOR


class _Sums(NamedTuple):
    """Per position, over one device's share of the vocabulary. `mean_logit` is for the entropy."""

    target_logit: jax.Array
    log_total: jax.Array
    mean_logit: Any


class _Saved(NamedTuple):
    """What the backward pass needs. The last two are over the whole vocabulary."""

    hidden: jax.Array
    weights: jax.Array
    targets: jax.Array
    chunks: jax.Array
    log_total: jax.Array
    mean_logit: Any


def token_logprobs(
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    count: jax.Array,
    *,
    dtype: str,
    temperature: float = 1.0,
    chunk: int = 256,
    entropy: bool = False,
) -> tuple[jax.Array, jax.Array | None]:
    """log softmax(hidden·weightsᵀ / temperature)[target], a chunk of positions at a time.

    Args:
      hidden: [L, D] states.
      weights: [V, D] output weights, or this device's shard of them.
      targets: [L] ids.
      count: only the first `count` positions are real. Chunks past them cost nothing.
      dtype: of the products' operands.
      temperature: divides the logits.
      chunk: positions whose logits exist at once.
      entropy: whether that of the whole softmax is wanted too.

    Returns:
      [L] log-probabilities, and entropies or None; 0 past `count`.
    """
    length, size = hidden.shape
    chex.assert_shape([weights, targets], [(None, size // sharding.size(FSDP)), (length,)])
    chunk = min(chunk, length)
    padding = -length % chunk
    hidden = jnp.pad(hidden, ((0, padding), (0, 0))).reshape(-1, chunk, size)
    targets = jnp.pad(targets, (0, padding)).reshape(-1, chunk)
    real_chunks = -(-count // chunk)
    results = _chunked(dtype, temperature, entropy, hidden, weights, targets, real_chunks)
    is_real = jnp.arange(length) < count
    return jax.tree.map(lambda x: jnp.where(is_real, x.reshape(-1)[:length], 0), results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _chunked(
    dtype: str,
    temperature: float,
    entropy: bool,
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    chunks: jax.Array,
) -> tuple:
    results, _ = _forward(dtype, temperature, entropy, hidden, weights, targets, chunks)
    return results


def _forward(
    dtype: str,
    temperature: float,
    entropy: bool,
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    chunks: jax.Array,
) -> tuple[tuple, _Saved]:
    weights = sharding.gather(weights.astype(dtype), FSDP, 1)
    targets -= sharding.index(TENSOR) * len(weights)

    def add_chunk(i: int, sums: _Sums) -> _Sums:
        logits = contract("td,vd->tv", hidden[i], weights, dtype) / temperature
        target_logit = jnp.take_along_axis(logits, targets[i][:, None], axis=1, mode="clip")[:, 0]
        log_total = jax.nn.logsumexp(logits, axis=1)
        mean_logit = None
        if entropy:
            probs = jnp.exp(logits - log_total[:, None])
            mean_logit = jnp.sum(probs * logits, axis=1)
        of_chunk = _Sums(target_logit=target_logit, log_total=log_total, mean_logit=mean_logit)
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), sums, of_chunk)

    # Replicas loop for different lengths, so the collectives wait until after it.
    zeros = jnp.zeros(targets.shape)
    start = _Sums(target_logit=zeros, log_total=zeros, mean_logit=zeros if entropy else None)
    local = jax.lax.fori_loop(0, chunks, add_chunk, start)

    is_on_this_device = (targets >= 0) & (targets < len(weights))
    target_logit = sharding.total(jnp.where(is_on_this_device, local.target_logit, 0), TENSOR)
    log_total = jax.nn.logsumexp(sharding.gather(local.log_total[None], TENSOR, 0), axis=0)
    mean_logit = None
    if entropy:
        local_probability = jnp.exp(local.log_total - log_total)
        mean_logit = sharding.total(local_probability * local.mean_logit, TENSOR)
    logprobs = target_logit - log_total
    entropies = None if mean_logit is None else log_total - mean_logit
    return (logprobs, entropies), _Saved(hidden, weights, targets, chunks, log_total, mean_logit)


def _backward(
    dtype: str, temperature: float, entropy: bool, saved: _Saved, cotangents: tuple
) -> tuple:
    d_logprobs, d_entropies = cotangents

    def add_chunk(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        d_hidden, d_weights = state
        logits = contract("td,vd->tv", saved.hidden[i], saved.weights, dtype) / temperature
        probs = jnp.exp(logits - saved.log_total[i][:, None])
        is_target = jax.nn.one_hot(saved.targets[i], len(saved.weights))
        d_logits = (is_target - probs) * (d_logprobs[i][:, None] / temperature)
        if entropy:
            entropy_slope = probs * (saved.mean_logit[i][:, None] - logits)
            d_logits += entropy_slope * (d_entropies[i][:, None] / temperature)
        d_hidden = d_hidden.at[i].set(contract("tv,vd->td", d_logits, saved.weights, dtype))
        d_weights += contract_rows(d_logits, saved.hidden[i], dtype)
        return d_hidden, d_weights

    zeros = (jnp.zeros(saved.hidden.shape), jnp.zeros(saved.weights.shape))
    d_hidden, d_weights = jax.lax.fori_loop(0, saved.chunks, add_chunk, zeros)
    d_hidden = sharding.total(d_hidden, TENSOR)
    d_weights = sharding.scatter_total(d_weights, FSDP, 1)
    return d_hidden, d_weights, None, None


_chunked.defvjp(_forward, _backward)
