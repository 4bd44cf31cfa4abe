"""Passes without gradients over packed trees, under any weights of one architecture."""

from collections.abc import Sequence

import numpy as np

from agentrl_jax.base.bound import Bound
from agentrl_jax.learner.activations import choose_lengths
from agentrl_jax.learner.forward import Forward, Outputs, run_model
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import hosts, sharding
from agentrl_jax.parallel.replicas import EACH
from agentrl_jax.rollout.batch import Batch
from agentrl_jax.tree.packing import Packed, Packing, pack
from agentrl_jax.tree.tree import Tree


class Scorer:
    """Runs a model over sequences of the lengths that its memory allows.

    All hosts must make the same calls.
    """

    def __init__(
        self, model: Model, micro_batch_tokens: int | None = None, rematerialize: bool | None = None
    ):
        model.config.check_mesh(model.replicas.shape)
        self._replicas = model.replicas
        self.lengths = choose_lengths(
            model.config, model.replicas, micro_batch_tokens, rematerialize
        )
        self.forward = Forward(model.config, model.dtype, self.lengths.kept, model.replicas.chip)

    def packed(
        self, weights: Params, packed: Packed, temperature: float, **wanted: bool
    ) -> Outputs:
        """The outputs for one micro-batch, which stay on the devices. `run_model` has `wanted`."""
        wanted = {name: True for name, is_wanted in wanted.items() if is_wanted}
        body = Bound(run_model, self.forward, temperature=temperature, **wanted)
        program = self._replicas.compile(body, (sharding.specs(weights), EACH), EACH)
        return program(weights, packed)

    def trees(
        self, weights: Params, trees: Sequence[Tree], temperature: float, output: str = "logprobs"
    ) -> list[np.ndarray]:
        """Per tree, [T] a field of `Outputs` at each sampled token, and 0 elsewhere."""
        packing = self._pack(trees)
        results = [
            self.packed(weights, packed, temperature, entropy=output == "entropy")
            for packed in packing.sequences
        ]
        ends = np.cumsum([0, *(len(tree.tokens) for tree in trees)])
        values = np.zeros(ends[-1], np.float32)
        for packed, origins, result in zip(
            packing.sequences, packing.origins, results, strict=True
        ):
            fetched = hosts.fetch(getattr(result, output))
            values[origins.token[packed.is_entry]] = fetched[packed.is_entry]
        return np.split(values, ends[1:])[:-1]

    def score(self, weights: Params, batch: Batch, name: str, output: str = "logprobs") -> Batch:
        """The batch with that field of `Outputs` as a column per token."""
        values = self.trees(weights, batch.trees, batch.temperature, output)
        return batch.with_column("per_token", name, values)

    def states(self, weights: Params, trees: Sequence[Tree]) -> list[np.ndarray]:
        """Per tree, [sampled tokens, D] the last hidden state before each of those."""
        is_sampled = np.concatenate([np.zeros(0, bool), *(tree.sampled for tree in trees)])
        row_of_token = np.cumsum(is_sampled) - 1
        rows = np.zeros((is_sampled.sum(), self.forward.config.hidden_size), np.float32)
        packing = self._pack(trees)
        for packed, origins in zip(packing.sequences, packing.origins, strict=True):
            fetched = hosts.fetch(self.packed(weights, packed, 1.0, states=True).states)
            rows[row_of_token[origins.token[packed.is_entry]]] = fetched[packed.is_entry]
        return np.split(rows, np.cumsum([tree.sampled.sum() for tree in trees], dtype=int))[:-1]

    def _pack(self, trees: Sequence[Tree]) -> Packing:
        return pack(
            trees,
            budget=self.lengths.budget,
            longest=self.lengths.longest,
            replicas=self._replicas.count,
            chunks=self.forward.config.is_recurrent,
        )
