"""What an update minimises: a sum of terms, each of which names the columns that it reads.

A term sees one micro-batch as a dictionary of [R, W] rows. These are always there:

    logprobs      under the current weights, with their gradient
    turn_ids      from 0 within each row, and −1 on untrained tokens
    weights       each token's share of the mini-batch's loss

And these if a term names them:

    advantage     the sum of the token's, its turn's and its row's
    old           log-probabilities under the weights that sampled, as the learner computes them
    sampler       the same, as the sampler computed them
    reference     log-probabilities under the starting weights
    entropy       of the current policy at each token, with its gradient
    values        the value head's, before each token, with their gradient
    value_target, value_weight, clip_scale, slope
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from agentrl_jax import estimators
from agentrl_jax.estimators.rows import UNTRAINED

Rows = Mapping[str, jax.Array]
# A loss's parameters that ask for a column.
ASKS = {
    "clip_scale": "clip_scale",
    "entropy": "entropy",
    "reference_logprobs": "reference",
    "sampler_logprobs": "sampler",
}
SLOPE = "slope"
_POSITIONAL = 5  # The arrays that every loss takes.


class TermValue(NamedTuple):
    """A term's part of the loss, and its metrics.

    Attributes:
      loss: adds up over micro-batches.
      parts: scalars that add up as the loss does.
      means: scalars that are means over the micro-batch's trained tokens.
    """

    loss: jax.Array
    parts: Mapping[str, jax.Array] = {}
    means: Mapping[str, jax.Array] = {}


class Term(Protocol):
    """A hashable part of an objective."""

    @property
    def columns(self) -> Collection[str]: ...

    def __call__(self, rows: Rows) -> TermValue: ...


@dataclasses.dataclass(frozen=True)
class Surrogate:
    """A policy loss, called as `loss(logprobs, old, advantages, turn_ids, weights)`.

    Attributes:
      loss: returns a `LossOutput`, or that and a dictionary of its own metrics.
      asks: its further parameters, from `ASKS`.
    """

    loss: Callable[..., Any]
    asks: tuple[str, ...] = ()

    @property
    def columns(self) -> Collection[str]:
        return {"advantage", "old", *(ASKS[name] for name in self.asks)}

    def __call__(self, rows: Rows) -> TermValue:
        result = self.loss(
            rows["logprobs"],
            rows["old"],
            rows["advantage"],
            rows["turn_ids"],
            rows["weights"],
            **{name: rows[ASKS[name]] for name in self.asks},
        )
        output, metrics = split_result(result)
        means = {"clip_fraction": output.clip_fraction, "approx_kl": output.approx_kl}
        for name, value in metrics.items():
            means[f"loss_{name}"] = _mean_over_trained(name, value, rows["turn_ids"])
        return TermValue(output.loss, means=means)


@dataclasses.dataclass(frozen=True)
class KlPenalty:
    """`weight` times an estimate of the KL divergence from the starting weights."""

    weight: float
    columns = ("reference",)

    def __call__(self, rows: Rows) -> TermValue:
        kl = estimators.kl_penalty(rows["logprobs"], rows["reference"], rows["weights"])
        return TermValue(self.weight * kl, parts={"kl": kl})


@dataclasses.dataclass(frozen=True)
class EntropyBonus:
    """Minus `weight` times the policy's entropy."""

    weight: float
    columns = ("entropy",)

    def __call__(self, rows: Rows) -> TermValue:
        return TermValue(-self.weight * jnp.sum(rows["weights"] * rows["entropy"]))


@dataclasses.dataclass(frozen=True)
class CriticError:
    """`weight` times the mean squared error of the value head, before each turn or each token.

    Attributes:
      learning_rate: if set, `train` gives it to the value head.
    """

    weight: float
    learning_rate: float | None = dataclasses.field(default=None, compare=False)
    columns = ("values", "value_target", "value_weight")

    def __call__(self, rows: Rows) -> TermValue:
        errors = rows["values"] - rows["value_target"]
        value_loss = jnp.sum(rows["value_weight"] * errors**2)
        return TermValue(self.weight * value_loss, parts={"value_loss": value_loss})


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """Minus the weighted log-likelihood, for supervised training."""

    columns = ()

    def __call__(self, rows: Rows) -> TermValue:
        return TermValue(-jnp.sum(rows["weights"] * rows["logprobs"]))


@dataclasses.dataclass(frozen=True)
class SlopedLikelihood:
    """Σ slope·log π. It has the gradient of any loss whose slopes those are."""

    columns = (SLOPE,)

    def __call__(self, rows: Rows) -> TermValue:
        return TermValue(jnp.sum(rows[SLOPE] * rows["logprobs"]))


@dataclasses.dataclass(frozen=True)
class Objective:
    """The sum of `terms`, and how the rows that they see are made.

    Attributes:
      terms: to add up.
      aggregation: how tokens are weighed; see `estimators.token_weights`.
      needs_advantage: a tree without any advantage adds nothing, and so need not be packed.
      whole_rows: a term relates the turns of a row, so a row must stay in one sequence. Otherwise
        it may be cut where a turn starts a new context.
      turns_once: a turn is trained in one of its rows, and not in all.
      entropy_scaling: advantages grow with their token's entropy.
      needs_reference: the starting weights are kept, although no term reads them.
      left_to_train: the parts of its method that only `train` applies, by name.
    """

    terms: tuple[Term, ...]
    aggregation: str
    needs_advantage: bool = False
    whole_rows: bool = False
    turns_once: bool = False
    entropy_scaling: bool = False
    needs_reference: bool = False
    left_to_train: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def columns(self) -> set[str]:
        return {name for term in self.terms for name in term.columns}

    def __call__(self, rows: Rows) -> TermValue:
        values = [term(rows) for term in self.terms]
        return TermValue(
            loss=sum((value.loss for value in values), jnp.zeros(())),
            parts={name: x for value in values for name, x in value.parts.items()},
            means={name: x for value in values for name, x in value.means.items()},
        )


def asks_of(loss: Callable[..., Any]) -> tuple[str, ...]:
    """The names in `ASKS` that a loss has as parameters.

    One that has a number as its default is a setting of the loss, except for `clip_scale`.
    """
    parameters = list(inspect.signature(loss).parameters.values())[_POSITIONAL:]
    asks = []
    for parameter in parameters:
        is_setting = parameter.default is not parameter.empty and parameter.default is not None
        if parameter.name == "clip_scale" or (parameter.name in ASKS and not is_setting):
            asks.append(parameter.name)
    return tuple(asks)


def split_result(result: Any) -> tuple[estimators.LossOutput, Mapping[str, Any]]:
    """A loss's `LossOutput`, and its own metrics."""
    if hasattr(result, "loss"):
        return result, {}
    match result:
        case (estimators.LossOutput() as output, Mapping() as metrics):
            return output, metrics
    raise TypeError(
        "it must return an estimators.LossOutput, or a pair of that and a dictionary of metrics, "
        f"not {type(result).__name__}"
    )


def _mean_over_trained(name: str, value: Any, turn_ids: jax.Array) -> jax.Array:
    value = jnp.asarray(value, jnp.float32)
    if value.shape == ():
        return value
    if value.shape != turn_ids.shape:
        raise ValueError(f"its metric {name!r} must be a scalar, or have the shape of `logprobs`")
    trained = turn_ids != UNTRAINED
    return jnp.where(trained, value, 0).sum() / jnp.maximum(trained.sum(), 1)
