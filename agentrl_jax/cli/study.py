"""`agentrl study`: flag files × seeds, through the real commands."""

import dataclasses
import gc
import json
import logging
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from agentrl_jax import reuse
from agentrl_jax.cli import eval as evaluate
from agentrl_jax.cli import report, resumable, sft, train
from agentrl_jax.cli import tasks as task_flags
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, Values, as_arguments, build, require
from agentrl_jax.cli.model import ModelOptions
from agentrl_jax.data.tasks import ColumnOptions, overlap, read_tasks
from agentrl_jax.errors import UsageError
from agentrl_jax.options import Options, option
from agentrl_jax.report.comparison import ComparisonOptions
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.runs.folder import RunFolder, scores_by_step
from agentrl_jax.runs.storage import locked, write_whole
from agentrl_jax.runs.study import START, Design, StudyFolder

_log = logging.getLogger(__name__)
_ENDLESS = 10**9  # Steps, where tokens are the limit.
_TUNING_SEED = 1_000_000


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


FLAGS = Flags("study", StudyOptions, ComparisonOptions, *train.GROUPS, positional="arms")


def _names(*groups: Any) -> set[str]:
    return {field.name for group in groups for field in dataclasses.fields(group)}


_OF_THE_MACHINE = _names(EngineOptions, ModelOptions) - {"model"}
_OF_THE_TASK = _names(*task_flags.GROUPS) - {"eval_data"}
_OF_THE_STUDY = _names(StudyOptions, ComparisonOptions, DeviceOptions) | {"run_dir"}
# Finished runs are not run again, so what ends a run or scores it must not change.
_FREE = resumable.ADJUSTABLE - {"steps", "token_budget", "eval_data", "eval_set", "eval_every"}


def run(arguments: Sequence[str]) -> dict[str, Any]:
    given = FLAGS.given(arguments)
    options, compared = build(StudyOptions, given), build(ComparisonOptions, given)
    folder = StudyFolder(require(FLAGS.defaults | given, "run_dir"))
    seeds, rates = _numbers(options, "seeds", int), _numbers(options, "learning_rates", float)
    if max(seeds) >= _TUNING_SEED:
        raise UsageError(f"--seeds must be below {_TUNING_SEED}, which is the seed for tuning.")
    shared = {name: value for name, value in given.items() if name not in _OF_THE_STUDY}
    arms = _read_arms(require(vars(options), "arms"), shared)
    design = (study := _Study(folder, options, arms, compared.metric)).check(seeds, rates)
    if compared.baseline not in (None, START, *design.arms):
        raise UsageError(
            f"--baseline={compared.baseline}: use {', '.join(design.arms)} or {START}."
        )
    if given.get("coordinator"):
        raise UsageError("A study runs on one host. Remove --coordinator, or use `agentrl train`.")
    deterministic = any(flags.get("deterministic") for flags in study.arms.values())
    build(DeviceOptions, given).connect(deterministic=deterministic)
    with RunFolder(folder.path).writing(), locked(folder.path), reuse.sharing_programs():
        folder.write(design)
        for arm in study.arms:
            if rates and arm not in design.tuning:
                design.tuning[arm] = {repr(rate): study.try_rate(arm, rate) for rate in rates}
                folder.write(design)
        for seed in seeds:  # So that a study that is cut short has every arm on its first seeds.
            study.test_start(seed)
            for arm in study.arms:
                study.train_and_test(arm, seed, design.best_rate(arm))
    places = {"run_dir": folder.path, "tables": folder.path / "tables"}
    return report.run(as_arguments(places | vars(compared)))


