"""SIGTERM as a request to save and stop."""

import contextlib
import dataclasses
import signal
from collections.abc import Iterator


class Preempted(BaseException):
    """The run was told to stop. Like `KeyboardInterrupt`, it passes `except Exception`."""


@dataclasses.dataclass
class _State:
    requested: bool = False
    interruptible: bool = False


_state = _State()


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Within it, SIGTERM only sets `requested`, or ends an `interruptible` block."""

    def handle(*_: object) -> None:
        _state.requested = True
        if _state.interruptible:
            _state.interruptible = False
            raise Preempted

    previous = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
        _state.requested = False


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
