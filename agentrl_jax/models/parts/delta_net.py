"""Gated DeltaNet's projections and gates. The pass runs its recurrence."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from agentrl_jax.models.description import DeltaNet
from agentrl_jax.models.layers.delta_rule import Inputs
from agentrl_jax.models.layers.kept import kept
from agentrl_jax.models.parts.scope import Scope, unit_rms
from agentrl_jax.parallel.sharding import fan_out


def delta_net(scope: Scope, spec: DeltaNet, x: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
    """From [L, D] states to this device's part of the output, and the new cache."""
    tokens, heads = len(x), spec.value_heads
    channels = spec.key_heads * spec.channels
    value_width = heads * spec.value_size
    project = scope.projector("in_proj", x, [channels, value_width, heads, heads])
    kernel = scope.shard("conv1d", nn.initializers.normal(0.5), (channels, 1, spec.taps))
    log_rate = scope.shard("log_rate", _log_rates, (heads,))
    step_bias = scope.shard("step_bias", nn.initializers.ones, (heads,))

    step = jax.nn.softplus(kept(project("in_proj_decay")) + step_bias)
    inputs = Inputs(
        mixed=kept(project("in_proj_qkv")).reshape(tokens, -1, spec.channels),
        kernel=kernel.reshape(-1, spec.channels, spec.taps),
        strength=jax.nn.sigmoid(kept(project("in_proj_beta"))),
        log_decay=-jnp.exp(log_rate) * step,
        key_size=spec.key_size,
    )
    out, cache = scope.current.recur(inputs, cache)

    weight = fan_out(scope.shard("delta_norm", nn.initializers.ones, (spec.value_size,)))
    out = (unit_rms(scope.config, kept(out)) * weight).reshape(tokens, -1)
    out *= jax.nn.silu(kept(project("in_proj_z")))
    return scope.project("out_proj", out, (scope.config.hidden_size, value_width)), cache


def _log_rates(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.log(jax.random.uniform(key, shape, minval=0.01, maxval=16))
