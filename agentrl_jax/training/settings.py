"""A run's settings: those that are given, those that it recorded, its preset's and the defaults."""

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import (
    Options,
    Values,
    defaults_of,
    fields_of,
    kind_of,
    refuse_unknown,
    require,
)
from agentrl_jax.data.records import split_names
from agentrl_jax.envs.recorded import is_lost, recordable
from agentrl_jax.learner.learner import LearnerOptions
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.methods import presets
from agentrl_jax.methods.options import METHOD_GROUPS
from agentrl_jax.methods.stages.curriculum import CurriculumOptions
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.runs import settings as flag_file
from agentrl_jax.runs.folder import ADJUSTABLE, RunFolder
from agentrl_jax.training import setup
from agentrl_jax.training.fingerprints import TRAINED_ON
from agentrl_jax.training.models import LoraOptions, ModelOptions
from agentrl_jax.training.options import ObjectiveOptions, RunOptions, SftOptions, TrainOptions
from agentrl_jax.training.recorded_task import CODE_SETTINGS, show_what_will_run, task_to_train_on
from agentrl_jax.training.tracking import TrackingOptions

_MODEL_AND_TASK = (ModelOptions, LoraOptions, *setup.GROUPS)
_UPDATE = (OptimizerOptions, LearnerOptions)
TRAIN_GROUPS: tuple[type[Options], ...] = (
    *_MODEL_AND_TASK,
    RunOptions,
    TrainOptions,
    CurriculumOptions,
    *METHOD_GROUPS,
    *_UPDATE,
    Sampling,
    EngineOptions,
    TrackingOptions,
)
SFT_GROUPS: tuple[type[Options], ...] = (
    *_MODEL_AND_TASK,
    RunOptions,
    SftOptions,
    ObjectiveOptions,
    *_UPDATE,
    EngineOptions,
    TrackingOptions,
)
SFT_DEFAULTS: Values = {"learning_rate": 2e-5}
_OF_OBJECTIVE: dict[Any, Values] = {"dpo": {"learning_rate": 1e-6}, "kto": {"learning_rate": 1e-6}}

_PATHS = ("model", "train_data", "eval_data", "corpus", "teacher")


@dataclasses.dataclass(frozen=True)
class Command:
    """A kind of run, its groups of settings, and the defaults in which it departs from theirs."""

    name: str
    groups: tuple[type[Options], ...]
    own_defaults: Values

    @property
    def defaults(self) -> Values:
        return defaults_of(*self.groups) | self.own_defaults


TRAIN = Command("train", TRAIN_GROUPS, {})
SFT = Command("sft", SFT_GROUPS, SFT_DEFAULTS)


def resolve(
    command: Command, given: Values, *, has_tasks: bool = False
) -> tuple[Values, RunFolder]:
    """A setting is the first of: given, the run's, the model's task's, the preset's, the default.

    Args:
      command: the kind of run.
      given: the caller's settings.
      has_tasks: whether tasks are passed beside them.
    """
    defaults = command.defaults
    run = RunFolder(require(defaults | given, "run_dir"))
    run.check_usable(command.name)
    # A run that saved nothing has nothing to stay true to, so a whole command starts it afresh.
    if run.saved_steps() or ("model" not in given and run.flags.exists()):
        recorded = recorded_settings(command, run)
        refuse_changes(run, recorded, given)
        show_what_will_run(run, {name: x for name, x in recorded.items() if name not in given})
        values = _with_preset_objects(recorded) | given
        manifest = run.manifest()
        if command is TRAIN and manifest and manifest.format_version == 1:
            # It passed no setting to a user's function, which never saw the recorded values.
            values = presets.with_own_defaults(values, given)
    elif command is TRAIN:
        values = defaults | with_preset(given) | task_to_train_on(given, has_tasks=has_tasks)
        values = presets.with_own_defaults(values, given)
    else:
        values = defaults | _OF_OBJECTIVE.get(given.get("objective"), {}) | given
    require(values, "model")
    return values | {"run_dir": str(run.path)}, run


def recorded_settings(command: Command, run: RunFolder) -> Values:
    return command.defaults | flag_file.read(run.read_flags(), fields_of(*command.groups))


def refuse_changes(run: RunFolder, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """It leaves the data to `fingerprints`, which goes by their content."""
    changes, unchecked = [], {*ADJUSTABLE, *TRAINED_ON}
    for name, value in given.items():
        if name not in unchecked and recordable(value) != recorded.get(name):
            changes.append(f"`{name}` was {recorded.get(name)} and is now {recordable(value)}")
    if changes:
        raise UsageError(
            f"{run.path} holds a run with other settings: {', '.join(changes)}. Undo that to "
            f"resume it, or start from its weights with `model={run.path}` and a new `run_dir`."
        )


def with_preset(given: Values) -> Values:
    """Adds the settings of their method's preset. Those of a user's are read as flags are."""
    if is_lost(given.get("method")):
        return given
    values, fields = presets.with_preset(given), fields_of(*TRAIN_GROUPS)
    from_preset = {name: value for name, value in values.items() if name not in given}
    refuse_unknown(from_preset, fields, f"The preset {given.get('method')}")
    for name, value in from_preset.items():
        if kind_of(fields[name]) is bool and value in (0, 1, "0", "1"):
            values[name] = bool(int(value))
        elif isinstance(value, str | numbers.Real | os.PathLike):
            values |= flag_file.read(flag_file.as_argument(name, value), fields)
    return values


def with_absolute_paths(given: Values) -> Values:
    """Makes the names of files absolute, so that the run resumes from any working folder."""
    values = dict(given)
    for name, value in given.items():
        if isinstance(value, os.PathLike):
            values[name] = value = os.fspath(value)
        if isinstance(value, str) and value and name in _PATHS:
            values[name] = absolute(value)
        if isinstance(value, str) and name in CODE_SETTINGS:
            values[name] = re.sub(r"[^,]+\.py(?=:)", lambda file: absolute(file[0]), value)
    return values


def absolute(names: str) -> str:
    """Makes those of comma-separated names absolute that are files or folders."""
    results = []
    for name in split_names(names):
        path = os.path.expanduser(name)
        results.append(os.path.realpath(path) if os.path.exists(path) else name)
    return ",".join(results)


def _with_preset_objects(recorded: Values) -> Values:
    """What a user's preset holds that has no name, such as a lambda, is taken from it again."""
    lost = [name for name, value in recorded.items() if is_lost(value)]
    if not lost or "method" in lost or "method" not in recorded:
        return recorded
    preset = presets.preset_settings(recorded["method"])
    return recorded | {name: preset[name] for name in lost if name in preset}
