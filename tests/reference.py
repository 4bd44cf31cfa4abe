"""A plain Llama on one flat sequence. It shares no code with the package."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


@functools.partial(jax.jit, static_argnums=0)
@jax.default_matmul_precision("highest")
def logits(config, params, tokens):
    """[T] tokens to [T, V] logits."""
    size, head = len(tokens), config.head_dim
    turn = jnp.exp(1j * jnp.arange(size)[:, None, None] / _wavelengths(config))

    def norm(x, scale):
        return scale * x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config.rms_norm_eps)

    def rotate(x):
        rotated = (x[..., : head // 2] + 1j * x[..., head // 2 :]) * turn
        return jnp.concatenate([rotated.real, rotated.imag], -1)

    x = params["embed_tokens"][tokens]
    for layer in range(config.num_hidden_layers):
        w = {name: stacked[layer] for name, stacked in params["layers"].items()}
        h = norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(size, -1, head) for name in "qkv")
        k, v = (jnp.repeat(a, q.shape[1] // a.shape[1], axis=1) for a in (k, v))
        scores = jnp.einsum("qhe,khe->hqk", rotate(q), rotate(k)) / np.sqrt(head)
        odds = jax.nn.softmax(jnp.where(np.tri(size, dtype=bool), scores, -jnp.inf))
        x += jnp.einsum("hqk,khe->qhe", odds, v).reshape(size, -1) @ w["o_proj"].T
        h = norm(x, w["post_attention_layernorm"])
        x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
    return norm(x, params["norm"]) @ params.get("lm_head", params["embed_tokens"]).T


def logprobs(config, params, tokens, temperature=1.0):
    """[T] log-probability of each token given those before it; 0 for the first."""
    padded = np.pad(tokens, (0, -len(tokens) % 128))  # So that few shapes are compiled.
    return padded_logprobs(config, params, padded, temperature)[: len(tokens)]


@functools.partial(jax.jit, static_argnums=0)
def padded_logprobs(config, params, tokens, temperature):
    table = jax.nn.log_softmax(logits(config, params, tokens) / temperature)
    return jnp.pad(table[jnp.arange(len(tokens) - 1), tokens[1:]], (1, 0))


def _wavelengths(config):
    return config.rope.theta ** (np.arange(0, config.head_dim, 2) / config.head_dim)
