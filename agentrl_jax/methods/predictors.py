"""Small networks that a stage trains. Shapes use H for heads, n for items and F for features."""

import base64
import dataclasses
import functools
from typing import Any, NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

from agentrl_jax.base.arguments import whole_number
from agentrl_jax.base.errors import UsageError

State = dict[str, Any] | None
Layers = list[dict[str, jax.Array]]


class _Arrays(NamedTuple):
    layers: Layers
    slow: Layers
    optimizer: optax.OptState


@dataclasses.dataclass(frozen=True)
class Predictor:
    """Independent heads that each predict one number from features. Its methods are pure.

    It has its own Adam optimiser, and no gradient reaches the policy. Its state is JSON, so keep it
    in a stage's state. `Context.states` gives features from the policy, and any others will do.

    Attributes:
      heads: how many there are. They differ in their first weights.
      width: of their one hidden layer. With 0 they are linear.
      logistic: whether they give chances, which start at ½ and are fitted by cross-entropy.
        Otherwise they start at 0, and are fitted by the squared error.
      learning_rate: Adam's.
      slow_rate: how far each update moves the slow copies towards the heads.
    """

    heads: int = 1
    width: int = 0
    logistic: bool = False
    learning_rate: float = 1e-2
    slow_rate: float = 0.1

    def __post_init__(self) -> None:
        whole_number(self.heads, "heads", low=1)
        whole_number(self.width, "width", low=0)

    def init(self) -> State:
        """The state before any fit. The first fit fixes the number of features."""
        return None

    def predict(self, state: State, features: Any, *, slow: bool = False) -> np.ndarray:
        """[H, n] from [n, F] features, by the heads or by their `slow` copies."""
        features = _as_features(features)
        arrays = self._read(state, features.shape[1])
        outputs = _outputs(arrays.slow if slow else arrays.layers, _padded(features))
        outputs = jax.nn.sigmoid(outputs) if self.logistic else outputs
        return np.asarray(outputs)[:, : len(features)]

    def fit(
        self, state: State, features: Any, targets: Any, *, updates: int = 1
    ) -> tuple[State, float]:
        """Returns the state after so many updates, and the loss before them.

        Args:
          state: from `init`, or from the last fit.
          features: [n, F].
          targets: [n], or [H, n] for heads that have their own. The loss is the sum of the heads'
            means over the items.
          updates: all on these items.
        """
        features, targets = _as_features(features), np.asarray(targets, np.float32)
        count, size = features.shape
        if not count or targets.shape not in ((count,), (self.heads, count)):
            raise UsageError(f"`targets` has the shape {targets.shape}, for {count} items.")
        if not np.isfinite(targets).all():
            raise UsageError("`targets` must be finite.")
        targets = _padded(np.broadcast_to(targets, (self.heads, count)).T).T
        weights = _padded(np.full(count, 1 / count, np.float32))
        updates = whole_number(updates, "updates", low=1)
        arrays = self._read(state, size)
        arrays, loss = _fit(self, arrays, _padded(features), targets, weights, updates)
        return _written(arrays), float(loss)

    def _loss(self, outputs: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        error = optax.sigmoid_binary_cross_entropy if self.logistic else optax.squared_error
        return jnp.sum(weights * error(outputs, targets))

    def _read(self, state: State, size: int) -> _Arrays:
        first = _first_arrays(self, size)
        if state is None:
            return first
        if state["features"] != size:
            raise UsageError(f"`features` has {size} for each item, and had {state['features']}.")
        return flax.serialization.from_bytes(first, base64.b64decode(state["arrays"]))


@functools.lru_cache(maxsize=16)
def _first_arrays(predictor: Predictor, size: int) -> _Arrays:
    heads, width = predictor.heads, predictor.width
    layers: Any = [{"weight": np.zeros((heads, width or size, 1)), "bias": np.zeros((heads, 1, 1))}]
    if width:
        weight = np.random.default_rng(0).normal(0, size**-0.5, (heads, size, width))
        layers.insert(0, {"weight": weight, "bias": np.zeros((heads, 1, width))})
    layers = jax.tree.map(np.float32, layers)
    return _Arrays(layers, layers, optax.adam(predictor.learning_rate).init(layers))


def _written(arrays: _Arrays) -> State:
    text = base64.b64encode(flax.serialization.to_bytes(arrays)).decode()
    return {"features": arrays.layers[0]["weight"].shape[1], "arrays": text}


@jax.jit
def _outputs(layers: Layers, features: jax.Array) -> jax.Array:
    x = features
    for layer in layers[:-1]:
        x = jax.nn.relu(x @ layer["weight"] + layer["bias"])
    return (x @ layers[-1]["weight"] + layers[-1]["bias"])[..., 0]


@functools.partial(jax.jit, static_argnums=(0, 5))
def _fit(
    predictor: Predictor, arrays: _Arrays, features: Any, targets: Any, weights: Any, updates: int
) -> tuple[_Arrays, jax.Array]:
    def loss_of(layers: Layers) -> jax.Array:
        return predictor._loss(_outputs(layers, features), targets, weights)

    def update(arrays: _Arrays, _: None) -> tuple[_Arrays, jax.Array]:
        loss, gradient = jax.value_and_grad(loss_of)(arrays.layers)
        changes, optimizer = optax.adam(predictor.learning_rate).update(gradient, arrays.optimizer)
        layers: Any = optax.apply_updates(arrays.layers, changes)
        slow: Any = optax.incremental_update(layers, arrays.slow, predictor.slow_rate)
        return _Arrays(layers, slow, optimizer), loss

    arrays, losses = jax.lax.scan(update, arrays, length=updates)
    return arrays, losses[0]


def _as_features(features: Any) -> np.ndarray:
    features = np.asarray(features, np.float32)
    if features.ndim != 2 or not np.isfinite(features).all():
        raise UsageError("`features` must be finite numbers, with one row for each item.")
    return features


def _padded(rows: np.ndarray) -> np.ndarray:
    """With zeros up to a power of two, so that few shapes are compiled."""
    missing = (1 << max(len(rows) - 1, 0).bit_length()) - len(rows)
    return np.concatenate([rows, np.zeros((missing, *rows.shape[1:]), rows.dtype)])
