"""Going through the device calls of a real step, with shapes in place of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.learner.updater import Example
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.engine import PREFILL_SIZES, step_key
from agentrl_jax.training.reinforce import Reinforce, Settings
from agentrl_jax.training.supervise import chain
from agentrl_jax.tree.packing import sequence_lengths

_STOP_STATES = len("</search>")


class Understudy(MeshReplicas):
    """Replicas whose programs do not run. Each call hands `on_call` its traced program."""

    def __init__(self, mesh: Mesh, chip: Chip, on_call: Callable[[jax.stages.Traced], None]):
        super().__init__(mesh, chip)
        self._on_call = on_call

    def share(self, values: Any) -> Any:
        return self.abstract(jax.eval_shape(lambda: values))

    def local(self) -> "Understudy":
        # Without a pod, libtpu mistakes the first host's chips for a slice of their own, and fails.
        last_host = self.mesh.devices.flat[-1].process_index
        return Understudy(self.host_mesh(last_host), self.chip, self._on_call)

    def localize(self, weights: Any) -> Any:
        return self.local().abstract(weights, without=sharding.FSDP)

    def compile(
        self, body: Callable[..., Any], inputs: tuple, outputs: Any, donate: Sequence[int] = ()
    ) -> Callable[..., Any]:
        program = self.jit(body, inputs, outputs, donate)

        def call(*arguments: Any) -> Any:
            self._on_call(traced := program.trace(*arguments))
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info)

        return call


class SizesOnly(Rules):
    """The limits of an episode, without a tokenizer or an environment."""

    def __init__(self, limits: Limits, model_context: int):
        self.set_limits(limits, model_context)

    def stop_table(self, vocab_size: int) -> np.ndarray:
        return np.zeros((_STOP_STATES, vocab_size), np.int32)


def rehearse(trainer: Reinforce, replicas: Understudy, rules: Rules, settings: Settings) -> None:
    """Calls each of the trainer's programs at the shapes that need the most memory."""
    updater, sampler = trainer.updater, trainer.engine.sampler
    state, idle = replicas.abstract(updater.state_shapes()), [()] * replicas.local().count
    sampler.load(state.policy)
    sampler.start_prefill(idle, PREFILL_SIZES[-1])
    sampler.start_decode(idle, settings.engine.decode_slots, step_key(0, 0))

    # A shorter sequence can need more than the longest, if it keeps its activations.
    budget, longest, most_kept = updater.lengths
    lengths = sequence_lengths(budget, max(longest, rules.context))
    kept = [length for length in lengths if length <= most_kept]
    for length in sorted({*kept[-1:], lengths[-1]}):
        path = chain([Span([0] * (length - 1), False), Span([0], True)])
        batch = updater.prepare([Example(path)])
        totals = updater.totals(state, batch)
    updater.score(state.policy, batch)
    updater.apply(state.params, state.optimizer, totals, np.float32(0))
