"""Log-probabilities of given tokens, without ever holding all their logits."""

import functools

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.models.matmul import contract, contract_rows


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
      weights: [V, D] output weights.
      targets: [L] ids.
      count: only the first `count` positions are real. Chunks past them cost nothing.
      dtype: of the products' operands.
      temperature: divides the logits.
      chunk: positions whose logits exist at once.

    Returns:
      [L] log-probabilities; 0 past `count`.
    """
    length, size = hidden.shape
    chex.assert_shape([weights, targets], [(None, size), (length,)])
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
    weights = weights.astype(dtype)

    def add_chunk(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        logprobs, log_totals = state
        logits = contract("td,vd->tv", hidden[i], weights, dtype) / temperature
        log_total = jax.nn.logsumexp(logits, axis=1)
        chosen = jnp.take_along_axis(logits, targets[i][:, None], axis=1)[:, 0]
        return logprobs.at[i].set(chosen - log_total), log_totals.at[i].set(log_total)

    zeros = jnp.zeros(targets.shape)
    logprobs, log_totals = jax.lax.fori_loop(0, chunks, add_chunk, (zeros, zeros))
    return logprobs, (hidden, weights, targets, chunks, log_totals)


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
    return *jax.lax.fori_loop(0, chunks, add_chunk, zeros), None, None


_chunked.defvjp(_forward, _backward)
