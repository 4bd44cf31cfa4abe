"""The settings of each building block. Their defaults together are AT²PO."""

import dataclasses
import re
from collections.abc import Iterable

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.estimators.credit import ADVANTAGE_MODES, VALUE_MODES
from agentrl_jax.estimators.rows import AGGREGATIONS
from agentrl_jax.methods.blocks import BRANCHINGS, CREDITS, GAINS, LOSSES
from agentrl_jax.methods.named_stages import STAGES

SIGNALS = (*GAINS, "observation", "hint", "critic", "teacher")


def _block(default: str, what: str, names: Iterable[str]) -> str:
    choices = f"One of {', '.join(names)}, or package.module:function."
    return option(default, f"{what} {choices}", objects=True)


def _arguments(block: str) -> str | None:
    return option(None, f"A JSON object of arguments for your own {block}.", objects=True)


def _of_the_credit(what: str, high: float | None = None) -> float | None:
    return option(None, f"{what} If unset, the credit has its own.", low=0, high=high)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrowthOptions(Options):
    chains: int = option(10, "Paths that are sampled from the prompt.", low=1, high=4096)
    rounds: int = option(2, "Rounds of branching after the chains.", low=0, high=64)
    branches: int = option(6, "New paths per round, or as `branching` counts.", low=1, high=4096)
    branching: str = _block("entropy", "How turns are picked for a branch.", BRANCHINGS)
    branching_args: str | None = _arguments("branching function")
    branch_penalty: float = option(
        0.05, "Entropy branching takes this from a turn's entropy for each sibling.", low=0
    )
    branch_damping: float = option(
        0.0, "Adaptive branching grows this much less likely per round that branched.", low=0
    )
    split_budget: bool = option(
        False, "In adaptive branching, the first chain decides how many more chains follow."
    )
    leaves: int | None = option(
        None, "Rows to train per tree. If unset, there is one per scored path.", low=1
    )
    leaves_per_chain: int | None = option(
        None, "The most rows to keep of those that grew from one first chain.", low=1
    )

    @property
    def path_budget(self) -> int:
        """The paths of a tree under adaptive branching."""
        return self.chains + self.branches


