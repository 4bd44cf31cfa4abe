"""The gated delta rule over trees, in chunks (Yang et al., 2025).

Each head has a [K, V] state S. For each token, with the decay g ≤ 0 and the strength β:

    S ← eᵍ·S        S ← S + β·k·(v − Sᵀk)ᵀ        o = Sᵀq

A chunk is a stretch of one path, and goes on from the state in which its parent chunk ended. All
that does not depend on that state is computed for all chunks at once. Shapes use N for chunks, C
for the tokens of one, and H for value heads. Everything is float32, since errors in S add up.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.models.layers.matmul import contract

NO_PARENT = -1
_product = functools.partial(contract, dtype="float32")
_times = functools.partial(_product, "...ij,...jk->...ik")


class Heads(NamedTuple):
    """[..., H, K] queries and keys, [..., H, V] values, and [..., H] β and g."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    strength: jax.Array
    log_decay: jax.Array


class Inputs(NamedTuple):
    """A layer's projections of L tokens.

    Attributes:
      mixed: [L, key heads, channels] before the convolution, as `description.DeltaNet` orders them.
      kernel: [key heads, channels, taps] of the convolution. The last tap is the token's own.
      strength, log_decay: [L, H] β and g.
      key_size: K.
    """

    mixed: jax.Array
    kernel: jax.Array
    strength: jax.Array
    log_decay: jax.Array
    key_size: int

    def heads(self, convolved: jax.Array) -> Heads:
        """From the convolution's output, which is shaped like `mixed`."""
        tokens, heads = self.strength.shape
        q, k, v = jnp.split(jax.nn.silu(convolved), [self.key_size, 2 * self.key_size], axis=-1)
        group = heads // q.shape[1]
        q = jnp.repeat(_unit_length(q) * self.key_size**-0.5, group, axis=1)
        k = jnp.repeat(_unit_length(k), group, axis=1)
        return Heads(q, k, v.reshape(tokens, heads, -1), self.strength, self.log_decay)


class _Effect(NamedTuple):
    """What a chunk does to a state S. It writes U = values − keys·S, and leaves a·S + carriedᵀ·U.

    Attributes:
      values: [H, C, V].
      keys, carried: [H, C, K].
      decay: [H] a.
    """

    values: jax.Array
    keys: jax.Array
    carried: jax.Array
    decay: jax.Array

    def written(self, state: jax.Array) -> jax.Array:
        return self.values - _product("...ck,...kv->...cv", self.keys, state)

    def after(self, state: jax.Array) -> jax.Array:
        added = _product("...ck,...cv->...kv", self.carried, self.written(state))
        return self.decay[..., None, None] * state + added


def over_tree(inputs: Inputs, previous: jax.Array, positions: jax.Array, chunks: Any) -> jax.Array:
    """[L, H, V] outputs of a packed sequence. The arguments are fields of `Packed`."""
    tokens = len(previous)
    ancestor = jnp.arange(tokens)
    convolved = inputs.mixed * inputs.kernel[..., -1]
    for back in range(1, inputs.kernel.shape[-1]):
        ancestor = previous[ancestor]
        earlier = jnp.where((positions >= back)[:, None, None], inputs.mixed[ancestor], 0)
        convolved += earlier * inputs.kernel[..., -1 - back]

    def in_chunks(x: jax.Array) -> jax.Array:
        return x.at[chunks.tokens].get(mode="fill", fill_value=0)

    out, _ = over_chunks(jax.tree.map(in_chunks, inputs.heads(convolved)), chunks.parents, None)
    return jnp.zeros((tokens, *out.shape[2:])).at[chunks.tokens].add(out, mode="drop")


def over_chunks(heads: Heads, parents: jax.Array, first: Any) -> tuple[jax.Array, jax.Array]:
    """Runs the rule over a forest of chunks.

    Args:
      heads: with leading axes [N, C]. Padding has β = g = 0, and changes no state.
      parents: [N] the earlier chunk that each goes on from, or `NO_PARENT`.
      first: [N, H, K, V] states for those without a parent. None stands for zeros.

    Returns:
      [N, C, H, V] outputs, and the [N, H, K, V] state after each chunk.
    """
    q, k, v, strength, log_decay = (x.swapaxes(1, 2) for x in heads)
    total = jnp.cumsum(log_decay, axis=-1)
    is_earlier = jnp.tri(total.shape[-1], dtype=bool)
    # From token j to token i. The mask comes first, since the other differences would overflow.
    between = jnp.exp(jnp.where(is_earlier, total[..., None] - total[..., None, :], -jnp.inf))
    from_start = jnp.exp(total)[..., None]

    overlaps = strength[..., None] * _product("nhik,nhjk->nhij", k, k) * between
    inverse = _inverse(overlaps) * strength[..., None, :]
    effect = _Effect(
        values=_product("nhij,nhjv->nhiv", inverse, v),
        keys=_product("nhij,nhjk->nhik", inverse, k * from_start),
        carried=k * between[..., -1, :, None],
        decay=from_start[..., -1, 0],
    )
    entering = _entering_states(effect, parents, first)
    scores = _product("nhik,nhjk->nhij", q, k) * between
    out = _product("nhik,nhkv->nhiv", q * from_start, entering)
    out += _product("nhij,nhjv->nhiv", scores, effect.written(entering))
    return out.swapaxes(1, 2), effect.after(entering)


