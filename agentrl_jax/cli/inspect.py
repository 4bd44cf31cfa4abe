"""`agentrl inspect`."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, build, option
from agentrl_jax.cli import tasks as task_flags
from agentrl_jax.cli.environments import EnvOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.conversations import parse_conversation
from agentrl_jax.data.documents import TEXT_COLUMNS, own_paragraphs, parse_documents
from agentrl_jax.data.records import Record, read_records
from agentrl_jax.data.tasks import (
    ColumnOptions,
    Task,
    has_question,
    overlap,
    parse_tasks,
    question_key,
    read_tasks,
)
from agentrl_jax.runs.drawing import printable

_log = logging.getLogger(__name__)
_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class InspectOptions(Options):
    model: str | None = option(None, "Shows the prompt that this model would see, in --env.")


FLAGS = Flags("inspect", InspectOptions, *task_flags.GROUPS, positional="eval_data")


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = task_flags.with_recorded_task(FLAGS, FLAGS.given(arguments))
    if not values["eval_data"]:
        values |= {"eval_data": values["train_data"], "train_data": None}
    if values["eval_data"]:
        result = _file(values)
    elif values["env"]:
        result = _tasks(task_flags.Setup(values).evaluation()[1])
    else:
        raise UsageError("Name a file, as in `agentrl inspect questions.csv`, or an --env.")
    _log.info("%s", ", ".join(f"{k} {v}" for k, v in result.items() if k != "first"))
    for record in result["first"]:
        _log.info("  %s", printable(str(record))[:200])
    if values["model"] and result["kind"] != "tasks":
        raise UsageError(f"Remove --model: the file holds {result['kind']}, which are no prompts.")
    if values["model"]:
        result |= _prompt(values)
    elif values["eval_data"] and build(EnvOptions, values).name:
        _log.warning("Without --model, the environment's flags are not checked.")
    return result


def _file(values: Values) -> dict[str, Any]:
    columns = build(ColumnOptions, values)
    headers = (*columns.questions, *columns.answers, *TEXT_COLUMNS, "title")
    first, *_ = records = list(read_records(values["eval_data"], headers))
    if not (columns.question_column or has_question(first, columns)):
        if "messages" in first.fields:
            talks = [parse_conversation(record) for record in records]
            return {"kind": "conversations", "n": len(talks), "first": talks[:_SHOWN]}
        if _is_document(first):
            return _documents(records)
    result = _tasks(tasks := parse_tasks(records, columns))
    if values["train_data"]:
        result["overlap"] = len(overlap(read_tasks(values["train_data"], columns), tasks))
    return result


def _is_document(record: Record) -> bool:
    try:
        return bool(parse_documents(record))
    except UsageError:
        return False


def _documents(records: Sequence[Record]) -> dict[str, Any]:
    pages = [page for record in records for page in parse_documents(record)]
    return {
        "kind": "documents",
        "n": len(pages),
        "repeats": len(pages) - len(set(pages)),
        "first": [page._asdict() for page in pages[:_SHOWN]],
    }


def _tasks(tasks: Sequence[Task]) -> dict[str, Any]:
    return {
        "kind": "tasks",
        "n": len(tasks),
        "sources": dict(collections.Counter(task.source for task in tasks)),
        "columns": list(dict.fromkeys(name for task in tasks for name in task.columns)),
        "blank_answers": sum(not task.answers for task in tasks),
        "repeats": len(tasks) - len({(question_key(t), str(t.columns.get("seed"))) for t in tasks}),
        "paragraphs": len({page for task in tasks for page in own_paragraphs(task.columns)}),
        "first": [
            {"question": task.question, "answers": list(task.answers), "source": task.source}
            for task in tasks[:_SHOWN]
        ],
    }


def _prompt(values: Values) -> dict[str, Any]:
    from agentrl_jax.training.policy import open_policy  # Only this needs JAX, which loads slowly.

    env, tasks = (setup := task_flags.Setup(values)).evaluation()
    rules = setup.rules(env, open_policy(values["model"], with_weights=False))
    tokens = rules.start(tasks[0])[1]
    prompt = rules.chat.tokenizer.decode(tokens, special=True)
    overlong = sum(not rules.fits(task) for task in tasks)
    shown = "\n".join(map(printable, prompt.split("\n")))
    _log.info("\nThe first prompt, in %d tokens:\n\n%s\n", len(tokens), shown)
    _log.info("%d of %d prompts are over %d tokens.", overlong, len(tasks), rules.longest_prompt)
    return {
        "prompt": prompt,
        "prompt_tokens": len(tokens),
        "overlong_prompts": overlong,
        "tools": [schema._asdict() for schema in rules.dialogue.schemas],
    }
