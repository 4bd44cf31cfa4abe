"""One run of a user's code, as the meeting place of its requests and their answers."""

import concurrent.futures
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from agentrl_jax.agents.hosted.exchange import Answer, Refusal, Request
from agentrl_jax.tools.waiting import LEFT_OPEN, is_late

_SECONDS_BETWEEN_CHECKS = 0.25
Lane = tuple[int, ...]  # Names one of a program's threads, the same in every run.


class Ending(NamedTuple):
    """What the code returned, or else how it failed."""

    value: Any = None
    error: str | None = None


@dataclasses.dataclass(eq=False)
class _Waiting:
    request: Request
    lane: Lane | None
    answer: concurrent.futures.Future = dataclasses.field(default_factory=concurrent.futures.Future)


class Session:
    """The user's code calls `ask` and `end`, from any threads. One job at a time calls the rest.

    Requests that are made at once are answered one after another. A program's threads are counted,
    and its requests are put in order only while none of them runs. So timing cannot change that
    order. Nothing is known of an agent's threads, and its requests go in the order of arrival.

    Make it in a job. Unless it is closed before, it closes with that job's executor.

    Attributes:
      ending: once the code has ended.
    """

    def __init__(self) -> None:
        self.ending: Ending | None = None
        self._changed = threading.Condition()
        self._arrived: list[_Waiting] = []
        self._in_order: list[_Waiting] = []
        self._current: _Waiting | None = None
        self._latest: dict[bytes, _Waiting] = {}
        self._running = 0
        self._is_closed = False
        self._closers: list[Callable[[], Any]] = []
        self._left_open = LEFT_OPEN.get(set())
        self._left_open.add(self.close)

    def ask(
        self, request: Request, *, lane: Lane | None = None, is_retry: bool = False
    ) -> concurrent.futures.Future[Answer]:
        """The thread of a `lane` must then wait for the answer. A retry gets the first one's."""
        with self._changed:
            if is_retry and request.key in self._latest:
                return self._latest[request.key].answer
            waiting = _Waiting(request, lane)
            if self._is_closed:
                waiting.answer.set_result(episode_is_over())
                return waiting.answer
            self._latest[request.key] = waiting
            self._arrived.append(waiting)
            if lane is not None:
                self._running -= 1
            self._changed.notify()
            return waiting.answer

    def add_running(self, threads: int) -> None:
        """Counts a program's threads that start or, if negative, that end."""
        with self._changed:
            self._running += threads
            self._changed.notify()

    def end(self, ending: Ending) -> None:
        with self._changed:
            self.ending = ending
            self._changed.notify()

    def next_request(self) -> Request | None:
        """Waits for a request, which is then the one to `answer`. None: the code has ended."""
        with self._changed:
            while not self.ending:
                if not self._in_order:
                    self._put_in_order()
                if self._in_order:
                    self._current = self._in_order.pop(0)
                    return self._current.request
                self._wait()
            return None

    def find(self, key: bytes, patience: float) -> bool:
        """As `next_request`, but only for the request with this key. Returns whether it came.

        Another request may be one that is made at once with it. So it is given up only after
        others have waited for `patience` seconds.
        """
        give_up_at = None
        with self._changed:
            while not self.ending:
                if not any(waiting.request.key == key for waiting in self._in_order):
                    self._put_in_order()
                for waiting in self._in_order:
                    if waiting.request.key == key:
                        self._in_order.remove(waiting)
                        self._current = waiting
                        return True
                if self._in_order and not self._running:
                    give_up_at = give_up_at or time.monotonic() + patience
                    is_program = self._in_order[0].lane is not None
                    if is_program or time.monotonic() > give_up_at:
                        return False
                self._wait()
            return False

    def answer(self, answer: Answer) -> None:
        with self._changed:
            current, self._current = self._current, None
            if current is None:  # The session has been closed.
                return
            if current.lane is not None:
                self._running += 1
        current.answer.set_result(answer)

    def on_close(self, closer: Callable[[], Any]) -> None:
        with self._changed:
            if not self._is_closed:
                self._closers.append(closer)
                return
        closer()

    def close(self) -> None:
        """Refuses all requests from now on, and stops the code."""
        with self._changed:
            self._is_closed = True
            unanswered = [*self._arrived, *self._in_order, self._current]
            closers = self._closers
            self._arrived, self._in_order, self._current, self._closers = [], [], None, []
        self._left_open.discard(self.close)
        for closer in closers:
            closer()
        for waiting in filter(None, unanswered):
            waiting.answer.set_result(episode_is_over())

    def _put_in_order(self) -> None:
        if not self._running:
            self._in_order += sorted(self._arrived, key=lambda waiting: waiting.lane or ())
            self._arrived = []

    def _wait(self) -> None:
        self._changed.wait(_SECONDS_BETWEEN_CHECKS)
        if is_late() or self._is_closed:
            raise TimeoutError


def episode_is_over() -> Refusal:
    return Refusal("This key belongs to no running episode.", "invalid_api_key", status=401)
