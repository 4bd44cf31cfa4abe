"""From logits to tokens, without sorting the vocabulary or drawing noise for all of it."""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.base.options import Options, option

_GROUP, _TOP = 256, 10


@dataclasses.dataclass(frozen=True)
class Sampling(Options):
    temperature: float = option(1.0, "Divides the logits. 0 is greedy.", low=0)
    top_k: int | None = option(None, "Sample among this many likeliest tokens.", low=1)
    top_p: float = option(1.0, "Sample among the likeliest tokens of this mass.", low=1e-6, high=1)


@jax.named_scope("sampling")
def sample(
    logits: jax.Array, uniforms: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
    """Inverts the distribution function twice: for a group of tokens, then within the group.

    Args:
      logits: [S, V].
      uniforms: [S, 2] from [0, 1).
      sampling: the settings.

    Returns:
      [S] tokens and their [S] log-probabilities. Those are of the whole softmax at the
      temperature (1 if greedy), whatever top-k and top-p removed, as the trainer computes them.
    """
    chex.assert_shape(uniforms, (len(logits), 2))
    logits = logits / (sampling.temperature or 1)
    logits -= logits.max(axis=1, keepdims=True)
    weights = kept = jnp.exp(logits)
    if sampling.top_k:
        kept = _keep_likeliest(kept, jnp.ones_like(kept), sampling.top_k)
    if sampling.top_p < 1:
        kept = _keep_likeliest(kept, kept, sampling.top_p * kept.sum(axis=1))
    slot = jnp.arange(len(logits))
    if sampling.temperature:
        groups = jnp.pad(kept, ((0, 0), (0, -kept.shape[1] % _GROUP))).reshape(
            len(slot), -1, _GROUP
        )
        group = _invert(groups.sum(axis=2), uniforms[:, 0])
        tokens = group * _GROUP + _invert(groups[slot, group], uniforms[:, 1])
    else:
        tokens = logits.argmax(axis=1)
    return tokens, logits[slot, tokens] - jnp.log(weights.sum(axis=1))


def top_entropy(logits: jax.Array, tokens: jax.Array, sampling: Sampling) -> jax.Array:
    """[S] Σ −p·ln p/ln V, over the ten likeliest tokens and the sampled one."""
    logprobs = jax.nn.log_softmax(logits / (sampling.temperature or 1))
    top, ids = jax.lax.top_k(logprobs, _TOP)
    own = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)
    terms = jnp.concatenate(
        [top, jnp.where((ids == tokens[:, None]).any(1, keepdims=True), 0, own)], 1
    )
    return -jnp.sum(jnp.exp(terms) * terms, axis=1) / math.log(logits.shape[1])


def _invert(weights: jax.Array, uniforms: jax.Array) -> jax.Array:
    totals = jnp.cumsum(weights, axis=1)
    return jnp.argmax((totals > uniforms[:, None] * totals[:, -1:]) & (weights > 0), axis=1)


def _keep_likeliest(weights: jax.Array, sizes: jax.Array, wanted: jax.Array | int) -> jax.Array:
    """Zeroes the weights under the highest threshold that keeps `sizes` summing to `wanted`."""
    bits = jax.lax.bitcast_convert_type(weights, jnp.int32)  # Ordered like the weights.

    def try_bit(i: int, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - i))  # No weight exceeds 1, so the top two bits are 0.
        enough = jnp.where(bits >= higher[:, None], sizes, 0).sum(axis=1) >= wanted
        return jnp.where(enough, higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= threshold[:, None], weights, 0)
