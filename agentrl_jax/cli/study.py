"""`agentrl study`: flag files × seeds, through the real commands."""

import gc
import json
import logging
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Values, build, names_of, require
from agentrl_jax.cli import eval as evaluate
from agentrl_jax.cli import report, sft, train
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, as_arguments
from agentrl_jax.cli.study_design import (
    OF_THE_TASK,
    TEST_SET,
    TUNING_SEED,
    Plan,
    StudyOptions,
    among,
)
from agentrl_jax.report.comparison import ComparisonOptions
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.runs.folder import RunFolder, to_json
from agentrl_jax.runs.storage import locked, write_whole
from agentrl_jax.runs.study import START, StudyFolder
from agentrl_jax.training.models import ModelOptions

_log = logging.getLogger(__name__)
_ENDLESS = 10**9  # Steps, where tokens are the limit.
_OF_ALL_COMMANDS = OF_THE_TASK | names_of(EngineOptions, ModelOptions)

FLAGS = Flags("study", StudyOptions, ComparisonOptions, *train.GROUPS, positional="arms")


def run(arguments: Sequence[str]) -> dict[str, Any]:
    given = FLAGS.given(arguments)
    folder = StudyFolder(require(FLAGS.defaults | given, "run_dir"))
    plan = Plan(folder, given)
    design, runner = plan.design, _Runner(folder, plan)
    deterministic = any(flags.get("deterministic") for flags in plan.arms.values())
    build(DeviceOptions, given).connect(deterministic=deterministic)
    with RunFolder(folder.path).writing(), locked(folder.path):
        folder.write(design)
        for arm in plan.arms:
            if plan.rates and arm not in design.tuning:
                design.tuning[arm] = {repr(rate): runner.try_rate(arm, rate) for rate in plan.rates}
                folder.write(design)
        for seed in plan.seeds:  # So that a study that is cut short has every arm on some seeds.
            runner.test_start(seed)
            for arm in plan.arms:
                runner.train_and_test(arm, seed, design.best_rate(arm))
    return report.run(as_arguments({"run_dir": folder.path, "tables": folder.path / "tables"}))


class _Runner:
    """Each method skips what is already done."""

    def __init__(self, folder: StudyFolder, plan: Plan):
        self._folder, self._plan = folder, plan

    def try_rate(self, arm: str, rate: float) -> float:
        """The validation score after training at this rate."""
        run, flags = self._folder.trial(arm, rate), self._plan.arms[arm]
        if not run.validation.exists():
            self._train(run, flags, TUNING_SEED, rate)
            data = among(flags, ("eval_data", "eval_set"))
            summary = self._evaluate(run.path, flags, TUNING_SEED, data)
            write_whole(run.validation, to_json(summary) + "\n")
        metric = self._plan.design.settings["metric"]
        if (score := json.loads(run.validation.read_bytes()).get(metric)) is None:
            raise UsageError(f"--metric={metric}: the evaluation has no such score.")
        return score

    def test_start(self, seed: int) -> None:
        if not (run := self._folder.run(START, seed)).test.exists():
            self._test(run, self._start(seed, self._plan.first), self._plan.first, seed)

    def train_and_test(self, arm: str, seed: int, rate: float | None) -> None:
        if not (run := self._folder.run(arm, seed)).test.exists():
            self._train(run, flags := self._plan.arms[arm], seed, rate)
            self._test(run, run.path, flags, seed)

    def _start(self, seed: int, flags: Values) -> object:
        """The model that RL starts from."""
        if self._plan.sft is None:
            return flags["model"]
        own = among(self._plan.first, _OF_ALL_COMMANDS) | self._plan.sft
        run = self._folder.run(START, seed)
        if own.get("steps", sft.FLAGS.defaults["steps"]) not in run.saved_steps():
            _call(sft, own | {"run_dir": run.path, "seed": seed})
        return run.path

    def _train(self, run: RunFolder, flags: Values, seed: int, rate: float | None) -> None:
        flags = {"steps": _ENDLESS} | flags | {"run_dir": run.path, "seed": seed}
        flags |= {"model": self._start(seed, flags)}
        flags |= {} if rate is None else {"learning_rate": rate}
        _call(train, flags if flags.get("eval_every") else flags | {"eval_data": None})

    def _test(self, run: RunFolder, model: object, flags: Values, seed: int) -> None:
        # `eval` makes its file before it starts, so only the renamed one means that it finished.
        partial, files = run.path / "test.partial", self._plan.test_data
        data = {"eval_data": files} if files else {"eval_set": TEST_SET}
        self._evaluate(model, flags, seed, data | {"predictions": partial})
        partial.replace(run.test)

    def _evaluate(self, model: object, flags: Values, seed: int, data: Values) -> dict[str, Any]:
        own, options = among(train.with_preset(flags), _OF_ALL_COMMANDS), self._plan.options
        own |= {"limit": options.test_limit, "samples": options.test_samples}
        own |= {"model": model, "seed": seed, "temperature": options.test_temperature}
        return _call(evaluate, own | data)


def _call(command: Any, flags: Values) -> dict[str, Any]:
    _log.info("\n$ agentrl %s %s", command.FLAGS.command, " ".join(as_arguments(flags)))
    result = command.run(as_arguments(flags))
    gc.collect()  # The next command needs the memory of this one's weights.
    return result
