"""Runs the update's bodies over mini-batches of trees."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from agentrl_jax import estimators
from agentrl_jax.base.options import Options, option
from agentrl_jax.estimators import groups
from agentrl_jax.estimators.credit import token_advantages
from agentrl_jax.estimators.rows import UNTRAINED
from agentrl_jax.learner import update
from agentrl_jax.learner.activations import choose_lengths
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.update import Baselines, RowInputs, TrainState
from agentrl_jax.methods.method import Objective
from agentrl_jax.models import lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.parallel import hosts, sharding
from agentrl_jax.parallel.replicas import EACH, SAME, Replicas, stack
from agentrl_jax.tree.packing import Packed, pack
from agentrl_jax.tree.tree import Rows, Tree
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
    """A tree to train on. Supervised training needs no credit.

    `token_advantage` is added to the credit's, for each token of the tree's buffer.
    """

    tree: Tree
    credit: estimators.Credit | None = None
    token_advantage: np.ndarray | None = None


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
        weights, moments, _ = specs = sharding.specs(shapes := self.state_shapes())
        totals = sharding.specs(jax.eval_shape(update.zero_totals, shapes.params))
        bind, build = functools.partial, replicas.compile
        self.scorer = Scorer(forward, replicas, self.lengths)
        forward = dataclasses.replace(forward, entropy=bool(objective.entropy_weight))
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
            bind(
                update.apply,
                weight_decay=decay,
                max_grad_norm=norm,
                critic_rate=objective.critic_learning_rate,
            ),
            (weights, moments, totals, SAME),
            (weights, moments, SAME),
            donate=[0, 1],
        )

    def start(self, params: Params, seed: int = 0) -> TrainState:
        """The state before any update, from weights on the host."""
        config, share = self.config, self._replicas.share
        trained = share(
            (lora.init_adapter(config, seed) if config.lora_rank else params) | self._critic()
        )
        reference = share(params) if config.lora_rank or self._objective.kl_weight else None
        return TrainState(trained, self._init_optimizer(trained), reference)

    def state_shapes(self) -> TrainState:
        config, whole = self.config, param_shapes(self.config)
        trained = (lora.adapter_shapes(config) if config.lora_rank else whole) | jax.eval_shape(
            self._critic
        )
        reference = whole if config.lora_rank or self._objective.kl_weight else None
        return TrainState(trained, jax.eval_shape(update.init_optimizer, trained), reference)

    @jax.profiler.annotate_function
    def prepare(self, examples: Sequence[Example]) -> MiniBatch:
        """Weighs the tokens over the whole mini-batch, then cuts it into micro-batches."""
        # One spare row, which stays empty, is the one that `NO_ROW` indexes.
        shape, at = (self._shape[0] + 1, width := self._shape[1]), 0
        advantages, logprobs, targets, starts = np.zeros((4, *shape), np.float32)
        mask, clip_scale = np.zeros(shape, bool), np.ones(shape, np.float32)
        needed, skipped = list[Example](), list[Example]()
        for example in examples:
            (needed if self._moves_gradient(example) else skipped).append(example)
        for tree, credit, by_token in needed + skipped:
            rows = tree.rows(width)
            own = slice(at, at := at + len(rows.leaf))
            if self._objective.turns_once:
                credit = credit and on_turns(tree, credit)
                rows = rows._replace(mask=rows.mask & _in_first_row(rows.node))
            mask[own], logprobs[own] = rows.mask, tree.logprobs[rows.place]
            if credit:
                advantages[own] = token_advantages(credit, *rows[:3])
            if by_token is not None:
                advantages[own] += by_token[rows.place] * rows.mask
            if credit and credit.clip_scale is not None:
                clip_scale[own] = credit.clip_scale[rows.node]
            if credit and credit.value_target is not None:
                targets[own], starts[own] = credit.value_target[rows.node], _first_of_turn(rows)
        turn_ids, weights = jax.device_get(_weigh(mask, self._objective.aggregation))
        critic = (targets, starts / max(starts.sum(), 1)) if self._critic() else (None, None)
        scale = (
            clip_scale
            if any(e.credit and e.credit.clip_scale is not None for e in examples)
            else None
        )
        table = RowInputs(advantages, turn_ids, weights, scale, logprobs, *critic)

        trees, (budget, longest, _) = [example.tree for example in needed], self.lengths
        sequences, tokens = pack(
            trees, budget=budget, width=width, replicas=self._replicas.count, longest=longest
        )
        batches = [
            MicroBatch(p, jax.tree.map(lambda x, p=p: x[p.rows, : p.row_targets.shape[-1]], table))
            for p in map(stack, sequences)
        ]
        flat = sum(tree.path_length(leaf) for tree in trees for leaf in tree.leaves)
        trained = (turn_ids != UNTRAINED).sum(axis=1)
        unseen = trained[sum(len(tree.leaves) for tree in trees) :]
        return MiniBatch(batches, tokens, flat, int(trained.sum()), len(skipped), int(unseen.sum()))

    def _critic(self) -> Params:
        """A new value head, if there is to be one."""
        zeros = np.zeros(self.config.hidden_size + 1, np.float32)
        return {} if self._objective.critic_learning_rate is None else {update.VALUE_HEAD: zeros}

    def _scaled_by_entropy(self, params: Params, batch: MiniBatch) -> MiniBatch:
        """The statistics are the whole mini-batch's, under the current weights."""
        entropies, masks = [], []
        for packed, rows in batch.micro_batches:
            own = hosts.fetch(self.scorer.packed(params, packed, entropy=True).entropy)
            entropies.append(np.take_along_axis(own[:, None], packed.row_targets, 2).ravel())
            masks.append((rows.turn_ids != UNTRAINED).ravel())
        factors = groups.entropy_factors(np.concatenate(entropies), np.concatenate(masks))
        parts = np.split(factors.astype(np.float32), np.cumsum([len(mask) for mask in masks])[:-1])
        scaled = [
            MicroBatch(
                packed, rows._replace(advantages=rows.advantages * x.reshape(rows.advantages.shape))
            )
            for (packed, rows), x in zip(batch.micro_batches, parts, strict=True)
        ]
        return batch._replace(micro_batches=scaled)

    def _moves_gradient(self, example: Example) -> bool:
        (tree, credit, _), objective = example, self._objective
        if objective.kl_weight or not (objective.needs_advantage and credit):
            return True
        turns = [node for node in tree.paths if node != ROOT]
        return bool(credit.turn_advantage[turns].any() or credit.row_advantage[tree.leaves].any())

    def score(self, params: Params, batch: MiniBatch) -> list[jax.Array]:
        """Per micro-batch, the log-probabilities of its targets."""
        return [self.scorer.packed(params, micro.packed).logprobs for micro in batch.micro_batches]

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
                self.scorer.packed(state.reference, packed).logprobs
                if state.reference and self._objective.kl_weight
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
            if self._objective.entropy_scaling:
                batch = self._scaled_by_entropy(state.policy, batch)
            totals = self.totals(state, batch, old)
            params, optimizer, result = self.apply(*state[:2], totals, np.float32(rate))
            del totals  # Frees the gradient before the next one is allocated.
            state = TrainState(params, optimizer, state.reference)
            results.append(jax.device_get(result))
        return state, {"learning_rate": rate} | _metrics(batches, results, step)


