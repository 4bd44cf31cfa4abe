"""The tasks of a run, and the order in which training meets them."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from agentrl_jax.base.arguments import is_path, paths_text, whole_number, wrong_type
from agentrl_jax.base.errors import UsageError, blamed, reading
from agentrl_jax.base.options import (
    Options,
    Values,
    build,
    names_of,
    option,
    refuse_unknown,
)
from agentrl_jax.data.order import shuffled, spread
from agentrl_jax.data.records import as_record
from agentrl_jax.data.sequences import Selection
from agentrl_jax.data.tasks import ColumnOptions, Task, parse_tasks, read_tasks
from agentrl_jax.envs.environment import Environment, is_hosted
from agentrl_jax.runs.settings import IN_PYTHON

_log = logging.getLogger(__name__)
_GENERATED_EVAL_TASKS = 512
_AS_SOURCES = "as files, hf:OWNER/NAME/SPLIT or tfds:NAME/SPLIT, between commas"
_SOURCES = "files, a list of Task objects or dictionaries, or an environment that generates tasks"


@dataclasses.dataclass(frozen=True)
class DataOptions(Options):
    train_data: str | None = option(None, f"The tasks to train on, {_AS_SOURCES}.", objects=True)
    eval_data: str | None = option(None, f"The tasks to evaluate on, {_AS_SOURCES}.", objects=True)
    eval_set: str | None = option(
        None, "If the environment generates its tasks, each name gives another held-out set."
    )
    limit: int | None = option(None, "Use only this many tasks, spread over their sources.", low=1)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Tasks:
    """Tasks, as `load_tasks` returns them.

    Training draws from an endless stream, with `batch` or `at`. Evaluation takes `all()`, which is
    also what `len` and iteration see. Nothing here has state, so a run resumes from its step alone.

    Attributes:
      listed: every task of the files or the list, whatever the limit. Empty if they are generated.
      files: the comma-separated files that they were read from, if any.
      generator: the environment that generates them, if one does.
      seed: decides the stream's order, or which tasks are generated for it.
      limit, eval_set, columns: as given to `load_tasks`.
    """

    listed: Sequence[Task] = ()
    files: str | None = None
    generator: Environment | None = None
    seed: int = 0
    limit: int | None = None
    eval_set: str | None = None
    columns: ColumnOptions = dataclasses.field(default_factory=ColumnOptions)

    def at(self, position: int) -> Task:
        """The task at a position of the stream, from 0. Listed tasks are reshuffled every epoch."""
        position = whole_number(position, "position", low=0)
        if not self.generator:
            return self._shuffled(position)
        if self.limit:
            position %= self.limit
        return self._generate(f"train/{self.seed}/{position}")

    def batch(self, step: int, size: int) -> list[Task]:
        """The `size` tasks of a training step. Steps count from 1."""
        step = whole_number(step, "step", low=1)
        size = whole_number(size, "size", low=1)
        first = (step - 1) * size
        return [self.at(position) for position in range(first, first + size)]

    def all(self) -> list[Task]:
        """The tasks to evaluate on: those listed, or generated ones that training never meets."""
        return list(self._chosen)

    @property
    def settings(self) -> Values:
        """What a run records, to load them again for training."""
        train_data = None if self.generator else self.files or IN_PYTHON
        choice = {"train_data": train_data, "eval_set": self.eval_set, "limit": self.limit}
        return choice | dataclasses.asdict(self.columns)

    def unanswered(self, env: Environment) -> Sequence[Task]:
        """The listed tasks that lack an answer. A world, an agent or a program needs none."""
        return () if env.world or is_hosted(env) else self._unanswered

    def usable_in(self, env: Environment, setting: str = "tasks") -> "Tasks":
        """Without the tasks that `env` cannot score, since they have no answer and it no reward.

        Args:
          env: where they will be played.
          setting: how they were given, for messages.
        """
        blank = self.unanswered(env)
        if not blank:
            return self
        if len(blank) == len(self.listed):
            if not env.reward:
                raise UsageError(f"`{setting}` has no answers. Pass `answer_column` or `reward`.")
            return self
        fate = "Only the reward scores them" if env.reward else "They are left out"
        message = "`%s`: %d of %d questions have no answer, such as %.80r. %s."
        _log.warning(message, setting, len(blank), len(self.listed), blank[0].question, fate)
        if env.reward:
            return self
        answered = (position for position, task in enumerate(self.listed) if task.answers)
        return dataclasses.replace(self, listed=Selection(self.listed, answered))

    def __len__(self) -> int:
        if self.generator:
            if available := self.generator._held_out:
                return min(self.limit or available, available)
            return self.limit or _GENERATED_EVAL_TASKS
        return len(self._chosen)

    def __iter__(self) -> Iterator[Task]:
        return iter(self._chosen)

    def __repr__(self) -> str:
        if self.generator:
            return f"Tasks(generated, {len(self)} held out, seed={self.seed})"
        return f"Tasks({len(self)} from {self.files or 'a list'}, seed={self.seed})"

    @functools.cached_property
    def _unanswered(self) -> Sequence[Task]:
        blank = (position for position, task in enumerate(self.listed) if not task.answers)
        return Selection(self.listed, blank)

    @functools.cached_property
    def _chosen(self) -> Sequence[Task]:
        if not self.generator:
            return spread(self.listed, self.limit)
        prefix = f"eval/{self.eval_set}" if self.eval_set else "eval"
        return [self._generate(f"{prefix}/{number}") for number in range(len(self))]

    @functools.cached_property
    def _shuffled(self) -> Callable[[int], Task]:
        return shuffled(self._chosen, self.seed)

    def _generate(self, name: str) -> Task:
        assert self.generator and self.generator.generate
        with blamed("The environment's `generate`"):
            task = self.generator.generate(name)
            if not isinstance(task, Task):
                raise TypeError(f"it must return a Task, not {task!r:.60}")
        return task


def load_tasks(source: Any, *, seed: int = 0, **settings: Any) -> Tasks:
    """Reads tasks, or prepares to generate them.

        tasks = load_tasks("train.jsonl")
        tasks = load_tasks([{"question": "2 + 2?", "answer": "4"}])
        tasks = load_tasks(make_env("lookup"), seed=1)
        first = tasks.batch(1, size=64)

    Args:
      source: a file or a list of files (JSON, JSON Lines, Parquet, CSV or TSV, maybe gzipped, or
        "hf:OWNER/NAME/SPLIT", or "tfds:NAME/SPLIT"); a list of `Task`s, or of dictionaries like a
        file's records; or an environment that generates tasks.
      seed: decides the order of training, or which tasks are generated for it.
      **settings:
        limit: use only this many tasks, spread over their sources.
        question_column, answer_column: such as "a.b" for a nested one. Unset: they are found.
        source_column: groups the scores. Unset: "data_source", or else the file's name.
        eval_set: of generated tasks. Each name gives another held-out set.
    """
    refuse_unknown(settings, {"limit", "eval_set", *names_of(ColumnOptions)}, "load_tasks")
    seed = whole_number(seed, "seed", low=0)
    data = build(DataOptions, settings)
    columns = build(ColumnOptions, settings)
    if isinstance(source, Environment):
        if not source.generate:
            raise UsageError("`source` is an environment that generates no tasks. Pass a file.")
        _refuse_columns(columns)
        return Tasks(generator=source, seed=seed, limit=data.limit, eval_set=data.eval_set)
    if data.eval_set:
        raise UsageError("`eval_set` is for generated tasks. Remove it.")
    tasks = listed_tasks(source, columns, "source")
    return dataclasses.replace(tasks, seed=seed, limit=data.limit)


def listed_tasks(source: Any, columns: ColumnOptions, setting: str) -> Tasks:
    """The tasks of files or of a list. `setting` is how they were given, for messages."""
    if is_path(source):
        source = [source]
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise wrong_type(setting, _SOURCES, source)
    items = list(source)
    if not items:
        raise UsageError(f"`{setting}` holds no tasks.")
    if all(is_path(item) for item in items):
        files = paths_text(items, setting)
        with reading(setting):
            listed = read_tasks(files, columns)
        return Tasks(listed=listed, files=files, columns=columns)
    if all(isinstance(item, Task) for item in items):
        _refuse_columns(columns)
        for task in items:
            _check_task(task, setting)
        return Tasks(listed=tuple(items))
    if all(isinstance(item, Mapping) for item in items):
        records = [
            as_record(dict(item), "list", f"`{setting}`, item {number}")
            for number, item in enumerate(items)
        ]
        return Tasks(listed=tuple(parse_tasks(records, columns)), columns=columns)
    kinds = " and ".join(sorted({type(item).__name__ for item in items}))
    raise UsageError(f"`{setting}` must be {_SOURCES}, not a list of {kinds}.")


def _check_task(task: Task, setting: str) -> None:
    """Text in the place of the answers would be taken for one answer per character."""
    answers = task.answers
    are_texts = isinstance(answers, list | tuple) and all(isinstance(x, str) for x in answers)
    if not isinstance(task.question, str) or not are_texts:
        raise UsageError(
            f'`{setting}` holds {task!r:.80}. Write Task("2 + 2?", ("4",)): '
            "the question is text, and the answers are a tuple of texts."
        )


def _refuse_columns(columns: ColumnOptions) -> None:
    for name, column in dataclasses.asdict(columns).items():
        if column:
            raise UsageError(f"Remove `{name}`: it is only for files and dictionaries.")
