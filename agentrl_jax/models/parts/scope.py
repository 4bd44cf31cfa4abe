"""What a layer's parts work with: its weights, and the pass that it is in."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.layers.matmul import linear
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.sharding import FSDP, JOINED, SPLITS, TENSOR, fan_out


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """How L tokens see each other: as a packed tree, or through the sampler's caches.

    Attributes:
      positions: [L] of each token in its own context.
      is_real: [L] False in the padding.
      attend: takes scaled queries [L, K, G, E], keys and values [L, K, E], the layer's cache, and
        its window or None. It returns outputs shaped like the queries, and the new cache. Without
        keys and values, it reads those that another layer has put into the cache.
      recur: takes a `delta_rule.Inputs` and the cache, and returns outputs and the new cache.
      chip: decides how the experts' products are computed.
    """

    positions: Any
    is_real: Any
    attend: Callable[..., tuple[jax.Array, Any]]
    recur: Callable[..., tuple[jax.Array, Any]]
    chip: Chip | None = None


class Scope(nn.Module):
    """One layer's weights, of which each device has its shard.

    Attributes:
      config: the model's.
      dtype: of the products' operands.
      current: the pass.
    """

    config: ModelConfig
    dtype: str
    current: Pass

    @nn.nowrap
    def shard(self, name: str, initializer: Callable, shape: tuple[int, ...]) -> jax.Array:
        """This device's part of a parameter. The order of these calls sets the random weights."""
        return self.param(name, initializer, sharding.shard_shape(name, shape))

    @nn.nowrap
    def matrix(self, name: str, shape: tuple[int, ...]) -> jax.Array:
        return self.shard(name, nn.initializers.normal(self.config.initializer_range), shape)

    @nn.nowrap
    def norm_weight(self, name: str, size: int) -> jax.Array:
        return self.shard(name, norm_initializer(self.config), (size,))

    @nn.nowrap
    def normed(self, name: str | None, x: jax.Array) -> jax.Array:
        """[L, D] states after the norm with this name, if there is one."""
        if name is None:
            return x
        return norm(self.config, x, self.norm_weight(name, self.config.hidden_size))

    @nn.nowrap
    def project(self, name: str, x: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """`x` times an [out, in] weight, and through its adapter if the weights have one."""
        product = linear(x, self.matrix(name, shape), self.dtype, SPLITS[name].index(FSDP))
        return self._with_adapter(name, x, product)

    @nn.nowrap
    def projector(
        self, joined: str, x: jax.Array, widths: Sequence[int]
    ) -> Callable[[str], jax.Array]:
        """Projects `x` by the name of a part of `JOINED`. A sampler's weights do all at once."""
        width_of = dict(zip(JOINED[joined], widths, strict=True))
        if not self.has_variable("params", joined):
            return lambda name: self.project(name, x, (width_of[name], self.config.hidden_size))
        together = linear(x, self.get_variable("params", joined), self.dtype, None)
        ends = itertools.accumulate(width // sharding.size(TENSOR) for width in widths[:-1])
        products = dict(zip(width_of, jnp.split(together, list(ends), axis=1), strict=True))
        return lambda name: self._with_adapter(name, x, products[name])

    @nn.nowrap
    def _with_adapter(self, name: str, x: jax.Array, y: jax.Array) -> jax.Array:
        if not self.has_variable("params", f"{name}_a"):
            return y
        low_rank = self._adapt(f"{name}_a", x)
        return y + self.config.lora_scale * self._adapt(f"{name}_b", low_rank)

    @nn.nowrap
    def _adapt(self, name: str, x: jax.Array) -> jax.Array:
        weight: jax.Array = self.get_variable("params", name)
        if name not in SPLITS:  # Each `tensor` device has all of it, and a part of its gradient.
            weight = fan_out(weight)
        return linear(x, weight, self.dtype, None)


def unit_rms(config: ModelConfig, x: jax.Array, mean_square: jax.Array | None = None) -> jax.Array:
    """`x` over its root mean square, which is that of its last axis unless it is given."""
    if mean_square is None:
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(mean_square + config.rms_norm_eps)


def norm(
    config: ModelConfig, x: jax.Array, weight: jax.Array, mean_square: jax.Array | None = None
) -> jax.Array:
    """The family's RMS norm over the last axis."""
    scale = 1 + weight if config.family.norms_add_one else weight
    return unit_rms(config, x, mean_square) * scale


def norm_initializer(config: ModelConfig) -> Callable:
    """Makes weights with which `norm` scales by 1."""
    return nn.initializers.zeros if config.family.norms_add_one else nn.initializers.ones
