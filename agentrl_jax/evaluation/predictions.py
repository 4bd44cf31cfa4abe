"""An evaluation's episodes as records, and the summary that follows from those."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.agents.program import EVENTS, OVERLONG
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.evaluation import summary
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout.metrics import mean, named_values, share
from agentrl_jax.runs.folder import write_lines
from agentrl_jax.runs.storage import locate

Prediction = dict[str, Any]
_FILE_START = b'{"task":'


def predicted(task: Task, episode: Episode, score: Score | None, sampled_tokens: int) -> Prediction:
    """The record of an episode. Without a score, its "scores" are empty."""
    return {
        **_about(task),
        "prediction": episode.answer,
        "scores": named_values(score) if score else {},
        "well_formed": score.well_formed if score else None,
        "end": episode.end,
        "tool_calls": len(episode.texts("tool")),
        "sampled_tokens": sampled_tokens,
        "response_tokens": episode.response_tokens,
        "messages": list(episode.messages),
    }


def overlong(task: Task) -> Prediction:
    """The record of a task whose prompt is over the limit. It counts as wrong."""
    return {**_about(task), "prediction": None, "scores": {"em": 0.0, "f1": 0.0}, "end": OVERLONG}


def summarize(by_task: Sequence[Sequence[Prediction]], counts: Mapping[str, int]) -> dict[str, Any]:
    """A task counts once, with the mean of its samples. One with no score is not in "n"."""
    scored_tasks = [
        (samples[0]["source"], _values(samples))
        for samples in by_task
        if any(sample["scores"] for sample in samples)
    ]
    played_tasks = [samples for samples in by_task if samples[0]["end"] != OVERLONG]
    played = [sample for samples in played_tasks for sample in samples]
    scored = [sample for sample in played if sample["scores"]]
    return {
        **summary.summarize(scored_tasks),
        "format_failures": share(not sample["well_formed"] for sample in scored),
        **{f"end_{end}": share(sample["end"] == end for sample in played) for end in End},
        **{name: counts.get(name, 0) for name in EVENTS},
        "scorer_failures": len(played) - len(scored),
        "overlong_prompts": len(by_task) - len(played_tasks),
    }


def write_predictions(name: str | None, rows: list[Prediction] | None) -> None:
    """Writes the rows as JSON Lines to the file `name`, if there is one, on the first host.

    Without rows, it only tries the place, so that no evaluation is lost for want of one.
    """
    if not name or not hosts.is_first():
        return
    try:
        path = locate(name)
        if path.exists() and path.read_bytes()[: len(_FILE_START)] not in (b"", _FILE_START):
            raise UsageError(f"`predictions={name}` holds something else. Choose another file.")
        if rows or not path.exists():
            write_lines(path, rows or [])
    except OSError as error:
        raise UsageError(f"Cannot write `predictions={name}`: {error.strerror}.") from None


def _about(task: Task) -> Prediction:
    return {"source": task.source, "question": task.question, "answers": list(task.answers)}


def _values(samples: Sequence[Prediction]) -> dict[str, float]:
    """The means over one task's samples, of which at least one has scores."""
    scores = [sample["scores"] for sample in samples if sample["scores"]]
    names = dict.fromkeys(name for score in scores for name in score)
    values = {name: mean(score.get(name, math.nan) for score in scores) for name in names}
    if len(samples) > 1 and not math.isnan(values["em"]):
        right = [score["em"] for score in scores].count(1)
        powers_of_two = [2**i for i in range(len(samples).bit_length())]
        for k in sorted({*powers_of_two, len(samples)}):
            values[f"pass@{k}"] = summary.pass_at(k, right, len(scores))
    for name in ("tool_calls", "sampled_tokens", "response_tokens"):
        values[f"{name}_per_task"] = mean(sample.get(name, math.nan) for sample in samples)
    return values
