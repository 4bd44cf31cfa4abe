"""Runs the update's bodies over mini-batches of trees."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from agentrl_jax import estimators, sharding
from agentrl_jax.estimators.rows import UNTRAINED
from agentrl_jax.methods.method import Objective
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.options import Options, option
from agentrl_jax.replicas import EACH, SAME, Replicas, stack
from agentrl_jax.training import update
from agentrl_jax.training.update import Baselines, RowInputs, TrainState
from agentrl_jax.tree.packing import Packed, pack
from agentrl_jax.tree.tree import Tree

_log = logging.getLogger(__name__)
_ACTIVATION_SHARE_OF_MEMORY = 0.25


@dataclasses.dataclass(frozen=True)
class UpdateOptions(Options):
    learning_rate: float = option(1e-6, "AdamW's, constant after the warm-up.", low=0)
    warmup_steps: int = option(0, "Steps over which the learning rate rises from 0.", low=0)
    weight_decay: float = option(0.01, "AdamW's.", low=0)
    max_grad_norm: float = option(1.0, "Larger gradients are scaled down to this.", low=1e-12)
    micro_batch_tokens: int = option(2048, "Tokens per replica in one backward pass.", low=64)
    rematerialize: bool | None = option(
        None, "Recompute layers in the backward pass. Unset: where memory is short."
    )


class Example(NamedTuple):
    """A tree to train on. Supervised training needs no credit."""

    tree: Tree
    credit: estimators.Credit | None = None


class MicroBatch(NamedTuple):
    """Each array has a leading replica axis."""

    packed: Packed
    rows: RowInputs


class MiniBatch(NamedTuple):
    """The micro-batches of one update.

    Attributes:
      packed_tokens: what the model sees, without padding.
      flat_tokens: what it would see with one sequence per row.
      trained_tokens: over all rows.
    """

    micro_batches: list[MicroBatch]
    packed_tokens: int
    flat_tokens: int
    trained_tokens: int


class Updater:
    """Mini-batches have up to `most_rows` rows, with up to `width` response tokens each."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        replicas: Replicas,
        objective: Objective,
        options: UpdateOptions,
        *,
        temperature: float = 1.0,
        most_rows: int,
        width: int,
    ):
        config.check_mesh(replicas.shape)
        self._replicas, self._objective, self._options = replicas, objective, options
        self._config, self._shape = config, (most_rows, width)
        self.keep_tokens = keep_tokens(config, options, replicas)
        forward = update.Forward(config, dtype, temperature, self.keep_tokens, replicas.chip)
        weights, moments, _ = sharding.specs(self.state_shapes())
        totals = sharding.specs(jax.eval_shape(update.zero_totals, param_shapes(config)))
        bind, build = functools.partial, replicas.compile
        self._score = build(bind(update.target_logprobs, forward), (weights, EACH), EACH)
        self._init_optimizer = build(update.init_optimizer, (weights,), moments)
        self._zero = build(update.zero_totals, (weights,), totals)
        self._accumulate = build(
            bind(update.accumulate, forward, objective),
            (weights, totals, EACH, EACH, EACH),
            totals,
            donate=[1],
        )
        decay, norm = options.weight_decay, options.max_grad_norm
        self.apply = build(
            bind(update.apply, weight_decay=decay, max_grad_norm=norm),
            (weights, moments, totals, SAME),
            (weights, moments, SAME),
            donate=[0, 1],
        )

    def start(self, params: Params) -> TrainState:
        """The state before any update, from weights on the host."""
        trained = self._replicas.share(params)
        reference = self._replicas.share(params) if self._objective.kl_weight else None
        return TrainState(trained, self._init_optimizer(trained), reference)

    def state_shapes(self) -> TrainState:
        params = param_shapes(self._config)
        optimizer = jax.eval_shape(update.init_optimizer, params)
        return TrainState(params, optimizer, params if self._objective.kl_weight else None)

    def prepare(self, examples: Sequence[Example]) -> MiniBatch:
        """Weighs the tokens over the whole mini-batch, then cuts it into micro-batches."""
        most_rows, width = self._shape
        # One spare row, which stays empty, is the one that `NO_ROW` indexes.
        advantages, logprobs = np.zeros((2, most_rows + 1, width), np.float32)
        mask, at = np.zeros(advantages.shape, bool), 0
        for tree, credit in examples:
            rows = tree.rows(width)
            own = slice(at, at := at + len(rows.leaf))
            mask[own], logprobs[own] = rows.mask, rows.logprobs
            if credit:
                advantages[own] = estimators.token_advantages(credit, *rows[:3])
        turn_ids, weights = jax.device_get(_weigh(mask, self._objective.aggregation))
        table = RowInputs(advantages, turn_ids, weights, logprobs)

        trees, budget = [example.tree for example in examples], self._options.micro_batch_tokens
        groups, tokens = pack(trees, budget=budget, width=width, replicas=self._replicas.count)
        batches = [
            MicroBatch(p, RowInputs(*(x[p.rows, : p.row_targets.shape[-1]] for x in table)))
            for p in map(stack, groups)
        ]
        flat = sum(tree.path_length(leaf) for tree in trees for leaf in tree.leaves)
        return MiniBatch(batches, tokens, flat, int((turn_ids != UNTRAINED).sum()))

    def score(self, params: Params, batch: MiniBatch) -> list[jax.Array]:
        """Per micro-batch, the log-probabilities of its targets."""
        return [self._score(params, micro.packed) for micro in batch.micro_batches]

    def totals(
        self, state: TrainState, batch: MiniBatch, old: Sequence[jax.Array] | None = None
    ) -> update.Totals:
        """The gradient and sums of a mini-batch. Without `old` log-probs, it is on-policy."""
        totals = self._zero(state.params)
        for i, (packed, rows) in enumerate(batch.micro_batches):
            unused = np.zeros(packed.tokens.shape, np.float32)
            baselines = Baselines(
                old[i] if old else unused,
                np.full(len(packed.tokens), not old),
                self._score(state.reference, packed) if state.reference else unused,
            )
            totals = self._accumulate(state.params, totals, packed, rows, baselines)
        return totals

    def train(
        self, state: TrainState, batches: Sequence[MiniBatch], step: int
    ) -> tuple[TrainState, dict[str, float]]:
        """One update per mini-batch, for the `step`-th step from 1. `state` is consumed."""
        # bfloat16 noise is wider than AT²PO's clip range, so these use the update's own packing.
        olds = [self.score(state.params, batch) for batch in batches[1:]]
        options, results = self._options, []
        rate = options.learning_rate * min(1, step / max(options.warmup_steps, 1))
        for batch, old in zip(batches, [None, *olds], strict=False):
            totals = self.totals(state, batch, old)
            params, optimizer, result = self.apply(*state[:2], totals, np.float32(rate))
            del totals  # Frees the gradient before the next one is allocated.
            state = TrainState(params, optimizer, state.reference)
            results.append(jax.device_get(result))
        return state, {"learning_rate": rate} | _metrics(batches, results, step)


