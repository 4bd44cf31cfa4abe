"""Compiled programs are looked up by their functions, so a user's function needs a hash."""

import functools
from collections.abc import Callable


class _ByIdentity(functools.partial):
    """Equal to any other wrapper of the same object, so that they share a compiled program."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.func is other.func

    def __hash__(self) -> int:
        return id(self.func)


def hashable(function: Callable) -> Callable:
    """`function`, or a wrapper if it has no hash, as a dataclass with `__call__` may not."""
    try:
        hash(function)
    except TypeError:
        return _ByIdentity(function)
    return function
