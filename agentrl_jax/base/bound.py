"""A function with some of its arguments, as a value."""

import functools
from collections.abc import Hashable


class Bound(functools.partial):
    """A `functools.partial` that equals any other made of equal parts, which must be hashable.

    JAX knows a program by its function. Two runs with equal settings therefore share their
    compiled programs if their functions are `Bound`, and do not if they are plain partials.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bound) and self._parts() == other._parts()

    def __hash__(self) -> int:
        return hash(self._parts())

    def _parts(self) -> Hashable:
        return self.func, self.args, frozenset(self.keywords.items())
