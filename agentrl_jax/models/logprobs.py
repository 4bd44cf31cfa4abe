"""Log-probabilities of given tokens, without ever holding all their logits."""

import functools

import chex
import jax
import jax.numpy as jnp

from agentrl_jax import sharding
from agentrl_jax.models.matmul import contract, contract_rows
from agentrl_jax.sharding import FSDP, TENSOR


def token_logprobs(
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    count: jax.Array,
    *,
    dtype: str,
    temperature: float = 1.0,
    chunk: int = 256,
) -> jax.Array:
    """log softmax(hidden·weightsᵀ / temperature)[target], a chunk of positions at a time.

    Args:
      hidden: [L, D] states.
      weights: [V, D] output weights, or this device's shard of them.
      targets: [L] ids.
      count: only the first `count` positions are real. Chunks past them cost nothing.
      dtype: of the products' operands.
      temperature: divides the logits.
      chunk: positions whose logits exist at once.

    Returns:
      [L] log-probabilities; 0 past `count`.
    """
    length, size = hidden.shape
    chex.assert_shape([weights, targets], [(None, size // sharding.size(FSDP)), (length,)])
    chunk = min(chunk, length)
    padding = -length % chunk
    hidden = jnp.pad(hidden, ((0, padding), (0, 0))).reshape(-1, chunk, size)
    targets = jnp.pad(targets, (0, padding)).reshape(-1, chunk)
    logprobs = _chunked(dtype, temperature, hidden, weights, targets, -(-count // chunk))
    return jnp.where(jnp.arange(length) < count, logprobs.reshape(-1)[:length], 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _chunked(
    dtype: str,
    temperature: float,
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    chunks: jax.Array,
) -> jax.Array:
    return _forward(dtype, temperature, hidden, weights, targets, chunks)[0]


def _forward(
    dtype: str,
    temperature: float,
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    chunks: jax.Array,
) -> tuple[jax.Array, tuple]:
    weights = sharding.gather(weights.astype(dtype), FSDP, 1)
    targets -= sharding.index(TENSOR) * len(weights)

    def add_chunk(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        chosen, log_totals = state
        logits = contract("td,vd->tv", hidden[i], weights, dtype) / temperature
        own = jnp.take_along_axis(logits, targets[i][:, None], axis=1, mode="clip")[:, 0]
        return chosen.at[i].set(own), log_totals.at[i].set(jax.nn.logsumexp(logits, axis=1))

    # Replicas loop for different lengths, so the collectives wait until after it.
    zeros = jnp.zeros(targets.shape)
    chosen, log_totals = jax.lax.fori_loop(0, chunks, add_chunk, (zeros, zeros))
    chosen = sharding.total(jnp.where((targets >= 0) & (targets < len(weights)), chosen, 0), TENSOR)
    log_totals = jax.nn.logsumexp(sharding.gather(log_totals[None], TENSOR, 0), axis=0)
    return chosen - log_totals, (hidden, weights, targets, chunks, log_totals)


def _backward(dtype: str, temperature: float, saved: tuple, cotangent: jax.Array) -> tuple:
    hidden, weights, targets, chunks, log_totals = saved

    def add_chunk(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        d_hidden, d_weights = state
        logits = contract("td,vd->tv", hidden[i], weights, dtype) / temperature
        probs = jnp.exp(logits - log_totals[i][:, None])
        chosen = jax.nn.one_hot(targets[i], len(weights))
        d_logits = (chosen - probs) * (cotangent[i][:, None] / temperature)
        d_hidden = d_hidden.at[i].set(contract("tv,vd->td", d_logits, weights, dtype))
        return d_hidden, d_weights + contract_rows(d_logits, hidden[i], dtype)

    zeros = jnp.zeros(hidden.shape), jnp.zeros(weights.shape)
    d_hidden, d_weights = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
    return sharding.total(d_hidden, TENSOR), sharding.scatter_total(d_weights, FSDP, 1), None, None


_chunked.defvjp(_forward, _backward)
