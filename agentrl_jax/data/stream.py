"""Drawing a step's items from an endless stream."""

from collections.abc import Callable
from typing import TypeVar

from agentrl_jax.base.errors import UsageError

Item = TypeVar("Item")
_PATIENCE = 1000


def draw(
    stream: Callable[[int], Item | None], position: int, count: int, hint: str
) -> tuple[list[Item], int]:
    """The next `count` items that are not None, and the position after them."""
    items: list[Item] = []
    misses = 0
    while len(items) < count:
        item = stream(position)
        position += 1
        misses = misses + 1 if item is None else 0
        if misses == _PATIENCE:
            raise UsageError(f"{_PATIENCE} tasks in a row are too long. {hint}")
        if item is not None:
            items.append(item)
    return items, position
