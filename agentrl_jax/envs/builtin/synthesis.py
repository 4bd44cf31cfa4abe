"""Generated tasks that are verified, and split by their structure."""

import dataclasses
import random
import threading
from collections.abc import Callable
from typing import NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.splits import belongs

_MOST_DRAWS = 2000  # For one task.


class Candidate(NamedTuple):
    """A task that has not been verified.

    Attributes:
      structure: what it asks, whatever its wording and values. A quarter of the structures are for
        evaluation only. None suits both uses, for a task that is too simple to have one.
      identity: equal for duplicates.
    """

    task: Task
    structure: str | None
    identity: str


class Synthesis:
    """An environment's `generate`. Each task has the column "rejected", a count of failed draws.

    No task comes twice in a held-out set.

    Args:
      draw: `draw(rng, is_held_out)` proposes a task, or returns None.
      verify: plays the task's solution through the real tools, and says whether it holds.
    """

    def __init__(
        self,
        draw: Callable[[random.Random, bool], Candidate | None],
        verify: Callable[[Task], bool],
    ):
        self._draw, self._verify = draw, verify
        self._held_out: dict[str, tuple[list[Task], set[str]]] = {}
        self._lock = threading.Lock()

    def __call__(self, name: str) -> Task:
        prefix, _, number = name.rpartition("/")
        if not name.startswith("eval/") or not number.isdecimal():
            return self._first_verified(name, taken=set())
        with self._lock:
            tasks, taken = self._held_out.setdefault(prefix, ([], set()))
            while len(tasks) <= int(number):
                tasks.append(self._first_verified(f"{prefix}/{len(tasks)}", taken))
            return tasks[int(number)]

    def _first_verified(self, name: str, taken: set[str]) -> Task:
        rng, rejected = random.Random(name), 0
        for _ in range(_MOST_DRAWS):
            candidate = self._draw(rng, name.startswith("eval/"))
            if candidate is None or candidate.identity in taken:
                continue
            if candidate.structure is not None and not belongs(name, candidate.structure):
                continue
            if self._verify(candidate.task):
                taken.add(candidate.identity)
                columns = {**candidate.task.columns, "rejected": rejected}
                return dataclasses.replace(candidate.task, columns=columns)
            rejected += 1
        raise UsageError(
            f"{_MOST_DRAWS} draws gave no new task that could be verified, after {len(taken)} "
            "others. Make the environment larger in its `env_args`, or lower `limit`."
        )
