"""`agentrl study`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import (
    Options,
    Values,
    build,
    names_of,
    option,
    report_unread,
    require,
)
from agentrl_jax.cli import process, report, sft, train
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.records import split_names
from agentrl_jax.report.comparison import ComparisonOptions
from agentrl_jax.report.writing import write_report
from agentrl_jax.runs.study import StudyFolder
from agentrl_jax.studies.options import StudyOptions, without
from agentrl_jax.studies.plan import Plan
from agentrl_jax.studies.runner import run_study
from agentrl_jax.training.settings import TRAIN_GROUPS


@dataclasses.dataclass(frozen=True)
class StudyFiles(Options):
    arms: str | None = option(
        None, "One flag file of `agentrl train` per arm, between commas or as arguments."
    )
    warm_start: str | None = option(None, "A flag file of `agentrl sft`, which runs once per seed.")


FLAGS = Flags(
    "study",
    StudyFiles,
    StudyOptions,
    ComparisonOptions,
    *TRAIN_GROUPS,
    DeviceOptions,
    positional="arms",
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    given = FLAGS.given(arguments)
    if given.get("coordinator"):
        raise UsageError("A study runs on one host. Remove --coordinator.")
    plan = read_plan(given)
    parts = [*plan.arms.values(), plan.warm_start or {}]
    deterministic = any(part.get("deterministic") for part in parts)
    build(DeviceOptions, given).connect(deterministic=deterministic)
    with process.saving_on_sigterm():
        run_study(plan)
    written, output = write_report(run_dir=str(plan.folder.path), tables=str(plan.folder.tables))
    return report.show(written, output)


def read_plan(given: Values) -> Plan:
    """Reads the flag files that the study's flags name. An arm is named after its file."""
    values: Values = FLAGS.defaults | given
    folder = StudyFolder(require(values, "run_dir"))
    arms = {}
    for file in split_names(require(values, "arms")):
        name = Path(file).stem
        if name in arms:
            raise UsageError(f"{file}: the name {name!r} is taken. Rename the file.")
        arms[name] = _read(train.FLAGS, file)
        for flag in sorted(names_of(DeviceOptions) & arms[name].keys()):
            raise UsageError(f"{file}: remove --{flag}, which the study sets.")
    warm_start = None
    if file := values["warm_start"]:
        warm_start = _read(sft.FLAGS, file)
        for flag in sorted(names_of(DeviceOptions) & warm_start.keys()):
            report_unread(f"{file}: --{flag} is not read. Pass it to the study.")
            del warm_start[flag]
    settings = without(given, names_of(StudyFiles, DeviceOptions) | {"run_dir"})
    return Plan(folder, arms, warm_start, settings)


def _read(flags: Flags, file: str) -> Values:
    try:
        return flags.given([f"--flagfile={file}"])
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from error
