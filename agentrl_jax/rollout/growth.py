"""The shape in which a method grows its trees."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax

from agentrl_jax import estimators
from agentrl_jax.rollout.revising import Revising


@dataclasses.dataclass(frozen=True)
class Growth:
    """How a tree grows: `chains` paths from the root, then `rounds` times up to `branches` more.

    Attributes:
      branching: `branching(turns, key, count=branches)` picks the nodes that get a sibling. If it
        has a parameter `round`, that gets the round's number, from 1.
      budget: if set, the most paths.
      single_turns: a branch stops after its first turn.
      retries: a pick is a leaf, which gets the environment's feedback and then a child.
      head_entropy: whether `Turns.head_entropy` is measured.
      branches_per_turn, rounds_per_turn: are added for each turn that a path may have.
      defaults: the method's own `max_turns`, `temperature` and `rebuild_context`, if it has any.
        A sampler uses them unless it is given others.
      revising: the rules by which sampled tokens are taken back, if any. They need `head_entropy`.
    """

    chains: int = 1
    rounds: int = 0
    branches: int = 0
    branching: Callable[..., jax.Array] = estimators.entropy_branching
    budget: int | None = None
    single_turns: bool = False
    retries: bool = False
    head_entropy: bool = False
    branches_per_turn: int = 0
    rounds_per_turn: int = 0
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    revising: Revising | None = None

    @property
    def paths(self) -> int:
        """The most paths in a tree, once it is `sized`."""
        return self.budget or self.chains + self.rounds * self.branches

    def sized(self, depth: int) -> "Growth":
        """The growth for paths of up to `depth` turns. Sizing it again changes nothing."""
        return dataclasses.replace(
            self,
            branches=self.branches + depth * self.branches_per_turn,
            rounds=self.rounds + depth * self.rounds_per_turn,
            branches_per_turn=0,
            rounds_per_turn=0,
        )