def on_turns(tree: Tree, credit: estimators.Credit) -> estimators.Credit:
    """Gives each turn the mean of its rows' advantages, in their place."""
    totals, counts = np.zeros((2, len(tree.parent)), np.float32)
    for leaf in tree.leaves:
        totals[path := list(tree.paths[leaf])] += credit.row_advantage[leaf]
        counts[path] += 1
    turns = credit.turn_advantage + totals / np.maximum(counts, 1)
    return dataclasses.replace(credit, turn_advantage=turns, row_advantage=0 * turns)


def _in_first_row(node: np.ndarray) -> np.ndarray:
    """[R, W] True in the first row that has each turn. A turn has the same columns in all."""
    return ~np.array(
        [(node[:row] == node[row]).any(axis=0) for row in range(len(node))], bool
    ).reshape(node.shape)


def _first_of_turn(rows: Rows) -> np.ndarray:
    seen = np.maximum.accumulate(np.where(rows.mask, rows.node, 0), axis=1)
    return np.diff(seen, axis=1, prepend=0) > 0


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
        **({"value_loss": total("value_loss") / updates} if total("value_loss") else {}),
        "clip_fraction": total("clipped") / trained,
        "approx_kl": total("drift") / seen,
        "logprob_gap": total("gap") / seen,
        "skipped_trees": sum(b.skipped_trees for b in batches),
        "skipped_updates": skipped,
        "packed_tokens": packed,
        "tokens_saved": 1 - packed / flat if flat else 0.0,
    }
