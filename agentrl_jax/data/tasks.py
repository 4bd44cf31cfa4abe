"""Questions with their answers, and the order in which training meets them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from agentrl_jax.data.records import Record, read_records
from agentrl_jax.errors import UsageError

Item = TypeVar("Item")
_ANSWER_COLUMNS = ("answer", "answers", "golden_answers", "answer_aliases")


@dataclasses.dataclass(frozen=True)
class Task:
    """One question.

    Attributes:
      question: its text.
      answers: every accepted answer.
      source: the benchmark or file that it came from.
      columns: the whole record.
      supporting_titles: the pages that answer it, where the file names them.
    """

    question: str
    answers: tuple[str, ...]
    source: str
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    supporting_titles: tuple[str, ...] = ()


def read_tasks(paths: str) -> list[Task]:
    """Reads comma-separated files of questions: HotpotQA, MuSiQue, FlashRAG, verl and the like."""
    return [parse_task(record) for record in read_records(paths)]


def parse_task(record: Record) -> Task:
    fields = record.fields
    try:
        prompt = [m["content"] for m in fields.get("prompt") or () if m["role"] == "user"]
    except (KeyError, TypeError):
        prompt = []
    try:
        extra = fields.get("extra_info") or {}
        question = fields.get("question") or extra.get("question") or "".join(prompt[-1:])
        gold = [fields.get(name) for name in _ANSWER_COLUMNS]
        gold.append((fields.get("reward_model") or {}).get("ground_truth"))
        answers, titles = tuple(dict.fromkeys(_strings(gold))), _supporting_titles(fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{record.place}: a column has an unknown layout ({error!r}).") from None
    if not isinstance(question, str) or not question.strip():
        columns = ", ".join(itertools.islice(fields, 10))
        raise UsageError(f'{record.place}: no text in a "question" column; it has {columns}.')
    source = str(fields.get("data_source") or record.path.stem)
    return Task(question.strip(), answers, source, fields, titles)


def spread(tasks: Sequence[Task], limit: int | None) -> list[Task]:
    """The first `limit` tasks, taken from the sources in turn."""
    if limit is None:
        return list(tasks)
    by_source = collections.defaultdict(list)
    for task in tasks:
        by_source[task.source].append(task)
    rounds = itertools.zip_longest(*by_source.values())
    return [task for turn in rounds for task in turn if task is not None][:limit]


def shuffled(items: Sequence[Item], seed: int) -> Callable[[int], Item]:
    """The item at each position of an endless stream, reshuffled every epoch.

    It has no state, so a run resumes from a position alone.
    """

    @functools.lru_cache(maxsize=2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(items))

    return lambda position: items[order(position // len(items))[position % len(items)]]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _strings(value["target"] if "target" in value else value["text"])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif value is not None:
        yield from filter(None, (part.strip() for part in str(value).split("<|answer_split|>")))


def _supporting_titles(fields: Mapping[str, Any]) -> tuple[str, ...]:
    if steps := fields.get("question_decomposition"):  # MuSiQue, in the order of its hops.
        title_of = {page["idx"]: page["title"] for page in fields.get("paragraphs") or ()}
        titles = [title_of.get(step.get("paragraph_support_idx")) for step in steps]
    elif isinstance(facts := fields.get("supporting_facts") or [], dict):
        titles = facts["title"]
    else:
        titles = [title for title, _ in facts]
    return tuple(dict.fromkeys(filter(None, titles)))
