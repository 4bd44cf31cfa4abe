"""A request to save and stop. The command line makes one of SIGTERM."""

import contextlib
import dataclasses
from collections.abc import Iterator


class Preempted(BaseException):
    """The run was told to stop. Like `KeyboardInterrupt`, it passes `except Exception`."""


@dataclasses.dataclass
class _State:
    accepted: bool = False
    requested: bool = False
    interruptible: bool = False


_state = _State()


@contextlib.contextmanager
def accepting_requests() -> Iterator[None]:
    """For a loop that looks at `requested`, and saves before it stops."""
    _state.accepted = True
    try:
        yield
    finally:
        _state.accepted = _state.requested = False


def request() -> bool:
    """Asks the loop to stop, and returns whether there is one. Call it in the main thread.

    Raises:
      Preempted: within an `interruptible` block.
    """
    if not _state.accepted:
        return False
    _state.requested = True
    if _state.interruptible:
        _state.interruptible = False
        raise Preempted
    return True


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """For work that can be thrown away: a request raises `Preempted` at once."""
    try:
        _state.interruptible = True
        if _state.requested:
            raise Preempted
        yield
    finally:
        _state.interruptible = False


def requested() -> bool:
    return _state.requested
