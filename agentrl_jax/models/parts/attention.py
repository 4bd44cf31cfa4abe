"""Attention's projections, norms and rotations. The pass decides who sees whom."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from agentrl_jax.models.description import Attention
from agentrl_jax.models.layers.kept import kept
from agentrl_jax.models.layers.rope import rotate
from agentrl_jax.models.parts.scope import Scope, norm, unit_rms
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.sharding import TENSOR, fan_in, fan_out


def attention(
    scope: Scope, spec: Attention, x: jax.Array, angles: jax.Array, window: Any, cache: Any
) -> tuple[jax.Array, Any]:
    """From [L, D] states to this device's part of the output, and the new cache."""
    tokens = len(x)
    query_width = spec.heads * spec.head_size
    key_width = spec.kv_heads * spec.head_size
    gate_width = query_width if spec.has_output_gate else 0
    projector = scope.projector("qkv_proj", x, [query_width + gate_width, key_width, key_width])

    def heads(name: str, width: int) -> jax.Array:
        product = kept(projector(f"{name}_proj"))
        if spec.has_biases:
            product += scope.shard(f"{name}_bias", nn.initializers.zeros, (width,))
        return product.reshape(tokens, -1, spec.head_size)

    q = heads("q", query_width)
    gate = None
    if spec.has_output_gate:  # Each head's gate follows its query.
        q, gate = q[:, 0::2], q[:, 1::2]
    q = rotate(_normed(scope, spec, "q", q), angles) * spec.scale
    k = v = None
    if not spec.reads_shared:
        raw_keys = heads("k", key_width)
        k = rotate(_normed(scope, spec, "k", raw_keys), angles)
        v = raw_keys if spec.keys_are_values else heads("v", key_width)
        if spec.norms_values:
            v = unit_rms(scope.config, v)

    grouped = q.reshape(tokens, -1, spec.heads // spec.kv_heads, spec.head_size)
    out, cache = scope.current.attend(grouped, k, v, cache, window)
    out = out.reshape(tokens, -1)
    if gate is not None:
        out *= jax.nn.sigmoid(gate).reshape(tokens, -1)
    return scope.project("o_proj", out, (scope.config.hidden_size, query_width)), cache


def _normed(scope: Scope, spec: Attention, name: str, x: jax.Array) -> jax.Array:
    """Of this device's [L, heads, E] queries or keys."""
    if spec.normed is None:
        return x
    if spec.normed == "head":
        return norm(scope.config, x, fan_out(scope.norm_weight(f"{name}_norm", spec.head_size)))
    width = x[0].size * sharding.size(TENSOR)
    weight = scope.norm_weight(f"{name}_wide_norm", width).reshape(x.shape[1:])
    squares = fan_out(fan_in(jnp.sum(x * x, axis=(1, 2), keepdims=True)))
    return norm(scope.config, x, weight, mean_square=squares / width)
