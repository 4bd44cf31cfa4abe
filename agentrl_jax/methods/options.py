"""The flags of each building block. Their defaults together are AT²PO."""

import dataclasses
import re
from collections.abc import Iterable

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.estimators.credit import ADVANTAGE_MODES, VALUE_MODES
from agentrl_jax.estimators.rows import AGGREGATIONS
from agentrl_jax.methods.blocks import BRANCHINGS, CREDITS, LOSSES

SIGNALS = ("answer_gain", "answer_probability", "observation", "hint", "critic", "teacher")


def _block(default: str, what: str, names: Iterable[str]) -> str:
    return option(default, f"{what} One of {', '.join(names)}, or package.module:function.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowthOptions(Options):
    chains: int = option(10, "Paths sampled from the prompt.", low=1, high=4096)
    rounds: int = option(2, "Rounds of branching after the chains.", low=0, high=64)
    branches: int = option(6, "New paths per round, or as --branching says.", low=1, high=4096)
    branching: str = _block("entropy", "How turns are picked.", BRANCHINGS)
    branching_args: str | None = option(None, "A JSON object of settings for your function.")
    branch_penalty: float = option(0.05, "Taken from a turn's entropy for each sibling.", low=0)
    branch_damping: float = option(0.0, "`adaptive`: per round in a row that branched.", low=0)
    split_budget: bool = option(False, "`adaptive`: the first chain decides how many follow.")
    leaves: int | None = option(None, "Rows trained per tree. Unset: one per scored path.", low=1)
    leaves_per_chain: int | None = option(None, "The most kept from one first chain.", low=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CreditOptions(Options):
    signal: str | None = option(None, "A scoring pass. Unset: what is needed.", choices=SIGNALS)
    credit: str = _block("tree", "From rewards to advantages.", CREDITS)
    credit_args: str | None = option(None, "A JSON object of settings for your function.")
    value_mode: str = option("child_softmax", "`tree`: node values.", choices=VALUE_MODES)
    advantage_mode: str = option("node_value", "`tree`: advantages.", choices=ADVANTAGE_MODES)
    normalize_leaves: bool = option(True, "`tree`: standardise each tree's rewards.")
    divide_by_std: bool = option(True, "`grpo`, `state_group`: divide by the group's deviation.")
    gamma: float | None = option(None, "The discount per turn. Unset: the credit's.", low=0, high=1)
    lam: float | None = option(None, "GAE's λ. Unset: the credit's.", low=0, high=1)
    step_weight: float | None = option(None, "Of the turns' own term. Unset: the credit's.", low=0)
    invalid_cost: float | None = option(None, "Of an invalid turn. Unset: the credit's.", low=0)
    joint: bool = option(True, "`gain`: gains and outcomes share one z-score.")
    gate_temperature: float = option(0.05, "`information`: τ of its gate.", low=1e-6)
    band: float = option(0.2, "`belief`: the bound on its factor.", low=0, high=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    loss: str = _block("turn", "One ratio per turn, token or row.", LOSSES)
    loss_args: str | None = option(None, "A JSON object of settings for your function.")
    clip_low: float = option(0.003, "The ratio is clipped below 1 minus this.", low=0, high=1)
    clip_high: float = option(0.004, "The ratio is clipped above 1 plus this.", low=0)
    clip_beta: float = option(0.0, "How far a turn's gain scales both widths.", low=0, high=1)
    dual_clip: float = option(3.0, "`ppo`: the cap on the ratio at negative advantages.", low=1)
    keep_gradient: bool = option(False, "`ppo`: tokens above the clip range keep a gradient.")
    aggregation: str = option("seq-mean-token-mean", "Of token losses.", choices=AGGREGATIONS)
    turns_once: bool = option(False, "Train a shared turn once, and not once per row.")
    kl_weight: float = option(0.0, "Of the KL penalty to the starting model.", low=0)
    entropy_weight: float = option(0.0, "Of the entropy bonus.", low=0)
    entropy_scaling: bool = option(False, "Scale each token's advantage by its entropy.")
    critic_learning_rate: float = option(1e-5, "Of the value head.", low=0)
    value_weight: float = option(0.5, "Of the value head's squared error.", low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardOptions(Options):
    length_buffer: int = option(0, "The last tokens of a response, over which it loses 1.", low=0)
    shaping: str = option("none", "By the group.", choices=["none", "abstention", "likeness"])
    abstention_cap: float = option(0.05, "The batch's share at which the early bonus stops.", low=0)
    abstention_patience: int = option(6, "Evaluations below the best, until the late stage.", low=1)
    likeness_weight: float = option(0.5, "The most that a wrong answer earns.", low=0)
    similarity: str | None = option(None, "package.module:function of two texts. Unset: by words.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EditOptions(Options):
    refills: int | None = option(
        None, "Drop trees with equal rewards, and grow up to this many more batches.", low=0
    )
    refill_after: int = option(0, "First steps, in which nothing is dropped.", low=0)
    keep_fraction: float = option(1.0, "Of the trees, by their rewards' deviation.", low=0, high=1)
    replay: int = option(0, "Successes kept per task, to put into a group that failed.", low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleOptions(Options):
    turn_caps: str | None = option(None, "Limits in the place of --max_turns, such as 5,8,10.")
    cap_steps: int = option(100, "Steps under each of those.", low=1)
    steps_per_turn: int = option(0, "Episodes are cut after 1 + step // this many turns.", low=0)
    corridor_penalty: float = option(0.0, "For a token whose entropy is unusual.", low=0)
    corridor_low: float = option(0.0, "The usual range, as multiples of the past mean.", low=0)
    corridor_high: float = option(2.0, "Its upper end.", low=0)
    corridor_steps: int = option(100, "Steps over which that penalty fades.", low=2)
    last_turn_first: bool = option(False, "One update per turn, from the last to the first.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.turn_caps and not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", self.turn_caps):
            raise UsageError(f"--turn_caps={self.turn_caps}: write numbers, such as 5,8,10.")

    @property
    def caps(self) -> list[int]:
        return [int(cap) for cap in self.turn_caps.split(",")] if self.turn_caps else []
