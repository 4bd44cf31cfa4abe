"""Log-probabilities of given tokens, without ever holding all their logits."""

import functools
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.models.layers.matmul import contract, contract_rows
from agentrl_jax.models.layers.truncation import NO_TRUNCATION, Truncation
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.sharding import FSDP, TENSOR


class _Head(NamedTuple):
    """The settings of `token_logprobs`."""

    dtype: str
    temperature: float
    truncation: Truncation
    entropy: bool
    cap: float | None

    def logits(self, hidden: jax.Array, weights: jax.Array) -> jax.Array:
        products = contract("td,vd->tv", hidden, weights, self.dtype)
        return capped(products, self.cap) / self.temperature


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


def capped(logits: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(logits / cap) if cap else logits


def token_logprobs(
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    count: jax.Array,
    *,
    dtype: str,
    temperature: float = 1.0,
    truncation: Truncation = NO_TRUNCATION,
    chunk: int = 256,
    entropy: bool = False,
    cap: float | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """log softmax(hidden·weightsᵀ / temperature)[target], a chunk of positions at a time.

    Args:
      hidden: [L, D] states.
      weights: [V, D] output weights, or this device's shard of them.
      targets: [L] ids.
      count: only the first `count` positions are real. Chunks past them cost nothing.
      dtype: of the products' operands.
      temperature: divides the logits.
      truncation: with which the targets were sampled. The gradient is that of the softmax over the
        tokens that it keeps, and the target. The values remain the whole softmax's: a token that
        left that set between two passes would move their ratio by more than a clip range.
      chunk: positions whose logits exist at once.
      entropy: whether that of the whole softmax is wanted too.
      cap: if set, the products are `capped` before the temperature divides them.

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
    head = _Head(dtype, temperature, truncation, entropy, cap)
    results = _chunked(head, hidden, weights, targets, real_chunks)
    is_real = jnp.arange(length) < count
    return jax.tree.map(lambda x: jnp.where(is_real, x.reshape(-1)[:length], 0), results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _chunked(
    head: _Head, hidden: jax.Array, weights: jax.Array, targets: jax.Array, chunks: jax.Array
) -> tuple:
    results, _ = _forward(head, hidden, weights, targets, chunks)
    return results


def _forward(
    head: _Head, hidden: jax.Array, weights: jax.Array, targets: jax.Array, chunks: jax.Array
) -> tuple[tuple, _Saved]:
    dtype, entropy = head.dtype, head.entropy
    weights = sharding.gather(weights.astype(dtype), FSDP, 1)
    targets -= sharding.index(TENSOR) * len(weights)

    def add_chunk(i: int, sums: _Sums) -> _Sums:
        logits = head.logits(hidden[i], weights)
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


def _backward(head: _Head, saved: _Saved, cotangents: tuple) -> tuple:
    dtype, temperature = head.dtype, head.temperature
    d_logprobs, d_entropies = cotangents

    def add_chunk(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        d_hidden, d_weights = state
        logits = head.logits(saved.hidden[i], saved.weights)
        probs = jnp.exp(logits - saved.log_total[i][:, None])
        is_target = jax.nn.one_hot(saved.targets[i], len(saved.weights))
        as_sampled = _renormalized(probs, is_target, head.truncation)
        d_logits = (is_target - as_sampled) * (d_logprobs[i][:, None] / temperature)
        if head.entropy:
            entropy_slope = probs * (saved.mean_logit[i][:, None] - logits)
            d_logits += entropy_slope * (d_entropies[i][:, None] / temperature)
        if head.cap:
            d_logits *= 1 - jnp.square(logits * temperature / head.cap)
        d_hidden = d_hidden.at[i].set(contract("tv,vd->td", d_logits, saved.weights, dtype))
        d_weights += contract_rows(d_logits, saved.hidden[i], dtype)
        return d_hidden, d_weights

    zeros = (jnp.zeros(saved.hidden.shape), jnp.zeros(saved.weights.shape))
    d_hidden, d_weights = jax.lax.fori_loop(0, saved.chunks, add_chunk, zeros)
    d_hidden = sharding.total(d_hidden, TENSOR)
    d_weights = sharding.scatter_total(d_weights, FSDP, 1)
    return d_hidden, d_weights, None, None


def _renormalized(probs: jax.Array, is_target: jax.Array, truncation: Truncation) -> jax.Array:
    """This device's share of the probabilities with which the sampler drew."""
    if truncation == NO_TRUNCATION:
        return probs
    share = probs.shape[1]
    kept = truncation.apply(sharding.gather(probs, TENSOR, 1))
    kept = jax.lax.dynamic_slice_in_dim(kept, sharding.index(TENSOR) * share, share, axis=1)
    kept = jnp.where(is_target, probs, kept)
    total = sharding.total(kept.sum(axis=1, keepdims=True), TENSOR)
    return kept / total


_chunked.defvjp(_forward, _backward)
