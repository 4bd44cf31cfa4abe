"""The optimisers that settings can name, and the schedule of their learning rate."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from agentrl_jax.base.bound import Bound
from agentrl_jax.base.errors import UsageError, blamed
from agentrl_jax.base.imports import json_object, load
from agentrl_jax.base.options import Options, option
from agentrl_jax.learner.state import VALUE_HEAD
from agentrl_jax.models.decoder import Params

Optimizer: TypeAlias = optax.GradientTransformation


def _adafactor(learning_rate: Any, weight_decay: float, **settings: Any) -> Optimizer:
    # Its own decay ignores the learning rate, and would shrink the weights by 1% in each update.
    decay = learning_rate * weight_decay
    return optax.adafactor(learning_rate, weight_decay_rate=decay, **settings)


def _muon(learning_rate: Any, weight_decay: float, **settings: Any) -> Optimizer:
    return optax.contrib.muon(
        learning_rate,
        weight_decay=weight_decay,
        adam_weight_decay=weight_decay,
        muon_weight_dimension_numbers=_layer_matrices,
        **settings,
    )


def _layer_matrices(params: Params) -> Any:
    """Muon takes each layer's and each expert's matrices. AdamW takes the rest."""

    def dimensions(path: tuple, x: Any) -> Any:
        if x.ndim < 3 or path[-1].key == "conv1d":
            return None
        return optax.contrib.MuonDimensionNumbers(reduction_axis=x.ndim - 1, output_axis=x.ndim - 2)

    return jax.tree.map_with_path(dimensions, params)


def _sgd(learning_rate: Any, weight_decay: float, **settings: Any) -> Optimizer:
    decay = optax.add_decayed_weights(weight_decay)
    return optax.chain(decay, optax.sgd(learning_rate, **settings))


# Each with the names under which it takes Adam's settings.
OPTIMIZERS: dict[str, tuple[Callable[..., Optimizer], dict[str, str]]] = {
    "adamw": (optax.adamw, {"adam_beta1": "b1", "adam_beta2": "b2", "adam_epsilon": "eps"}),
    "adafactor": (_adafactor, {}),
    "lion": (optax.lion, {"adam_beta1": "b1", "adam_beta2": "b2"}),
    "muon": (_muon, {"adam_beta1": "adam_b1", "adam_beta2": "adam_b2", "adam_epsilon": "eps"}),
    "sgd": (_sgd, {}),
}
_ADAM = ("adam_beta1", "adam_beta2", "adam_epsilon")
_DECAY = ("decay_steps", "min_learning_rate")


@dataclasses.dataclass(frozen=True)
class OptimizerOptions(Options):
    learning_rate: float = option(1e-6, "The learning rate after the warm-up.", low=0)
    optimizer: str = option(
        "adamw",
        f"One of {', '.join(OPTIMIZERS)}, or a package.module:function that takes the learning "
        "rate and returns an optax optimiser.",
        objects=True,
    )
    optimizer_args: str | None = option(
        None, "A JSON object of more arguments for the optimiser's function.", objects=True
    )
    adam_beta1: float | None = option(
        None, "The first decay of adamw, lion and muon's Adam. If unset it is 0.9.", low=0, high=1
    )
    adam_beta2: float | None = option(
        None,
        "The second decay of adamw, lion and muon's Adam. If unset it is 0.999, or 0.99 for lion.",
        low=0,
        high=1,
    )
    adam_epsilon: float | None = option(
        None, "Added to the divisor of adamw and muon. If unset it is 1e-8.", low=0
    )
    weight_decay: float = option(
        0.01, "The weights' decay per update, as a multiple of the learning rate.", low=0
    )
    max_grad_norm: float = option(
        1.0, "A gradient with a larger norm is scaled down to this.", low=1e-12
    )
    warmup_steps: int = option(0, "Steps over which the learning rate rises from 0.", low=0)
    lr_schedule: str = option(
        "constant",
        "How the learning rate falls after the warm-up.",
        choices=["constant", "linear", "cosine"],
    )
    decay_steps: int | None = option(
        None,
        "The step after which the learning rate is at its floor. If unset, it is the `steps` of "
        "the run's first launch.",
        low=1,
    )
    min_learning_rate: float = option(0.0, "The floor to which the learning rate falls.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_learning_rate > self.learning_rate:
            raise UsageError("`min_learning_rate` must not be above `learning_rate`.")

    def rate(self, step: int) -> float:
        """The learning rate of all updates of a step, from 1."""
        peak_step = max(self.warmup_steps, 1)
        if step <= peak_step:
            return self.learning_rate * (step / peak_step)
        if self.lr_schedule == "constant":
            return self.learning_rate
        assert self.decay_steps
        done = min((step - peak_step) / max(self.decay_steps + 1 - peak_step, 1), 1)
        left = 1 - done if self.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.min_learning_rate + left * (self.learning_rate - self.min_learning_rate)

    def at_step(self, step: int) -> dict[str, float]:
        """What the updates of a step tell the optimiser that `build` returns."""
        return {"learning_rate": self.rate(step)}

    def over(self, steps: int) -> "OptimizerOptions":
        """The same, with a schedule that ends after `steps` unless it has a length of its own."""
        if self.lr_schedule == "constant" or self.decay_steps:
            return self
        return dataclasses.replace(self, decay_steps=steps)

    def unread(self) -> set[str]:
        """The settings that this optimiser and schedule have no use for."""
        names = set(_DECAY) if self.lr_schedule == "constant" else set()
        if self.optimizer in OPTIMIZERS:
            return names | set(_ADAM) - OPTIMIZERS[self.optimizer][1].keys()
        return names | set(_ADAM) | {"weight_decay"} - self._function().keywords.keys()

    def build(self, critic_learning_rate: float | None = None) -> Optimizer:
        """Clipping, then the optimiser. Its `update` takes the keyword `learning_rate`.

        Args:
          critic_learning_rate: if set, Adam trains the value head at this constant rate.
        """
        function = self._function()
        try:
            with blamed(f"`optimizer={self.optimizer}`"):
                made = function(self.learning_rate)
        except UsageError as error:
            raise UsageError(f"{error} Check it, and `optimizer_args`.") from error
        if not isinstance(made, optax.GradientTransformation):
            raise UsageError(f"`optimizer={self.optimizer}` gave {made!r:.60}, not an optimiser.")
        return _clipped(function, self.max_grad_norm, critic_learning_rate)

    def _function(self) -> functools.partial:
        """From a learning rate to the optimiser."""
        arguments = json_object(self.optimizer_args, "optimizer_args")
        settings: dict[str, Any] = {"weight_decay": self.weight_decay}
        if self.optimizer in OPTIMIZERS:
            function, adam_names = OPTIMIZERS[self.optimizer]
            for name, parameter in adam_names.items():
                if getattr(self, name) is not None:
                    settings[parameter] = getattr(self, name)
        elif isinstance(self.optimizer, str) and ":" not in self.optimizer:
            choices = f"{', '.join(OPTIMIZERS)} or package.module:function"
            raise UsageError(f"`optimizer={self.optimizer}`: use {choices}.")
        else:
            function = load(self.optimizer, "optimizer")
            if not callable(function):
                raise UsageError(f"`optimizer={self.optimizer}` must be a function of the rate.")
            if "weight_decay" not in inspect.signature(function).parameters:
                settings = {}
        if arguments:  # JSON may not be hashable.
            return functools.partial(function, **settings | arguments)
        return Bound(function, **settings)


@functools.lru_cache
def _clipped(
    function: Callable[..., Optimizer], max_norm: float, critic_rate: float | None
) -> Optimizer:
    """Equal settings give the same object, and so share a compiled program."""

    def init(params: Params) -> optax.OptState:
        return function(1.0).init(params)

    # The rate follows the run's steps, which have different numbers of updates.
    def update(
        gradient: Any, state: optax.OptState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, optax.OptState]:
        optimizer = optax.with_extra_args_support(function(extra_args.pop("learning_rate")))
        return optimizer.update(gradient, state, params, **extra_args)

    optimizer: Any = optax.GradientTransformationExtraArgs(init, update)
    if critic_rate is not None:
        parts = {"policy": optimizer, "critic": optax.adam(critic_rate)}
        optimizer = optax.partition(parts, _policy_or_critic)
    return optax.chain(optax.stateless(functools.partial(_clip, max_norm)), optimizer)


def _clip(max_norm: float, gradient: Any, params: Any) -> Any:
    """`optax.clip_by_global_norm` divides each array, which costs XLA a copy of the gradient."""
    factor = jnp.minimum(1, max_norm / optax.tree.norm(gradient))
    return optax.tree.scale(factor, gradient)


def _policy_or_critic(params: Params) -> dict[str, str]:
    return {name: "critic" if name == VALUE_HEAD else "policy" for name in params}