@functools.partial(jax.jit, static_argnums=1)
def _weigh(mask: jax.Array, aggregation: str) -> tuple[jax.Array, jax.Array]:
    return estimators.turn_ids_from_mask(mask), estimators.token_weights(mask, aggregation)


def activation_bytes(config: ModelConfig, tensor: int) -> int:
    """Roughly what one layer keeps for the backward pass, per token and device."""
    return 4 * (
        6 * config.hidden_size + 6 * (config.hidden_size + config.intermediate_size) // tensor
    )


def keep_tokens(config: ModelConfig, options: UpdateOptions, replicas: Replicas) -> int:
    """The longest sequence whose activations are kept for the backward pass."""
    if options.rematerialize is not None:
        return 0 if options.rematerialize else 2**31
    per_token = activation_bytes(config, replicas.shape[sharding.TENSOR]) * config.num_hidden_layers
    return int(_ACTIVATION_SHARE_OF_MEMORY * replicas.chip.memory / per_token)


def _metrics(batches: Sequence[MiniBatch], results: Sequence[dict], step: int) -> dict[str, float]:
    def total(name: str) -> float:
        return sum(float(result[name]) for result in results)

    if skipped := int(total("skipped")):
        _log.warning("Step %d skipped %d update(s): the gradient was not finite.", step, skipped)
    updates, trained = max(len(batches), 1), max(sum(b.trained_tokens for b in batches), 1)
    packed, flat = sum(b.packed_tokens for b in batches), sum(b.flat_tokens for b in batches)
    return {
        "loss": total("loss") / updates,
        "grad_norm": total("grad_norm") / updates,
        "kl": total("kl") / updates,
        "clip_fraction": total("clipped") / trained,
        "approx_kl": total("drift") / trained,
        "logprob_gap": total("gap") / trained,
        "skipped_updates": skipped,
        "packed_tokens": packed,
        "tokens_saved": 1 - packed / flat if flat else 0.0,
    }
