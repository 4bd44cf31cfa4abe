"""Credit that follows from an episode's outcome alone. Each function takes one tree."""

import jax.numpy as jnp

from agentrl_jax.estimators.credit import Credit
from agentrl_jax.estimators.normalization import zscore
from agentrl_jax.estimators.propagation import discounted_sum
from agentrl_jax.estimators.turn_credit import credit_of
from agentrl_jax.tree.turns import Turns, checked, is_leaf


def leave_one_out_credit(turns: Turns) -> Credit:
    """A = reward − the mean reward of the tree's other episodes (RLOO). A lone episode gets 0."""
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    count = leaf.sum()
    centred = zscore(turns.reward, leaf, deviation=None)
    return credit_of(turns, row=centred * count / jnp.maximum(count - 1, 1))


def over_mean_credit(turns: Turns) -> Credit:
    """A = (reward − mean) / (mean + 1e-6), so rare successes count most (MaxRL).

    It is meant for rewards of 0 and 1. We count a negative reward as 0.
    """
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    reward = jnp.where(leaf, jnp.maximum(turns.reward, 0), 0)
    mean = reward.sum() / jnp.maximum(leaf.sum(), 1)
    return credit_of(turns, row=zscore(reward, leaf, deviation=None) / (mean + 1e-6))


def chunk_credit(turns: Turns, *, gamma: float = 0.95, step_weight: float = 0.1) -> Credit:
    """Discounts the outcome by turns, and imitates given turns (after IPA, arXiv 2512.24873).

        A = gamma^(turns that follow) · (reward − the tree's mean reward)

    The mean, which decides what is a negative episode, and both defaults are our choices.

    Args:
      turns: one tree.
      gamma: the discount per turn.
      step_weight: the A of a turn that has the annotation "given".
    """
    turns = checked(turns)
    outcome = zscore(turns.reward, is_leaf(turns.parent), deviation=None)
    is_given = turns.annotations.get("given", jnp.zeros_like(outcome)) > 0
    advantage = jnp.where(is_given, step_weight, discounted_sum(turns, outcome, gamma))
    return credit_of(turns, turn=advantage)


def imitation_credit(turns: Turns) -> Credit:
    """A = 1 for every turn, with which the loss `plain` is the cross-entropy."""
    return credit_of(checked(turns), turn=1.0)
