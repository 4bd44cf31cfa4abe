"""Several environments in one run, each with its share of the tasks."""

import collections
import dataclasses
import functools
import itertools
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import build, names_of, refuse_unknown
from agentrl_jax.data.tasks import ColumnOptions, Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.options import GROUPS
from agentrl_jax.envs.tasks import Tasks, listed_tasks

_PERIOD = 2520  # Tasks, after which the order of the parts repeats. 1 to 10 all divide it.
_LIMITS = (
    *("max_prompt_tokens", "max_response_tokens", "max_turns"),
    *("max_turn_tokens", "max_observation_tokens"),
)
_OF_THE_ENV = names_of(*GROUPS) - {"chat_template_args"}
_SETTINGS = {"weight", "train_data", "eval_data", *_LIMITS, *names_of(ColumnOptions), *_OF_THE_ENV}


class Part(NamedTuple):
    """An environment of a mix. `limits` replace the run's. It has no `evaluation` without tasks."""

    env: Environment
    weight: float
    limits: Mapping[str, Any]
    training: Tasks
    evaluation: Tasks | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mix(Environment):
    """Generates the tasks of its parts. The source of each begins with the name of its part."""

    parts: Mapping[str, Part] = dataclasses.field(hash=False)

    @property
    def _parts(self) -> Sequence[Environment]:
        return [part.env for part in self.parts.values()]

    @property
    def _held_out(self) -> int:
        for name, part in self.parts.items():
            if part.evaluation is None:
                raise UsageError(f"To evaluate the mix, give its part {name!r} an eval_data.")
        return sum(len(part.evaluation or ()) for part in self.parts.values())

    def part_of(self, task: Task) -> tuple[str, Task]:
        """The name of the task's part, and the task as that part knows it."""
        name, _, source = task.source.partition("/")
        if name not in self.parts:
            raise UsageError(
                f"A task of the mix has the source {task.source!r}, which is none of its parts "
                f"({', '.join(self.parts)}). Give the parts their own train_data and eval_data."
            )
        return name, dataclasses.replace(task, source=source or name)

    def listed_tasks(self) -> list[Task]:
        """Those to train on that are not generated."""
        return [task for part in self.parts.values() for task in part.training.listed]


def make_mix(settings: Mapping[str, Any], environments: Callable[[Mapping[str, Any]], Any]) -> Mix:
    """From each part's settings, by its name. `environments` is `factory.Environments`."""
    if not settings:
        raise UsageError('`env=mix` needs its parts in `env_args`, as {"name": {"env": "lookup"}}.')
    parts = {}
    for name, values in settings.items():
        if not re.fullmatch(r"[\w-]+", name, re.ASCII) or not isinstance(values, Mapping):
            raise UsageError(f"A mix has settings under plain names, not {name!r}: {values!r:.60}.")
        try:
            parts[name] = _part(values, environments)
        except UsageError as error:
            raise UsageError(f"The part {name!r} of the mix: {error}") from error
    return Mix(parts=parts, generate=_Generator(parts))


def _part(values: Mapping[str, Any], environments: Callable[[Mapping[str, Any]], Any]) -> Part:
    refuse_unknown(values, _SETTINGS, "It")
    weight = values.get("weight", 1)
    if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
        raise UsageError(f"Its weight must be a number above 0, not {weight!r}.")
    columns = build(ColumnOptions, values)
    files = {
        setting: listed_tasks(values[setting], columns, setting)
        for setting in ("train_data", "eval_data")
        if values.get(setting)
    }
    env = environments(values).make([task for tasks in files.values() for task in tasks.listed])
    if env._parts:
        raise UsageError("It cannot be a mix itself.")
    usable = {setting: tasks.usable_in(env, setting) for setting, tasks in files.items()}
    generated = Tasks(generator=env) if env.generate else None
    training = usable.get("train_data", generated)
    if training is None:
        raise UsageError("It generates no tasks, so it needs a train_data.")
    limits = {name: values[name] for name in _LIMITS if name in values}
    return Part(env, float(weight), limits, training, usable.get("eval_data", generated))


class _Generator:
    """The task for each name of `Tasks`: "train/SEED/POSITION" or "eval[/SET]/NUMBER"."""

    def __init__(self, parts: Mapping[str, Part]):
        self._parts = parts
        self._order = _by_weight({name: part.weight for name, part in parts.items()})
        self._shares = collections.Counter(name for name, _ in self._order)
        for name in parts.keys() - self._shares.keys():
            raise UsageError(f"The part {name!r} has under 1/{_PERIOD} of the mix's weight.")
        self._streams = functools.cache(self._make_streams)
        self._held_out = functools.cache(self._make_held_out)

    def __call__(self, task_name: str) -> Task:
        use, *middle, number = task_name.split("/")
        if use == "eval":
            return self._held_out("/".join(middle))[int(number)]
        periods, place = divmod(int(number), _PERIOD)
        name, earlier = self._order[place]
        stream = self._streams(int(middle[0]))[name]
        return _marked(name, stream.at(periods * self._shares[name] + earlier))

    def _make_streams(self, seed: int) -> dict[str, Tasks]:
        parts = self._parts.items()
        return {name: dataclasses.replace(part.training, seed=seed) for name, part in parts}

    def _make_held_out(self, eval_set: str) -> list[Task]:
        """From the parts in turn, so that a `limit` keeps some of each."""
        by_part = []
        for name, part in self._parts.items():
            assert part.evaluation is not None
            tasks = dataclasses.replace(part.evaluation, eval_set=eval_set or None)
            by_part.append([_marked(name, task) for task in tasks])
        return [task for each in itertools.zip_longest(*by_part) for task in each if task]


def _by_weight(weights: Mapping[str, float]) -> list[tuple[str, int]]:
    """For each place of a period, its part and how often that has come before.

    Places are allotted by Sainte-Laguë's method, so that any stretch is close to the weights.
    """
    counts = dict.fromkeys(weights, 0)
    order = []
    for _ in range(_PERIOD):
        name = max(weights, key=lambda name: weights[name] / (2 * counts[name] + 1))
        order.append((name, counts[name]))
        counts[name] += 1
    return order


def _marked(name: str, task: Task) -> Task:
    source = name if task.source in ("", name) else f"{name}/{task.source}"
    return dataclasses.replace(task, source=source)
