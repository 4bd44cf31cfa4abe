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
from agentrl_jax.tree.packing import Packed, pack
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
        self, weights: Params, packed: Packed, temperature: float, *, entropy: bool = False
    ) -> Outputs:
        """The outputs for one micro-batch, which stay on the devices."""
        body = Bound(run_model, self.forward, temperature=temperature, entropy=entropy)
        program = self._replicas.compile(body, (sharding.specs(weights), EACH), EACH)
        return program(weights, packed)

    def trees(
        self, weights: Params, trees: Sequence[Tree], temperature: float, output: str = "logprobs"
    ) -> list[np.ndarray]:
        """Per tree, [T] a field of `Outputs` at each sampled token, and 0 elsewhere."""
        packing = pack(
            trees,
            budget=self.lengths.budget,
            longest=self.lengths.longest,
            replicas=self._replicas.count,
            chunks=self.forward.config.is_recurrent,
        )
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
