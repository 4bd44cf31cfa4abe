"""A step's rollouts, and the named columns that credit and scoring add to them."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.tree.tree import Tree

Columns = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Rollout:
    """One task's tree, with what is known about it.

    Attributes:
      task: what the paths were asked.
      tree: the turns and their tokens.
      episodes: by leaf, the path as a reward function sees it.
      scores: by leaf, the environment's score. A leaf whose scorer failed has none.
      per_token: columns of [T] values, in the order of the tree's tokens.
      per_turn: columns of [N] values, by node.
      per_row: columns of [N] values, of which only those at the leaves are read.
      decode: turns token ids into text.
    """

    task: Task
    tree: Tree
    episodes: Mapping[int, Episode]
    scores: Mapping[int, Score]
    per_token: Columns = dataclasses.field(default_factory=dict)
    per_turn: Columns = dataclasses.field(default_factory=dict)
    per_row: Columns = dataclasses.field(default_factory=dict)
    decode: Callable[[Sequence[int]], str] | None = None


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Batch:
    """The rollouts of one step. `batch[i]` is that of the i-th task.

    Attributes:
      rollouts: one per task.
      metrics: numbers by name, about the rollouts and what has been done to them.
      counts: the totals of events and tokens behind the metrics.
      temperature: at which the tokens were sampled. The learner scores them at the same.
      response_limit: the most tokens that a response could have had.
      capacity: how many trees were asked for. Credit pads to it, so that it compiles once.
      stages: the names of the stages that it has passed.
    """

    rollouts: tuple[Rollout, ...]
    metrics: dict[str, Any]
    counts: collections.Counter[str]
    temperature: float
    response_limit: int
    capacity: int = 0
    stages: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rollouts)

    def __iter__(self) -> Iterator[Rollout]:
        return iter(self.rollouts)

    def __getitem__(self, index: int) -> Rollout:
        return self.rollouts[index]

    @property
    def trees(self) -> list[Tree]:
        return [rollout.tree for rollout in self.rollouts]
