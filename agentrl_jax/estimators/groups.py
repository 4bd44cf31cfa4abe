"""Rewards and filters that see whole groups, and schedules. They run on the host, in NumPy.

A group is the episodes of one prompt.
"""

import collections
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

Rewards = Sequence[float]

_ABSTENTION_REWARD = 0.5
_MOST_DISTINCT_ANSWERS = 3


def most_varied(groups: Sequence[Rewards], fraction: float) -> list[int]:
    """Chooses the groups whose rewards differ the most (StarPO-S, RAGEN-AI/RAGEN).

    Args:
      groups: the rewards of each of P groups.
      fraction: the share to keep.

    Returns:
      The indices of the ⌊fraction · P⌋ groups with the largest sample deviation, in order.
    """
    deviations = np.array([np.std(group, ddof=1) if len(group) > 1 else 0 for group in groups])
    ranked = np.argsort(-deviations, stable=True)
    kept = int(fraction * len(groups))
    return sorted(ranked[:kept].tolist())


def length_penalty(length: int, limit: int, buffer: int) -> float:
    """What a response near the length limit adds to its reward (DAPO, arXiv 2503.14476).

        penalty = min(0, (limit − buffer − length) / buffer)

    Args:
      length: the response's tokens.
      limit: the most that it may have. There the penalty is −1.
      buffer: how many tokens before the limit the penalty begins.
    """
    return min(0.0, (limit - buffer - length) / buffer)


def abstention_rewards(
    rewards: Sequence[Rewards], answers: Sequence[Sequence[str | None]], *, early: bool, cap: float
) -> list[list[float]]:
    """Pays for "I don't know" where nobody knew (BAPO, Liushiyu-0709/BAPO-Reliable-Search).

    A well-formed abstention earns 0.5 if no episode of its group has a positive reward and the
    stage of training allows it. Otherwise it earns 0. Other episodes keep their rewards.

    Args:
      rewards: per group, each episode's reward: −1 if it is malformed, or else its F1.
      answers: per group, each episode's answer, or None for an abstention.
      early: whether this is the early stage, which pays while abstentions are rare. The late stage
        pays if the group's other answers take at most three values.
      cap: the share of the batch under which abstentions are rare.

    Returns:
      The new rewards, per group.
    """
    abstained = [answer is None for group in answers for answer in group]
    are_rare = bool(abstained) and np.mean(abstained) < cap
    shaped = []
    for group_rewards, group_answers in zip(rewards, answers, strict=True):
        has_few_answers = len(set(group_answers) - {None}) <= _MOST_DISTINCT_ANSWERS
        stage_pays = are_rare if early else has_few_answers
        nobody_knew = max(group_rewards, default=0) <= 0
        payment = _ABSTENTION_REWARD if stage_pays and nobody_knew else 0.0
        shaped_group = []
        for reward, answer in zip(group_rewards, group_answers, strict=True):
            is_well_formed_abstention = answer is None and reward >= 0
            shaped_group.append(payment if is_well_formed_abstention else reward)
        shaped.append(shaped_group)
    return shaped


def likeness_rewards(
    right: Sequence[bool],
    texts: Sequence[str],
    similarity: Callable[[str, str], float],
    weight: float,
) -> list[float]:
    """Partly rewards wrong episodes that resemble right ones (after GTPO, arXiv 2511.14846).

        reward = 1 if right, or else weight · mean similarity(its text, a right episode's text)

    If none is right, all get 0.

    Args:
      right: whether each episode of one group is right.
      texts: what each episode wrote.
      similarity: of two texts, from 0 to 1.
      weight: the most that a wrong episode can earn.
    """
    right_texts = [text for text, is_right in zip(texts, right, strict=True) if is_right]
    rewards = []
    for text, is_right in zip(texts, right, strict=True):
        if is_right:
            rewards.append(1.0)
        else:
            total = sum(similarity(text, right_text) for right_text in right_texts)
            rewards.append(weight * total / max(len(right_texts), 1))
    return rewards


def word_cosine(a: str, b: str) -> float:
    """The cosine of two texts' counts of words. It is our stand-in for GTPO's text embedding."""
    counts_a = collections.Counter(re.findall(r"\w+", a))
    counts_b = collections.Counter(re.findall(r"\w+", b))
    if not counts_a or not counts_b:
        return 0.0
    dot_product = sum(count * counts_b[word] for word, count in counts_a.items())
    return dot_product / (math.hypot(*counts_a.values()) * math.hypot(*counts_b.values()))


def turn_cap(caps: Sequence[int], every: int, step: int) -> int:
    """The turn limit at one step of training (ScalingInter-RL, WooooDyy/AgentGym-RL).

    Args:
      caps: the limits, in order. The last one stays.
      every: for how many steps each holds.
      step: the step's number, from 1.
    """
    stage = (step - 1) // every
    return caps[min(stage, len(caps) - 1)]


def phase_weight(step: int, total: int) -> float:
    """The weight of the entropy corridor's penalty, which fades in training (EPO, WujiangXu/EPO).

    With half = ⌊total / 2⌋:

        w = 1 − 0.2 · (1 − exp(−2 · step / half))          up to half
        w = 0.8 · exp(−3 · (step − half) / (total − half))   after it

    Args:
      step: the step's number.
      total: the length of the schedule.
    """
    half = total // 2
    if step <= half:
        return 1 - 0.2 * (1 - math.exp(-2 * step / half))
    return 0.8 * math.exp(-3 * (step - half) / (total - half))


def outside_corridor(entropy: np.ndarray, mean: np.ndarray, low: float, high: float) -> np.ndarray:
    """Finds the tokens whose entropy has left its corridor (EPO, WujiangXu/EPO).

    Args:
      entropy: each token's.
      mean: for each token, the mean entropy of earlier steps at the same turn.
      low, high: the corridor's bounds, as multiples of the mean.

    Returns:
      True unless low · mean < entropy < high · mean.
    """
    is_inside = (low * mean < entropy) & (entropy < high * mean)
    return ~is_inside


def carried_weight(weight: float, log_ratios: Sequence[float], clip: float) -> float:
    """A row's weight after one of its turns was trained (SeeUPO, modelscope/AgentEvolver).

        new weight = clip(weight · clip(exp(mean log_ratios)))

    Args:
      weight: the row's weight so far.
      log_ratios: by how much the update changed the log-probability of each token of that turn.
      clip: both clips keep their value within this distance of 1.
    """
    change = np.clip(np.exp(np.mean(log_ratios)), 1 - clip, 1 + clip)
    return float(np.clip(weight * change, 1 - clip, 1 + clip))


def entropy_factors(entropy: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Factors that give uncertain tokens more of the advantage (AEPO, arXiv 2510.14545).

        factor = 1 + 0.2 · z(entropy, over the sampled tokens)

    z is a z-score with the sample deviation, and 0 if all those entropies are equal.

    Args:
      entropy: each token's, in any shape.
      counts: of the same shape, in how many rows each token is trained. A mask will do.
    """
    sampled = np.repeat(entropy.ravel(), counts.ravel().astype(int)).astype(float)
    if len(sampled) < 2 or sampled.min() == sampled.max():
        return np.ones(entropy.shape)
    return 1 + 0.2 * (entropy - sampled.mean()) / sampled.std(ddof=1)
