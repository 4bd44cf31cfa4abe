"""Choosing among scored episodes, and laying them out as records to train on."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.options import Options, option
from agentrl_jax.evaluation.transcripts import Transcript

Record = dict[str, Any]
# Each layout, and the `objective` that trains on it.
LAYOUTS = {"conversations": "likelihood", "pairs": "dpo", "labels": "kto"}


@dataclasses.dataclass(frozen=True)
class ChoiceOptions(Options):
    layout: str = option(
        "conversations",
        "What is written: the distinct good episodes, each task's best and worst as a pair, or "
        "every episode with a label.",
        choices=[*LAYOUTS],
    )
    min_reward: float = option(1.0, "An episode is good if it earns at least this.")
    speaker: str | None = option(None, "Of an agent or a program, keep only this role's replies.")


class Scored(NamedTuple):
    """One episode. `task` and `sample` count from 0."""

    task: int
    sample: int
    reward: float
    transcripts: Sequence[Transcript]


def records_of(episodes: Sequence[Scored], options: ChoiceOptions) -> Iterator[Record]:
    """The records of one task's episodes."""
    if options.layout == "pairs":
        yield from _pair(episodes, options.min_reward)
        return
    seen = set()
    for episode in episodes:
        is_good = episode.reward >= options.min_reward
        about = {"task": episode.task, "sample": episode.sample, "reward": episode.reward}
        for prompt, completion, columns in episode.transcripts:
            if options.speaker not in (None, columns.get("speaker")):
                continue
            if options.layout == "labels":
                laid_out = {"prompt": prompt, "completion": completion, "label": is_good}
                yield laid_out | columns | about
                continue
            given = [{**x, "weight": 0} if x["role"] == "assistant" else x for x in prompt]
            record = {"messages": [*given, *completion]} | columns
            text = json.dumps(record)
            if is_good and text not in seen:
                seen.add(text)
                yield record | about


def _pair(episodes: Sequence[Scored], min_reward: float) -> Iterator[Record]:
    """The best against the worst, if that is good and better."""
    episodes = [episode for episode in episodes if episode.transcripts]
    if not episodes:
        return
    best = max(episodes, key=lambda episode: episode.reward)
    worst = min(episodes, key=lambda episode: episode.reward)
    (chosen,), (rejected,) = best.transcripts, worst.transcripts
    is_better = best.reward > worst.reward and chosen.completion != rejected.completion
    if is_better and best.reward >= min_reward:
        yield {
            "prompt": chosen.prompt,
            "chosen": chosen.completion,
            "rejected": rejected.completion,
            **chosen.columns,
            "task": best.task,
            "chosen_reward": best.reward,
            "rejected_reward": worst.reward,
        }
