"""An evaluation's episodes as records, and the summary that follows from those."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.agents.rules import EVENTS
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.evaluation import summary
from agentrl_jax.rollout.metrics import mean, named_values

Prediction = dict[str, Any]


def predicted(task: Task, episode: Episode, score: Score | None, sampled_tokens: int) -> Prediction:
    """Without a score, its "scores" are empty."""
    return {
        **_about(task),
        "prediction": episode.answer,
        "scores": named_values(score) if score else {},
        "well_formed": score and score.well_formed,
        "end": episode.end,
        "tool_calls": len(episode.texts("tool")),
        "sampled_tokens": sampled_tokens,
        "response_tokens": episode.response_tokens,
        "messages": list(episode.messages),
    }


def overlong(task: Task) -> Prediction:
    return {**_about(task), "prediction": None, "scores": {"em": 0.0, "f1": 0.0}, "end": "overlong"}


def summarize(by_task: Sequence[Sequence[Prediction]], counts: Mapping[str, int]) -> dict[str, Any]:
    """A task counts once, with the mean of its samples. One with no score is not in `n`."""
    rows = [(samples[0]["source"], _values(samples)) for samples in by_task]
    played = [sample for samples in by_task for sample in samples if sample["end"] != "overlong"]
    ends = collections.Counter(sample["end"] for sample in played)
    return {
        **summary.summarize([(source, values) for source, values in rows if values]),
        "format_failures": mean(not sample["well_formed"] for sample in played if sample["scores"]),
        **{f"end_{end}": ends[end] / len(played) for end in End},
        **{name: counts.get(name, 0) for name in EVENTS},
        "scorer_failures": sum(not sample["scores"] for sample in played),
        "overlong_prompts": sum(samples[0]["end"] == "overlong" for samples in by_task),
    }


def _about(task: Task) -> Prediction:
    return {"source": task.source, "question": task.question, "answers": list(task.answers)}


def _values(samples: Sequence[Prediction]) -> dict[str, float]:
    if not (scores := [sample["scores"] for sample in samples if sample["scores"]]):
        return {}
    names = dict.fromkeys(name for score in scores for name in score)
    values = {name: mean(score.get(name, math.nan) for score in scores) for name in names}
    if len(samples) > 1 and not math.isnan(values["em"]):
        right = sum(score["em"] == 1 for score in scores)
        for k in sorted({len(samples), *(2**i for i in range(len(samples).bit_length()))}):
            values[f"pass@{k}"] = summary.pass_at(k, right, len(scores))
    for name in ("tool_calls", "sampled_tokens", "response_tokens"):
        values[f"{name}_per_task"] = mean(sample.get(name, math.nan) for sample in samples)
    return values
