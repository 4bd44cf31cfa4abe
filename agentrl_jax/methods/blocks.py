"""The functions that --branching, --credit and --loss name."""

from collections.abc import Callable

from agentrl_jax import estimators
from agentrl_jax.estimators import expansion, signal_credit, turn_credit

BRANCHINGS: dict[str, Callable] = {
    "entropy": estimators.entropy_branching,
    "random": estimators.random_branching,
    "subtree": expansion.subtree_branching,
    "adaptive": expansion.adaptive_branching,
    "every_turn": expansion.every_turn_branching,
    "failures": expansion.failure_branching,
}
# Each with the signals that it can read. The first is the default.
CREDITS: dict[str, tuple[Callable, tuple[str, ...]]] = {
    "tree": (estimators.tree_credit, ()),
    "grpo": (estimators.grpo_credit, ()),
    "subtree": (turn_credit.subtree_credit, ()),
    "batch": (turn_credit.batch_credit, ()),
    "state_group": (turn_credit.state_group_credit, ()),
    "state_value": (turn_credit.state_value_credit, ()),
    "return": (turn_credit.return_credit, ()),
    "turn_score": (turn_credit.turn_score_credit, ()),
    "sibling": (turn_credit.sibling_credit, ()),
    "attempt": (turn_credit.attempt_credit, ()),
    "gain": (signal_credit.gain_credit, ("answer_probability", "answer_gain")),
    "turn_group": (signal_credit.turn_group_credit, ("answer_gain", "answer_probability")),
    "information": (signal_credit.information_credit, ("observation",)),
    "belief": (signal_credit.belief_credit, ("hint",)),
    "critic": (signal_credit.critic_credit, ("critic",)),
    "none": (turn_credit.no_credit, ("teacher",)),
}
LOSSES = {
    "turn": estimators.turn_loss,
    "ppo": estimators.ppo_loss,
    "sequence": estimators.sequence_loss,
}
