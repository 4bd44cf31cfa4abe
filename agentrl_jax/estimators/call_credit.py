"""Credit from the rewards that a program or an agent gives to its single calls."""

import dataclasses

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.credit import Credit
from agentrl_jax.estimators.normalization import centre, over_batch, zscore
from agentrl_jax.estimators.propagation import row_mean
from agentrl_jax.estimators.turn_credit import credit_of
from agentrl_jax.tree.turns import NO_PARENT, Turns, checked

# Annotations of a turn: its reward, and 1 if it has any.
CALL_REWARD = "call_reward"
HAS_CALL_REWARD = "has_call_reward"


def with_call_rewards(turns: Turns, credit: Credit) -> Credit:
    """Adds z(a call's reward, among the tree's rewarded calls of its role) to its advantage."""
    own = zscore(turns.annotations[CALL_REWARD], _is_rewarded(turns), turns.role)
    return dataclasses.replace(credit, turn_advantage=credit.turn_advantage + own)


def role_credit(turns: Turns) -> Credit:
    """Compares a call with its role's other calls (MAGRPO, OpenMLRL/CoMLRL).

        A = (r − mean) / max(population deviation, 1e-6)

    Both are taken over the tree's calls of that role that have sampled a token. r is the call's
    own reward, or else the mean reward of its episodes.

    Args:
      turns: one tree, with `role` and `tokens`.

    Returns:
      A as the advantage of each turn, and r as its value.
    """
    turns = checked(turns)
    reward, is_call = _reward_of_calls(turns), _is_call(turns)
    moments = centre(reward, is_call, turns.role, sample=False)
    advantage = moments.centred / jnp.maximum(jnp.sqrt(moments.variance), 1e-6)
    return credit_of(turns, turn=jnp.where(is_call, advantage, 0), value=reward)


def call_critic_credit(turns: Turns, *, axis_name: str | None = None) -> Credit:
    """Makes each call a sample of its own, with a critic (after UnityMAS-O, chenyiqun/UnityMAS-O).

        A = z(r − V, over the batch's calls)
        the critic's target = r

    r is the call's own reward, or else the mean reward of its episodes. z is a z-score with the
    sample deviation. One V for a whole call, and one z-score for all policies, are our choices.

    Args:
      turns: one tree, with `tokens`. Its `signal` is V, the critic's value before each call.
      axis_name: the mapped axis along which the batch's trees lie. None makes this tree the batch.

    Returns:
      A as the advantage of each turn, V as its value, and the target.
    """
    turns = checked(turns)
    reward, is_call = _reward_of_calls(turns), _is_call(turns)
    centred, deviation = over_batch(reward - turns.signal, is_call, axis_name)
    advantage = jnp.where(is_call, centred / (deviation + 1e-8), 0)
    credit = credit_of(turns, turn=advantage, value=turns.signal)
    return dataclasses.replace(credit, value_target=reward)


def _is_call(turns: Turns) -> jax.Array:
    return (turns.parent != NO_PARENT) & (turns.tokens > 0)


def _is_rewarded(turns: Turns) -> jax.Array:
    return (turns.annotations[HAS_CALL_REWARD] > 0) & (turns.parent != NO_PARENT)


def _reward_of_calls(turns: Turns) -> jax.Array:
    of_episodes = row_mean(turns.parent, turns.reward[:, None])
    if HAS_CALL_REWARD not in turns.annotations:
        return of_episodes
    return jnp.where(_is_rewarded(turns), turns.annotations[CALL_REWARD], of_episodes)
