"""Questions with their answers, from the layouts of the common benchmarks and of plain tables."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.data.answers import accepted_answers
from agentrl_jax.data.records import Columns, Record, read_records

_QUESTIONS = ("question", "extra_info.question", "problem", "query", "prompt", "questions")
_ANSWERS = (
    *("answer", "answers", "golden_answers", "answer_aliases"),
    *("reward_model.ground_truth", "ground_truth"),
)
_ABSENT = object()


@dataclasses.dataclass(frozen=True)
class Task:
    """One question.

    Attributes:
      question: its text.
      answers: every accepted answer; maybe none.
      source: the benchmark or file that it came from.
      columns: the whole record. In a table, every value is text.
    """

    question: str
    answers: tuple[str, ...] = ()
    source: str = ""
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class ColumnOptions(Options):
    question_column: str | None = option(None, "Such as a.b for a nested one. Unset: found.")
    answer_column: str | None = option(None, "Unset: found, if there is one.")
    source_column: str | None = option(None, "Groups the scores. Unset: data_source, or the file.")

    @property
    def questions(self) -> Sequence[str]:
        return [self.question_column] if self.question_column else _QUESTIONS

    @property
    def answers(self) -> Sequence[str]:
        return [self.answer_column] if self.answer_column else _ANSWERS


def read_tasks(names: str, columns: ColumnOptions | None = None) -> list[Task]:
    """Reads comma-separated files or `tfds:` sources."""
    columns = columns or ColumnOptions()
    return parse_tasks(read_records(names, (*columns.questions, *columns.answers)), columns)


def parse_tasks(records: Iterable[Record], columns: ColumnOptions) -> list[Task]:
    tasks, unseen = [], {columns.answer_column, columns.source_column} - {None}
    for record in records:
        try:
            for fields in _questions(record.fields):
                tasks.append(_task(record._replace(fields=fields), columns))
                unseen = {name for name in unseen if _find(fields, str(name)) is _ABSENT}
        except UsageError:
            raise
        except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
            problem = f"a column has an unknown layout ({error!r})"
            raise UsageError(f"{record.place}: {problem}.") from None
    if unseen:
        raise UsageError(f"{record.place}: no column {unseen.pop()!r}; {_listed(record.fields)}.")
    return tasks


def has_question(record: Record, columns: ColumnOptions) -> bool:
    found = (_find(record.fields, name) for name in columns.questions)
    return _is_article(record.fields) or any(value is not _ABSENT for value in found)


def supporting_titles(task: Task) -> tuple[str, ...]:
    """The pages that answer a HotpotQA, 2Wiki or MuSiQue question; MuSiQue's by hop."""
    metadata = task.columns.get("metadata")
    fields = {**task.columns, **(metadata if isinstance(metadata, dict) else {})}
    if steps := fields.get("question_decomposition"):
        title_of = {page["idx"]: page["title"] for page in fields.get("paragraphs") or ()}
        titles = [title_of.get(step.get("paragraph_support_idx")) for step in steps]
    elif isinstance(facts := fields.get("supporting_facts"), dict):
        titles = facts.get("title", [])
    else:
        titles = [fact[0] for fact in facts] if isinstance(facts, list) else []
    return tuple(dict.fromkeys(filter(None, titles)))


def overlap(training: Iterable[Task], evaluation: Iterable[Task]) -> list[Task]:
    """The evaluation tasks that are also trained on, whatever their case and spacing."""
    seen = set(map(question_key, training))
    return [task for task in evaluation if question_key(task) in seen]


def question_key(task: Task) -> str:
    return " ".join(task.question.casefold().split()).rstrip("?？. ")


def _is_article(fields: Columns) -> bool:
    pages = fields.get("paragraphs")
    return isinstance(pages, list) and any(isinstance(p, dict) and "qas" in p for p in pages)


def _questions(fields: Columns) -> Iterator[Columns]:
    """The record or, for one of SQuAD's articles, a record per question."""
    if not _is_article(fields):
        yield fields
        return
    for page in fields["paragraphs"]:
        shared = {"title": fields.get("title"), "context": page["context"]}
        yield from (Columns(shared | question) for question in page["qas"])


def _task(record: Record, columns: ColumnOptions) -> Task:
    def values(names: Sequence[str]) -> Iterator[Any]:
        found = (_find(record.fields, name) for name in names)
        return (value for value in found if value is not _ABSENT and value not in (None, ""))

    question = next(values(columns.questions), None)
    if isinstance(question, list):  # verl's `prompt`.
        question = [None, *(m["content"] for m in question if m["role"] == "user")][-1]
    if not isinstance(question, str) or not question.strip():
        raise UsageError(
            f"{record.place}: no text in a {columns.questions[0]!r} column; "
            f"{_listed(record.fields)}. Fill it in, or pass --question_column."
        )
    answers = dict.fromkeys(map(_composed, accepted_answers(list(values(columns.answers)))))
    source = next(values([columns.source_column or "data_source"]), record.source)
    return Task(_composed(question.strip()), tuple(answers), str(source), record.fields)


def _find(fields: Columns, name: str) -> Any:
    if (value := fields.get(name, _ABSENT)) is not _ABSENT or "." not in name:
        return value
    outer, _, inner = name.partition(".")
    return _find(Columns(value), inner) if isinstance(value := fields.get(outer), dict) else _ABSENT


def _listed(fields: Columns) -> str:
    return "it has " + ", ".join(map(repr, itertools.islice(fields, 12)))


def _composed(text: str) -> str:
    """macOS writes é as two characters, and a model writes it as one."""
    return unicodedata.normalize("NFC", text)
