"""The check of a number among a built-in environment's arguments."""

from typing import Any

from agentrl_jax.base.errors import UsageError


def check_range(name: str, value: Any, *, low: int, high: int, whole: bool = True) -> None:
    kinds = (int,) if whole else (int, float)
    if type(value) not in kinds or not low <= value <= high:
        kind = "a whole number" if whole else "a number"
        raise UsageError(f"`env_args`: {name} must be {kind} from {low} to {high}.")
