"""Dataclass fields that describe themselves, so that a setting is defined in one place.

The command line turns each such field into a flag of the same name.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from agentrl_jax.errors import UsageError


def option(
    default: Any,
    description: str,
    *,
    low: float | None = None,
    high: float | None = None,
    choices: Sequence[str] | None = None,
    text: bool = False,
) -> Any:
    """A field with help and, optionally, inclusive bounds or choices. `text` may be an @FILE."""
    metadata = {"help": description, "low": low, "high": high, "choices": choices, "text": text}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Options:
    """Base of the frozen configs: checks each `option` against its bounds and choices."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None and (need := _unmet(value, **field.metadata)):
                raise UsageError(f"--{field.name}={value}: it must be {need}.")


def _unmet(
    value: Any, low: float | None, high: float | None, choices: Sequence[str] | None, **_: Any
) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if low is not None and value < low:
        return f"at least {low}"
    if high is not None and value > high:
        return f"at most {high}"
    if choices is not None and value not in choices:
        return "one of " + ", ".join(choices)
    return None
