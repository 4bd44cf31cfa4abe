"""A study's settings, and those of training that it treats apart."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, names_of, option
from agentrl_jax.training import setup

TUNING_SEED = 1_000_000
TEST_SET = "test"
OF_THE_TASK = names_of(*setup.GROUPS) - {"eval_data", "eval_set"}


@dataclasses.dataclass(frozen=True)
class StudyOptions(Options):
    seeds: str = option("0,1,2", "Each arm is trained and tested with each of these seeds.")
    learning_rates: str | None = option(
        None, "Rates to try for each arm, on a separate seed. The best one is then used."
    )
    test_data: str | None = option(
        None, "The files for the final scores. Those of `eval_data` are for tuning."
    )
    test_limit: int | None = option(
        None, "How many tasks to test and tune on. Unset, it is all, or 512 generated ones.", low=1
    )
    test_temperature: float = option(0.0, "The temperature in testing and tuning.", low=0)
    test_samples: int = option(1, "The paths per task in testing and tuning.", low=1, high=4096)

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(self.seed_list()) >= TUNING_SEED:
            raise UsageError(f"`seeds` must be below {TUNING_SEED}, which is the seed for tuning.")
        self.rate_list()
        if self.test_samples > 1 and not self.test_temperature:
            raise UsageError("With `test_samples`, set a `test_temperature`.")

    def seed_list(self) -> list[int]:
        return _numbers(self.seeds, "seeds", int)

    def rate_list(self) -> list[float]:
        if self.learning_rates is None:
            return []
        return _numbers(self.learning_rates, "learning_rates", float)


def among(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def without(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def _numbers(text: str, setting: str, kind: type) -> list[Any]:
    mistake = UsageError(f"`{setting}={text}`: write different numbers from 0, between commas.")
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        raise mistake from None
    has_repeats = len(set(numbers)) < len(numbers)
    if has_repeats or not all(0 <= number < math.inf for number in numbers):
        raise mistake
    return numbers
