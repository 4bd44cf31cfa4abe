"""Credit for turns from rewards, states and the environment's scores.

Each function takes one tree, which holds one prompt's episodes, and returns its `Credit`. The
methods were published for independent chains. On a tree, a turn counts once for each episode
that passes through it.
"""

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.credit import Credit
from agentrl_jax.estimators.normalization import centre, over_batch, zscore
from agentrl_jax.estimators.propagation import (
    ancestry,
    discounted_sum,
    gae,
    row_mean,
    step_rewards,
    visit_counts,
)
from agentrl_jax.tree.turns import NO_PARENT, ROOT, Turns, checked, depths, is_leaf

_MT_GRPO_EPSILON = 1e-4


def subtree_credit(turns: Turns) -> Credit:
    """Compares an episode with those of its subtree, and with all (Tree-GRPO, AMAP-ML/Tree-GRPO).

        A = z(reward, among the episodes grown from the same first chain)
            + z(reward, within the prompt)

    z is a z-score with the sample deviation. It leaves a set of one unchanged.

    Args:
      turns: one tree, with `origin`.

    Returns:
      A as the advantage of each row.
    """
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    within_subtree = zscore(turns.reward, leaf, turns.origin, keep_single=True)
    within_prompt = zscore(turns.reward, leaf, keep_single=True)
    return credit_of(turns, row=within_subtree + within_prompt)


def state_group_credit(
    turns: Turns,
    *,
    gamma: float = 0.95,
    step_weight: float = 1.0,
    divide_by_std: bool = True,
    invalid_cost: float = 0.0,
) -> Credit:
    """Compares a turn with the others taken from the same state (GiGPO, langfengQ/verl-agent).

        A = z(episode reward, within the prompt) + step_weight · z(return, within the state)

    z is a z-score with the sample deviation. In the first term an episode counts once for each of
    its turns, and a set of one is left unchanged.

    Args:
      turns: one tree, with `state`.
      gamma: the discount per turn in the return.
      step_weight: the weight of the second term.
      divide_by_std: False only subtracts the means.
      invalid_cost: what an invalid turn loses from its episode reward and its return. Earlier
        turns lose nothing.

    Returns:
      A as the advantage of each turn, and the return as its value.
    """
    turns = checked(turns)
    deviation = "sample" if divide_by_std else None
    visits = visit_counts(turns.parent)
    cost = invalid_cost * turns.invalid
    episode_reward = row_mean(turns.parent, turns.reward[:, None]) - cost
    returns = discounted_sum(turns, step_rewards(turns), gamma) - cost
    within_prompt = zscore(episode_reward, visits, deviation=deviation, keep_single=True)
    within_state = zscore(returns, visits, turns.state, deviation=deviation)
    return credit_of(turns, turn=within_prompt + step_weight * within_state, value=returns)


def state_value_credit(turns: Turns, *, gamma: float = 0.95, lam: float = 0.8) -> Credit:
    """GAE without a critic, from the returns seen in each state (GAGPO, arXiv 2605.13217).

        V(state) = the mean return over the visits to that state
        A = z(GAE(turn rewards, V), within the prompt)

    z is a z-score with the population deviation.

    Args:
      turns: one tree, with `state`.
      gamma: the discount per turn.
      lam: GAE's λ.

    Returns:
      A as the advantage of each turn, and V as its value.
    """
    turns = checked(turns)
    visits = visit_counts(turns.parent)
    returns = discounted_sum(turns, step_rewards(turns), gamma)
    value = returns - centre(returns, visits, turns.state, sample=False).centred
    advantage = zscore(gae(turns, value, gamma, lam), visits, deviation="population")
    return credit_of(turns, turn=advantage, value=value)


def return_credit(turns: Turns, *, gamma: float = 0.9, invalid_cost: float = 0.1) -> Credit:
    """Compares a turn's return with those of all turns (after GTPO, arXiv 2511.14846).

        A = z(return, among all turns of the prompt)

    z is a z-score with the sample deviation. That set, and the default discount, are our choice.

    Args:
      turns: one tree, with `invalid` and `called`.
      gamma: the discount per turn.
      invalid_cost: what a turn's reward loses if it is invalid, or is the first and calls no tool.

    Returns:
      A as the advantage of each turn, and the return as its value.
    """
    turns = checked(turns)
    is_first = depths(turns.parent) == 1
    is_faulty = turns.invalid | (is_first & ~turns.called)
    rewards = step_rewards(turns) - invalid_cost * is_faulty
    returns = discounted_sum(turns, rewards, gamma)
    advantage = zscore(returns, visit_counts(turns.parent))
    return credit_of(turns, turn=advantage, value=returns)