@dataclasses.dataclass(frozen=True, kw_only=True)
class CreditOptions(Options):
    credit: str = _block("tree", "How rewards become advantages.", CREDITS)
    credit_args: str | None = _arguments("credit function")
    signal: str | None = option(
        None, "A scoring pass before credit. If unset, it follows the credit.", choices=SIGNALS
    )
    teacher: str | None = option(
        None, "A frozen model to distil. It must have the policy's tokenizer.", objects=True
    )
    value_mode: str = option(
        "child_softmax", "How tree credit averages a node's children.", choices=VALUE_MODES
    )
    advantage_mode: str = option(
        "node_value", "How tree credit turns values into advantages.", choices=ADVANTAGE_MODES
    )
    normalize_leaves: bool = option(True, "Tree credit standardises each tree's rewards.")
    divide_by_std: bool = option(
        True, "The credits grpo and state_group divide by the group's deviation."
    )
    gamma: float | None = _of_the_credit("The discount per turn.", high=1)
    lam: float | None = _of_the_credit("The λ of generalised advantage estimation.", high=1)
    step_weight: float | None = _of_the_credit("The weight of the turns' own term.")
    invalid_cost: float | None = _of_the_credit("The cost of an invalid turn.")
    joint: bool = option(True, "In gain credit, gains and outcomes share one z-score.")
    gate_temperature: float = option(0.05, "The τ of information credit's gate.", low=1e-6)
    band: float = option(0.2, "The bound on belief credit's factor.", low=0, high=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossOptions(Options):
    loss: str = _block("turn", "The policy loss.", LOSSES)
    loss_args: str | None = _arguments("loss")
    clip_low: float = option(0.003, "The ratio is clipped below 1 minus this.", low=0, high=1)
    clip_high: float = option(0.004, "The ratio is clipped above 1 plus this.", low=0)
    clip_beta: float = option(
        0.0, "How far a turn's gain scales both widths of the clip range.", low=0, high=1
    )
    dual_clip: float = option(3.0, "The ppo loss's cap on the ratio at negative advantages.", low=1)
    keep_gradient: bool = option(False, "In the ppo loss, tokens above the range keep a gradient.")
    correction: str | None = option(
        None,
        "How tokens are weighed for the gap between the sampler and the learner. If unset, it is "
        "truncate with a `max_staleness`, and otherwise none.",
        choices=["none", "truncate", "mask"],
    )
    correction_low: float = option(0.5, "A mask drops the tokens of less weight.", low=0, high=1)
    correction_high: float | None = option(
        None, "The largest weight. If unset, it is 2 for truncate and 5 for mask.", low=1
    )
    aggregation: str = option(
        "seq-mean-token-mean", "How the losses of tokens are averaged.", choices=AGGREGATIONS
    )
    turns_once: bool = option(False, "Train a shared turn once, and not once per row.")
    kl_weight: float = option(0.0, "The weight of the KL penalty to the starting model.", low=0)
    entropy_weight: float = option(0.0, "The weight of the entropy bonus.", low=0)
    entropy_scaling: bool = option(False, "Scale each token's advantage by its entropy.")
    critic_learning_rate: float = option(1e-5, "The value head's constant learning rate.", low=0)
    value_weight: float = option(0.5, "The weight of the value head's squared error.", low=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardOptions(Options):
    length_buffer: int = option(
        0, "Over this many last tokens of its limit, a response loses a reward of 1.", low=0
    )
    shaping: str = option(
        "none", "Rewards that depend on a whole tree.", choices=["none", "abstention", "likeness"]
    )
    abstention_cap: float = option(
        0.05, "The share of a batch that abstains at which the early bonus stops.", low=0
    )
    abstention_patience: int = option(
        6, "After this many evaluations below the best, abstaining is paid more freely.", low=1
    )
    likeness_weight: float = option(0.5, "The most that likeness pays a wrong answer.", low=0)
    similarity: str | None = option(
        None,
        "A package.module:function that compares two texts for likeness. If unset, words are "
        "counted.",
        objects=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class EditOptions(Options):
    refills: int | None = option(
        None, "Drop trees with equal rewards, and grow up to this many more batches.", low=0
    )
    refill_after: int = option(0, "In this many first steps, no tree is dropped.", low=0)
    keep_fraction: float = option(
        1.0, "Keep this share of the trees: those whose rewards vary most.", low=0, high=1
    )
    replay: int = option(0, "Successes to keep per task, to put into a tree that failed.", low=0)
    stage: str = option(
        "none",
        f"One more stage. One of none, {', '.join(STAGES)}, or package.module:Class.",
        objects=True,
    )
    stage_args: str | None = option(None, "A JSON object of that stage's arguments.", objects=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleOptions(Options):
    turn_caps: str | None = option(None, "Rising limits in place of `max_turns`, such as 5,8,10.")
    cap_steps: int = option(100, "The steps under each limit of `turn_caps`.", low=1)
    steps_per_turn: int = option(0, "Episodes are cut after 1 + step // this many turns.", low=0)
    corridor_penalty: float = option(0.0, "The cost of a token whose entropy is unusual.", low=0)
    corridor_low: float = option(
        0.0, "The lower end of the usual entropy, as a multiple of its past mean.", low=0
    )
    corridor_high: float = option(
        2.0, "The upper end of the usual entropy, as a multiple of its past mean.", low=0
    )
    corridor_steps: int = option(100, "Steps over which the corridor's penalty fades.", low=2)
    last_turn_first: bool = option(False, "Update once per turn, from the last to the first.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.turn_caps and not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", self.turn_caps):
            raise UsageError(f"`turn_caps={self.turn_caps}`: write numbers, such as 5,8,10.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodOptions(
    ScheduleOptions, EditOptions, RewardOptions, LossOptions, CreditOptions, GrowthOptions
):
    """All blocks' settings. They are taken as they are: `presets` says what a name stands for."""

    @property
    def scoring_pass(self) -> str | None:
        """The `signal`, or else the one that the credit or the clip range needs."""
        if self.signal:
            return self.signal
        if self.credit in CREDITS and CREDITS[self.credit].signals:
            return CREDITS[self.credit].signals[0]
        return GAINS[0] if self.clip_beta else None


METHOD_GROUPS = (
    GrowthOptions,
    CreditOptions,
    LossOptions,
    RewardOptions,
    EditOptions,
    ScheduleOptions,
)
