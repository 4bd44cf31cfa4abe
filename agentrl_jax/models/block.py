"""One layer of the decoder, built as its family describes."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax

from agentrl_jax.models.description import Attention, Layer
from agentrl_jax.models.layers.kept import kept
from agentrl_jax.models.parts.attention import attention
from agentrl_jax.models.parts.delta_net import delta_net
from agentrl_jax.models.parts.mlp import Routing, feed_forward
from agentrl_jax.models.parts.scope import Scope
from agentrl_jax.parallel.sharding import fan_in, fan_out


class Given(NamedTuple):
    """What a layer reads beside the states of its L tokens. What it has no use for is None.

    Attributes:
      angles: from `Rope.angles`.
      own_input: [L, P] its own embedding of the tokens.
      routes: [L, A] as the sampler recorded them.
    """

    angles: Any = None
    own_input: Any = None
    routes: Any = None


class Block(Scope):
    """Runs a `layer`. Its attention gets `window`, which in a scan is an array."""

    layer: Layer
    window: Any = None

    @nn.compact
    def __call__(
        self, x: jax.Array, given: Given, cache: Any
    ) -> tuple[jax.Array, Any, Routing | None]:
        """Takes [L, D] states. Returns the new ones, the new cache, and any experts' routing."""
        layer, norms = self.layer, self.layer.norms
        with jax.named_scope("attention"):
            h = fan_out(self.normed(norms.before_mixer, x))
            if isinstance(layer.mixer, Attention):
                h, cache = attention(self, layer.mixer, h, given.angles, self.window, cache)
            else:
                h, cache = delta_net(self, layer.mixer, h, cache)
            x += layer.residual_scale * self.normed(norms.after_mixer, kept(fan_in(h)))
        with jax.named_scope("mlp"):
            h = self.normed(norms.before_mlp, x)
            h, routing = feed_forward(self, layer.mlp, x, h, given.routes)
            x += layer.residual_scale * self.normed(norms.after_mlp, h)
        if layer.own_input_size:
            x += self._read_own_input(x, given.own_input)
        if layer.scales_output:
            x *= jax.lax.stop_gradient(self.shard("layer_scalar", nn.initializers.ones, (1,)))
        return x, cache, routing

    @nn.nowrap
    def _read_own_input(self, x: jax.Array, own_input: jax.Array) -> jax.Array:
        size, hidden = self.layer.own_input_size, self.config.hidden_size
        gate = kept(self.project("per_layer_input_gate", x, (size, hidden)))
        gated = self.config.family.activation(gate) * own_input
        h = kept(self.project("per_layer_projection", gated, (hidden, size)))
        return self.normed("post_per_layer_input_norm", h)
