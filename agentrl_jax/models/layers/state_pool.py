"""The gated delta rule in the sampler, where each text has a state in a pool."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models.description import DeltaNet
from agentrl_jax.models.layers import delta_rule
from agentrl_jax.models.layers.paged_attention import NO_POSITION
from agentrl_jax.parallel import sharding


class States(NamedTuple):
    """One layer's pool for N texts, with this device's heads.

    Attributes:
      matrices: [H, N, K, V] the rule's states.
      recent: [key heads, N, taps − 1, channels] the convolution's last inputs.
    """

    matrices: jax.Array
    recent: jax.Array


def empty_states(spec: DeltaNet, count: int) -> States:
    tensor = sharding.size(sharding.TENSOR)
    return States(
        matrices=jnp.zeros((spec.value_heads // tensor, count, spec.key_size, spec.value_size)),
        recent=jnp.zeros((spec.key_heads // tensor, count, spec.taps - 1, spec.channels)),
    )


def extend_states(
    inputs: delta_rule.Inputs, pool: States, *, places: jax.Array, positions: jax.Array
) -> tuple[jax.Array, States]:
    """Runs S slots of C tokens, each from its text's state, and stores the new states.

    Args:
      inputs: of S·C tokens.
      pool: one layer's.
      places: [S] of each slot's state. Neighbours with the same are consecutive chunks of a text.
      positions: [S, C] as for `paged_attention`. A text starts at 0, whatever its place holds.

    Returns:
      [S·C, H, V] outputs, and the new pool.
    """
    slots, chunk = positions.shape
    is_real = positions != NO_POSITION
    outside = pool.matrices.shape[1]
    places = jnp.where(is_real[:, 0], places, outside)
    follows = (places == jnp.roll(places, 1)).at[0].set(False)
    is_followed = jnp.roll(follows, -1)

    def read(x: jax.Array) -> jax.Array:
        held = x.at[jnp.arange(len(x)), places[:, None]].get(mode="clip")
        return jnp.where(positions[:, 0, None, None, None] > 0, held, 0)

    def write(x: jax.Array, new: jax.Array) -> jax.Array:
        targets = jnp.where(is_followed, outside, places)
        return x.at[jnp.arange(len(x)), targets[:, None]].set(new, mode="drop")

    before = jax.tree.map(read, pool)
    convolved, recent = _convolve(inputs, before.recent, follows, is_real.sum(axis=1))
    heads = inputs.heads(convolved)
    if chunk == 1:
        out, matrices = delta_rule.one_step(heads, before.matrices)
    else:
        heads = heads._replace(
            strength=jnp.where(is_real.reshape(-1, 1), heads.strength, 0),
            log_decay=jnp.where(is_real.reshape(-1, 1), heads.log_decay, 0),
        )
        heads = jax.tree.map(lambda x: x.reshape(slots, chunk, *x.shape[1:]), heads)
        parents = jnp.where(follows, jnp.arange(slots) - 1, delta_rule.NO_PARENT)
        out, matrices = delta_rule.over_chunks(heads, parents, before.matrices)
        out = out.reshape(slots * chunk, *out.shape[2:])
    return out, jax.tree.map(write, pool, States(matrices, recent))


def _convolve(
    inputs: delta_rule.Inputs, recent: jax.Array, follows: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The convolution's output, and the last inputs after each slot's `counts` real tokens."""
    slots, heads, remembered, channels = recent.shape
    mixed = inputs.mixed.reshape(slots, -1, heads, channels)
    chunk = mixed.shape[1]
    recent = recent.swapaxes(1, 2)
    if chunk > 1:
        of_neighbour = jnp.roll(mixed[:, chunk - remembered :], 1, axis=0)
        recent = jnp.where(follows[:, None, None, None], of_neighbour, recent)
    text = jnp.concatenate([recent, mixed], axis=1)
    terms = [text[:, tap : tap + chunk] * inputs.kernel[..., tap] for tap in range(remembered + 1)]
    last = text[jnp.arange(slots)[:, None], counts[:, None] + jnp.arange(remembered)]
    return sum(terms[1:], terms[0]).reshape(inputs.mixed.shape), last.swapaxes(1, 2)
