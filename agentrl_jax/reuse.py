"""Sharing compiled programs between the commands that one process runs.

JAX knows a program by its function object, and each command builds new ones. For a small model,
tracing them again takes longer than training.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

Program = TypeVar("Program")
_kept = contextvars.ContextVar[dict[Hashable, Any] | None]("kept", default=None)


@contextlib.contextmanager
def sharing_programs() -> Iterator[None]:
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def shared(build: Callable[[], Program], *inputs: Any) -> Program:
    """`build()`, or within `sharing_programs` its earlier result for equal `inputs`."""
    if (kept := _kept.get()) is None:
        return build()
    if (key := _signature(inputs)) not in kept:
        kept[key] = build()
    return kept[key]


def _signature(value: Any) -> Hashable:
    """Equal for values built alike. A function, or an array, equals only itself."""
    parts: Any
    kind: Any = type(value)
    if isinstance(value, functools.partial):
        parts = value.func, value.args, value.keywords
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = value
    else:
        return kind, value if isinstance(value, Hashable) else object()
    return kind, tuple(map(_signature, parts))
