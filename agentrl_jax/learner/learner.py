"""The learner: it packs rollouts, scores them, and updates the weights."""

import dataclasses
import logging
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from agentrl_jax.base.arguments import expect, whole_number
from agentrl_jax.base.bound import Bound
from agentrl_jax.base.errors import UsageError, blamed
from agentrl_jax.base.options import Options, build, names_of, option, refuse_unknown
from agentrl_jax.base.progress import activity
from agentrl_jax.estimators import groups
from agentrl_jax.learner import update
from agentrl_jax.learner.forward import run_model
from agentrl_jax.learner.metrics import Metrics, update_metrics
from agentrl_jax.learner.minibatch import MicroBatch, MiniBatch, make_minibatch
from agentrl_jax.learner.objective import Objective
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.state import VALUE_HEAD, TrainState
from agentrl_jax.learner.update import Sums
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import hosts, sharding
from agentrl_jax.parallel.replicas import EACH, SAME
from agentrl_jax.rollout.arguments import check_weights
from agentrl_jax.rollout.batch import Batch

_log = logging.getLogger(__name__)
_OPTIMIZERS = (optax.GradientTransformation, optax.GradientTransformationExtraArgs)
_NOT_FROM_COLUMNS = {"entropy", "values", "clip_scale"}  # From the model, or else 1.


@dataclasses.dataclass(frozen=True)
class LearnerOptions(Options):
    micro_batch_tokens: int | None = option(
        None,
        "Tokens per replica in one backward pass. If unset it is 2048, or more if that saves work.",
        low=64,
    )
    rematerialize: bool | None = option(
        None, "Recompute layers in the backward pass. If unset, that is done where memory is short."
    )


