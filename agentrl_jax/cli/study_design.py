"""From the flags of `agentrl study` to its design, refusing what would fail later or mislead."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, build, names_of, option, require
from agentrl_jax.cli import resumable, sft, train
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.records import split_names
from agentrl_jax.data.tasks import ColumnOptions, overlap, read_tasks
from agentrl_jax.report.comparison import ComparisonOptions
from agentrl_jax.runs.folder import ADJUSTABLE, RunFolder
from agentrl_jax.runs.study import START, Design, StudyFolder
from agentrl_jax.training import setup as task_flags

_log = logging.getLogger(__name__)
TUNING_SEED = 1_000_000
TEST_SET = "test"
OF_THE_TASK = names_of(*task_flags.GROUPS) - {"eval_data", "eval_set"}
# Finished runs are not run again, so what ends a run or scores it must not change.
_FREE = ADJUSTABLE - {"steps", "token_budget", "eval_data", "eval_set", "eval_every"}
_DATA = ("train_data", "eval_data", "test_data", "corpus")


@dataclasses.dataclass(frozen=True)
class StudyOptions(Options):
    arms: str | None = option(None, "Flag files for `train`; also as arguments. One per arm.")
    seeds: str = option("0,1,2", "Each arm is trained and tested with each of these.")
    warm_start: str | None = option(None, "A flag file for `sft`, which runs once per seed.")
    learning_rates: str | None = option(None, "To try for each arm, on a seed of their own.")
    test_data: str | None = option(None, "Files for the final scores. --eval_data is for tuning.")
    test_limit: int | None = option(None, "Tasks to test and tune on. Unset: all, or 512.", low=1)
    test_temperature: float = option(0.0, "For testing and tuning.", low=0)
    test_samples: int = option(1, "Paths per task, for testing and tuning.", low=1, high=4096)


class Plan:
    """What one launch is to run.

    Attributes:
      arms: the flags of those that it names.
      sft: the warm start's own flags, if there is one.
      first: the flags of the study's first arm, whose task and model are those of the start.
      design: the folder's, with this launch's arms and seeds added.
    """

    def __init__(self, folder: StudyFolder, given: Values):
        self.options = options = build(StudyOptions, given)
        # Arms mostly share their data, which is read once.
        self._read_tasks, self._digest = functools.cache(read_tasks), functools.cache(_digest)
        self.seeds = _numbers(options.seeds, "seeds", int)
        self.rates = _numbers(options.learning_rates, "learning_rates", float)
        self.test_data = options.test_data and resumable.absolute(options.test_data)
        self.sft = _read(sft.FLAGS, options.warm_start) if options.warm_start else None
        own = names_of(StudyOptions, ComparisonOptions, DeviceOptions) | {"run_dir"}
        self.arms = _read_arms(require(vars(options), "arms"), among(given, given.keys() - own))
        if max(self.seeds) >= TUNING_SEED:
            raise UsageError(f"--seeds must be below {TUNING_SEED}, which is the seed for tuning.")
        if options.test_samples > 1 and not options.test_temperature:
            raise UsageError("With --test_samples, set a --test_temperature.")
        if given.get("coordinator"):
            raise UsageError("A study runs on one host. Remove --coordinator.")
        for arm, flags in self.arms.items():
            try:
                self._check_arm(flags)
            except UsageError as error:
                raise UsageError(f"Arm {arm}: {error}") from error
        self.design = self._merged(folder, build(ComparisonOptions, given))
        oldest, named = next(iter(self.design.arms.values())), next(iter(self.arms.values()))
        self.first = among(named, _FREE) | among(oldest, train.FLAGS.defaults)
        self._check_fairness(given.get("baseline"))

    def _check_arm(self, flags: Values) -> None:
        if owned := sorted(flags.keys() & {"seed", "run_dir", *names_of(DeviceOptions)}):
            raise UsageError(f"remove --{owned[0]}, which the study sets.")
        if not flags.keys() & {"token_budget", "steps"}:
            raise UsageError("set --token_budget, or --steps.")
        if "model" not in (self.sft or {}):
            require(train.FLAGS.defaults | flags, "model")
        if flags.get("train_data") and not self.test_data:
            raise UsageError("with --train_data, pass --test_data too.")
        if flags.get("eval_set") == TEST_SET:
            raise UsageError(f"--eval_set={TEST_SET} is kept for the final scores.")
        train.read_settings(train.FLAGS.defaults | train.with_preset(flags))
        if not self.test_data:
            return
        tested = self._read_tasks(self.test_data, columns := build(ColumnOptions, flags))
        if self.rates and not flags.get("eval_data"):
            raise UsageError("--learning_rates needs --eval_data, to tune on.")
        if self.rates and (both := overlap(self._read_tasks(flags["eval_data"], columns), tested)):
            raise UsageError(
                f"{len(both)} questions of --test_data are also in --eval_data, on which the "
                f"rates are chosen, such as {both[0].question!r:.80}."
            )

    def _merged(self, folder: StudyFolder, compared: ComparisonOptions) -> Design:
        """A setting may change until something has been saved that depends on it."""
        arms = {arm: self._lasting(flags) for arm, flags in self.arms.items()}
        test = {name: x for name, x in vars(self.options).items() if name.startswith("test_")}
        settings: dict[str, Any] = {
            "test": self._lasting(test | {"test_data": self.test_data}),
            "tuning": {"learning_rates": sorted(self.rates)},
            "warm_start": {"warm_start": self.sft is not None} | self._lasting(self.sft or {}),
        }
        settings["tuning"] |= {"metric": compared.metric} if self.rates else {}
        has_start = folder.has_saved(START)
        if not (old := folder.read()):
            if RunFolder(folder.path).command() or has_start or folder.has_scores():
                raise UsageError(f"--run_dir={folder.path} holds other runs. Choose a new folder.")
            old = Design({}, {}, [])
        begun = [arm for arm in old.arms if folder.has_saved(arm)]
        for part, is_fixed in (
            ("test", folder.has_scores()),
            ("tuning", old.tuning or any(folder.has_saved(arm, "seed*") for arm in begun)),
            ("warm_start", begun or has_start),
        ):
            if is_fixed:
                _refuse_changes(f"{folder.path} holds a study", old.settings[part], settings[part])
        for arm in arms.keys() & begun:
            _refuse_changes(f"{folder.path} holds an arm {arm}", old.arms[arm], arms[arm])
        arms = {arm: own for arm, own in old.arms.items() if arm in begun or arm in arms} | arms
        first = next(iter(arms.values()))
        settings["start"] = {
            k: x for k, x in first.items() if k.split()[0] in {*OF_THE_TASK, "model"}
        }
        if has_start:
            _refuse_changes(
                f"{folder.path} holds a start", old.settings["start"], settings["start"]
            )
        return Design(
            settings | vars(compared), arms, sorted({*old.seeds, *self.seeds}), old.tuning
        )

    def _lasting(self, values: Values) -> Values:
        """The flags that affect results, with a digest of the local files of data they name."""
        lasting = among(values, values.keys() - _FREE)
        for name in _DATA:
            if files := [*filter(Path.is_file, map(Path, split_names(values.get(name) or "")))]:
                lasting[f"{name} checksum"] = ",".join(map(self._digest, files))
        return lasting

    def _check_fairness(self, baseline: str | None) -> None:
        arms = self.design.arms
        if baseline not in (None, START, *arms):
            raise UsageError(f"--baseline={baseline}: use {', '.join(arms)} or {START}.")
        if self.sft is not None and len({own.get("model") for own in arms.values()}) > 1:
            raise UsageError("With --warm_start, all arms share one --model.")
        resolved = {arm: train.with_preset(own) for arm, own in arms.items()}
        for name in sorted({*OF_THE_TASK, "token_budget", "steps", "eval_data"}):
            values = {x: own.get(name, train.FLAGS.defaults[name]) for x, own in resolved.items()}
            if len(set(values.values())) > 1:
                _log.warning("The arms differ in --%s, which may be unfair: %s", name, values)


def among(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _read_arms(files: str, shared: Values) -> dict[str, Values]:
    """An arm is named after its file. The study's own flags override the file's."""
    arms: dict[str, Values] = {}
    for file in split_names(files):
        if (name := Path(file).stem) in (*arms, START, "tables") or name.startswith("."):
            raise UsageError(f"{file}: the name {name!r} is taken. Rename the file.")
        arms[name] = _read(train.FLAGS, file) | resumable.with_absolute_paths(shared)
    return arms


def _read(flags: Flags, file: str) -> Values:
    try:
        return resumable.with_absolute_paths(flags.given([f"--flagfile={file}"]))
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from error


def _numbers(text: str | None, flag: str, kind: type) -> list[Any]:
    try:
        numbers = [] if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        numbers = [-1]
    if len(set(numbers)) < len(numbers) or not all(0 <= x < math.inf for x in numbers):
        raise UsageError(f"--{flag}={text}: write different numbers from 0, between commas.")
    return numbers


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _refuse_changes(holder: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for name in sorted({*before, *now}):
        if before.get(name) != now.get(name):
            raise UsageError(
                f"{holder} whose --{name} was {before.get(name)}, not {now.get(name)}. "
                "Undo that, or use a new --run_dir."
            )
