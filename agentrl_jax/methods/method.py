"""A method is a value: the shape of its trees, and its branching, credit and loss functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from agentrl_jax import estimators
from agentrl_jax.estimators.credit import ADVANTAGE_MODES, VALUE_MODES
from agentrl_jax.estimators.rows import AGGREGATIONS
from agentrl_jax.options import Options, option

# Each preset lists where it departs from the defaults of `MethodOptions`, which are AT²PO's.
PRESETS: dict[str, dict[str, Any]] = {
    "at2po": {},
    "grpo": {
        "chains": 16,
        "rounds": 0,
        "credit": "grpo",
        "loss": "ppo",
        "clip_low": 0.2,
        "clip_high": 0.2,
        "aggregation": "token-mean",
        "kl_weight": 0.001,
    },
}


@dataclasses.dataclass(frozen=True)
class Growth:
    """How a tree grows: `chains` paths from the root, then `rounds` times `branches` more.

    `branching(turns, key, count=branches)` picks the nodes that get a sibling.
    """

    chains: int = 1
    rounds: int = 0
    branches: int = 0
    branching: Callable[..., jax.Array] = estimators.entropy_branching

    @property
    def paths(self) -> int:
        return self.chains + self.rounds * self.branches


@dataclasses.dataclass(frozen=True)
class Objective:
    """What an update minimises: a loss over rows, plus `kl_weight` times the KL penalty.

    `needs_advantage` promises that a row without any adds nothing to `loss` or its gradient.
    """

    loss: Callable[..., estimators.LossOutput]
    aggregation: str
    kl_weight: float = 0.0
    needs_advantage: bool = False


@dataclasses.dataclass(frozen=True)
class Method:
    """`leaves` is the number of rows that each tree is brought to before `credit` sees it."""

    growth: Growth
    leaves: int
    credit: Callable[[estimators.Turns], estimators.Credit]
    objective: Objective


@dataclasses.dataclass(frozen=True)
class MethodOptions(Options):
    method: str = option("at2po", "The preset for the other method flags.", choices=list(PRESETS))
    chains: int = option(10, "Paths sampled from the prompt.", low=1, high=4096)
    rounds: int = option(2, "Rounds of branching after the chains.", low=0, high=64)
    branches: int = option(6, "New paths per round.", low=1, high=4096)
    leaves: int | None = option(None, "Rows trained per tree. Unset: one per path.", low=1)
    branching: str = option("entropy", "How turns are picked.", choices=["entropy", "random"])
    branch_penalty: float = option(0.05, "Taken from a turn's entropy for each sibling.", low=0)
    credit: str = option("tree", "From rewards to advantages.", choices=["tree", "grpo"])
    value_mode: str = option("child_softmax", "Tree credit's node values.", choices=VALUE_MODES)
    advantage_mode: str = option("node_value", "Tree credit's advantage.", choices=ADVANTAGE_MODES)
    normalize_leaves: bool = option(True, "Tree credit standardises each tree's rewards.")
    divide_by_std: bool = option(True, "GRPO credit divides by the group's deviation.")
    loss: str = option("turn", "One ratio per turn, or PPO's per token.", choices=["turn", "ppo"])
    clip_low: float = option(0.003, "The ratio is clipped below 1 minus this.", low=0, high=1)
    clip_high: float = option(0.004, "The ratio is clipped above 1 plus this.", low=0)
    dual_clip: float = option(3.0, "PPO's cap on the ratio at negative advantages.", low=1)
    aggregation: str = option("seq-mean-token-mean", "Of token losses.", choices=AGGREGATIONS)
    kl_weight: float = option(0.0, "Of the KL penalty to the starting model.", low=0)

    def build(self) -> Method:
        bind = functools.partial
        branchings: dict[str, Callable] = {
            "entropy": bind(estimators.entropy_branching, penalty=self.branch_penalty),
            "random": estimators.random_branching,
        }
        credits = {
            "tree": bind(
                estimators.tree_credit,
                value_mode=self.value_mode,
                advantage_mode=self.advantage_mode,
                normalize_leaves=self.normalize_leaves,
            ),
            "grpo": bind(estimators.grpo_credit, divide_by_std=self.divide_by_std),
        }
        losses: dict[str, Callable] = {
            "turn": estimators.turn_loss,
            "ppo": bind(estimators.ppo_loss, dual_clip=self.dual_clip),
        }
        loss = bind(losses[self.loss], clip_low=self.clip_low, clip_high=self.clip_high)
        growth = Growth(self.chains, self.rounds, self.branches, branchings[self.branching])
        objective = Objective(loss, self.aggregation, self.kl_weight, needs_advantage=True)
        return Method(growth, self.leaves or growth.paths, credits[self.credit], objective)
