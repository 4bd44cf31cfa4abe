"""Scoring a policy on tasks, with independent paths."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.program import EVALUATION, Program
from agentrl_jax.base.arguments import path_text
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, names_of, option, refuse_unknown
from agentrl_jax.base.progress import progress
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.tasks import Tasks
from agentrl_jax.evaluation import records
from agentrl_jax.evaluation.playing import Path, play_here, play_served
from agentrl_jax.evaluation.predictions_file import check_predictions, write_predictions
from agentrl_jax.evaluation.records import Prediction
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout import arguments
from agentrl_jax.rollout.engine import Engine, step_key
from agentrl_jax.rollout.failures import ADVICE, as_wrong
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.policies import Weights
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.serving.loop import Server

_log = logging.getLogger(__name__)
_PATHS_AT_ONCE = 8192  # Hosts exchange so many paths in one message.
_STEPS_PER_PART = 2**32  # Each part of the tasks takes its key from a step that no run reaches.


@dataclasses.dataclass(frozen=True)
class EvalOptions(Options):
    seed: int = option(0, "Decides what is sampled, at a temperature above 0.", low=0)
    samples: int = option(
        1, "How many times each task is played. More than once gives pass@k.", low=1, high=4096
    )
    predictions: str | None = option(None, "A JSON Lines file to write every episode to.")


class Evaluation(NamedTuple):
    summary: dict[str, Any]
    predictions: list[Prediction]


def evaluate(
    model: Model,
    env: Environment | Program,
    tasks: Tasks | Iterable[Task],
    *,
    weights: Weights | None = None,
    frozen: Mapping[str, Params] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Plays each task, greedily by default, and returns the mean scores with their intervals.

    A task whose prompt is over the limit counts as wrong. So does an episode in which a tool, a
    world or the reward failed; "failed_episodes" counts those.

    Args:
      model: from `load_model`.
      env: an `Environment`, or a `Program`.
      tasks: a list, or what `load_tasks` returns. Of generated tasks, held-out ones are played.
      weights: such as `state.policy`. Unset: the model's, and those of its run's other policies.
      frozen: for a program with several roles, the weights of those that have their own, by role.
      **options: `samples` paths per task, which gives pass@k; their `seed`; a JSON Lines file for
        the `predictions`; and by name any of a `Sampler`'s limits, sampling settings and options.
    """
    arguments.check_model(model)
    known = names_of(EvalOptions, Limits, Sampling, EngineOptions) | {"chat_template_args"}
    refuse_unknown(options, known, "evaluate")
    if options.get("predictions"):
        options["predictions"] = path_text(options["predictions"], "predictions")
    settings = build(EvalOptions, options)
    sampling = build(Sampling, {"temperature": 0.0} | options)
    check_samples(settings.samples, sampling)
    limits = {name: options[name] for name in names_of(Limits) if name in options}
    program = arguments.as_program(model, env, limits, options.get("chat_template_args"))
    if weights is not None:
        arguments.check_policies(weights, model.config, program)
    check_predictions(settings.predictions, [tasks.files] if isinstance(tasks, Tasks) else [])

    evaluator = Evaluator(
        model,
        program,
        _tasks_to_play(tasks, env),
        sampling,
        build(EngineOptions, options),
        samples=settings.samples,
        frozen=arguments.as_frozen(frozen, model, program),
    )
    if weights is None:
        weights = arguments.policies_of(model, program)
    with progress("eval", len(hosts.own_share(len(evaluator.tasks)))) as advance:
        evaluation = evaluator(weights, settings.seed, advance)
    write_predictions(settings.predictions, evaluation.predictions)
    return evaluation.summary


def check_samples(samples: int, sampling: Sampling) -> None:
    if samples > 1 and sampling.is_greedy:
        raise UsageError("Greedy samples are all equal. With `samples`, set a `temperature`.")


