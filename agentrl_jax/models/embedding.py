"""From tokens to what the layers read, and from their last states to what the head reads."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.layers.matmul import linear
from agentrl_jax.models.parts.scope import norm
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.sharding import FSDP, TENSOR, fan_in


@jax.named_scope("embedding")
def embed(
    config: ModelConfig, params: Mapping[str, jax.Array], tokens: jax.Array, dtype: str
) -> tuple[jax.Array, jax.Array | None]:
    """[L, D] first states and, if each layer has an input of its own, those as [layers, L, P]."""
    x = _look_up(params["embed_tokens"], tokens) * config.ends.embedding_scale
    size = config.layers[0].own_input_size
    if not size:
        return x, None
    shape = (len(tokens), -1, size)
    looked_up = _look_up(params["embed_tokens_per_layer"], tokens).reshape(shape) * size**0.5
    projected = linear(x, params["per_layer_model_projection"], dtype).reshape(shape)
    projected *= config.hidden_size**-0.5
    projected = norm(config, projected, params["per_layer_projection_norm"])
    return x, ((projected + looked_up) * 0.5**0.5).swapaxes(0, 1)


def final_states(config: ModelConfig, params: Mapping[str, jax.Array], x: jax.Array) -> jax.Array:
    """Their products with the output weights are the logits, before any cap."""
    return norm(config, x, params["norm"]) / config.ends.logit_divisor


def _look_up(table: jax.Array, tokens: jax.Array) -> jax.Array:
    """Each device looks up its part of all its peers' tokens, so the table is never gathered."""
    rows = sharding.gather(tokens, FSDP, 0) - sharding.index(TENSOR) * len(table)
    is_on_this_device = (rows >= 0) & (rows < len(table))
    x = jnp.where(is_on_this_device[:, None], table[rows], 0)
    if sharding.size(FSDP) > 1:
        x = jax.lax.all_to_all(x, FSDP, 0, 1, tiled=True)
    return fan_in(x)
