"""Runs tools and scorers on host threads, concurrently and under a deadline.

Python cannot stop a thread, so a call that misses its deadline is abandoned and its worker is
replaced; a coroutine is also cancelled. Workers are daemons, unlike those of `concurrent.futures`,
so the process can still exit.
"""

import contextlib
import dataclasses
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.errors import Halt, described
from agentrl_jax.tools import stalls
from agentrl_jax.tools.waiting import DEADLINE, LEFT_OPEN, Deadline

_log = logging.getLogger(__name__)
_MOST_WARNINGS = 5  # Per executor. The metrics count every failure.


class Job(NamedTuple):
    """A function to call, and its name for the log. Jobs with equal keys have equal values."""

    name: str
    function: Callable[[], Any]
    key: Hashable | None = None


class Outcome(NamedTuple):
    """A job's value or, if it raised or timed out, what went wrong.

    It is `reused` if another job computed it.
    """

    value: Any = None
    error: str | None = None
    timed_out: bool = False
    reused: bool = False


# By key, a value, or the calls that wait for the one that is computing it.
Memo = dict[Hashable, "Outcome | list[_Call]"]


@dataclasses.dataclass
class _Group:
    tag: Any
    jobs: Sequence[Job]
    outcomes: dict[int, Outcome] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class _Call:
    group: _Group
    index: int
    deadline: Deadline = dataclasses.field(default_factory=Deadline)
    memo: Memo | None = None  # Set if its outcome goes there.

    @property
    def job(self) -> Job:
        return self.group.jobs[self.index]


class Executor:
    """Use from one thread, as a context manager. A job's time counts from when it starts."""

    def __init__(self, *, workers: int, timeout: float):
        self.pending = 0  # Groups submitted and not yet collected.
        self._most_workers = workers
        self._timeout = timeout
        self._workers = 0
        self._open_calls = 0
        self._warnings = 0
        self._todo: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[tuple[_Call, Outcome]] = queue.SimpleQueue()
        self._running: set[_Call] = set()
        self._lock = threading.Lock()
        late = f"no answer within {timeout:g} s (see `tool_timeout`)"
        self._late = Outcome(error=late, timed_out=True)
        self._closed = False
        self._left_open: set[Callable[[], None]] = set()
        self._watch = contextlib.ExitStack()

    def __enter__(self) -> "Executor":
        self._watch.enter_context(stalls.watched(self._timeout))
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        with self._lock:
            for call in self._running:
                call.deadline.at = -math.inf
        for _worker in range(self._workers):
            self._todo.put(None)
        for close in self._left_open.copy():
            close()
        self._watch.close()

    def submit(self, tag: Any, jobs: Sequence[Job], memo: Memo | None = None) -> None:
        """Starts one or more jobs. `collect` returns their outcomes together, with `tag`.

        Of the jobs with one key and one `memo`, only the first runs, unless it fails.
        """
        group = _Group(tag, jobs)
        self.pending += 1
        self._open_calls += len(jobs)
        for index, job in enumerate(jobs):
            self._start(_Call(group, index), job.key, memo)
        self._hire()

    def collect(self, *, wait: bool) -> list[tuple[Any, list[Outcome]]]:
        """The groups that have finished. With `wait`, at least one, if any is pending.

        Raises:
          Halt: if a job did.
        """
        finished: list[tuple[Any, list[Outcome]]] = []
        while self.pending:
            ended = self._next_ended(wait=wait and not finished)
            if ended is None:
                break
            call, outcome = ended
            self._record(call, outcome)
            group = call.group
            if len(group.outcomes) == len(group.jobs):
                self.pending -= 1
                outcomes = [group.outcomes[index] for index in range(len(group.jobs))]
                finished.append((group.tag, outcomes))
        return finished

    def _start(self, call: _Call, key: Hashable | None, memo: Memo | None) -> None:
        """Queues the call, unless another has computed its value or is computing it."""
        if memo is None or key is None:
            self._todo.put(call)
            return
        known = memo.get(key)
        if known is None:
            call.memo = memo
            memo[key] = []
            self._todo.put(call)
        elif isinstance(known, list):
            known.append(call)
        else:
            self._done.put((call, known))

    def _next_ended(self, *, wait: bool) -> tuple[_Call, Outcome] | None:
        """A call that has returned or was given up. Without `wait`, there may be none."""
        with contextlib.suppress(queue.Empty):
            return self._done.get_nowait()
        while True:
            patience = self._abandon_late_calls()
            try:
                return self._done.get(block=wait, timeout=patience)
            except queue.Empty:
                if not wait:
                    return None

    def _record(self, call: _Call, outcome: Outcome) -> None:
        if isinstance(outcome.value, Halt):
            raise outcome.value
        call.group.outcomes[call.index] = outcome
        self._open_calls -= 1
        self._pass_on(call, outcome)
        if outcome.error and self._warnings < _MOST_WARNINGS:
            self._warnings += 1
            _log.warning("%s failed: %s", call.job.name, outcome.error)

    def _pass_on(self, call: _Call, outcome: Outcome) -> None:
        """Gives a value to the calls that wait for it. After a failure, each tries for itself."""
        if call.memo is None:
            return
        followers = call.memo.pop(call.job.key)
        assert isinstance(followers, list)
        if outcome.error:
            for follower in followers:
                self._todo.put(follower)
            return
        reused = outcome._replace(reused=True)
        call.memo[call.job.key] = reused
        for follower in followers:
            self._done.put((follower, reused))

    def _hire(self) -> None:
        while self._workers < min(self._open_calls, self._most_workers):
            self._workers += 1
            threading.Thread(target=self._work, name="agentrl-tool", daemon=True).start()

    def _abandon_late_calls(self) -> float:
        """Returns the seconds until another call can be late."""
        with self._lock:
            left = {call: call.deadline.seconds_left() for call in self._running}
            late = {call for call, seconds in left.items() if seconds <= 0}
            self._running -= late
        for call in late:
            self._done.put((call, self._late))
        self._workers -= len(late)
        self._hire()
        return min((left[call] for call in left.keys() - late), default=self._timeout)

    def _work(self) -> None:
        LEFT_OPEN.set(self._left_open)
        while True:
            call = self._todo.get()
            if call is None or self._closed:
                return
            with self._lock:
                call.deadline.allowed = self._timeout
                call.deadline.at = time.monotonic() + self._timeout
                self._running.add(call)
            DEADLINE.set(call.deadline)
            outcome = _run(call.job)
            with self._lock:
                if call not in self._running:  # It was abandoned, and this worker replaced.
                    return
                self._running.remove(call)
            if call.deadline.seconds_left() <= 0:
                outcome = self._late
            self._done.put((call, outcome))


def _run(job: Job) -> Outcome:
    try:
        return Outcome(value=job.function())
    except Halt as halt:
        return Outcome(value=halt)  # For the thread that collects to raise.
    except BaseException as error:  # Even `sys.exit` in a tool fails only that call.
        return Outcome(error=described(error))
