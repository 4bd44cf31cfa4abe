"""The decoder. It reads a flat list of tokens; the attention passed in says who sees whom.

Parameters have Hugging Face's names and [out, in] layout, with the layers stacked on a leading
axis. Activations are float32, and only the operands of matrix products take the compute type.
Under a mesh, each function sees one device's shards of the weights and its own heads.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from agentrl_jax.models.config import GEMMA, ModelConfig
from agentrl_jax.models.layers.matmul import linear
from agentrl_jax.models.layers.rope import Rope
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.sharding import FSDP, SPLITS, TENSOR, fan_in, fan_out

Params = dict[str, Any]
# Queries [L, K, G, E], keys and values [L, K, E], the layer's cache and its sliding window or None,
# to outputs shaped like the queries and the new cache. Queries are already scaled.
Attend = Callable[[jax.Array, jax.Array, jax.Array, Any, Any], tuple[jax.Array, Any]]
_NO_WINDOW = 2**30


class Block(nn.Module):
    """Attention and a gated MLP, each after an RMS norm and around a residual."""

    config: ModelConfig
    dtype: str
    attend: Attend
    window: Any = None

    @nn.compact
    def __call__(self, x: jax.Array, angles: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        config, head = self.config, self.config.head_dim
        hidden, inner = config.hidden_size, config.intermediate_size
        normal, is_gemma = nn.initializers.normal(config.initializer_range), _is_gemma(config)

        def param(name: str, init: Callable, *shape: int) -> jax.Array:
            return self.param(name, init, sharding.shard_shape(name, shape))

        def project(name: str, x: jax.Array, *shape: int) -> jax.Array:
            y = linear(x, param(name, normal, *shape), self.dtype, SPLITS[name].index(FSDP))
            if not self.has_variable("params", f"{name}_a"):
                return y
            for part in (f"{name}_a", f"{name}_b"):
                weight: jax.Array = self.get_variable("params", part)
                x = linear(x, weight if part in SPLITS else fan_out(weight), self.dtype, None)
            return y + config.lora_scale * x

        def norm(name: str, x: jax.Array) -> jax.Array:
            return _norm(config, x, param(name, _norm_init(config), hidden))

        def heads(name: str, x: jax.Array, count: int) -> jax.Array:
            x = project(f"{name}_proj", x, count * head, hidden)
            if config.model_type == "qwen2":
                x += param(f"{name}_bias", nn.initializers.zeros, count * head)
            x = x.reshape(len(x), -1, head)
            if config.model_type in ("qwen3", GEMMA) and name != "v":
                x = _norm(config, x, fan_out(param(f"{name}_norm", _norm_init(config), head)))
            return x

        with jax.named_scope("attention"):
            h, scale = fan_out(norm("input_layernorm", x)), config.query_pre_attn_scalar or head
            q = _rotate(heads("q", h, config.num_attention_heads), angles) * scale**-0.5
            k = _rotate(heads("k", h, config.num_key_value_heads), angles)
            v = heads("v", h, config.num_key_value_heads)
            h, cache = self.attend(q.reshape(*k.shape[:2], -1, head), k, v, cache, self.window)
            h = h.reshape(len(x), -1)
            h = fan_in(project("o_proj", h, hidden, config.num_attention_heads * head))
            x += norm("post_attention_layernorm", h) if is_gemma else h
        with jax.named_scope("mlp"):
            h = fan_out(norm(f"{'pre_feedforward' if is_gemma else 'post_attention'}_layernorm", x))
            gate, up = (project(name, h, inner, hidden) for name in ("gate_proj", "up_proj"))
            h = fan_in(project("down_proj", _gated(gate, up, is_gemma), hidden, inner))
            return x + (norm("post_feedforward_layernorm", h) if is_gemma else h), cache


@functools.partial(jax.jit, static_argnums=0)
def init_params(config: ModelConfig, key: jax.Array) -> Params:
    """Random float32 weights."""
    embed_key, head_key, layer_key = jax.random.split(key, 3)
    block = Block(config, "float32", lambda q, k, v, cache, window: (q, cache))
    inputs = jnp.zeros((1, config.hidden_size)), _angles(config, config.rope, jnp.zeros(1)), None
    init = nn.initializers.normal(config.initializer_range)
    table = config.vocab_size, config.hidden_size
    layer_keys = jax.random.split(layer_key, config.num_hidden_layers)
    params = {
        "embed_tokens": init(embed_key, table),
        "layers": jax.vmap(lambda key: block.init(key, *inputs)["params"])(layer_keys),
        "norm": _norm_init(config)(key, config.hidden_size),
    }
    return params if config.tie_word_embeddings else params | {"lm_head": init(head_key, table)}


def param_shapes(config: ModelConfig) -> Params:
    """The parameters' shapes and types, without allocating them."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))


