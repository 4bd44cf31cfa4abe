"""Credit from `Turns.signal`, which a scoring pass or the critic fills in.

Each function takes one tree, which holds one prompt's episodes. On a tree, a turn counts once for
each episode that passes through it.
"""

import dataclasses

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.credit import Credit
from agentrl_jax.estimators.normalization import centre, over_batch, zscore
from agentrl_jax.estimators.propagation import (
    ancestry,
    discounted_sum,
    gae,
    row_mean,
    rows,
    sums_by_row,
    turns_between,
    visit_counts,
)
from agentrl_jax.estimators.turn_credit import credit_of
from agentrl_jax.tree.turns import Turns, checked, depths, is_leaf


def gain_credit(turns: Turns, *, gamma: float = 1.0, joint: bool = True) -> Credit:
    """Rewards a tool call for making the answer likelier (IGPO, as restated in arXiv 2605.06200).

        r(t) = the turn's gain, or at the last turn the episode's reward
        A(t) = Σ_{j≥t} gamma^(j−t) · z(r(j), within the prompt)

    z is a z-score with the population deviation.

    Args:
      turns: one tree. Its `signal` is the gain: how much likelier each turn made the gold answer.
      gamma: the discount per turn.
      joint: whether gains and episode rewards share one z-score, or each kind has one.

    Returns:
      A as the advantage of each turn.
    """
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    rewards = jnp.where(leaf, turns.reward, turns.signal)
    kind = 0 if joint else leaf.astype(int)
    normalized = _population_zscore(rewards, visit_counts(turns.parent), kind)
    return credit_of(turns, turn=discounted_sum(turns, normalized, gamma))


def turn_group_credit(turns: Turns, *, gamma: float = 1.0, step_weight: float = 0.3) -> Credit:
    """Compares a tool call's gain with the others at its depth (A²TGPO, arXiv 2605.06200).

    In an episode with n tool turns and then an answer:

        ĝ(t) = z(gain(t), within the depth t)
        A(t) = z(reward, within the prompt)
               + step_weight · Σ_{j=t..n} gamma^(j−t) · ĝ(j) / √(n − t + 1)

    z is a z-score with the population deviation. The answer gets the first term only.

    Args:
      turns: one tree. Its `signal` is the gain: how much likelier each turn made the gold answer.
      gamma: the discount per turn.
      step_weight: the weight of the sum.

    Returns:
      The first term as the advantage of each row, and the second as that of each turn.
    """
    turns = checked(turns)
    gain_sums = sums_by_row(turns.parent, _gains_within_depth(turns), gamma)
    tool_turns_left = jnp.maximum(turns_between(turns.parent), 1)
    turn = row_mean(turns.parent, gain_sums / jnp.sqrt(tool_turns_left))
    outcome = _population_zscore(turns.reward, is_leaf(turns.parent))
    return credit_of(turns, turn=step_weight * turn, row=outcome)


def gain_clip_scale(turns: Turns, *, beta: float = 0.3) -> jax.Array:
    """Widens the clip range of turns that gained more than others (A²TGPO, arXiv 2605.06200).

        c = 1 + beta · (2 · sigmoid(z(gain, within the depth)) − 1)

    z is a z-score with the population deviation. At an episode's last turn, c = 1.

    Args:
      turns: one tree. Its `signal` is the gain: how much likelier each turn made the gold answer.
      beta: the most by which c differs from 1.

    Returns:
      [N] factors c on both clip widths.
    """
    gains = _gains_within_depth(checked(turns))
    return 1 + beta * (2 * jax.nn.sigmoid(gains) - 1)


def information_credit(
    turns: Turns,
    *,
    step_weight: float = 0.1,
    temperature: float = 0.05,
    axis_name: str | None = None,
) -> Credit:
    """Rewards a turn whose observation changed the next action (InfoPO, kfq20/InfoPO).

        Â = z(reward, within the prompt)
        I = z(gain / the turn's tokens, over the prompt's tokens in turns with a gain)
        gate = sigmoid(−std(the prompt's rewards) / temperature)
        scale = min(1, max(std Â, 1) / std I), with both over the batch's sampled tokens
        A = Â + step_weight · gate · scale · I

    z is a z-score with the sample deviation. A prompt's only episode keeps its reward as Â.

    Args:
      turns: one tree, with `tokens`. Its `signal` is the gain: the next action's mean
        log-probability, less what it would be with this turn's observation hidden.
      step_weight: the weight of the second term.
      temperature: the lower it is, the sooner that term fades as rewards differ.
      axis_name: the mapped axis along which the batch's trees lie. None makes this tree the batch.

    Returns:
      Â as the advantage of each row, and the second term as that of each turn.
    """
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    tokens_by_turn = visit_counts(turns.parent) * turns.tokens
    tokens_by_row = (rows(turns.parent) * turns.tokens).sum(axis=1)

    outcome = zscore(turns.reward, leaf, keep_single=True)
    gain_per_token = turns.signal / jnp.maximum(turns.tokens, 1)
    information = zscore(gain_per_token, jnp.where(turns.signal != 0, tokens_by_turn, 0))

    reward_deviation = jnp.sqrt(centre(turns.reward, leaf, sample=True).variance.max())
    gate = jax.nn.sigmoid(-reward_deviation / temperature)

    _, outcome_deviation = over_batch(outcome, tokens_by_row, axis_name)
    _, information_deviation = over_batch(information, tokens_by_turn, axis_name)
    ratio = jnp.maximum(outcome_deviation, 1) / jnp.maximum(information_deviation, 1e-6)
    scale = jnp.minimum(1, ratio)
    return credit_of(turns, turn=step_weight * gate * scale * information, row=outcome)


