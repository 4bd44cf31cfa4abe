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
from agentrl_jax.models import lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.options import Options, option
from agentrl_jax.replicas import EACH, SAME, Replicas, stack
from agentrl_jax.training import update
from agentrl_jax.training.activations import choose_lengths
from agentrl_jax.training.update import Baselines, RowInputs, TrainState
from agentrl_jax.tree.packing import Packed, pack
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import ROOT

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class UpdateOptions(Options):
    learning_rate: float = option(1e-6, "AdamW's, constant after the warm-up.", low=0)
    warmup_steps: int = option(0, "Steps over which the learning rate rises from 0.", low=0)
    weight_decay: float = option(0.01, "AdamW's.", low=0)
    max_grad_norm: float = option(1.0, "Larger gradients are scaled down to this.", low=1e-12)
    micro_batch_tokens: int | None = option(
        None,
        "Tokens per replica in one backward pass. Unset: 2048, more for long prefixes.",
        low=64,
    )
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
      skipped_trees, skipped_tokens: trees that cannot move the gradient, and their trained tokens.
        They count in the loss's weights, but are not packed.
    """

    micro_batches: list[MicroBatch]
    packed_tokens: int
    flat_tokens: int
    trained_tokens: int
    skipped_trees: int
    skipped_tokens: int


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
        self.config, self._shape = config, (most_rows, width)
        self.lengths = choose_lengths(
            config, replicas, options.micro_batch_tokens, options.rematerialize
        )
        forward = update.Forward(config, dtype, temperature, self.lengths.kept, replicas.chip)
        weights, moments, frozen = specs = sharding.specs(shapes := self.state_shapes())
        totals = sharding.specs(jax.eval_shape(update.zero_totals, shapes.params))
        bind, build = functools.partial, replicas.compile
        self._score = build(bind(update.target_logprobs, forward), (specs.policy, EACH), EACH)
        self._score_reference = self._score
        if specs.base:
            self._score_reference = build(
                bind(update.target_logprobs, forward), (frozen, EACH), EACH
            )
        self._init_optimizer = build(update.init_optimizer, (weights,), moments)
        self._zero = build(update.zero_totals, (weights,), totals)
        self._accumulate = build(
            bind(update.accumulate, forward, objective),
            (weights, specs.base, totals, EACH, EACH, EACH),
            totals,
            donate=[2],
        )
        decay, norm = options.weight_decay, options.max_grad_norm
        self.apply = build(
            bind(update.apply, weight_decay=decay, max_grad_norm=norm),
            (weights, moments, totals, SAME),
            (weights, moments, SAME),
            donate=[0, 1],
        )

    def start(self, params: Params, seed: int = 0) -> TrainState:
        """The state before any update, from weights on the host."""
        config, share = self.config, self._replicas.share
        trained = share(lora.init_adapter(config, seed) if config.lora_rank else params)
        reference = share(params) if config.lora_rank or self._objective.kl_weight else None
        return TrainState(trained, self._init_optimizer(trained), reference)

    def state_shapes(self) -> TrainState:
        config, whole = self.config, param_shapes(self.config)
        trained = lora.adapter_shapes(config) if config.lora_rank else whole
        reference = whole if config.lora_rank or self._objective.kl_weight else None
        return TrainState(trained, jax.eval_shape(update.init_optimizer, trained), reference)

    @jax.profiler.annotate_function
    def prepare(self, examples: Sequence[Example]) -> MiniBatch:
        """Weighs the tokens over the whole mini-batch, then cuts it into micro-batches."""
        most_rows, width = self._shape
        # One spare row, which stays empty, is the one that `NO_ROW` indexes.
        advantages, logprobs = np.zeros((2, most_rows + 1, width), np.float32)
        mask, at = np.zeros(advantages.shape, bool), 0
        needed, skipped = list[Example](), list[Example]()
        for example in examples:
            (needed if self._moves_gradient(example) else skipped).append(example)
        for tree, credit in needed + skipped:
            rows = tree.rows(width)
            own = slice(at, at := at + len(rows.leaf))
            mask[own], logprobs[own] = rows.mask, rows.logprobs
            if credit:
                advantages[own] = estimators.token_advantages(credit, *rows[:3])
        turn_ids, weights = jax.device_get(_weigh(mask, self._objective.aggregation))
        table = RowInputs(advantages, turn_ids, weights, logprobs)

        trees, (budget, longest, _) = [example.tree for example in needed], self.lengths
        groups, tokens = pack(
            trees, budget=budget, width=width, replicas=self._replicas.count, longest=longest
        )
        batches = [
            MicroBatch(p, RowInputs(*(x[p.rows, : p.row_targets.shape[-1]] for x in table)))
            for p in map(stack, groups)
        ]
        flat = sum(tree.path_length(leaf) for tree in trees for leaf in tree.leaves)
        trained = (turn_ids != UNTRAINED).sum(axis=1)
        unseen = trained[sum(len(tree.leaves) for tree in trees) :]
        return MiniBatch(batches, tokens, flat, int(trained.sum()), len(skipped), int(unseen.sum()))

    def _moves_gradient(self, example: Example) -> bool:
        (tree, credit), objective = example, self._objective
        if objective.kl_weight or not (objective.needs_advantage and credit):
            return True
        turns = [node for node in tree.paths if node != ROOT]
        return bool(credit.turn_advantage[turns].any() or credit.row_advantage[tree.leaves].any())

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
                self._score_reference(state.reference, packed)
                if self._objective.kl_weight
                else unused,
            )
            totals = self._accumulate(state.params, state.base, totals, packed, rows, baselines)
        return totals

    @jax.profiler.annotate_function
    def train(
        self, state: TrainState, batches: Sequence[MiniBatch], step: int
    ) -> tuple[TrainState, dict[str, float]]:
        """One update per mini-batch, for the `step`-th step from 1. `state` is consumed."""
        # bfloat16 noise is wider than AT²PO's clip range, so these use the update's own packing.
        olds = [self.score(state.policy, batch) for batch in batches[1:]]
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


def _metrics(batches: Sequence[MiniBatch], results: Sequence[dict], step: int) -> dict[str, float]:
    def total(name: str) -> float:
        return sum(float(result[name]) for result in results)

    if skipped := int(total("skipped")):
        _log.warning("Step %d skipped %d update(s): the gradient was not finite.", step, skipped)
    updates, trained = max(len(batches), 1), max(sum(b.trained_tokens for b in batches), 1)
    seen = sum(b.trained_tokens - b.skipped_tokens for b in batches) or float("nan")
    packed, flat = sum(b.packed_tokens for b in batches), sum(b.flat_tokens for b in batches)
    return {
        "loss": total("loss") / updates,
        "grad_norm": total("grad_norm") / updates,
        "kl": total("kl") / updates,
        "clip_fraction": total("clipped") / trained,
        "approx_kl": total("drift") / seen,
        "logprob_gap": total("gap") / seen,
        "skipped_trees": sum(b.skipped_trees for b in batches),
        "skipped_updates": skipped,
        "packed_tokens": packed,
        "tokens_saved": 1 - packed / flat if flat else 0.0,
    }
