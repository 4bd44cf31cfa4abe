"""Going through the device calls of a real step, with shapes in place of arrays."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.learner.learner import Learner
from agentrl_jax.models.decoder import no_routes
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.planning.recipe import Recipe
from agentrl_jax.rollout.batch import ADVANTAGE, Batch
from agentrl_jax.rollout.engine import Engine, step_key
from agentrl_jax.rollout.options import PREFILL_SIZES
from agentrl_jax.training.examples import batch_of, chain
from agentrl_jax.tree.cutting import sequence_lengths


class Understudy(MeshReplicas):
    """Replicas whose programs do not run. Each call hands `on_call` its traced program."""

    def __init__(self, mesh: Mesh, chip: Chip, on_call: Callable[[jax.stages.Traced], None]):
        super().__init__(mesh, chip)
        self._on_call = on_call

    def share(self, values: Any) -> Any:
        shapes = jax.eval_shape(lambda: values)
        return self.abstract(shapes, sharding.specs(shapes))

    def local(self) -> "Understudy":
        # Without a pod, libtpu mistakes the first host's chips for a slice of their own, and fails.
        last_host = self.mesh.devices.flat[-1].process_index
        return Understudy(self.host_mesh(last_host), self.chip, self._on_call)

    def localize(self, weights: Any) -> Any:
        return self.local().abstract(weights, sharding.specs(weights, in_replica=True))

    def runner(
        self, jit: Callable, body: Callable, inputs: tuple, outputs: Any, donate: Sequence[int]
    ) -> Callable[..., Any]:
        program = jit(self.mesh, body, inputs, outputs, donate)

        def call(*arguments: Any) -> Any:
            traced = program.trace(*arguments)
            self._on_call(traced)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), traced.out_info)

        return call


def rehearse(recipe: Recipe, replicas: Understudy) -> None:
    """Calls each program of a training step at the shapes that need the most memory."""
    absent: Any = None  # Nothing is tokenised, and no weights are read.
    model = Model(recipe.config, absent, recipe.dtype, replicas, absent)
    objective = dataclasses.replace(recipe.method.objective, left_to_train=())
    optimizer = recipe.optimizer.build(1.0 if "values" in objective.columns else None)
    learner = Learner(model, objective, optimizer, **dataclasses.asdict(recipe.learner))
    state = learner.abstract_state()

    growth = recipe.method.growth.sized(recipe.program.depth)
    trees = recipe.growing_trees
    engine = Engine(model, recipe.program, growth, recipe.sampling, recipe.engine, trees)
    runner = engine.runner
    idle = [()] * replicas.local().count
    runner.load(state.policy)
    runner.prefill(idle, PREFILL_SIZES[-1])
    runner.copy_pages([{1: 0}] * len(idle))
    if engine.pool.states:
        runner.copy_states([{1: 0}] * len(idle))
    runner.start_decode(idle, engine.pool.slots, step_key(0, 0))

    # A shorter sequence can need more than the longest, if it keeps its activations.
    limits = learner.scorer.lengths
    lengths = sequence_lengths(limits.budget, max(limits.longest, recipe.program.context))
    kept = [length for length in lengths if length <= limits.kept]
    for length in sorted({*kept[-1:], lengths[-1]}):
        (minibatch,) = learner.pack(_one_path(recipe, length), trees=1)
        gradient, _ = learner.total_gradient(state, minibatch, on_policy=True)
    learner.score(state.policy, minibatch, "old")
    learner.apply_on_mesh(state, gradient, 0.0, {"learning_rate": 0.0})


def _one_path(recipe: Recipe, length: int) -> Batch:
    """A batch with credit, of one path of `length` tokens."""
    tree = chain([Span([0] * (length - 1), False), Span([0], True)])
    tree = dataclasses.replace(tree, routes=jax.device_get(no_routes(recipe.config, length)))
    batch = batch_of([tree], recipe.program.longest_response, recipe.sampling.temperature)
    batch = dataclasses.replace(batch, truncation=recipe.sampling.truncation)
    ones = [np.ones(len(tree.parent), np.float32)]
    batch = batch.with_column("per_turn", ADVANTAGE, ones).with_column("per_row", ADVANTAGE, ones)
    return batch.with_column("per_turn", "value_target", ones)