def belief_credit(
    turns: Turns, *, gamma: float = 1.0, step_weight: float = 0.5, band: float = 0.2
) -> Credit:
    """Shifts credit to the turns that foretold the outcome (AgentOPSD, ZethWang/AgentOPSD).

        A(t) = Â · (1 − step_weight + step_weight · m(t))

    Â is GRPO's advantage. The factor m grows with how far turn t moved a belief in success the
    way that the episode went; `reweigh_by_belief` has its equation.

    Args:
      turns: one tree. Its `signal` is the evidence of success: a turn's log-probability with a
        hint in the prompt, less that without.
      gamma: how much of the evidence is kept from one turn to the next.
      step_weight: the share of the advantage that is reweighed.
      band: the most by which m differs from 1.

    Returns:
      A as the advantage of each turn.
    """
    turns = checked(turns)
    outcome = zscore(turns.reward, is_leaf(turns.parent), keep_single=True)
    return credit_of(turns, turn=reweigh_by_belief(turns, outcome, gamma, step_weight, band))


def reweigh_by_belief(
    turns: Turns, advantage: jax.Array, gamma: float, mix: float, band: float
) -> jax.Array:
    """Spreads each episode's advantage Â over its turns (AgentOPSD, ZethWang/AgentOPSD).

        B(t) = sigmoid(logit(the prompt's mean reward) + Σ_{j≤t} gamma^(t−j) · evidence(j))
        m(t) = 1 + band · clip(sign Â · z(B(t) − B(t−1), within the episode), −1, 1)
        A(t) = Â · (1 − mix + mix · m(t))

    z is a z-score with the population deviation.

    Args:
      turns: one tree, with rewards from 0 to 1. Its `signal` is the evidence of success.
      advantage: [N] Â, read at the leaves.
      gamma: how much of the evidence is kept from one turn to the next.
      mix: the share of the advantage that is reweighed.
      band: the most by which m differs from 1.

    Returns:
      [N] A.
    """
    leaf = is_leaf(turns.parent)
    mean_reward = jnp.where(leaf, turns.reward, 0).sum() / jnp.maximum(leaf.sum(), 1)
    prior = jnp.clip(mean_reward, 1e-4, 1 - 1e-4)
    decayed = gamma ** turns_between(turns.parent) * turns.signal
    evidence = jnp.where(ancestry(turns.parent), decayed, 0).sum(axis=1)
    belief = jax.nn.sigmoid(jax.scipy.special.logit(prior) + evidence)
    belief = jnp.clip(belief, 1e-6, 1 - 1e-6)
    change = belief - belief[turns.parent]

    def within_episode(in_episode: jax.Array) -> jax.Array:
        return zscore(change, in_episode, deviation="population")

    surprise = jax.vmap(within_episode)(rows(turns.parent))  # [leaf, turn]
    factor = 1 + band * jnp.clip(jnp.sign(advantage)[:, None] * surprise, -1, 1)
    return row_mean(turns.parent, advantage[:, None] * (1 - mix + mix * factor))


def critic_credit(
    turns: Turns, *, gamma: float = 1.0, lam: float = 1.0, axis_name: str | None = None
) -> Credit:
    """GAE over turns, with a critic's values (StepPO, AgentR1/StepPO; Turn-PPO, arXiv 2512.17008).

        A = z(GAE(turn rewards, V), over the batch's turns)
        the critic's target = GAE(turn rewards, V) + V

    z is a z-score with the sample deviation, and 1e-8 added to it.

    Args:
      turns: one tree. Its `signal` is V, the critic's value before each turn.
      gamma: the discount per turn.
      lam: GAE's λ.
      axis_name: the mapped axis along which the batch's trees lie. None makes this tree the batch.

    Returns:
      A as the advantage of each turn, V as its value, and the target.
    """
    turns = checked(turns)
    value = turns.signal
    advantage = gae(turns, value, gamma, lam)
    centred, deviation = over_batch(advantage, visit_counts(turns.parent), axis_name)
    credit = credit_of(turns, turn=centred / (deviation + 1e-8), value=value)
    return dataclasses.replace(credit, value_target=advantage + value)


def _gains_within_depth(turns: Turns) -> jax.Array:
    """[N] each tool turn's gain, as a z-score among those at its depth; 0 at the leaves."""
    visits = jnp.where(is_leaf(turns.parent), 0, visit_counts(turns.parent))
    return _population_zscore(turns.signal, visits, depths(turns.parent))


def _population_zscore(x: jax.Array, counts: jax.Array, key: jax.Array | int = 0) -> jax.Array:
    """As in the A²TGPO authors' code, which has 1e-8 under the root."""
    moments = centre(x, counts, key, sample=False)
    deviation = jnp.sqrt(moments.variance + 1e-8)
    return jnp.where(counts > 0, moments.centred / (deviation + 1e-6), 0)