class _Study:
    def __init__(
        self, folder: StudyFolder, options: StudyOptions, arms: dict[str, Values], metric: str
    ):
        self.folder, self.options, self.arms, self.metric = folder, options, arms, metric
        first, *others = arms.values()
        self.common = {k: x for k, x in first.items() if all(o.get(k) == x for o in others)}
        self.sft = _read(sft.FLAGS, options.warm_start) if options.warm_start else None
        self.test_data = options.test_data and resumable.absolute(options.test_data)

    def check(self, seeds: list[int], rates: list[float]) -> Design:
        """Refuses what would fail later, or would mix unlike runs. Arms and seeds may be added."""
        options, common = self.options, self.common
        if options.test_samples > 1 and not options.test_temperature:
            raise UsageError("With --test_samples, set a --test_temperature.")
        for arm, flags in self.arms.items():
            self._check_arm(arm, flags, bool(rates))
        if rates and self.test_data and common.get("eval_data"):
            columns = build(ColumnOptions, common)
            tuned, tested = (read_tasks(x, columns) for x in (common["eval_data"], self.test_data))
            if both := overlap(tuned, tested):
                raise UsageError(
                    f"{len(both)} questions of --test_data are also in --eval_data, on which the "
                    f"rates are chosen, such as {both[0].question!r:.80}."
                )
        settings = {name: x for name, x in vars(options).items() if name.startswith("test_")}
        settings |= {"test_data": self.test_data, "learning_rates": sorted(rates)}
        settings |= {"warm_start": self.sft and _lasting(self.sft), "metric": self.metric}
        design = Design(settings, {arm: _lasting(x) for arm, x in self.arms.items()}, seeds)
        # A study that has saved nothing has nothing to stay true to.
        if not (old := self.folder.read()) or not self.folder.has_checkpoints():
            if RunFolder(self.folder.path).command():
                raise UsageError(f"--run_dir={self.folder.path} holds a run. Choose a new folder.")
            return design
        kept = (arm for arm in design.arms if arm in old.arms)
        for before, now in (
            (old.settings, settings),
            *((old.arms[a], design.arms[a]) for a in kept),
        ):
            for name in sorted(before | now):
                if before.get(name) != now.get(name):
                    raise UsageError(
                        f"{self.folder.path} holds a study in which --{name} was "
                        f"{before.get(name)}, not {now.get(name)}. Undo that, or use a new folder."
                    )
        return Design(settings, old.arms | design.arms, sorted({*old.seeds, *seeds}), old.tuning)

    def _check_arm(self, arm: str, flags: Values, tunes: bool) -> None:
        try:
            if owned := sorted(flags.keys() & {"seed", "run_dir", *_names(DeviceOptions)}):
                raise UsageError(f"remove --{owned[0]}, which the study sets.")
            if not flags.keys() & {"token_budget", "steps"}:
                raise UsageError("set --token_budget, or --steps.")
            if self.sft is None:
                require(train.FLAGS.defaults | flags, "model")
            elif flags.get("model") != self.common.get("model"):
                raise UsageError("with --warm_start, all arms share one --model.")
            if flags.get("train_data") and not self.test_data:
                raise UsageError("with --train_data, pass --test_data too.")
            if tunes and self.test_data and not self.common.get("eval_data"):
                raise UsageError(
                    "--learning_rates needs one --eval_data, for all arms, to tune on."
                )
            train.read_settings(train.FLAGS.defaults | train.preset(flags) | flags)
        except UsageError as error:
            raise UsageError(f"Arm {arm}: {error}") from error

    def try_rate(self, arm: str, rate: float) -> float:
        """The validation score after training at this rate."""
        run = self.folder.trial(arm, rate)
        if not (file := run.path / "validation.json").exists():
            self._train(run, arm, _TUNING_SEED, rate)
            data = {name: self.arms[arm].get(name) for name in ("eval_data", "eval_set")}
            summary = self._evaluate(run.path, self.arms[arm], _TUNING_SEED, data)
            record = {"step": 0} | {f"eval_{name}": x for name, x in summary.items()}
            if not (scores := scores_by_step([record], self.metric)):
                raise UsageError(f"--metric={self.metric}: the evaluation has no such score.")
            write_whole(file, json.dumps({self.metric: scores[0]}) + "\n")
        return json.loads(file.read_bytes())[self.metric]

    def test_start(self, seed: int) -> None:
        run = self.folder.run(START, seed)
        if (self.sft is not None or "model" in self.common) and not run.test.exists():
            self._test(run, self._start(seed, self.common), self.common, seed)

    def train_and_test(self, arm: str, seed: int, rate: float | None) -> None:
        if not (run := self.folder.run(arm, seed)).test.exists():
            self._train(run, arm, seed, rate)
            self._test(run, run.path, self.arms[arm], seed)

    def _start(self, seed: int, flags: Values) -> object:
        """The model that RL starts from."""
        if self.sft is None:
            return flags["model"]
        own = _among(self.common, _OF_THE_TASK | _OF_THE_MACHINE | {"model"}) | self.sft
        run = self.folder.run(START, seed)
        if own.get("steps", sft.FLAGS.defaults["steps"]) not in run.saved_steps():
            _call(sft, own | {"run_dir": run.path, "seed": seed})
        return run.path

    def _train(self, run: RunFolder, arm: str, seed: int, rate: float | None) -> None:
        flags = {"steps": _ENDLESS} | self.arms[arm] | {"run_dir": run.path, "seed": seed}
        flags |= {"model": self._start(seed, flags)}
        flags |= {} if rate is None else {"learning_rate": rate}
        _call(train, flags if flags.get("eval_every") else flags | {"eval_data": None})

    def _test(self, run: RunFolder, model: object, flags: Values, seed: int) -> None:
        # `eval` makes its file before it starts, so only the renamed one means that it finished.
        partial = run.path / "test.partial"
        data = {"eval_data": self.test_data, "eval_set": None if self.test_data else "test"}
        self._evaluate(model, flags, seed, data | {"predictions": partial})
        partial.replace(run.test)

    def _evaluate(self, model: object, flags: Values, seed: int, data: Values) -> dict[str, Any]:
        own = _among(train.preset(flags) | flags, _OF_THE_TASK | _OF_THE_MACHINE) | data
        own |= {"limit": self.options.test_limit, "samples": self.options.test_samples}
        own |= {"model": model, "seed": seed, "temperature": self.options.test_temperature}
        return _call(evaluate, own)


def _call(command: Any, flags: Values) -> dict[str, Any]:
    _log.info("\n$ agentrl %s %s", command.FLAGS.command, " ".join(as_arguments(flags)))
    result = command.run(as_arguments(flags))
    gc.collect()  # The next command needs the memory of this one's weights.
    return result


def _read_arms(files: str, shared: Values) -> dict[str, Values]:
    """An arm is named after its file. The study's own flags override the file's."""
    arms: dict[str, Values] = {}
    for file in files.split(","):
        if (name := Path(file).stem) in (*arms, START) or name.startswith("."):
            raise UsageError(f"{file}: the name {name!r} is taken. Rename the file.")
        arms[name] = _read(train.FLAGS, file) | resumable.with_absolute_paths(shared)
    return arms


def _read(flags: Flags, file: str) -> Values:
    try:
        return resumable.with_absolute_paths(flags.given([f"--flagfile={file}"]))
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from error


def _numbers(options: StudyOptions, name: str, kind: type) -> list[Any]:
    if (text := getattr(options, name)) is None:
        return []
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        numbers = [-1]
    if len(set(numbers)) < len(numbers) or not all(0 <= x < math.inf for x in numbers):
        raise UsageError(f"--{name}={text}: write different numbers from 0, between commas.")
    return numbers


def _among(values: Values, names: Iterable[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _lasting(values: Values) -> Values:
    return _among(values, values.keys() - _FREE)
