"""The metrics of a batch of rollouts. `docs/reference/metrics.md` defines each."""

import collections
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from agentrl_jax.agents.program import EVENTS
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.reward import Score
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.failures import as_wrong

_TOTALS = (*EVENTS, "sampled_tokens", "prefilled_tokens", "evictions", "overlong_prompts")


def rollout_metrics(
    rollouts: Sequence[Rollout], counts: collections.Counter[str]
) -> dict[str, Any]:
    """Means over the paths or trees of `rollouts`, and the totals in `counts`.

    In the means of the scores, an episode with a failure counts as wrong.
    """
    scores = [score for rollout in rollouts for score in rollout.scores.values()]
    episodes = [episode for rollout in rollouts for episode in rollout.episodes.values()]
    wrong = [failure.wrong_score for rollout in rollouts for failure in rollout.failures.values()]
    failed_ends = [rollout.episodes[leaf].end for rollout in rollouts for leaf in rollout.failures]
    scored_rollouts = [rollout for rollout in rollouts if rollout.scores]
    logprobs = [rollout.tree.logprobs[rollout.tree.sampled] for rollout in rollouts]
    surprise = -sum(float(np.nansum(own)) for own in logprobs)  # Given tokens have none.
    sampled_in_trees = sum(int(np.isfinite(own).sum()) for own in logprobs)
    drawn_tokens = counts["sampled_tokens"] + counts["frozen_tokens"]
    return {
        **mean_scores([*scores, *as_wrong(wrong, scores)]),
        "format_failures": share(not score.well_formed for score in scores),
        "entropy": surprise / max(sampled_in_trees, 1),
        "equal_reward_trees": share(_has_equal_rewards(rollout) for rollout in scored_rollouts),
        "calls_per_path": mean(episode.calls for episode in episodes),
        "response_tokens": mean(episode.response_tokens for episode in episodes),
        **{f"end_{end}": share(episode.end == end for episode in episodes) for end in End},
        **{name: counts[name] for name in _TOTALS},
        "merged_samples": (drawn_tokens - counts["decoded_tokens"]) / max(drawn_tokens, 1),
        "slot_use": counts["decoded_tokens"] / max(counts["slot_steps"], 1),
        **failure_counts(failed_ends),
        **_by_role(rollouts),
    }


def staleness(rollouts: Sequence[Rollout], version: int) -> float:
    """By how many versions a sampled token's turn began before `version`, on average."""
    tokens = sum(int(rollout.tree.sampled_counts.sum()) for rollout in rollouts)
    ages = [
        rollout.tree.sampled_counts @ (version - rollout.tree.data["version"])
        for rollout in rollouts
    ]
    return int(sum(ages)) / max(tokens, 1)


def failure_counts(ends: Sequence[str | None]) -> dict[str, int]:
    """From the end of each episode that has a failure: all of them, and those of the scorer."""
    by_scorer = [end for end in ends if end != End.TOOL_FAILURE]
    return {"failed_episodes": len(ends), "scorer_failures": len(by_scorer)}


def mean(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN. Of none it is NaN, which is recorded as null."""
    known = [value for value in values if not math.isnan(value)]
    return statistics.fmean(known) if known else math.nan


def share(conditions: Iterable[bool]) -> float:
    """The fraction of the conditions that hold, or NaN if there are none."""
    return mean(1.0 if condition else 0.0 for condition in conditions)


def mean_scores(scores: Sequence[Score]) -> dict[str, float]:
    """The mean of each of `named_values`. That of a reward's part is over the scores with it."""
    by_name: dict[str, list[float]] = {"reward": [], "em": [], "f1": []}
    for score in scores:
        for name, value in named_values(score).items():
            by_name.setdefault(name, []).append(value)
    return {name: mean(values) for name, values in by_name.items()}


def named_values(score: Score) -> dict[str, float]:
    """A score's numbers under the names of their metrics."""
    parts = {f"reward_{name}": value for name, value in score.parts.items()}
    return {"reward": score.reward, "em": score.em, "f1": score.f1, **parts}


def _by_role(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Of each role that has spoken, if the program has several."""
    roles = rollouts[0].roles if rollouts else ()
    metrics: dict[str, float] = {}
    for role in roles if len(roles) > 1 else ():
        tokens, rewards = [], []
        for rollout in rollouts:
            turns = rollout.turns_of(role)
            tokens += rollout.tree.sampled_counts[turns].tolist()
            rewards += [x for node, x in rollout.call_rewards().items() if node in turns]
        if tokens:
            metrics[f"role_{role}_calls"] = len(tokens)
            metrics[f"role_{role}_tokens"] = sum(tokens)
        if rewards:
            metrics[f"role_{role}_reward"] = mean(rewards)
    return metrics


def _has_equal_rewards(rollout: Rollout) -> bool:
    return len({score.reward for score in rollout.scores.values()}) <= 1
