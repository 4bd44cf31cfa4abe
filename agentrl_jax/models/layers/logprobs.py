"""Log-probabilities of given tokens, without ever holding all their logits."""

import functools

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.models.layers.matmul import contract, contract_rows
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.sharding import FSDP, TENSOR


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
    results = _chunked(dtype, temperature, entropy, hidden, weights, targets, -(-count // chunk))
    real = jnp.arange(length) < count
    return jax.tree.map(lambda x: jnp.where(real, x.reshape(-1)[:length], 0), results)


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
    return _forward(dtype, temperature, entropy, hidden, weights, targets, chunks)[0]


def _forward(
    dtype: str,
    temperature: float,
    entropy: bool,
    hidden: jax.Array,
    weights: jax.Array,
    targets: jax.Array,
    chunks: jax.Array,
) -> tuple[tuple, tuple]:
    weights = sharding.gather(weights.astype(dtype), FSDP, 1)
    targets -= sharding.index(TENSOR) * len(weights)

    def add_chunk(i: int, state: tuple) -> tuple:
        logits = contract("td,vd->tv", hidden[i], weights, dtype) / temperature
        own = jnp.take_along_axis(logits, targets[i][:, None], axis=1, mode="clip")[:, 0]
        log_total = jax.nn.logsumexp(logits, axis=1)
        mean = jnp.sum(jnp.exp(logits - log_total[:, None]) * logits, axis=1) if entropy else None
        return jax.tree.map(
            lambda whole, part: whole.at[i].set(part), state, (own, log_total, mean)
        )

    # Replicas loop for different lengths, so the collectives wait until after it.
    zeros = jnp.zeros(targets.shape)
    chosen, own_totals, means = jax.lax.fori_loop(
        0, chunks, add_chunk, (zeros, zeros, zeros if entropy else None)
    )
    chosen = sharding.total(jnp.where((targets >= 0) & (targets < len(weights)), chosen, 0), TENSOR)
    log_totals = jax.nn.logsumexp(sharding.gather(own_totals[None], TENSOR, 0), axis=0)
    if entropy:  # H = log Σ exp(logit) − the mean logit.
        means = sharding.total(jnp.exp(own_totals - log_totals) * means, TENSOR)
    results = chosen - log_totals, log_totals - means if entropy else None
    return results, (hidden, weights, targets, chunks, log_totals, means)


def _backward(
    dtype: str, temperature: float, entropy: bool, saved: tuple, cotangents: tuple
) -> tuple:
    (hidden, weights, targets, chunks, log_totals, means), (cotangent, d_entropy) = (
        saved,
        cotangents,
    )

    def add_chunk(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        d_hidden, d_weights = state
        logits = contract("td,vd->tv", hidden[i], weights, dtype) / temperature
        probs = jnp.exp(logits - log_totals[i][:, None])
        chosen = jax.nn.one_hot(targets[i], len(weights))
        d_logits = (chosen - probs) * (cotangent[i][:, None] / temperature)
        if entropy:
            d_logits += probs * (means[i][:, None] - logits) * (d_entropy[i][:, None] / temperature)
        d_hidden = d_hidden.at[i].set(contract("tv,vd->td", d_logits, weights, dtype))
        return d_hidden, d_weights + contract_rows(d_logits, hidden[i], dtype)

    zeros = jnp.zeros(hidden.shape), jnp.zeros(weights.shape)
    d_hidden, d_weights = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
    return sharding.total(d_hidden, TENSOR), sharding.scatter_total(d_weights, FSDP, 1), None, None


_chunked.defvjp(_forward, _backward)
