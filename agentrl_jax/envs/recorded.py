"""What a run records of the objects that Python callers pass as settings."""

import json
from collections.abc import Mapping
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import reference_to
from agentrl_jax.runs.settings import IN_PYTHON


def recordable(value: Any) -> Any:
    """A function's importable name, or a dictionary's JSON. `IN_PYTHON` if there is none."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        try:
            return json.dumps(dict(value)) if value else None
        except (TypeError, ValueError):
            return IN_PYTHON
    if isinstance(value, list | tuple):
        names = [recordable(item) for item in value]
        if IN_PYTHON in names:
            return IN_PYTHON
        return ",".join(names) or None
    return reference_to(value) or IN_PYTHON


def is_lost(value: Any) -> bool:
    """Whether a recorded value only says that an object was passed."""
    return isinstance(value, str) and value == IN_PYTHON


def refuse_lost(value: Any, setting: str) -> None:
    if is_lost(value):
        raise UsageError(
            f"The run was given `{setting}` as a Python object, which it could not record. "
            f"Give `{setting}` again."
        )
