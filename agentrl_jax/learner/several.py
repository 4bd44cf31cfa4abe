"""A learner for roles that train more than one policy."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.state import TrainState


class LearnerOfSeveral(Learner):
    """Its state has `others`, which start as copies of the main policy.

    All have the same shapes, so `update` serves each of them, as `TrainState.of` gives it.

    Args:
      *arguments, **options: those of `Learner`.
      others: the names of the policies beside the main one.
    """

    def __init__(self, *arguments: Any, others: Sequence[str], **options: Any):
        super().__init__(*arguments, **options)
        self._others = tuple(others)

    def init(self, seed: int = 0) -> TrainState:
        main = super().init(seed)
        own = main._replace(reference=None)
        return main._replace(others={name: jax.tree.map(jnp.copy, own) for name in self._others})

    def abstract_state(self) -> TrainState:
        main = super().abstract_state()
        return main._replace(others=dict.fromkeys(self._others, main._replace(reference=None)))
