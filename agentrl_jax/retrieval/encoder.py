"""E5's text encoder (Wang et al., 2022): BERT, averaged over the tokens, at unit length."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import huggingface
from agentrl_jax.models.layers.matmul import contract

_LENGTHS = (16, 32, 64, 96, 128, 192, 256)  # Longer texts are cut, as in Search-R1's index.
_TOKENS_PER_DEVICE = {"cpu": 2**11, "gpu": 2**15, "tpu": 2**15}
_FEW_ROWS = 4  # Per device. A few queries get this small batch, and all else the full one.
_PADDING = -1
_EXPECTED = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}


class Encoder:
    """A model from the hub or a folder, on all of this host's devices."""

    def __init__(self, name: str, dtype: str):
        import safetensors.numpy
        import tokenizers

        folder = huggingface.find_folder(name, "encoder")
        try:
            config = json.loads((folder / "config.json").read_bytes())
            for key, wanted in _EXPECTED.items():
                if config.get(key, wanted) != wanted:
                    raise ValueError(f"its {key} is {config[key]!r}, and E5's is {wanted!r}")
            weights = _stacked(safetensors.numpy.load_file(folder / "model.safetensors"), config)
            self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # `tokenizers` raises the base class.
            raise UsageError(f"Cannot use `encoder={name}`: {error}.") from error
        self._lengths = [n for n in _LENGTHS if n <= config["max_position_embeddings"]]
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(self._lengths[-1])
        self.size: int = config["hidden_size"]
        mesh = Mesh(jax.local_devices(), "rows")
        self._rows = NamedSharding(mesh, PartitionSpec("rows"))
        self._weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))
        heads = config["num_attention_heads"]
        epsilon = config["layer_norm_eps"]
        self._embed = jax.jit(functools.partial(_embed, heads, epsilon, dtype))

    def __call__(
        self, texts: Sequence[str], on_text: Callable[[], None] = lambda: None
    ) -> np.ndarray:
        """[texts, size] vectors. E5 expects each text to start with "query: " or "passage: "."""
        valid = [text.encode(errors="replace").decode() for text in texts]
        rows = [encoding.ids for encoding in self._tokenizer.encode_batch(valid)]
        buckets = np.searchsorted(self._lengths, [len(row) for row in rows])
        vectors = np.empty((len(rows), self.size), np.float32)
        for bucket, length in enumerate(self._lengths):
            members = np.flatnonzero(buckets == bucket)
            batch_size = _full_batch(length)
            for start in range(0, len(members), batch_size):
                batch = members[start : start + batch_size]
                vectors[batch] = self._embed_batch([rows[member] for member in batch], length)
                for _ in batch:
                    on_text()
        return vectors

    def _embed_batch(self, rows: Sequence[list[int]], length: int) -> np.ndarray:
        small_batch = _FEW_ROWS * jax.local_device_count()
        batch_size = small_batch if len(rows) <= small_batch else _full_batch(length)
        tokens = np.full((batch_size, length), _PADDING, np.int32)
        for place, row in enumerate(rows):
            tokens[place, : len(row)] = row
        vectors = self._embed(self._weights, jax.device_put(tokens, self._rows))
        return np.asarray(vectors)[: len(rows)]


def _full_batch(length: int) -> int:
    rows_per_device = _TOKENS_PER_DEVICE[jax.default_backend()] // length
    return rows_per_device * jax.local_device_count()


def _stacked(tensors: dict[str, np.ndarray], config: dict[str, Any]) -> dict[str, Any]:
    """The embeddings' weights, and under "layers" those of all layers on a leading axis."""
    floats = {name.removeprefix("bert."): x.astype(np.float32) for name, x in tensors.items()}
    weights: dict[str, Any] = {"layers": {}}
    layers = range(config["num_hidden_layers"])
    for name, tensor in floats.items():
        if name.startswith("embeddings."):
            weights[name] = tensor
        elif name.startswith("encoder.layer.0."):
            inner = name.removeprefix("encoder.layer.0.")
            by_layer = [floats[f"encoder.layer.{layer}.{inner}"] for layer in layers]
            weights["layers"][inner] = np.stack(by_layer)
    return weights


def _embed(heads: int, epsilon: float, dtype: str, weights: Any, tokens: jax.Array) -> jax.Array:
    """[B, T] tokens, padded with −1, to [B, D] vectors."""
    count, length = tokens.shape
    real = tokens != _PADDING

    def norm(w: Any, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=epsilon)
        return x * w[f"{name}.LayerNorm.weight"] + w[f"{name}.LayerNorm.bias"]

    def dense(w: Any, name: str, x: jax.Array) -> jax.Array:
        return contract("ti,oi->to", x, w[f"{name}.weight"], dtype) + w[f"{name}.bias"]

    def layer(x: jax.Array, w: Any) -> tuple[jax.Array, None]:
        by_head = (count, length, heads, -1)
        q = dense(w, "attention.self.query", x).reshape(by_head)
        k = dense(w, "attention.self.key", x).reshape(by_head)
        v = dense(w, "attention.self.value", x).reshape(by_head)
        mixed = jax.nn.dot_product_attention(q, k, v, mask=real[:, None, None]).reshape(x.shape)
        x = norm(w, "attention.output", x + dense(w, "attention.output.dense", mixed))
        inner = jax.nn.gelu(dense(w, "intermediate.dense", x), approximate=False)
        return norm(w, "output", x + dense(w, "output.dense", inner)), None

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][:length]
    x = norm(weights, "embeddings", x + weights["embeddings.token_type_embeddings.weight"][0])
    x, _ = jax.lax.scan(layer, x.reshape(count * length, -1), weights["layers"])
    total = jnp.where(real[..., None], x.reshape(count, length, -1), 0).sum(axis=1)
    return total / jnp.maximum(jnp.linalg.norm(total, axis=1, keepdims=True), 1e-12)
