"""The seven benchmarks of the AT²PO paper, from FlashRAG's files (Jin et al., 2024)."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.streams import stream_records
from agentrl_jax.data.tasks import ColumnOptions, Task, parse_tasks, question_key, supporting_titles

_log = logging.getLogger(__name__)
REPOSITORY = "RUC-NLPIR/FlashRAG_datasets"


class Suite(NamedTuple):
    """The benchmark to train on, and the file to test on of each. Some publish only `dev`."""

    training: str
    tests: dict[str, str]


SUITES = {
    "multihop": Suite(
        "hotpotqa",
        {"hotpotqa": "dev", "2wikimultihopqa": "dev", "musique": "dev", "bamboogle": "test"},
    ),
    "singlehop": Suite("nq", {"nq": "test", "triviaqa": "test", "popqa": "test"}),
}


def fetch(source: str, file: str) -> Path:
    """One file of a local folder, or of a data set on the hub."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder / file
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(source, file, repo_type="dataset"))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"--source={source} is no folder, and for {file} the hub said: {reason}"
        ) from error


def prepare(
    suite: Suite, find: Callable[[str], Path], validation: int
) -> tuple[dict[str, list[Task]], dict[str, int]]:
    """Training, validation and test tasks, which share no question; and what was dropped.

    Validation questions are taken out of the training file, by their hashes.
    """
    test = [task for name, split in suite.tests.items() for task in _read(find, name, split)]
    given, tested = [*_read(find, suite.training, "train")], set(map(question_key, test))
    answered = [task for task in given if task.answers]
    unseen = [task for task in answered if question_key(task) not in tested]
    keys = sorted(
        set(map(question_key, unseen)), key=lambda key: hashlib.sha256(key.encode()).digest()
    )
    if validation >= len(keys):
        raise UsageError(f"--validation={validation} leaves none of {len(keys)} to train on.")
    held = set(keys[:validation])
    splits = {
        "train": [task for task in unseen if question_key(task) not in held],
        "validation": [*{question_key(t): t for t in unseen if question_key(t) in held}.values()],
        "test": test,
    }
    return splits, {
        "dropped_blank_answers": len(given) - len(answered),
        "dropped_test_questions": len(answered) - len(unseen),
        "dropped_repeats": len(unseen) - len(splits["train"]) - validation,
    }


def as_line(task: Task) -> str:
    row = {"question": task.question, "answers": task.answers, "data_source": task.source}
    return json.dumps(row | dict(task.columns)) + "\n"


def _read(find: Callable[[str], Path], name: str, split: str) -> Iterator[Task]:
    """As in the paper, each question ends in a question mark. Paragraphs are not kept."""
    _log.info("Reading %s/%s.jsonl.", name, split)
    path, count = find(f"{name}/{split}.jsonl"), 0
    for count, record in enumerate(stream_records(path), 1):
        (task,) = parse_tasks([record], ColumnOptions())
        columns = {"id": task.columns.get("id", count)}
        if titles := supporting_titles(task):
            columns["supporting_facts"] = {"title": titles}
        yield Task(task.question.removesuffix("?") + "?", task.answers, name, columns)
    if not count:
        raise UsageError(f"{path} holds no records.")
