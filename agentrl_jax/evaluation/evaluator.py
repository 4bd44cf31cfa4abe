"""Scoring a policy on tasks, with independent paths."""

import collections
import concurrent.futures
import dataclasses
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, names_of, option, refuse_unknown
from agentrl_jax.base.progress import progress
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment
from agentrl_jax.parallel import hosts
from agentrl_jax.runs.folder import write_lines
from agentrl_jax.runs.storage import locate
from agentrl_jax.evaluation import predictions
from agentrl_jax.evaluation.predictions import Prediction
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.rollout import arguments
from agentrl_jax.rollout.engine import Engine, EngineOptions, step_key
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.serving.loop import Sample, play

_log = logging.getLogger(__name__)
_PATHS_AT_ONCE = 8192  # Hosts exchange so many paths in one message.


@dataclasses.dataclass(frozen=True)
class EvalOptions(Options):
    seed: int = option(0, "For sampling, at a temperature above 0.", low=0)
    samples: int = option(1, "Paths per task. More than one gives pass@k.", low=1, high=4096)
    predictions: str | None = option(None, "A JSON Lines file to write, with every episode.")


class Evaluation(NamedTuple):
    summary: dict[str, Any]
    predictions: list[Prediction]


class Evaluator:
    """A prompt over the limit counts as wrong. `tasks` are the others."""

    def __init__(
        self,
        model: Model,
        program: Rules,
        tasks: Sequence[Task],
        sampling: Sampling,
        engine_options: EngineOptions,
        samples: int = 1,
    ):
        self._all, self._fits = tasks, _fitting(program, tasks)
        self._model = model
        self.tasks = [task for task, fit in zip(tasks, self._fits, strict=True) if fit]
        self._at_once = min(len(self.tasks), max(_PATHS_AT_ONCE // samples, 1))
        self._engine = Engine(
            model.config, model.dtype, model.replicas, program, Growth(samples), sampling, engine_options, self._at_once
        )

    def __call__(
        self, weights: Params, seed: int = 0, on_task: Callable[[], None] = lambda: None
    ) -> Evaluation:
        played, counts = list[list[Prediction]](), collections.Counter[str]()
        params = self._model.replicas.share(weights)
        for part, at in enumerate(range(0, len(self.tasks), self._at_once)):
            tasks, key = (
                self.tasks[at : at + self._at_once],
                step_key(seed, part << 32),
            )  # No step has that.
            rollouts, own = self._engine.grow(params, tasks, key, training=False, on_tree=on_task)
            played += map(_predictions, rollouts)
            counts += own
        return _conclude(self._all, self._fits, played, counts)


def evaluate(
    model: Model,
    env: Environment | Rules,
    tasks: Any,
    *,
    weights: Params | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores a model on tasks."""
    arguments.check_model(model)
    known = names_of(EvalOptions, Limits, Sampling, EngineOptions) | {"chat_template_args"}
    refuse_unknown(options, known, "evaluate")
    settings = build(EvalOptions, options)
    sampling = build(Sampling, {"temperature": 0.0} | options)
    check_samples(settings.samples, sampling)
    limits = {name: options[name] for name in names_of(Limits) if name in options}
    program = arguments.as_program(model, env, limits, options.get("chat_template_args"))
    tasks = arguments.as_task_list(tasks.all() if hasattr(tasks, "all") else tasks)
    write_predictions(settings.predictions, None)
    evaluator = Evaluator(
        model, program, tasks, sampling, build(EngineOptions, options), settings.samples
    )
    if weights is None:
        weights = model.weights()
    with progress("eval", len(hosts.own_share(len(evaluator.tasks)))) as advance:
        evaluation = evaluator(weights, settings.seed, advance)
    write_predictions(settings.predictions, evaluation.predictions)
    return evaluation.summary


def check_samples(samples: int, sampling: Sampling) -> None:
    if samples > 1 and sampling.temperature == 0:
        raise UsageError("Greedy samples are all equal. With `samples`, set a `temperature`.")


def write_predictions(name: str | None, rows: list[Prediction] | None) -> None:
    """Without rows, it only tries the place, so that no evaluation is lost for want of one."""
    if not name or not hosts.is_first():
        return
    try:
        path = locate(name)
        if path.exists() and path.read_bytes()[:8] not in (b"", b'{"task":'):
            raise UsageError(f"`predictions={name}` holds something else. Choose another file.")
        if rows or not path.exists():
            write_lines(path, rows or [])
    except OSError as error:
        raise UsageError(f"Cannot write `predictions={name}`: {error.strerror}.") from None


def evaluate_served(
    rules: Rules,
    sample: Sample,
    tasks: Sequence[Task],
    options: EngineOptions,
    samples: int,
    on_task: Callable[[], None],
) -> Evaluation:
    """As `Evaluator`, with a server that is sent `decode_slots` episodes at once."""
    fits, played, counts = (
        _fitting(rules, tasks),
        list[list[Prediction]](),
        collections.Counter[str](),
    )
    pool = concurrent.futures.ThreadPoolExecutor(options.decode_slots)
    try:
        episodes = [
            [pool.submit(play, rules, sample, task, options.tool_timeout) for _ in range(samples)]
            for task in itertools.compress(tasks, fits)
        ]
        for own in episodes:
            played.append([])
            for state, score, events in (future.result() for future in own):
                sampled, counts = events["sampled_tokens"], counts + events
                played[-1].append(predictions.predicted(state.task, state.episode, score, sampled))
            on_task()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    summary, rows = _conclude(tasks, fits, played, counts)
    return Evaluation(summary | {"retokenized_turns": counts["retokenized_turns"]}, rows)


def _fitting(rules: Rules, tasks: Sequence[Task]) -> list[bool]:
    fits = [rules.fits(task) for task in tasks]
    problem = f"are longer than {rules.longest_prompt} tokens (see --max_prompt_tokens)"
    if not any(fits):
        raise UsageError(f"All evaluation prompts {problem}.")
    if not all(fits):
        _log.warning("%d evaluation prompts %s and count as wrong.", fits.count(False), problem)
    return fits


def _conclude(
    tasks: Sequence[Task],
    fits: Sequence[bool],
    played: Sequence[list[Prediction]],
    counts: collections.Counter[str],
) -> Evaluation:
    """`played` has the samples of each task that fits."""
    remaining, samples = iter(played), len(played[0])
    by_task = [
        next(remaining) if fit else [predictions.overlong(task)] * samples
        for task, fit in zip(tasks, fits, strict=True)
    ]
    rows = [
        {"task": number, "sample": sample, **prediction}
        for number, own in enumerate(by_task)
        for sample, prediction in enumerate(own)
    ]
    return Evaluation(predictions.summarize(by_task, counts), rows)


def _predictions(rollout: Rollout) -> list[Prediction]:
    task, tree, episodes, scores = rollout.task, rollout.tree, rollout.episodes, rollout.scores
    sampled = {node: int(tree.sampled[tree.span(node)].sum()) for node in tree.paths}
    return [
        predictions.predicted(
            task, episode, scores.get(leaf), sum(sampled[node] for node in tree.paths[leaf])
        )
        for leaf, episode in sorted(episodes.items())
    ]
