"""Weighted supervised training, DPO and KTO.

Their losses depend on sums over whole rows, and packing may cut a row. So a step scores first,
takes the loss's slope in each row's sum, and then the gradient of Σ slope·log π, which is the same.
Rows that begin alike, as the two of a pair do, share that beginning in every pass.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from agentrl_jax import estimators
from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.progress import activity
from agentrl_jax.data.examples import Example
from agentrl_jax.data.order import shuffled
from agentrl_jax.data.stream import draw
from agentrl_jax.evaluation.evaluator import Evaluation
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.objective import SLOPE, Objective, SlopedLikelihood
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.state import TrainState
from agentrl_jax.models.decoder import Params
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.conversations import Renderer
from agentrl_jax.training.examples import TOO_LONG_HINT, batch_of, chain, step_metrics
from agentrl_jax.training.loop import StepResult
from agentrl_jax.training.options import ObjectiveOptions

Row = Sequence[Span]
_dpo_and_slopes = jax.jit(jax.value_and_grad(estimators.dpo_loss, argnums=(0, 1)))
_kto_and_slopes = jax.jit(jax.value_and_grad(estimators.kto_loss))


class Rendered(NamedTuple):
    """An example in tokens. `number` is its place in the file, and `value` as in `Example`."""

    number: int
    rows: Sequence[Row]
    value: float


class Examples:
    """A file's examples as an endless stream, and their log-probabilities.

    `log_ratios` has the reference score each example once, beside the others of its block in the
    first epoch. So rounding is the same whether or not a run has been resumed.

    Attributes:
      batch_size: the examples in a step, and in a block.
      context: the most tokens that the model can see.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        renderer: Renderer,
        scorer: Scorer,
        *,
        batch_size: int,
        seed: int,
    ):
        self._examples, self._renderer, self._scorer = examples, renderer, scorer
        self.batch_size, self.context = batch_size, renderer.context
        self._number_at = shuffled(range(len(examples)), seed)
        self._first_epoch = [self._number_at(position) for position in range(len(examples))]
        self._first_position = np.argsort(self._first_epoch)
        self._reference: dict[int, np.ndarray] = {}
        self._rendered = functools.lru_cache(maxsize=2 * batch_size)(self._render)

    def __len__(self) -> int:
        return len(self._examples)

    def at(self, position: int) -> Rendered | None:
        """None, if it is too long."""
        return self._rendered(self._number_at(position))

    def sums(self, weights: Params, rows: Sequence[Row]) -> np.ndarray:
        """[rows] the sum of log π over each one's trained tokens."""
        with activity("scoring the examples"):
            scored = self._scorer.trees(weights, [chain(row) for row in rows], temperature=1.0)
        return np.array([logprobs.sum(dtype=np.float64) for logprobs in scored])

    def log_ratios(self, state: TrainState, batch: Sequence[Rendered]) -> np.ndarray:
        """[examples, rows of each] the sums under the policy, less those under the reference."""
        assert state.reference
        for example in batch:
            if example.number not in self._reference:
                self._score_block_of(example, state.reference)
        reference = np.stack([self._reference[example.number] for example in batch])
        return self.sums(state.policy, rows_of(batch)).reshape(reference.shape) - reference

    def _score_block_of(self, example: Rendered, weights: Params) -> None:
        first = self._first_position[example.number] // self.batch_size * self.batch_size
        numbers = self._first_epoch[first : first + self.batch_size]
        block = [other for other in map(self._rendered, numbers) if other]
        sums = self.sums(weights, rows_of(block)).reshape(len(block), -1)
        self._reference.update(zip((other.number for other in block), sums, strict=True))

    def _render(self, number: int) -> Rendered | None:
        example = self._examples[number]
        rows = self._renderer.rows(example)
        return Rendered(number, rows, example.value) if rows else None


class Verdict(NamedTuple):
    """For each row, the loss's slope in its sum of log π. And the metrics, "loss" among them."""

    slopes: np.ndarray
    metrics: dict[str, float]


class Loss(Protocol):
    def __call__(self, state: TrainState, examples: Examples, batch: Sequence[Rendered]) -> Verdict:
        """The loss may be missing from the metrics, if it is Σ slope·log π itself."""


def weighted(state: TrainState, examples: Examples, batch: Sequence[Rendered]) -> Verdict:
    """The mean over examples of weight·(mean of −log π). Its slopes need no scoring."""
    tokens = [sum(len(span.tokens) for span in row if span.trained) for row in rows_of(batch)]
    weights = np.array([example.value for example in batch])
    return Verdict(-weights / np.maximum(tokens, 1) / len(batch), {})


@dataclasses.dataclass(frozen=True)
class Dpo:
    beta: float

    def __call__(self, state: TrainState, examples: Examples, batch: Sequence[Rendered]) -> Verdict:
        chosen, rejected = examples.log_ratios(state, batch).T
        loss, slopes = _dpo_and_slopes(chosen, rejected, beta=self.beta)
        metrics = {
            "loss": float(loss),
            "accuracy": float(np.mean(chosen > rejected)),
            **_implicit_rewards(self.beta * chosen, self.beta * rejected),
        }
        return Verdict(np.stack(jax.device_get(slopes), axis=1).ravel(), metrics)


