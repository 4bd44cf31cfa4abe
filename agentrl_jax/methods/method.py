"""A method is a value: the shape of its trees, its credit and loss, and what it asks of a step."""

import dataclasses
from collections.abc import Callable

from agentrl_jax import estimators
from agentrl_jax.methods.options import EditOptions, RewardOptions, ScheduleOptions
from agentrl_jax.rollout.growth import Growth

TREES = "trees"  # The mapped axis along which a credit function may gather the whole batch.


@dataclasses.dataclass(frozen=True)
class Objective:
    """What an update minimises: `loss` over rows, a KL penalty, an entropy bonus, a critic's error.

    Attributes:
      needs_advantage: a row without any adds nothing to `loss` or its gradient.
      scales_clip: `loss` takes a `clip_scale`.
      entropy_scaling: advantages grow with the token's entropy.
      turns_once: a turn is trained in one of its rows, and not in all.
      critic_learning_rate: if set, there is a value head.
    """

    loss: Callable[..., estimators.LossOutput]
    aggregation: str
    kl_weight: float = 0.0
    needs_advantage: bool = False
    scales_clip: bool = False
    entropy_weight: float = 0.0
    entropy_scaling: bool = False
    turns_once: bool = False
    critic_learning_rate: float | None = None
    value_weight: float = 0.0


@dataclasses.dataclass(frozen=True)
class Method:
    """Everything in which two methods may differ.

    Attributes:
      leaves: the most rows of a tree. With `exact_leaves`, each tree is brought to that number.
      leaves_per_chain: if set, the most that are kept of those that grew from one chain.
      credit: it is mapped over the batch along the axis `TREES`.
      signal: the scoring pass that fills `Turns.signal`, if any.
      needs_scores: the environment must score each turn.
    """

    growth: Growth
    leaves: int
    credit: Callable[[estimators.Turns], estimators.Credit]
    objective: Objective
    exact_leaves: bool = False
    leaves_per_chain: int | None = None
    signal: str | None = None
    needs_scores: bool = False
    rewards: RewardOptions = dataclasses.field(default_factory=RewardOptions)
    edits: EditOptions = dataclasses.field(default_factory=EditOptions)
    schedule: ScheduleOptions = dataclasses.field(default_factory=ScheduleOptions)
