"""Text to SQL: the policy may try queries, and its answer is one query.

A task has the columns `schema`, for the prompt, and `sql`, a query that is right. Its data is the
SQLite file `database` or, if the task is generated, several `fillings` of the schema.
"""

import collections
import random
from collections.abc import Iterator

from agentrl_jax.base.errors import Halt, ToolError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin import sql_tasks
from agentrl_jax.envs.builtin.bounds import check_range
from agentrl_jax.envs.builtin.synthesis import Synthesis
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import Episode
from agentrl_jax.tools import sqlite

_ROWS_SHOWN = 10


def sql(rows: int = 8, themes: int = len(sql_tasks.THEMES)) -> Environment:
    """The arguments shape the tasks that it generates, if it is given none.

    Args:
      rows: in each of the two tables.
      themes: how many schemas there are.
    """
    check_range("rows", rows, low=4, high=90)
    check_range("themes", themes, low=1, high=len(sql_tasks.THEMES))
    return Environment(
        tools=[query],
        reward=reward,
        instruction="{schema}\n\n{question} Answer with one SQLite query.",
        answer_format="answer_tag",
        generate=Synthesis(lambda rng, _: sql_tasks.draw(rng, themes, rows), verify),
        demonstrate=demonstrate,
    )


def query(task: Task, sql: str) -> list:
    """Runs a SQL query, and shows its first rows."""
    return next(_results(task, sql))[:_ROWS_SHOWN]


def reward(task: Task, episode: Episode) -> dict[str, float]:
    """1 if the answer has the right query's rows, in any order and on every filling. Else 0."""
    wanted = _wanted(task)
    answer = (episode.answer or "").strip().removeprefix("```sql").strip("`")
    try:
        found = [collections.Counter(rows) for rows in _results(task, answer)]
    except ToolError:
        return {"reward": 0.0, "valid": 0.0}
    return {"reward": float(found == wanted), "valid": 1.0}


def verify(task: Task) -> bool:
    """The right query has rows on each filling, and not the same ones, which a constant could."""
    first, *others = wanted = _wanted(task)
    has_rows = all(rows and (None,) not in rows for rows in wanted)
    return has_rows and first not in others


def demonstrate(task: Task, rng: random.Random) -> Iterator[Move]:
    """Tries the right query, and gives it."""
    yield Move("query", {"sql": _column(task, "sql")})
    yield Move(answer=_column(task, "sql"))


def _wanted(task: Task) -> list[collections.Counter]:
    try:
        return [collections.Counter(rows) for rows in _results(task, _column(task, "sql"))]
    except ToolError as error:
        raise ValueError(f"the task's own query fails: {error.reason}") from None


def _results(task: Task, sql: str) -> Iterator[list[tuple]]:
    if "fillings" not in task.columns or "database" in task.columns:
        yield sqlite.rows_in_file(sql, _column(task, "database"))
        return
    for filling in task.columns["fillings"]:
        yield sqlite.rows_after_script(sql, f"{task.columns['schema']}\n{filling}")


def _column(task: Task, name: str) -> str:
    if not task.columns.get(name):
        raise Halt(f"`env=sql` needs a column {name!r}, which {task.question!r:.60} lacks.")
    return task.columns[name]