@dataclasses.dataclass(frozen=True)
class Kto:
    beta: float
    desirable_weight: float
    undesirable_weight: float

    def __call__(self, state: TrainState, examples: Examples, batch: Sequence[Rendered]) -> Verdict:
        assert state.reference
        desirable = np.array([example.value == 1 for example in batch])
        mixed = mismatched_rows(rows_of(batch), examples.context)
        rows = [*rows_of(batch), *mixed]  # In one pass, each prompt is computed once for both.
        of_all = examples.sums(state.policy, rows) - examples.sums(state.reference, rows)
        log_ratios, mismatched = np.split(of_all, [len(batch)])
        settings = dataclasses.asdict(self)
        loss, slopes = _kto_and_slopes(log_ratios, desirable, mismatched, **settings)
        rewards = self.beta * log_ratios
        metrics = {
            "loss": float(loss),
            "kl": max(float(mismatched.sum()) / max(len(mixed), 1), 0.0),
            **_implicit_rewards(rewards[desirable], rewards[~desirable]),
        }
        return Verdict(np.asarray(slopes), metrics)


def loss_of(options: ObjectiveOptions, examples: Sequence[Example]) -> Loss:
    """The loss that the settings name, for training on `examples`."""
    if options.objective == "weighted":
        return weighted
    if options.objective == "dpo":
        return Dpo(options.beta)
    undesirable_weight = options.undesirable_weight
    desirable = sum(example.value for example in examples)
    if options.balance_labels and 0 < desirable < len(examples):
        undesirable_weight *= desirable / (len(examples) - desirable)
    return Kto(options.beta, options.desirable_weight, undesirable_weight)


def objective_of(options: ObjectiveOptions) -> Objective:
    needs_reference = options.objective != "weighted"
    return Objective((SlopedLikelihood(),), "token-mean", needs_reference=needs_reference)


def rows_of(batch: Sequence[Rendered]) -> list[Row]:
    return [row for example in batch for row in example.rows]


def mismatched_rows(rows: Sequence[Row], context: int) -> list[Row]:
    """Each row's prompt with the completion of the row before it, if that fits the context."""
    firsts = [[span.trained for span in row].index(True) for row in rows]
    mixed = [[*row[: firsts[i]], *rows[i - 1][firsts[i - 1] :]] for i, row in enumerate(rows)]
    return [row for row in mixed if sum(len(span.tokens) for span in row) <= context]


@dataclasses.dataclass(frozen=True)
class Offline:
    """A `loop.Trainer`, which takes one update per step."""

    learner: Learner
    examples: Examples
    loss: Loss
    response_limit: int
    optimizer_args: Callable[[int], dict[str, Any]]

    def step(self, state: TrainState, progress: Progress) -> StepResult:
        step, began = progress.step + 1, time.perf_counter()
        size = self.examples.batch_size
        drawn, position = draw(self.examples.at, progress.position, size, TOO_LONG_HINT)
        verdict = self.loss(state, self.examples, drawn)

        batch = batch_of([chain(row) for row in rows_of(drawn)], self.response_limit)
        pairs = zip(batch.trees, verdict.slopes, strict=True)
        slopes = [np.full(len(tree.parent), slope) for tree, slope in pairs]
        batch = batch.with_column("per_turn", SLOPE, slopes)
        minibatches = self.learner.pack(batch, trees=len(batch))
        if not minibatches:
            raise UsageError(f"In step {step}, the two sides of every pair have the same tokens.")
        optimizer_args = self.optimizer_args(step)
        told: dict[str, Any] = {"value": verdict.metrics["loss"]} if verdict.metrics else {}
        state, updated = self.learner.update(state, minibatches[0], **optimizer_args, **told)

        overlong = position - progress.position - size
        measured = step_metrics(updated, overlong=overlong, began=began)
        metrics = optimizer_args | measured | verdict.metrics
        return StepResult(state, Progress(step, position), metrics, [])

    def observe(self, progress: Progress, scores: Mapping[str, Any]) -> Progress:
        """Nothing here depends on the scores."""
        return progress


class OfflineValidation:
    """An evaluator: the metrics of training, as means over held-out examples."""

    def __init__(self, examples: Examples, loss: Loss):
        self._examples, self._loss = examples, loss
        self._fitting = [x for x in map(examples.at, range(len(examples))) if x]
        if not self._fitting:
            raise UsageError(f"Every example of `eval_data` is too long. {TOO_LONG_HINT}")

    def __call__(self, state: TrainState) -> Evaluation:
        size, fitting = self._examples.batch_size, self._fitting
        batches = [fitting[first : first + size] for first in range(0, len(fitting), size)]
        by_batch = [self._metrics(state, batch) for batch in batches]
        means = {}
        for name in dict.fromkeys(name for metrics in by_batch for name in metrics):
            known = [i for i, metrics in enumerate(by_batch) if name in metrics]
            values = [by_batch[i][name] for i in known]
            means[name] = float(np.average(values, weights=[len(batches[i]) for i in known]))
        overlong = len(self._examples) - len(fitting)
        counts = {"conversations": len(fitting), "overlong_examples": overlong}
        return Evaluation(means | counts, predictions=[])

    def _metrics(self, state: TrainState, batch: Sequence[Rendered]) -> dict[str, float]:
        verdict = self._loss(state, self._examples, batch)
        if verdict.metrics:
            return verdict.metrics
        return {"loss": float(verdict.slopes @ self._examples.sums(state.policy, rows_of(batch)))}


def _implicit_rewards(chosen: np.ndarray, rejected: np.ndarray) -> dict[str, float]:
    """The means of β·S on both sides, as far as a batch has them."""
    sides = {"chosen_reward": chosen, "rejected_reward": rejected}
    means = {name: float(rewards.mean()) for name, rewards in sides.items() if len(rewards)}
    if len(means) == len(sides):
        means["margin"] = means["chosen_reward"] - means["rejected_reward"]
    return means
