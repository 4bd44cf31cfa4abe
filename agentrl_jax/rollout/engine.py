"""The engine, which grows trees on one host's devices."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from agentrl_jax.agents.program import Mode, Program
from agentrl_jax.data.tasks import Task
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.rollout.capacity import pool_size, weight_bytes
from agentrl_jax.rollout.forest import Forest, Grown, Harvest
from agentrl_jax.rollout.growing import Recipe
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.options import EngineOptions, decode_sizes
from agentrl_jax.rollout.picking import Picker
from agentrl_jax.rollout.policies import Weights, as_policies
from agentrl_jax.rollout.runner import Runner
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.rollout.scheduler import Machinery, Scheduler
from agentrl_jax.rollout.starts import Start
from agentrl_jax.rollout.stopping import StopAutomaton


class _Submission(NamedTuple):
    """Tasks by their number in the step, the raw key of their random numbers, and their recipe."""

    tasks: Mapping[int, Task]
    key: np.ndarray
    recipe: Recipe
    starts: Sequence[Sequence[Start]]


class Engine:
    """Grows one tree per task: `load` weights, `submit` tasks, `collect` their trees, `unload`.

    Only `load` involves other hosts.

    Args:
      model: its shape and devices.
      program: plays each path.
      growth: sized for the program.
      sampling: how tokens are drawn, by every role.
      options: the engine's settings.
      most_trees: in a submission, over all hosts. The KV pool is no larger than they need.
      reserved_bytes: of each device, taken by other models.
      frozen: by role, weights on the devices with which it samples in place of the policy's.
    """

    def __init__(
        self,
        model: Model,
        program: Program,
        growth: Growth,
        sampling: Sampling,
        options: EngineOptions,
        most_trees: int,
        *,
        reserved_bytes: int = 0,
        frozen: Mapping[str, Params] | None = None,
    ):
        config, dtype, replicas = model.config, model.dtype, model.replicas
        config.check_mesh(replicas.shape)
        self.program = program
        self.growth = growth
        self.options = options
        self._frozen = dict(frozen or {})
        self._stops = StopAutomaton(program, config.vocab_size)
        self._version: int | None = None
        self._submissions = collections.deque[_Submission]()

        if self._frozen or program.policies:
            copy = weight_bytes(config, dtype, replicas)
            reserved_bytes += len(self._frozen) * (copy.whole + copy.sampled)
            reserved_bytes += len(program.other_policies) * copy.of_a_policy
        self.pool = pool_size(
            config, dtype, replicas, program, growth, options, most_trees, reserved_bytes
        )
        self.runner = Runner(
            config,
            dtype,
            replicas,
            sampling,
            self._stops.table,
            self.pool,
            head_entropy=growth.head_entropy,
        )
        self._machinery = Machinery(
            runner=self.runner,
            picker=Picker(growth),
            pool=self.pool,
            local_replicas=replicas.local().count,
            stops=self._stops,
            weights=(None, *program.other_policies, *self._frozen),
            decode_sizes=decode_sizes(self.pool.slots, replicas.chip.platform),
            deterministic=options.deterministic,
        )

    def load(self, weights: Weights, version: int = 0) -> None:
        """Makes a copy of the policy's weights for sampling, and allocates the KV pool.

        All hosts must call it.

        Args:
          weights: on the devices.
          version: recorded in each turn that they sample.
        """
        policies = as_policies(weights)
        self.runner.load(policies.main, {**policies.others, **self._frozen})
        self._version = version

    def submit(
        self,
        tasks: Mapping[int, Task],
        key: np.ndarray,
        mode: Mode,
        cut_after: int | None = None,
        starts: Sequence[Sequence[Start]] = (),
    ) -> None:
        """Queues tasks for the loaded weights.

        Args:
          tasks: by number. A tree's random numbers depend only on `key` and that number.
          key: a raw JAX key.
          mode: in which the program plays them.
          cut_after: if set, a path is cut after so many turns.
          starts: if given, by a task's number, how each path of its tree begins.
        """
        assert self._version is not None, "Load weights first."
        recipe = self.recipe(mode, self._version, cut_after)
        self._submissions.append(_Submission(tasks, key, recipe, starts))

    @jax.profiler.annotate_function
    def collect(self, on_tree: Callable[[], None] = lambda: None) -> Grown:
        """Grows the trees of the oldest submission, and calls `on_tree` as each is finished.

        The rollout of a task that the program left out has no episodes.
        """
        tasks, key, recipe, starts = self._submissions.popleft()
        assert recipe.version == self._version, "Collect before loading other weights."
        with Forest(self.options) as forest:
            for number, task in tasks.items():
                own = dataclasses.replace(recipe, starts=starts[number]) if starts else recipe
                forest.plant(number, task, own)
            return self.grow(forest, Harvest(frozenset(tasks)), key, on_tree)

    def grow(
        self,
        forest: Forest,
        harvest: Harvest,
        key: np.ndarray,
        on_tree: Callable[[], None] = lambda: None,
    ) -> Grown:
        """As `collect`, for a caller's own forest. The trees that are not harvested stay in it."""
        assert self._version is not None, "Load weights first."
        for tree in forest.trees.values():
            tree.hand_over(self._version)
        return Scheduler(self._machinery, forest, harvest, key, on_tree).run()

    def recipe(self, mode: Mode, version: int, cut_after: int | None) -> Recipe:
        """For trees that are planted under the weights of `version`."""
        return Recipe(
            program=self.program,
            mode=mode,
            growth=self.growth,
            stops=self._stops,
            frozen_roles=tuple(self._frozen),
            version=version,
            cut_after=cut_after,
        )

    def unload(self) -> None:
        """Frees the devices' memory, and forgets what was submitted and not collected."""
        self.runner.unload()
        self._version = None
        self._submissions.clear()


def step_key(seed: int, step: int) -> np.ndarray:
    """The raw JAX key for one step's rollouts."""
    return np.random.SeedSequence([seed, step]).generate_state(2)
