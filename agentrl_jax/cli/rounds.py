"""`agentrl rounds`: `collect`, `sft` and `eval` in turn."""

from collections.abc import Collection, Sequence
from typing import Any

from agentrl_jax.base.options import Values, build, defaults_of, names_of, require
from agentrl_jax.cli import process
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.tasks import ColumnOptions
from agentrl_jax.envs.environment import is_plain
from agentrl_jax.envs.tasks import DataOptions
from agentrl_jax.evaluation.choosing import LAYOUTS, ChoiceOptions
from agentrl_jax.learner.learner import LearnerOptions
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.studies.options import without
from agentrl_jax.training import setup
from agentrl_jax.training.assess import assess
from agentrl_jax.training.collect import CollectOptions, collect
from agentrl_jax.training.models import LoraOptions, ModelOptions
from agentrl_jax.training.options import PreferenceOptions, SftOptions
from agentrl_jax.training.recorded_task import task_to_train_on
from agentrl_jax.training.rounds import Round, RoundOptions, Rounds
from agentrl_jax.training.settings import SFT_DEFAULTS, with_absolute_paths

_SEEDS_PER_RUN = 10_000  # Each round collects with a seed of its own.
_ON_THE_TASK = (ModelOptions, *setup.GROUPS, EngineOptions)
_COLLECTING = (CollectOptions, ChoiceOptions, Sampling)
_FITTING = (LoraOptions, SftOptions, PreferenceOptions, OptimizerOptions, LearnerOptions)
FLAGS = Flags(
    "rounds", RoundOptions, *_ON_THE_TASK, *_COLLECTING, *_FITTING, DeviceOptions, **SFT_DEFAULTS
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    given = FLAGS.given(arguments)
    require(FLAGS.defaults | given, "run_dir")
    model = require(FLAGS.defaults | given, "model")
    given = with_absolute_paths(task_to_train_on(given, has_tasks=False) | given)
    build(DeviceOptions, given).connect(deterministic=build(EngineOptions, given).deterministic)
    seed = build(CollectOptions, given).seed
    on_the_task = _only(given, names_of(*_ON_THE_TASK) - {"model"})
    collecting = without(on_the_task, {"eval_data", "eval_set"})
    collecting |= _only(given, names_of(*_COLLECTING))
    env, _ = setup.Setup(on_the_task).training(seed)

    def gather(round: Round) -> list[dict[str, Any]]:
        own: Values = {"env": None, **collecting, "seed": seed * _SEEDS_PER_RUN + round.number}
        return collect(round.model, tasks=None, scratch=round.scratch, **own)["records"]

    def score(model: str) -> dict[str, Any]:
        return assess(model=model, **on_the_task)

    fitting = _only(given, names_of(RoundOptions, *_FITTING)) | {"seed": seed}
    fitting["objective"] = LAYOUTS[build(ChoiceOptions, given).layout]
    fitting |= _for_fitting(on_the_task, is_plain(env))
    can_score = given.get("eval_data") or env.generate
    recorded = defaults_of(*_COLLECTING) | collecting
    rounds = Rounds(model, gather, score if can_score else None, fitting, recorded)
    with process.saving_on_sigterm():
        summaries = rounds.run()
    return {"model": summaries[-1]["model"], "rounds": summaries}


def _for_fitting(on_the_task: Values, has_own_prompt: bool) -> Values:
    """A fit needs no environment. It gets one where it can, so that its run knows the task."""
    settings = without(on_the_task, names_of(DataOptions, ColumnOptions))
    has_pages = settings.get("corpus") or settings.get("retriever_url")
    if has_own_prompt and (settings.get("env") != "search" or has_pages):
        return settings
    shapes_the_tokens = {"chat_template_args", *names_of(setup.Limits)}
    return without(settings, names_of(*setup.GROUPS) - shapes_the_tokens)


def _only(values: Values, names: Collection[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}
