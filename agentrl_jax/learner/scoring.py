"""Passes without gradients over packed trees, under any weights of one architecture."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from agentrl_jax.learner import update
from agentrl_jax.learner.activations import Lengths
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel import hosts, sharding
from agentrl_jax.parallel.replicas import EACH, Replicas, stack
from agentrl_jax.tree.packing import Packed, pack
from agentrl_jax.tree.tree import Tree


class Scorer:
    """All hosts must make the same calls."""

    def __init__(self, forward: update.Forward, replicas: Replicas, lengths: Lengths):
        self._forward, self._replicas, self._lengths = forward, replicas, lengths
        self._programs: dict[Any, Callable[..., update.Outputs]] = {}

    def packed(self, params: Params, packed: Packed, *, entropy: bool = False) -> update.Outputs:
        """For one micro-batch, on the devices."""
        if (kind := (jax.tree.structure(params), entropy)) not in self._programs:
            forward = dataclasses.replace(self._forward, entropy=entropy)
            body = functools.partial(update.target_logprobs, forward)
            self._programs[kind] = self._replicas.compile(
                body, (sharding.specs(params), EACH), EACH
            )
        unused: Any = None  # So that rows of any width share a program.
        return self._programs[kind](params, packed._replace(row_targets=unused))

    def trees(
        self, params: Params, trees: Sequence[Tree], what: str = "logprobs"
    ) -> list[np.ndarray]:
        """Per tree, a field of `Outputs` at each sampled token of its buffer, and 0 elsewhere."""
        ends, (budget, longest, _) = np.cumsum([0, *(len(t.tokens) for t in trees)]), self._lengths
        groups, _ = pack(
            trees, budget=budget, width=1, replicas=self._replicas.count, longest=longest
        )
        batches, values = [stack(group) for group in groups], np.zeros(ends[-1], np.float32)
        outputs = [self.packed(params, batch, entropy=what == "entropy") for batch in batches]
        for batch, output in zip(batches, outputs, strict=True):
            real = np.arange(batch.places.shape[1]) < batch.num_targets[:, None]
            values[batch.places[real]] = hosts.fetch(getattr(output, what))[real]
        return np.split(values, ends[1:-1])[: len(trees)]
