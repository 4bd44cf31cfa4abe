"""Rewards and filters that see whole groups, and schedules. They run on the host, in NumPy."""

import collections
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

Rewards = Sequence[float]


def most_varied(groups: Sequence[Rewards], fraction: float) -> list[int]:
    """StarPO-S: the ⌊fraction·P⌋ of P groups with the largest deviation, in their order."""
    deviations = np.array([np.std(group, ddof=1) if len(group) > 1 else 0 for group in groups])
    return sorted(np.argsort(-deviations, stable=True)[: int(fraction * len(groups))].tolist())


def length_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO: from 0 where the last `buffer` tokens begin, to −1 at the limit."""
    return min(0.0, (limit - buffer - length) / buffer)


def abstention_rewards(
    rewards: Sequence[Rewards], answers: Sequence[Sequence[str | None]], *, early: bool, cap: float
) -> list[list[float]]:
    """BAPO: in a group without a positive reward, a well-formed abstention gains 0.5.

    Args:
      rewards: per group, −1 if malformed, or else F1.
      answers: likewise; None for an abstention.
      early: pay while abstentions are under `cap` of the batch. Later, pay if the group's other
        answers take at most three values.
      cap: a share.
    """
    rate = np.mean([answer is None for group in answers for answer in group] or [False])
    shaped = []
    for group, own in zip(rewards, answers, strict=True):
        pays = rate < cap if early else len(set(own) - {None}) <= 3
        worth = 0.5 * (pays and max(group, default=0) <= 0)
        pairs = zip(group, own, strict=True)
        shaped.append([worth if answer is None and r >= 0 else r for r, answer in pairs])
    return shaped


def likeness_rewards(
    right: Sequence[bool],
    texts: Sequence[str],
    similarity: Callable[[str, str], float],
    weight: float,
) -> list[float]:
    """After GTPO: 1 if right, or else `weight` times the mean likeness to any right ones."""
    models = [text for text, is_right in zip(texts, right, strict=True) if is_right]
    return [
        1.0 if is_right else weight * sum(similarity(text, m) for m in models) / max(len(models), 1)
        for text, is_right in zip(texts, right, strict=True)
    ]


def word_cosine(a: str, b: str) -> float:
    """Ours, in the place of an embedding: the cosine of two texts' counts of words."""
    first, second = (collections.Counter(re.findall(r"\w+", text)) for text in (a, b))
    lengths = math.hypot(*first.values()) * math.hypot(*second.values())
    return sum(count * second[word] for word, count in first.items()) / (lengths or 1)


def turn_cap(caps: Sequence[int], every: int, step: int) -> int:
    """ScalingInter-RL: the limit at a step, from 1."""
    return caps[min((step - 1) // every, len(caps) - 1)]


def phase_weight(step: int, total: int) -> float:
    """EPO: the weight of the corridor's penalty, which fades in the second half of training."""
    if step <= (half := total // 2):
        return 1 - 0.2 * (1 - math.exp(-2 * step / half))
    return 0.8 * math.exp(-3 * (step - half) / (total - half))


def outside_corridor(entropy: np.ndarray, mean: np.ndarray, low: float, high: float) -> np.ndarray:
    """EPO: True unless low·mean < entropy < high·mean."""
    return ~((low * mean < entropy) & (entropy < high * mean))


def carried_weight(weight: float, log_ratios: Sequence[float], clip: float) -> float:
    """SeeUPO: a row's weight after a stage that changed its turn's log-probabilities so."""
    change = np.clip(np.exp(np.mean(log_ratios)), 1 - clip, 1 + clip)
    return float(np.clip(weight * change, 1 - clip, 1 + clip))


def entropy_factors(entropy: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """AEPO: 1 + 0.2·z for the advantages, with z the entropy's z-score over the masked tokens."""
    own = entropy[mask].astype(float)
    if len(own) < 2 or own.min() == own.max():
        return np.ones(entropy.shape)
    return 1 + 0.2 * (entropy - own.mean()) / own.std(ddof=1)
