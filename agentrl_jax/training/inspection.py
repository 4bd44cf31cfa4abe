"""What a file holds, and the prompt that a model would see. Only the latter loads JAX."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError, reading
from agentrl_jax.base.options import Values, build
from agentrl_jax.data.conversations import HEADERS, PLAYED_IN, is_conversation
from agentrl_jax.data.documents import TEXT_COLUMNS, own_paragraphs, parse_documents
from agentrl_jax.data.drafts import has_question
from agentrl_jax.data.examples import is_pair
from agentrl_jax.data.records import Record, read_records
from agentrl_jax.data.tables import column_key
from agentrl_jax.data.tasks import (
    ColumnOptions,
    Task,
    overlap,
    question_key,
    read_tasks,
    unread_columns,
)
from agentrl_jax.envs.options import EnvOptions
from agentrl_jax.envs.recorded import refuse_lost
from agentrl_jax.text.placeholders import placeholders
from agentrl_jax.training.conversations import Shown, example_in, show_conversation
from agentrl_jax.training.setup import Setup

_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Prompts:
    """The first evaluation task's prompt, and how many of all are too long."""

    first: str
    first_tokens: int
    count: int
    overlong: int
    most_tokens: int
    tools: list[dict[str, Any]]


def describe_data(values: Values) -> dict[str, Any]:
    """Counts and first records of the evaluation files, or else of the generated tasks."""
    refuse_lost(values["eval_data"], "eval_data")
    if not values["eval_data"]:
        _, generated = Setup(values).evaluation()
        return _describe_tasks(generated)
    columns = build(ColumnOptions, values)
    with reading("eval_data"):
        first = next(_records(values))
        if _is_for_sft(first, values):
            return _describe_conversations(_records(values))
        if not columns.question_column and not has_question(first, columns):
            if is_conversation(first) or "messages" in first.fields:
                return _describe_conversations(_records(values))
            if _is_document(first):
                return _describe_documents(_records(values))
        tasks = read_tasks(values["eval_data"], columns)
        unread = unread_columns(_records(values), columns)
    description = _describe_tasks(tasks) | {"left_out": _unnamed(unread, values)}
    if values["train_data"]:
        with reading("train_data"):
            training = read_tasks(values["train_data"], columns)
        description["overlap"] = len(overlap(training, tasks))
    return description


def describe_prompts(values: Values) -> Prompts:
    from agentrl_jax.training.policy import open_policy  # It loads JAX, which is slow.

    setup = Setup(values)
    env, tasks = setup.evaluation()
    rules = setup.rules(env, open_policy(values["model"], with_weights=False))
    tokens = rules.prompt(tasks[0])
    return Prompts(
        first=rules.chat.tokenizer.decode(tokens, special=True),
        first_tokens=len(tokens),
        count=len(tasks),
        overlong=len([task for task in tasks if not rules.fits(task)]),
        most_tokens=rules.longest_prompt,
        tools=[schema._asdict() for schema in rules.dialogue.schemas],
    )


def is_meant_as_conversations(values: Values, data: Mapping[str, Any]) -> bool:
    """Whether a model would get the file, which `data` describes, as conversations.

    Records that are also tasks count as tasks if an environment could score them.
    """
    if data["kind"] != "tasks" or not values["eval_data"]:
        return data["kind"] in ("conversations", "pairs")
    can_be_scored = values["reward"] or data["blank_answers"] < data["n"]
    if build(EnvOptions, values).name and can_be_scored:
        return False
    return is_conversation(next(_records(values)))


def describe_conversation(values: Values) -> Shown:
    from agentrl_jax.training.policy import open_policy  # It loads JAX, which is slow.

    model = open_policy(values["model"], with_weights=False)
    return show_conversation(values, model, _records(values))


def _unnamed(columns: Sequence[str], values: Values) -> list[str]:
    """The columns that neither prompt names in braces, whole or by a part."""
    names = placeholders(values["system_prompt"], values["instruction"])
    keys = {column_key(part) for name in names for part in (name, name.partition(".")[0])}
    return [column for column in columns if column_key(column) not in keys]


def _records(values: Values) -> Iterator[Record]:
    headers = (*build(ColumnOptions, values).headers, *TEXT_COLUMNS, "title", *HEADERS)
    return read_records(values["eval_data"], headers)


def _is_document(record: Record) -> bool:
    try:
        return bool(parse_documents(record))
    except UsageError:
        return False


def _is_for_sft(first: Record, values: Values) -> bool:
    """Whether it is an episode, or a pair whose prompt no reward would make a task of."""
    names_a_column = build(ColumnOptions, values).question_column
    is_a_task = names_a_column or values["reward"] or values["answer_column"]
    return PLAYED_IN in first.fields or (is_pair(first) and not is_a_task)


def _describe_conversations(records: Iterable[Record]) -> dict[str, Any]:
    examples = [[x.messages for x in example_in(record).conversations] for record in records]
    if len(examples[0]) > 1:
        return {"kind": "pairs", "n": len(examples), "first": examples[:_SHOWN]}
    first = [sides[0] for sides in examples[:_SHOWN]]
    return {"kind": "conversations", "n": len(examples), "first": first}


def _describe_documents(records: Iterable[Record]) -> dict[str, Any]:
    pages = [page for record in records for page in parse_documents(record)]
    return {
        "kind": "documents",
        "n": len(pages),
        "repeats": len(pages) - len(set(pages)),
        "first": [page._asdict() for page in pages[:_SHOWN]],
    }


def _describe_tasks(tasks: Sequence[Task]) -> dict[str, Any]:
    sources: collections.Counter[str] = collections.Counter()
    names: dict[str, None] = {}
    distinct = set()
    paragraphs = set()
    blank_answers = 0
    for task in tasks:
        sources[task.source] += 1
        names |= dict.fromkeys(task.columns)
        # A world's tasks may differ in their seeds alone.
        distinct.add((question_key(task), str(task.columns.get("seed"))))
        paragraphs.update(own_paragraphs(task.columns))
        if not task.answers:
            blank_answers += 1
    return {
        "kind": "tasks",
        "n": len(tasks),
        "sources": dict(sources),
        "columns": list(names),
        "blank_answers": blank_answers,
        "repeats": len(tasks) - len(distinct),
        "paragraphs": len(paragraphs),
        "first": [_shown(task) for task in tasks[:_SHOWN]],
    }


def _shown(task: Task) -> dict[str, Any]:
    shown = {"question": task.question, "answers": list(task.answers), "source": task.source}
    return shown | {"history": list(task.history)} if task.history else shown
