"""How a job waits: its deadline, and the one event loop on which all coroutines run."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from agentrl_jax.tools.stepping import Stepped, Stepper

_SECONDS_BETWEEN_CHECKS = 0.1
_LEAST_PATIENCE = 1.0  # The seconds for which any coroutine may block the loop.
_LOOP = asyncio.new_event_loop()
_STEPPER = Stepper(_LOOP)
_THREAD = threading.Thread(target=_LOOP.run_forever, name="agentrl-async", daemon=True)
_STARTING = threading.Lock()


@dataclasses.dataclass
class Deadline:
    """A time on the monotonic clock, which stands still while the job waits `in_line`.

    Attributes:
      allowed: the seconds that the job was given.
      lines: how many lines it is waiting in.
      stopped_at: when it joined the first of them.
    """

    at: float = math.inf
    allowed: float = math.inf
    lines: int = 0
    stopped_at: float = 0.0

    def seconds_left(self) -> float:
        now = self.stopped_at if self.lines > 0 else time.monotonic()
        return self.at - now


DEADLINE = contextvars.ContextVar[Deadline]("deadline")
# What jobs have left open for later ones. Their executor calls each of these when it closes.
LEFT_OPEN = contextvars.ContextVar[set[Callable[[], None]]]("left_open")


def is_late() -> bool:
    """Whether the job that calls this has been given up."""
    return DEADLINE.get(Deadline()).seconds_left() <= 0


def renew() -> None:
    """Gives the job that calls this all its time again, unless it has been given up."""
    deadline = DEADLINE.get(Deadline())
    if deadline.seconds_left() > 0:
        deadline.at = time.monotonic() + deadline.allowed


@contextlib.contextmanager
def in_line() -> Iterator[None]:
    """The job waits for one of our own limits, such as a rate, and is not charged for that time."""
    deadline = DEADLINE.get(Deadline())
    if deadline.lines == 0:
        deadline.stopped_at = time.monotonic()
    deadline.lines += 1
    try:
        yield
    finally:
        if deadline.lines == 1:
            deadline.at += time.monotonic() - deadline.stopped_at
        deadline.lines -= 1


def resolve(value: Any) -> Any:
    """`value` or, if it is awaitable, its result. It is cancelled when the job is given up.

    The loop lasts as long as the process, so a user's clients and locks work in every call.
    The job is not charged for the time in which another one's coroutine blocks the loop.
    """
    if not inspect.isawaitable(value):
        return value
    with _STARTING:
        if not _THREAD.is_alive():
            _LOOP.set_debug(False)  # It would object to the stepper's thread.
            _LOOP.set_task_factory(_new_task)
            _THREAD.start()
    deadline = DEADLINE.get(Deadline())
    future = asyncio.run_coroutine_threadsafe(_contained(value), _LOOP)
    checked = time.monotonic()
    while not concurrent.futures.wait([future], _SECONDS_BETWEEN_CHECKS).done:
        waited = time.monotonic() - checked
        checked += waited
        holder = _STEPPER.holder
        if holder is not None and holder is not deadline:
            deadline.at += waited
        if is_late():
            future.cancel()
            raise TimeoutError
    return future.result()


def _new_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task:
    """A task that a job began, directly or not, may block the loop for as long as the job had."""
    context = options.get("context")
    if context is None:
        context = contextvars.copy_context()
    deadline = context.get(DEADLINE)
    if deadline:
        patience = min(max(deadline.allowed, _LEAST_PATIENCE), threading.TIMEOUT_MAX)
        run = functools.partial(_STEPPER.run, holder=deadline, patience=patience)
        coroutine = Stepped(coroutine, context, run)
    return asyncio.Task(coroutine, loop=loop, **options)


async def _contained(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except (SystemExit, KeyboardInterrupt) as error:  # Either would stop the loop.
        raise RuntimeError(repr(error)) from error
