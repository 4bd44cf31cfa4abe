"""Replicas without devices, on which the real host loop runs at any model's size."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh

from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.replicas import MeshReplicas, stack, unstack
from agentrl_jax.rollout import programs


class StandIns(MeshReplicas):
    """All on one host. `decode` draws random tokens, and the other programs do nothing.

    Attributes:
      counts: of the calls, of the bytes that decoding moves up and down, and of its steps.
      seconds: of CPU time, spent in the stand-ins.
    """

    def __init__(self, mesh: AbstractMesh, chip: Chip, vocab_size: int):
        super().__init__(mesh, chip)  # type: ignore[arg-type]
        self.counts = collections.Counter[str]()
        self.seconds = 0.0
        self._vocab_size = vocab_size
        self._rng = np.random.default_rng(0)

    def share(self, values: Any) -> Any:
        return values

    def local(self) -> "StandIns":
        return self

    def localize(self, weights: Any) -> Any:
        return weights

    def runner(
        self, jit: Callable, body: Callable, inputs: tuple, outputs: Any, donate: Sequence[int]
    ) -> Callable[..., Any]:
        name = getattr(body, "func", body).__name__
        stand_ins: dict[str, Callable] = {"decode": self._decode, "prefill": self._prefill}
        return stand_ins.get(name, lambda *_: [()])

    def _prefill(self, weights: Any, cache: Any, slots: programs.PrefillSlots) -> Any:
        self.counts["prefill_calls"] += 1
        self.counts["prefill_places"] += slots.tokens.size
        return cache, None

    def _decode(
        self,
        weights: Any,
        stop_table: np.ndarray,
        key: np.ndarray,
        cache: Any,
        slots: programs.DecodeSlots,
        paths: programs.Paths,
    ) -> tuple[Any, programs.Decoded]:
        began = time.thread_time()
        decoded = stack([self._draw(*of_replica) for of_replica in unstack((slots, paths))])
        self.counts["decode_calls"] += 1
        self.counts["decode_steps"] += int(decoded.count.max())
        moved = jax.tree.leaves((key, slots, paths, decoded))
        self.counts["decode_bytes"] += sum(array.nbytes for array in moved)
        self.seconds += time.thread_time() - began
        return cache, decoded

    def _draw(self, slots: programs.DecodeSlots, paths: programs.Paths) -> programs.Decoded:
        """As `programs.decode` if no token is a stop, and no two paths draw the same."""
        budget = np.where(paths.slot == programs.NO_SLOT, 0, slots.budget[paths.slot])
        is_leader = paths.slot == np.arange(len(budget))
        used = np.count_nonzero(slots.budget)
        steps = lost = 0
        while programs.goes_on(np.count_nonzero(slots.budget > steps), used, lost):
            steps += 1
            lost += int(np.count_nonzero(~is_leader & (budget > 1)))
        shape = (len(budget), programs.DECODE_STEPS)
        return programs.Decoded(
            tokens=self._rng.integers(self._vocab_size, size=shape, dtype=np.int32),
            logprobs=-self._rng.random(shape, np.float32),
            count=np.minimum(budget, np.where(is_leader, steps, 1)).astype(np.int32),
            stop_state=slots.stop_state[paths.slot],
            top_entropies=None,
        )