class Learner:
    """Trains a model on batches that have been given credit.

    The methods `init`, `pack`, `score` and `update` run on the model's mesh. Underneath them are
    three pure functions for one device, `logprobs`, `gradient` and `apply`, which work under
    `jax.jit` and `jax.pmap`.

    Args:
      model: from `load_model`.
      objective: what to minimise, such as `preset("at2po").objective`.
      optimizer: any optax optimiser. It sees whole arrays on every mesh, and it clips gradients
        only if it is built to.
      **options: `micro_batch_tokens`, the tokens per replica in one backward pass, and
        `rematerialize`, whether layers are recomputed in it. Both follow from the memory if unset.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        **options: Any,
    ):
        expect("model", model, Model, "what load_model returns")
        expect("objective", objective, Objective, "a method's objective")
        expect("optimizer", optimizer, _OPTIMIZERS, "an optax optimiser, such as optax.adamw(1e-6)")
        refuse_unknown(options, names_of(LearnerOptions), "Learner")
        settings = build(LearnerOptions, options)
        self._model, self._objective, self._optimizer = model, objective, optimizer
        self.scorer = Scorer(model, settings.micro_batch_tokens, settings.rematerialize)
        self._shapes = self._state_shapes()
        self._specs = TrainState(
            params=sharding.specs(self._shapes.params),
            optimizer=sharding.specs_like(self._shapes.optimizer, self._shapes.params),
            reference=sharding.specs(self._shapes.reference),
        )

        replicas, weights, moments = model.replicas, self._specs.params, self._specs.optimizer
        self._init_optimizer = replicas.compile_whole(optimizer.init, (weights,), moments)
        self._zero_gradient = replicas.compile(update.zero_gradient, (weights,), weights)
        self._accumulate = replicas.compile(
            Bound(update.accumulate, self.scorer.forward, objective),
            inputs=(weights, self._specs.base, weights, EACH),
            outputs=(weights, SAME),
            donate=[2],
        )
        self._apply = replicas.compile_whole(
            Bound(update.apply, optimizer),
            inputs=(weights, moments, weights, SAME, SAME),
            outputs=(weights, moments, SAME),
            donate=[0, 1],
        )

    def init(self, seed: int = 0) -> TrainState:
        """Reads the model's weights, and returns the state before any update.

        Args:
          seed: for the first values of a LoRA adapter.
        """
        seed = whole_number(seed, "seed", low=0)
        config, replicas = self._model.config, self._model.replicas
        with activity("reading the weights"):
            starting = replicas.share(self._model.read_params(replicas))
        reference = starting if self._shapes.reference else None
        if config.lora_rank:
            trained = jax.tree.map(jnp.copy, lora.first_adapter(config, starting, seed))
        else:  # An update consumes them, and so they cannot be the reference's own arrays.
            trained = jax.tree.map(jnp.copy, starting) if reference else starting
        params = replicas.share(trained | self._value_head())
        return TrainState(params, self._init_optimizer(params), reference)

    @jax.profiler.annotate_function
    def pack(self, batch: Batch, *, trees: int) -> list[MiniBatch]:
        """Cuts a batch into mini-batches, each of which is one update.

        Args:
          batch: from `give_credit`.
          trees: per mini-batch. One in which no token would be trained is left out.
        """
        expect("batch", batch, Batch, "what Sampler.grow or give_credit returns")
        trees = whole_number(trees, "trees", low=1)
        if parts := self._objective.left_to_train:
            warnings.warn(
                f"This objective's method also has {', '.join(parts)}, which only train() applies. "
                "This loop therefore trains another method than the preset.",
                stacklevel=3,
            )
        minibatches = []
        for first in range(0, len(batch), trees):
            part = batch.with_rollouts(batch.rollouts[first : first + trees])
            minibatch = make_minibatch(
                part,
                self._objective,
                self.scorer.lengths,
                self._model.replicas.count,
                chunks=self._model.config.is_recurrent,
            )
            minibatches.append(minibatch)
        return [minibatch for minibatch in minibatches if minibatch.trained_tokens]

    def score(self, weights: Params, minibatch: MiniBatch, name: str) -> MiniBatch:
        """Writes the log-probabilities of a mini-batch's sampled tokens into a column.

        Score "old" with the weights that sampled, before any update. In bfloat16, the sampler's own
        log-probabilities differ from the learner's by more than AT²PO's clip range.

        Args:
          weights: such as `state.policy` or `state.reference`.
          minibatch: from `pack`.
          name: the column's. Objectives read "old" and "reference". With experts, "old" takes the
            sampler's routes, as the update does. For any other column the weights choose theirs.
        """
        config = self._model.config
        structure: Any = jax.tree.structure(weights)
        is_base = structure == jax.tree.structure(param_shapes(config))
        check_weights(weights, config.without_adapter() if is_base else config)
        expect("minibatch", minibatch, MiniBatch, "one item of what pack returns")
        expect("name", name, str, 'the name of a column, such as "old"')
        with activity(f"scoring the column {name}"):
            columns = [self._scored(weights, micro, name) for micro in minibatch.micro_batches]
        return minibatch.with_column(name, columns)

    def update(
        self, state: TrainState, minibatch: MiniBatch, *, on_policy: bool = False, **extra_args: Any
    ) -> tuple[TrainState, Metrics]:
        """Takes one step of the optimiser on a mini-batch, and returns the new state and metrics.

        It consumes `state`, whose memory the new one reuses. An update whose loss or gradient is
        not finite changes nothing, and is counted in the metric "skipped_updates".

        Args:
          state: from `init`, or from the last update.
          minibatch: with its column "old" scored. A missing "reference" is scored here.
          on_policy: True if the weights have not moved since they sampled. "old" is then not
            needed, which saves a pass.
          **extra_args: for the optimiser's `update`. It also gets the loss, as `value`.
        """
        self._check_state(state)
        expect("minibatch", minibatch, MiniBatch, "one item of what pack returns")
        with activity("taking the gradient"):
            if self._objective.entropy_scaling:
                minibatch = self._scaled_by_entropy(state.policy, minibatch)
            gradient, sums = self.total_gradient(state, minibatch, on_policy=on_policy)
            sums = jax.device_get(sums)
        loss = sum(part.loss for part in sums)
        with activity("moving the weights"):
            state, applied = self.apply_on_mesh(state, gradient, loss, extra_args)
            metrics = update_metrics(minibatch, sums, jax.device_get(applied))
        if metrics["skipped_updates"]:
            _log.warning("An update was skipped, because its loss or gradient was not finite.")
        return state, metrics

    def logprobs(self, weights: Params, micro_batch: MicroBatch) -> jax.Array:
        """The log-probabilities of one sequence's sampled tokens, padded with 0. It is pure.

        Args:
          weights: such as `state.policy`.
          micro_batch: one of `minibatch.micro_batches`, without its leading replica axis, as
            `jax.pmap` hands it over. `micro_batch.with_column(name, values)` stores the result.
        """
        _check_one_sequence(micro_batch)
        outputs = run_model(
            self.scorer.forward,
            weights,
            micro_batch.packed,
            temperature=micro_batch.temperature,
            truncation=micro_batch.truncation,
        )
        return outputs.logprobs

    def gradient(self, state: TrainState, micro_batch: MicroBatch) -> tuple[Params, jax.Array]:
        """One sequence's part of its mini-batch's gradient, and of its loss. It is pure.

        Add the parts up over replicas and micro-batches. Do not average them.

        Args:
          state: only its weights are read.
          micro_batch: as for `logprobs`, with the columns that the objective reads.
        """
        _check_one_sequence(micro_batch)
        if self._objective.entropy_scaling and "advantage_scale" not in micro_batch.per_token:
            raise UsageError("`entropy_scaling` needs the whole mini-batch. Use Learner.update.")
        micro_batch = self._with_read_columns(micro_batch, "micro_batch")
        gradient, sums = update.gradient(
            self.scorer.forward, self._objective, state.params, state.base, micro_batch
        )
        return gradient, sums.loss

    def apply(
        self, state: TrainState, gradient: Params, loss: jax.Array, **extra_args: Any
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """One step of the optimiser, unless the gradient or loss is not finite. It is pure.

        Args:
          state: to move.
          gradient, loss: the sums over a mini-batch of what `gradient` returns.
          **extra_args: for the optimiser's `update`.

        Returns:
          The new state, and the metrics "grad_norm" and "skipped_updates".
        """
        params, optimizer, metrics = update.apply(
            self._optimizer, state.params, state.optimizer, gradient, loss, extra_args
        )
        return TrainState(params, optimizer, state.reference), metrics

    def abstract_state(self) -> TrainState:
        """What `init` would return, as shapes with shardings."""
        return self._model.replicas.abstract(self._shapes, self._specs)

    def total_gradient(
        self, state: TrainState, minibatch: MiniBatch, *, on_policy: bool
    ) -> tuple[Params, list[Sums]]:
        """The mini-batch's gradient and each micro-batch's sums, all on the devices."""
        total, sums = self._zero_gradient(state.params), []
        for micro in minibatch.micro_batches:
            if on_policy:
                # A column that is not read keeps the program the same as with one that is.
                micro = micro.with_column("old", np.zeros(micro.packed.source.shape, np.float32))
                micro = dataclasses.replace(micro, on_policy=np.ones_like(micro.on_policy))
            if "reference" in self._objective.columns and "reference" not in micro.per_token:
                assert state.reference
                column = self._scored(state.reference, micro, "reference")
                micro = micro.with_column("reference", column)
            micro = self._with_read_columns(micro, "minibatch")
            total, part = self._accumulate(state.params, state.base, total, micro)
            sums.append(part)
        return total, sums

    def apply_on_mesh(
        self, state: TrainState, gradient: Params, loss: Any, extra_args: dict[str, Any]
    ) -> tuple[TrainState, dict[str, jax.Array]]:
        """`apply`, compiled for the mesh. It consumes `state`."""
        params, optimizer, metrics = self._apply(
            state.params, state.optimizer, gradient, np.float32(loss), extra_args
        )
        return TrainState(params, optimizer, state.reference), metrics

    def _scored(self, weights: Params, micro: MicroBatch, name: str) -> jax.Array:
        packed = micro.packed
        if name != "old" and packed.routes is not None:  # Zeros keep the program the same.
            packed = packed._replace(routes=np.zeros_like(packed.routes))
        return self.scorer.packed(weights, packed, micro.temperature).logprobs

    def _state_shapes(self) -> TrainState:
        config = self._model.config
        starting = lora.starting_shapes(config)
        trained = lora.adapter_shapes(config) if config.lora_rank else starting
        params = trained | jax.eval_shape(self._value_head)
        is_read = "reference" in self._objective.columns or self._objective.needs_reference
        needs_reference = config.lora_rank or is_read
        with blamed("The optimiser"):
            optimizer = jax.eval_shape(self._optimizer.init, params)
        return TrainState(params, optimizer, starting if needs_reference else None)

    def _value_head(self) -> Params:
        """A new one, if the objective reads values."""
        if "values" not in self._objective.columns:
            return {}
        return {VALUE_HEAD: np.zeros(self._model.config.hidden_size + 1, np.float32)}

    def _check_state(self, state: TrainState) -> None:
        expect("state", state, TrainState, "what Learner.init or the last update returned")
        structure: Any = jax.tree.structure(state)
        if structure != jax.tree.structure(self._shapes):
            raise UsageError("`state` was made for another model, objective or optimiser.")
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state)):
            raise UsageError("`state` has been consumed. Use the state that replaced it.")

    def _with_read_columns(self, micro: MicroBatch, argument: str) -> MicroBatch:
        """Without the columns that nothing reads, since each set of columns is compiled."""
        read = self._objective.columns
        if missing := sorted(read - _NOT_FROM_COLUMNS - micro.per_token.keys()):
            raise UsageError(
                f"`{argument}` has no column {missing[0]!r}. Write it with "
                f"learner.score(weights, minibatch, {missing[0]!r}), before the weights move."
            )
        kept = read | {"sampler", "advantage_scale"}
        columns = {name: values for name, values in micro.per_token.items() if name in kept}
        return dataclasses.replace(micro, per_token=columns)

    def _scaled_by_entropy(self, weights: Params, minibatch: MiniBatch) -> MiniBatch:
        """The statistics are those of the whole mini-batch's rows, under the current weights."""
        entropies, row_counts = [], []
        for micro in minibatch.micro_batches:
            packed = micro.packed
            outputs = self.scorer.packed(weights, packed, micro.temperature, entropy=True)
            entropies.append(hosts.fetch(outputs.entropy))
            row_counts.append(packed.end_row - packed.first_row)
        # Along the entries, so that each micro-batch's part is a slice.
        entropy = np.concatenate(entropies, axis=1)
        factors = groups.entropy_factors(entropy, np.concatenate(row_counts, axis=1))
        ends = np.cumsum([part.shape[1] for part in entropies])
        scales = np.split(factors.astype(np.float32), ends[:-1], axis=1)
        return minibatch.with_column("advantage_scale", scales)


def _check_one_sequence(micro_batch: MicroBatch) -> None:
    expect("micro_batch", micro_batch, MicroBatch, "one of minibatch.micro_batches")
    if micro_batch.packed.tokens.ndim != 1:
        raise UsageError(
            "`micro_batch` still has its replica axis. Map over that with jax.pmap or jax.vmap."
        )
