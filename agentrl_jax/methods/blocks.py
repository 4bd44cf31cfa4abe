"""The functions that the settings `branching`, `credit` and `loss` can name."""

from collections.abc import Callable
from typing import NamedTuple

from agentrl_jax import estimators
from agentrl_jax.estimators import (
    call_credit,
    expansion,
    outcome_credit,
    pooling,
    signal_credit,
    turn_credit,
    weighted_losses,
)


class Block(NamedTuple):
    """A function, and the settings that it is given.

    Attributes:
      function: one of the estimators.
      settings: by parameter of the function, the setting that it gets.
      signals: the scoring passes that a credit can read. The first is its default.
      needs_scores: whether a credit needs the environment to score each turn.
      reads_call_rewards: whether a credit has its own rule for the rewards of single calls.
    """

    function: Callable
    settings: dict[str, str] = {}  # noqa: RUF012
    signals: tuple[str, ...] = ()
    needs_scores: bool = False
    reads_call_rewards: bool = False


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


GAINS = ("answer_gain", "answer_probability")
_SIZES = ("chains", "branches", "path_budget")  # They shape the tree, whatever picks its branches.

BRANCHINGS = {
    "entropy": Block(estimators.entropy_branching, {"penalty": "branch_penalty"}),
    "random": Block(estimators.random_branching),
    "subtree": Block(expansion.subtree_branching, _same("chains")),
    "adaptive": Block(
        expansion.adaptive_branching,
        {"budget": "path_budget", "damping": "branch_damping", "split_budget": "split_budget"},
    ),
    "every_turn": Block(expansion.every_turn_branching, {"each": "branches"}),
    "failures": Block(expansion.failure_branching, {"each": "branches"}),
    "doubt": Block(pooling.doubt_branching),
}
CREDITS = {
    "tree": Block(
        estimators.tree_credit, _same("value_mode", "advantage_mode", "normalize_leaves")
    ),
    "grpo": Block(estimators.grpo_credit, _same("divide_by_std")),
    "subtree": Block(turn_credit.subtree_credit),
    "batch": Block(turn_credit.batch_credit),
    "state_group": Block(
        turn_credit.state_group_credit,
        _same("gamma", "step_weight", "divide_by_std", "invalid_cost"),
    ),
    "state_value": Block(turn_credit.state_value_credit, _same("gamma", "lam")),
    "return": Block(turn_credit.return_credit, _same("gamma", "invalid_cost")),
    "turn_score": Block(turn_credit.turn_score_credit, _same("step_weight"), needs_scores=True),
    "sibling": Block(turn_credit.sibling_credit, needs_scores=True),
    "attempt": Block(turn_credit.attempt_credit),
    "gain": Block(
        signal_credit.gain_credit, _same("gamma", "joint"), ("answer_probability", "answer_gain")
    ),
    "turn_group": Block(signal_credit.turn_group_credit, _same("gamma", "step_weight"), GAINS),
    "information": Block(
        signal_credit.information_credit,
        {"step_weight": "step_weight", "temperature": "gate_temperature"},
        ("observation",),
    ),
    "belief": Block(signal_credit.belief_credit, _same("gamma", "step_weight", "band"), ("hint",)),
    "critic": Block(signal_credit.critic_credit, _same("gamma", "lam"), ("critic",)),
    "leave_one_out": Block(outcome_credit.leave_one_out_credit),
    "over_mean": Block(outcome_credit.over_mean_credit),
    "chunk": Block(outcome_credit.chunk_credit, _same("gamma", "step_weight")),
    "imitation": Block(outcome_credit.imitation_credit),
    "role": Block(call_credit.role_credit, reads_call_rewards=True),
    "call": Block(call_credit.call_critic_credit, signals=("critic",), reads_call_rewards=True),
    "rival": Block(pooling.rival_credit),
    "none": Block(turn_credit.no_credit, signals=("teacher",)),
}
LOSSES = {
    "turn": Block(estimators.turn_loss, _same("clip_low", "clip_high")),
    "ppo": Block(estimators.ppo_loss, _same("clip_low", "clip_high", "dual_clip", "keep_gradient")),
    "sequence": Block(estimators.sequence_loss, _same("clip_low", "clip_high")),
    "plain": Block(weighted_losses.plain_loss),
    "cispo": Block(weighted_losses.cispo_loss, _same("clip_high")),
    "chunk": Block(weighted_losses.chunk_loss),
    "future": Block(weighted_losses.future_loss, _same("clip_low", "clip_high", "dual_clip")),
}


class Kind(NamedTuple):
    """One of the settings that name a function, and how that function is called.

    Attributes:
      blocks: ours, by name.
      inputs: its positional arguments.
      keywords: those that it always gets.
    """

    blocks: dict[str, Block]
    inputs: tuple[str, ...]
    keywords: tuple[str, ...] = ()

    @property
    def settings(self) -> dict[str, str]:
        """By parameter of a user's function, its setting. It is named as that, or as in ours."""
        settings: dict[str, str] = {}
        for block in self.blocks.values():
            for parameter, setting in block.settings.items():
                if setting not in _SIZES:
                    settings |= {parameter: setting, setting: setting}
        return settings


KINDS = {
    "branching": Kind(BRANCHINGS, ("turns", "key"), ("count",)),
    "credit": Kind(CREDITS, ("turns",)),
    "loss": Kind(LOSSES, ("logprobs", "old", "advantages", "ids", "weights")),
}