def forward(
    config: ModelConfig,
    params: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    *,
    dtype: str,
    rematerialize: bool = False,
) -> jax.Array:
    """[L] tokens to [L, D] final hidden states, scanning over the layers."""
    angles, sliding = _angles(config, config.rope, positions), config.sliding
    near = _angles(config, sliding.rope, positions) if sliding else angles

    def layer(x: jax.Array, own: tuple[Params, Any]) -> Any:
        (weights, slides), window, turned = own, None, angles
        if sliding:
            window = jnp.where(slides, sliding.window, _NO_WINDOW)
            turned = jnp.where(slides, near, angles)
        return Block(config, dtype, attend, window).apply({"params": weights}, x, turned, None)

    step = jax.checkpoint(layer, prevent_cse=False) if rematerialize else layer
    layers = params["layers"], sliding and jnp.array(sliding.layers)
    x, _ = jax.lax.scan(step, _embed(config, params["embed_tokens"], tokens), layers)
    return _norm(config, x, params["norm"])


def sampling_weights(params: Params, *, dtype: str) -> Params:
    """The weights for `forward_cached`: whole over `fsdp`, a buffer per layer, matrices in `dtype`.

    Scanning would copy every weight, and the whole cache, for each sampled token.
    """
    stacks = {name: w.astype(dtype) if w.ndim == 3 else w for name, w in params["layers"].items()}
    head = output_weights(params).astype(dtype)
    whole = sharding.gather_weights(params | {"layers": stacks, "lm_head": head})
    count = len(stacks["q_proj"])
    layers = [{name: w[i] for name, w in whole["layers"].items()} for i in range(count)]
    return whole | {"layers": layers}


def forward_cached(
    config: ModelConfig,
    weights: Params,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Attend,
    caches: list[Any],
    *,
    dtype: str,
) -> tuple[jax.Array, list[Any]]:
    """`forward` on `sampling_weights`, with one cache per layer."""
    sliding = config.sliding

    @functools.cache  # So each kind of layer is traced once.
    def kind(slides: bool) -> tuple[Callable, jax.Array]:
        window, rope = (sliding.window, sliding.rope) if sliding and slides else (None, config.rope)
        return jax.jit(Block(config, dtype, attend, window).apply), _angles(config, rope, positions)

    x, new_caches = _embed(config, weights["embed_tokens"], tokens), []
    for i, (layer_weights, cache) in enumerate(zip(weights["layers"], caches, strict=True)):
        layer, angles = kind(bool(sliding and sliding.layers[i]))
        x, cache = layer({"params": layer_weights}, x, angles, cache)
        new_caches.append(cache)
    return _norm(config, x, weights["norm"]), new_caches


def output_weights(params: Params) -> jax.Array:
    """[V, D] from hidden states to logits."""
    return params["lm_head" if "lm_head" in params else "embed_tokens"]


@jax.named_scope("embedding")
def _embed(config: ModelConfig, table: jax.Array, tokens: jax.Array) -> jax.Array:
    """Each device looks up its part of all its peers' tokens, so the table is never gathered."""
    rows = sharding.gather(tokens, FSDP, 0) - sharding.index(TENSOR) * len(table)
    x = jnp.where(((rows >= 0) & (rows < len(table)))[:, None], table[rows], 0)
    if sharding.size(FSDP) > 1:
        x = jax.lax.all_to_all(x, FSDP, 0, 1, tiled=True)
    return fan_in(x) * (config.hidden_size**0.5 if _is_gemma(config) else 1)


def _is_gemma(config: ModelConfig) -> bool:
    return config.model_type == GEMMA


def _norm(config: ModelConfig, x: jax.Array, weight: jax.Array) -> jax.Array:
    return _rms_norm(x, 1 + weight if _is_gemma(config) else weight, config.rms_norm_eps)


def _norm_init(config: ModelConfig) -> Callable:
    return nn.initializers.zeros if _is_gemma(config) else nn.initializers.ones


# These two are cheaper to compute again than to keep for the backward pass.
@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=2)
def _gated(gate: jax.Array, up: jax.Array, with_gelu: bool) -> jax.Array:
    return (nn.gelu if with_gelu else nn.silu)(gate) * up


@functools.partial(jax.checkpoint, prevent_cse=False, static_argnums=2)
def _rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * scale


def _angles(config: ModelConfig, rope: Rope, positions: jax.Array) -> jax.Array:
    """[2, L, 1, E/2] cosines and sines of the rotary angles."""
    frequencies, amplitude = rope.frequencies(config.head_dim)
    angles = positions[:, None, None] * frequencies
    # Without the barrier, XLA computes these again for every head of every layer.
    return jax.lax.optimization_barrier(amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)]))


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """RoPE on [L, heads, E], pairing each head's two halves."""
    (cos, sin), (first, second) = angles, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