class Evaluator:
    """Scores any weights of one model on fixed tasks, with `samples` paths for each.

    Attributes:
      tasks: those that are played. The prompts of the others are over the limit.
    """

    def __init__(
        self,
        model: Model,
        program: Program,
        tasks: Sequence[Task],
        sampling: Sampling,
        engine_options: EngineOptions,
        samples: int = 1,
        *,
        frozen: Mapping[str, Params] | None = None,
        reserved_bytes: int = 0,
    ):
        self._model = model
        self._all_tasks = tasks
        self._fitting = _fitting(program, tasks)
        self.tasks = list(self._fitting.values())
        self._part_size = min(len(self.tasks), max(_PATHS_AT_ONCE // samples, 1))
        self._engine = Engine(
            model,
            program,
            Growth(chains=samples),
            sampling,
            engine_options,
            most_trees=self._part_size,
            reserved_bytes=reserved_bytes,
            frozen=frozen,
        )

    def __call__(
        self, weights: Weights, seed: int = 0, on_task: Callable[[], None] = lambda: None
    ) -> Evaluation:
        """All hosts must call it. Each calls `on_task` for the tasks of its share."""
        weights = self._model.replicas.share(weights)
        played: list[list[Path]] = []
        counts = collections.Counter[str]()
        for part, first in enumerate(range(0, len(self.tasks), self._part_size)):
            tasks = self.tasks[first : first + self._part_size]
            key = step_key(seed, part * _STEPS_PER_PART)
            plays = play_here(self._engine, weights, tasks, key, EVALUATION, on_task)
            played += plays.paths
            counts.update(plays.counts)
        by_number = dict(zip(self._fitting, played, strict=True))
        return _conclude(self._engine.program, self._all_tasks, by_number, counts)


def evaluate_served(
    program: Program,
    server: Server,
    tasks: Sequence[Task],
    options: EngineOptions,
    samples: int,
    on_task: Callable[[], None],
) -> Evaluation:
    """As `Evaluator`, with a server that is sent `decode_slots` episodes at once."""
    fitting = _fitting(program, tasks)
    chosen = list(fitting.values())
    paths, counts = play_served(program, server, chosen, options, samples, EVALUATION, on_task)
    by_number = dict(zip(fitting, paths, strict=True))
    evaluation = _conclude(program, tasks, by_number, counts)
    evaluation.summary["retokenized_turns"] = counts["retokenized_turns"]
    return evaluation


def _tasks_to_play(tasks: Any, env: Environment | Program) -> list[Task]:
    if not isinstance(tasks, Tasks):
        return arguments.as_task_list(tasks)
    if isinstance(env, Environment):
        tasks = tasks.usable_in(env)
    return tasks.all()


def _fitting(program: Program, tasks: Sequence[Task]) -> dict[int, Task]:
    """By their number, the tasks whose prompts are not known to be over the limit."""
    fitting = {number: task for number, task in enumerate(tasks) if program.fits(task)}
    _report_overlong(program, overlong=len(tasks) - len(fitting), total=len(tasks))
    return fitting


def _report_overlong(program: Program, *, overlong: int, total: int) -> None:
    problem = f"are longer than {program.longest_prompt} tokens (see `max_prompt_tokens`)"
    if overlong == total:
        raise UsageError(f"All evaluation prompts {problem}.")
    if overlong:
        _log.warning("%d evaluation prompts %s and count as wrong.", overlong, problem)


def _conclude(
    program: Program,
    tasks: Sequence[Task],
    by_number: Mapping[int, list[Path]],
    counts: collections.Counter[str],
) -> Evaluation:
    """`by_number` has no samples for a task whose prompt grew too long in its world's reset."""
    played = [samples for samples in by_number.values() if samples]
    _report_overlong(program, overlong=len(by_number) - len(played), total=len(by_number))
    paths = [path for samples in played for path in samples]
    _report_failures(paths)
    earned = [path.score for path in paths if path.score]
    wrong_scores = as_wrong([program.wrong_score(task) for task in tasks], earned)

    by_task = []
    rows = []
    for number, (task, wrong) in enumerate(zip(tasks, wrong_scores, strict=True)):
        samples = [
            records.predicted(
                task, path.episode, path.score or wrong, path.sampled_tokens, path.error
            )
            for path in by_number.get(number, ())
        ]
        samples = samples or [records.overlong(task, wrong)] * len(played[0])
        by_task.append(samples)
        for sample, prediction in enumerate(samples):
            rows.append({"task": number, "sample": sample, **prediction})
    return Evaluation(records.summarize(by_task, counts), rows)


def _report_failures(paths: Sequence[Path]) -> None:
    errors = [path.error for path in paths if path.error]
    if errors:
        problem = f"{len(errors)} of {len(paths)} episodes could not be scored, and count as wrong"
        _log.warning("%s. The first error: %s. %s", problem, errors[0], ADVICE)
