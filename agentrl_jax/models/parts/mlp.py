"""The gated MLP, and mixtures of them."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from agentrl_jax.models.description import Experts, Mlp
from agentrl_jax.models.layers.experts import mix
from agentrl_jax.models.layers.kept import kept
from agentrl_jax.models.layers.matmul import linear
from agentrl_jax.models.parts.scope import Scope, unit_rms
from agentrl_jax.parallel.sharding import fan_in, fan_out

NO_ROUTE = 0  # A recorded route holds each of its experts' numbers plus 1.


class Routing(NamedTuple):
    """[L, A] the experts that each token went to, and those that the router prefers."""

    taken: jax.Array
    preferred: jax.Array


def feed_forward(
    scope: Scope, spec: Mlp | Experts, x: jax.Array, normed: jax.Array, routes: Any
) -> tuple[jax.Array, Routing | None]:
    """A layer's second part.

    Args:
      scope, spec: the layer's weights, and what to build.
      x, normed: [L, D] states, before and after the layer's norm.
      routes: [L, A] recorded ones, which the tokens take again. Or None.
    """
    h = fan_out(normed)
    if isinstance(spec, Mlp):
        return kept(fan_in(_dense(scope, spec, h))), None
    if spec.beside:
        return _experts_beside(scope, spec, spec.beside, x, h, routes)
    weights, routing = _route(scope, spec, h, routes)
    out = _experts(scope, spec, h, weights, routing)
    if spec.shared:
        gate = jax.nn.sigmoid(_whole_product(scope, "shared_expert_gate", h, 1))
        out += gate * _dense(scope, spec.shared, h)
    return kept(fan_in(out)), routing


def _dense(scope: Scope, spec: Mlp, x: jax.Array) -> jax.Array:
    project = scope.projector("gate_up_proj", x, [spec.size, spec.size])
    gate = kept(project("gate_proj"))
    up = kept(project("up_proj"))
    gated = scope.config.family.activation(gate) * up
    return scope.project("down_proj", gated, (scope.config.hidden_size, spec.size))


def _route(scope: Scope, spec: Experts, x: jax.Array, routes: Any) -> tuple[jax.Array, Routing]:
    """[L, A] weights of the experts taken. On a recorded route too, they are today's router's."""
    logits = kept(_whole_product(scope, "router", x, spec.count))
    _, preferred = jax.lax.top_k(logits, spec.active)
    taken = preferred
    if routes is not None:
        taken = jnp.where(routes == NO_ROUTE, preferred, routes.astype(int) - 1)
    if spec.renormalized:
        weights = jax.nn.softmax(jnp.take_along_axis(logits, taken, axis=1))
    else:
        weights = jnp.take_along_axis(jax.nn.softmax(logits), taken, axis=1)
    return weights, Routing(taken, preferred)


def _experts(
    scope: Scope, spec: Experts, x: jax.Array, weights: jax.Array, routing: Routing
) -> jax.Array:
    hidden = scope.config.hidden_size
    return mix(
        x,
        jnp.where(scope.current.is_real[:, None], routing.taken, spec.count),
        weights,
        gate_up=scope.matrix("experts_gate_up", (spec.count, 2 * spec.size, hidden)),
        down=scope.matrix("experts_down", (spec.count, hidden, spec.size)),
        activation=scope.config.family.activation,
        dtype=scope.dtype,
        chip=scope.current.chip,
    )


def _experts_beside(
    scope: Scope, spec: Experts, beside: Mlp, x: jax.Array, h: jax.Array, routes: Any
) -> tuple[jax.Array, Routing]:
    """Gemma 4's. The router and the experts each normalise the states in their own way."""
    hidden = scope.config.hidden_size
    scale = scope.shard("router_scale", nn.initializers.ones, (hidden,)) / hidden**0.5
    weights, routing = _route(scope, spec, fan_out(unit_rms(scope.config, x) * scale), routes)
    by_expert = scope.shard("expert_scale", nn.initializers.ones, (spec.count,))
    weights *= fan_out(by_expert)[routing.taken]
    own_input = fan_out(scope.normed("pre_feedforward_layernorm_2", x))
    sparse = kept(fan_in(_experts(scope, spec, own_input, weights, routing)))
    dense = kept(fan_in(_dense(scope, beside, h)))
    dense = scope.normed("post_feedforward_layernorm_1", dense)
    return dense + scope.normed("post_feedforward_layernorm_2", sparse), routing


def _whole_product(scope: Scope, name: str, x: jax.Array, outputs: int) -> jax.Array:
    """With a small matrix, of which each `tensor` device has all, and a part of its gradient."""
    weight = scope.matrix(name, (outputs, scope.config.hidden_size))
    return linear(x, fan_out(weight), scope.dtype, None)
