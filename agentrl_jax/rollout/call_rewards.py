"""Rewards that an episode gives to its single calls."""

import collections
import statistics
from collections.abc import Mapping

from agentrl_jax.estimators.call_credit import CALL_REWARD, HAS_CALL_REWARD
from agentrl_jax.rollout.turn import Turn


class CallRewards:
    """A turn that several episodes share gets the mean of what they gave it."""

    def __init__(self) -> None:
        self._given: dict[Turn, list[float]] = collections.defaultdict(list)

    def add(self, leaf: Turn, rewards: Mapping[int, float]) -> None:
        """`rewards` are by place in the path of `leaf`, in which the first turn is 1."""
        for place, reward in rewards.items():
            turn = leaf.path()[place]
            self._given[turn].append(reward)
            turn.node.annotations[CALL_REWARD] = statistics.fmean(self._given[turn])
            turn.node.annotations[HAS_CALL_REWARD] = 1.0
