"""Who sees whom in a depth-first tree."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class TreeMask(NamedTuple):
    """Token i sees j if j <= i < ends[j] and, with a window, if positions[i] < horizons[j]."""

    ends: Any
    positions: Any = None
    horizons: Any = None

    def blocked(self, block: int) -> "TreeMask":
        """From [L] to [blocks, block]. Padding sees only itself."""
        length = len(self.ends)
        padding = jnp.arange(length, length + -length % block)
        tail = TreeMask(ends=padding + 1)
        if self.positions is not None:
            tail = tail._replace(positions=padding, horizons=padding + 1)

        def padded_blocks(real: jax.Array, rest: jax.Array) -> jax.Array:
            return jnp.concatenate([real, rest]).reshape(-1, block)

        return jax.tree.map(padded_blocks, self, tail)

    def visible_blocks(self, i: jax.Array) -> jax.Array:
        """Of a blocked mask: [blocks] False for the blocks in which block i sees nothing."""
        count, block = self.ends.shape
        visible = (jnp.arange(count) <= i) & (self.ends.max(axis=1) > i * block)
        if self.positions is None:
            return visible
        return visible & (self.positions[i].min() < self.horizons.max(axis=1))
