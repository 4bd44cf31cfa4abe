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
        padding = jnp.arange(len(self.ends), len(self.ends) + -len(self.ends) % block)
        tail = TreeMask(padding + 1, *(() if self.positions is None else (padding, padding + 1)))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts).reshape(-1, block), self, tail)

    def visible_blocks(self, i: jax.Array) -> jax.Array:
        """Of a blocked mask: [blocks] False for the blocks in which block i sees nothing."""
        count, block = self.ends.shape
        visible = (jnp.arange(count) <= i) & (self.ends.max(axis=1) > i * block)
        if self.positions is None:
            return visible
        return visible & (self.positions[i].min() < self.horizons.max(axis=1))