def turn_score_credit(turns: Turns, *, step_weight: float = 1.0) -> Credit:
    """Adds the scores of tool calls to the outcome (MT-GRPO, SiliangZeng/Multi-Turn-RL-Agent).

        A(t) = z(reward, within the prompt) + step_weight · Σ z(score(j), within j's depth)

    The sum runs over the turns j from t on that call a tool. An episode that calls none gets
    z(reward + the first turn's score). z is a z-score with the sample deviation, and 1e-4 added to
    it. The authors credit only the first turn's score; the sum over later ones is ours.

    Args:
      turns: one tree, with `called` and the annotation "score".
      step_weight: the weight of the sum.

    Returns:
      The first term as the advantage of each row, and the second as that of each turn.
    """
    turns = checked(turns)
    score = turns.annotations["score"]
    leaf = is_leaf(turns.parent)
    depth = depths(turns.parent)
    is_first = depth == 1

    compared = jnp.where(is_first | turns.called, visit_counts(turns.parent), 0)
    within_depth = zscore(score, compared, depth, epsilon=_MT_GRPO_EPSILON)
    turn = step_weight * discounted_sum(turns, within_depth * turns.called)

    first_score = jnp.where(ancestry(turns.parent) & is_first, score, 0).sum(axis=1)
    outcome = zscore(turns.reward, leaf, epsilon=_MT_GRPO_EPSILON)
    outcome_with_score = zscore(turns.reward + first_score, leaf, epsilon=_MT_GRPO_EPSILON)
    row = jnp.where(is_first & ~turns.called, outcome_with_score, outcome)
    return credit_of(turns, turn=turn, row=row)


def sibling_credit(turns: Turns) -> Credit:
    """Compares a turn's score with its siblings' (after TL-GRPO, arXiv 2601.16480).

        A = z(score, among the children of the turn's parent)

    z is a z-score with the sample deviation. Nothing is passed on to earlier turns.

    Args:
      turns: one tree, with the annotation "score".

    Returns:
      A as the advantage of each turn, and the score as its value.
    """
    turns = checked(turns)
    score = turns.annotations["score"]
    is_turn = turns.parent != NO_PARENT
    return credit_of(turns, turn=zscore(score, is_turn, turns.parent), value=score)


def attempt_credit(turns: Turns) -> Credit:
    """Credits an attempt with what its retries reach (ours, after MURPHY, arXiv 2511.07833).

    An attempt is a run of turns up to one at which the episode was scored.

        Q = the best reward of the attempt and of all retries below it
        A = z(Q, among the attempts that follow the same attempt, or the prompt)

    z is a z-score with the sample deviation. A turn that attempts share gets the mean of their A.

    Args:
      turns: one tree, with `ended`.

    Returns:
      A as the advantage of each turn, and Q as its value.
    """
    turns = checked(turns)
    ids = jnp.arange(len(turns.parent))
    on_path = ancestry(turns.parent)
    ends_attempt = (turns.ended & (turns.parent != NO_PARENT)) | is_leaf(turns.parent)
    leads_to_end = on_path & ends_attempt[:, None]  # [an attempt's last turn, turn]

    best_reward = jnp.where(leads_to_end, turns.reward[:, None], -jnp.inf).max(axis=0)
    best_reward = jnp.where(jnp.isfinite(best_reward), best_reward, 0)

    is_earlier_end = on_path & ends_attempt & (ids != ids[:, None])
    previous_end = jnp.where(is_earlier_end, ids, ROOT).max(axis=1)
    attempt_advantage = zscore(best_reward, ends_attempt, previous_end)

    in_attempt = leads_to_end & (previous_end[:, None] == previous_end)
    total = jnp.where(in_attempt, attempt_advantage[:, None], 0).sum(axis=0)
    attempts = jnp.maximum(in_attempt.sum(axis=0), 1)
    return credit_of(turns, turn=total / attempts, value=best_reward)


def batch_credit(turns: Turns, *, axis_name: str | None = None) -> Credit:
    """Centres rewards per prompt, and scales them per batch (SeeUPO, modelscope/AgentEvolver).

        A = clip(z(reward − the prompt's mean reward, over the batch), −3, 3)

    z is a z-score with the sample deviation, and only centres if that is at most 1e-6. A prompt
    with one episode subtracts no mean.

    Args:
      turns: one tree.
      axis_name: the mapped axis along which the batch's trees lie. None makes this tree the batch.

    Returns:
      A as the advantage of each row.
    """
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    relative = zscore(turns.reward, leaf, deviation=None, keep_single=True)
    centred, deviation = over_batch(relative, leaf, axis_name)
    divisor = jnp.where(deviation > 1e-6, deviation, 1)
    return credit_of(turns, row=jnp.clip(centred / divisor, -3, 3))


def no_credit(turns: Turns) -> Credit:
    """Gives every turn and row an advantage of 0, for training on a teacher's signal alone."""
    return credit_of(checked(turns))


def credit_of(
    turns: Turns,
    *,
    turn: jax.Array | float = 0.0,
    row: jax.Array | float = 0.0,
    value: jax.Array | None = None,
) -> Credit:
    """Makes a `Credit` that is 0 at the root and in unused slots.

    Args:
      turns: one tree.
      turn: [N] the advantage of each turn, or one for all.
      row: [N] the advantage of each row, read at the leaves, or one for all.
      value: [N] the value of each turn. By default it is the mean reward of the leaves under it.
    """
    if value is None:
        value = row_mean(turns.parent, turns.reward[:, None])
    is_turn = turns.parent != NO_PARENT
    zeros = jnp.zeros_like(turns.reward)
    return Credit(
        value=jnp.where(is_turn, value, zeros),
        turn_advantage=jnp.where(is_turn, turn, zeros),
        row_advantage=jnp.where(is_leaf(turns.parent), row, zeros),
    )
