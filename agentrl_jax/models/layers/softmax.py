"""Attention's softmax, accumulated over blocks of keys (Milakov and Gimelshein, 2018)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models.layers.matmul import contract

HIDDEN = -1e30  # The score of a key that may not be seen. Finite, so that no row becomes NaN.


class RunningSoftmax(NamedTuple):
    """Per query, over the keys so far: the top score m, Σ exp(s − m), and Σ exp(s − m)·value."""

    top: jax.Array
    total: jax.Array
    weighted: jax.Array

    @classmethod
    def start(cls, queries: jax.Array) -> "RunningSoftmax":
        column = (*queries.shape[:-1], 1)
        return cls(
            top=jnp.full(column, HIDDEN), total=jnp.zeros(column), weighted=jnp.zeros(queries.shape)
        )

    def add(self, scores: jax.Array, values: jax.Array, dtype: str) -> "RunningSoftmax":
        """Takes in [..., queries, keys] scores and [..., keys, E] values."""
        top = jnp.maximum(self.top, scores.max(axis=-1, keepdims=True))
        weights = jnp.exp(scores - top)
        decay = jnp.exp(self.top - top)
        total = self.total * decay + weights.sum(axis=-1, keepdims=True)
        weighted = self.weighted * decay + contract("...qk,...ke->...qe", weights, values, dtype)
        return RunningSoftmax(top=top, total=total, weighted=weighted)

    def output(self) -> jax.Array:
        return self.weighted / jnp.maximum(self.total, 1)  # The total is 0 only without keys.

    def log_total(self) -> jax.Array:
        """log Σ exp(s), from which a backward pass recovers the probabilities."""
        return self.top + jnp.log(self.total)


def sees(query: jax.Array, key: jax.Array, window: int | None) -> jax.Array:
    """Whether a query attends to a key, by their positions on one path."""
    is_seen = key <= query
    if window:
        is_seen &= key > query - window
    return is_seen