def one_step(heads: Heads, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For one token in each of S slots: the [S, H, V] outputs, and the new [S, H, K, V] states."""
    q, k, v, strength, log_decay = heads
    decay = jnp.exp(log_decay)[..., None]
    # Both are read from the old state, so that it is gone through only once before it is written.
    recalled = decay[..., None] * _product("shck,shkv->shcv", jnp.stack([k, q], axis=2), state)
    written = strength[..., None] * (v - recalled[:, :, 0])
    out = recalled[:, :, 1] + jnp.sum(q * k, axis=-1, keepdims=True) * written
    return out, decay[..., None] * state + k[..., None] * written[..., None, :]


@jax.custom_vjp
def _entering_states(effect: _Effect, parents: jax.Array, first: Any) -> jax.Array:
    """[N, H, K, V] before each chunk. Autodiff would add up whole arrays of them at each step."""
    count, heads, _, key_size = effect.keys.shape
    zeros = jnp.zeros((count, heads, key_size, effect.values.shape[-1]))

    def enter(chunk: int, states: jax.Array) -> jax.Array:
        parent = parents[chunk]
        inherited = _of_chunk(effect, parent).after(states[parent])
        return states.at[chunk].set(jnp.where(parent == NO_PARENT, states[chunk], inherited))

    return jax.lax.fori_loop(1, count, enter, zeros if first is None else first)


def _forward(effect: _Effect, parents: jax.Array, first: Any) -> tuple[jax.Array, tuple]:
    assert first is None, "Only the sampler starts from given states."
    states = _entering_states(effect, parents, first)
    return states, (effect, parents, states)


def _backward(saved: tuple, d_entering: jax.Array) -> tuple:
    effect, parents, states = saved
    count = len(parents)

    def hand_back(step: int, d_after: jax.Array) -> jax.Array:
        chunk = count - 1 - step
        _, pull_back = jax.vjp(_of_chunk(effect, chunk).after, states[chunk])
        (through,) = pull_back(d_after[chunk])
        handed = jnp.where(parents[chunk] == NO_PARENT, 0, d_entering[chunk] + through)
        parent = jnp.maximum(parents[chunk], 0)
        return jax.lax.dynamic_update_index_in_dim(d_after, d_after[parent] + handed, parent, 0)

    d_after = jax.lax.fori_loop(0, count - 1, hand_back, jnp.zeros_like(states))
    _, pull_back = jax.vjp(lambda effect: effect.after(states), effect)
    return *pull_back(d_after), None, None


_entering_states.defvjp(_forward, _backward)


@jax.custom_vjp
def _inverse(a: jax.Array) -> jax.Array:
    """Of I + A, where A is what [..., C, C] matrices have below their diagonals.

    The inverses of the diagonal's blocks give those of blocks twice as large. That takes only
    products. On a CPU, `solve_triangular` can wait for ever on the threads that it runs in.
    """
    row, column = np.indices(a.shape[-2:])

    def lower_left(size: int) -> jax.Array:
        return jnp.where((row // size == column // size + 1) & (row // size % 2 == 1), a, 0)

    inverse = jnp.eye(len(row)) - lower_left(1)
    for level in range(1, (len(row) - 1).bit_length()):
        inverse -= _times(inverse, _times(lower_left(2**level), inverse))
    return inverse


def _inverse_backward(inverse: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
    return (-jnp.tril(_times(inverse.mT, _times(cotangent, inverse.mT)), -1),)


_inverse.defvjp(lambda a: (_inverse(a),) * 2, _inverse_backward)


def _of_chunk(effect: _Effect, chunk: Any) -> _Effect:
    return jax.tree.map(lambda x: x[chunk], effect)


def _unit_length(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)
