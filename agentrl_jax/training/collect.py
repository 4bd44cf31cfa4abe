"""Rolling a model out on training tasks, and keeping the episodes that are worth training on."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath

from agentrl_jax.agents.playing import EnvProgram
from agentrl_jax.agents.program import Mode
from agentrl_jax.base.arguments import is_path, path_text
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import (
    Options,
    Values,
    build,
    defaults_of,
    names_of,
    option,
    refuse_unknown,
    require,
)
from agentrl_jax.base.progress import progress, shown_by_default
from agentrl_jax.data.conversations import parse_conversation
from agentrl_jax.data.examples import parse_pair
from agentrl_jax.data.records import as_record
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, is_hosted
from agentrl_jax.envs.recorded import recordable
from agentrl_jax.envs.tasks import Tasks
from agentrl_jax.evaluation.choosing import ChoiceOptions, Record, Scored, records_of
from agentrl_jax.evaluation.evaluator import check_samples
from agentrl_jax.evaluation.playing import Plays, play_here, play_served
from agentrl_jax.evaluation.transcripts import Transcript, transcripts_of
from agentrl_jax.models.model import Model
from agentrl_jax.rollout import arguments
from agentrl_jax.rollout.engine import Engine, step_key
from agentrl_jax.rollout.failures import ADVICE
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.runs import work
from agentrl_jax.runs.folder import to_json
from agentrl_jax.runs.storage import locate, locked, write_output
from agentrl_jax.serving import endpoint
from agentrl_jax.training import fingerprints, roles
from agentrl_jax.training.models import CheckpointOptions, ModelOptions, load_model
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.recorded_task import task_to_train_on
from agentrl_jax.training.settings import with_absolute_paths
from agentrl_jax.training.setup import GROUPS, Setup

_log = logging.getLogger(__name__)
_EPISODES_PER_PART = 2048  # The most that a stop can lose.
_COLLECTING = Mode(training=True, keeps_requests=True)


@dataclasses.dataclass(frozen=True)
class CollectOptions(Options):
    prompts: int | None = option(
        None, "How many tasks are played. If unset, all, or 512 of generated ones.", low=1
    )
    samples: int = option(4, "How many times each task is played.", low=1, high=_EPISODES_PER_PART)
    seed: int = option(0, "Decides which tasks are drawn, and what is sampled.", low=0)


COLLECT_GROUPS = (
    ModelOptions,
    CheckpointOptions,
    endpoint.EndpointOptions,
    *GROUPS,
    CollectOptions,
    ChoiceOptions,
    Sampling,
    EngineOptions,
)


class _Player(NamedTuple):
    """`play(tasks, number of the part, on_task)` plays `program`."""

    program: EnvProgram
    play: Callable[[Sequence[Task], int, Callable[[], None]], Plays]


def collect(
    model: Any,
    env: Any,
    tasks: Any,
    *,
    output: str | os.PathLike | None = None,
    scratch: str | os.PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Plays training tasks, and lays the good episodes out as records that `supervise` reads.

    Episodes are scored as in training. One in which a tool, a world or the reward failed is counted
    and left out.

        collect("out/mine", None, None, output="pairs.jsonl", samples=8, layout="pairs")

    Args:
      model, env, tasks: as for `train`. Of generated tasks, no held-out one is played.
      output: a new JSON Lines file for the records.
      scratch: a folder that keeps what has been played, so that the same call resumes after a stop.
        Unset: one beside `output`, which is removed at the end.
      **options: any flag of `agentrl collect`, such as `samples`, `layout` and `min_reward`.

    Returns:
      The list of "records", the mean "reward", and the counts "tasks", "episodes", "good_episodes",
      "failed_episodes", "overlong_prompts" and "unreadable_records".
    """
    refuse_unknown(options, names_of(*COLLECT_GROUPS), "collect")
    if jax.process_count() > 1:
        raise UsageError("collect runs on one host. Serve a larger model, and pass `endpoint`.")
    values = _settings(model, env, tasks, options)
    choice = build(ChoiceOptions, values)
    file = _new_file(path_text(output, "output")) if output else None
    folder = locate(path_text(scratch, "scratch")) if scratch else None
    if file and not scratch:
        folder = file.with_name(f".{file.name}.played")

    with shown_by_default():
        setup = Setup(values, env=env if isinstance(env, Environment) else None, tasks=tasks)
        environment, source = setup.training(values["seed"])
        _check_suits(environment, choice)
        drawn = _drawn(source, values["prompts"])
        player = _player(model, values, setup, environment, len(drawn))
        with _kept_in(folder, values, drawn):
            episodes, counts = _play_all(player, drawn, values["samples"], folder)
        result = _chosen(episodes, counts, choice)
    if not file:
        return result
    if not result["records"]:
        raise UsageError(f"Nothing is written. The episodes are kept in {folder}, to choose anew.")
    _write(file, result["records"])
    if folder and not scratch:
        folder.rmtree()
    return result | {"output": str(file)}


def _settings(model: Any, env: Any, tasks: Any, options: Values) -> Values:
    """What is not given is as the model was trained, unless an environment is."""
    given = dict(options)
    if isinstance(model, Model):
        given["model"] = model.settings.get("model")
    elif model is not None:
        given["model"] = path_text(model, "model")
    if env is not None and not isinstance(env, Environment):
        given["env"] = env
    if tasks is not None and given.get("train_data"):
        raise UsageError("Pass `tasks` or `train_data`, not both.")
    for name in ("eval_data", "eval_set"):
        if given.get(name):
            raise UsageError(f"Remove `{name}`. The tasks to collect from are `train_data`.")
    recorded = {} if env is not None else task_to_train_on(given, has_tasks=tasks is not None)
    values = defaults_of(*COLLECT_GROUPS) | recorded | with_absolute_paths(given)
    samples = build(CollectOptions, values).samples
    check_samples(samples, build(Sampling, values))
    if values["layout"] == "pairs" and samples < 2:
        raise UsageError("`layout=pairs` needs at least two `samples`.")
    if isinstance(model, Model) and (values["step"] or values["best"] or values["endpoint"]):
        raise UsageError("With `step`, `best` or `endpoint`, pass the model's name.")
    if not isinstance(model, Model):
        step = build(CheckpointOptions, values).choose(require(values, "model"))
        values |= {} if values["endpoint"] else {"step": step, "best": None}
    return values


def _new_file(name: str) -> epath.Path:
    file = locate(name)
    if file.exists():
        raise UsageError(f"`output={name}` exists. Choose a new file.")
    return file


def _check_suits(env: Environment, choice: ChoiceOptions) -> None:
    if env._parts:
        raise UsageError("collect cannot play a mix. Collect from each of its parts.")
    if env.context:
        raise UsageError("An episode whose context is rebuilt each turn is no conversation.")
    if is_hosted(env) and choice.layout == "pairs":
        raise UsageError("An agent's episodes hold many conversations. Use `layout=labels`.")
    if choice.speaker and choice.speaker not in env.roles:
        roles = ", ".join(env.roles) or "none"
        raise UsageError(f"`speaker={choice.speaker}` is no role. The roles are: {roles}.")


def _drawn(source: Tasks, prompts: int | None) -> list[Task]:
    if not prompts and not source.generator:
        return source.all()
    return source.batch(1, size=prompts or len(source))


def _player(model: Any, values: Values, setup: Setup, env: Environment, tasks: int) -> _Player:
    options, samples = build(EngineOptions, values), values["samples"]
    if build(endpoint.EndpointOptions, values).endpoint:
        rules = setup.rules(env, open_policy(values["model"], with_weights=False))
        server: Any = endpoint.connect(values, rules)

        def play_there(tasks: Sequence[Task], part: int, on_task: Callable[[], None]) -> Plays:
            return play_served(rules, server, tasks, options, samples, _COLLECTING, on_task)

        return _Player(rules, play_there)

    if is_path(model) or model is None:
        settings = {name: values[name] for name in ("mesh", "dtype", "step")}
        model = load_model(values["model"], **settings)
    program = setup.program(env, model)
    engine = Engine(
        model,
        program,
        Growth(chains=samples),
        build(Sampling, values),
        options,
        most_trees=min(tasks, _EPISODES_PER_PART // samples),
        frozen=arguments.as_frozen(roles.frozen_roles(program, model), model, program),
    )
    weights = functools.cache(lambda: arguments.policies_of(model, program))

    def play(tasks: Sequence[Task], part: int, on_task: Callable[[], None]) -> Plays:
        key = step_key(values["seed"], part)
        return play_here(engine, weights(), tasks, key, _COLLECTING, on_task)

    return _Player(program, play)


@contextlib.contextmanager
def _kept_in(folder: epath.Path | None, values: Values, tasks: Sequence[Task]) -> Iterator[None]:
    """Holds the folder, in which only the choice among the episodes may change."""
    if not folder:
        yield
        return
    free = {*names_of(ChoiceOptions), "endpoint", "train_data"}
    settings = {name: recordable(value) for name, value in values.items() if name not in free}
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(folder, "output"))
        except OSError as error:
            raise UsageError(f"Cannot write to {folder.parent}: {error.strerror}.") from None
        settings["tasks"] = fingerprints.of_tasks(tasks)
        work.begin_or_resume(folder / "collect.json", settings)
        yield


def _play_all(
    player: _Player, tasks: Sequence[Task], samples: int, folder: epath.Path | None
) -> tuple[list[Scored], collections.Counter[str]]:
    numbers = [number for number, task in enumerate(tasks) if player.program.fits(task)]
    counts = collections.Counter(tasks=len(tasks), overlong_prompts=len(tasks) - len(numbers))
    size, episodes = _EPISODES_PER_PART // samples, []
    with progress("collect", len(numbers)) as advance:
        for part, first in enumerate(range(0, len(numbers), size)):
            own = numbers[first : first + size]
            file = folder / f"{part}.json" if folder else None
            if file and file.exists():
                played = work.read_json(file)
                for _ in own:
                    advance()
            else:
                plays = player.play([tasks[number] for number in own], part, advance)
                played = _as_json(player.program, own, plays)
                if file:
                    work.write_json(file, played)
            counts.update(played["counts"])
            for task, sample, reward, transcripts in played["episodes"]:
                episodes.append(Scored(task, sample, reward, [Transcript(*x) for x in transcripts]))
    return episodes, counts


def _as_json(program: EnvProgram, numbers: Sequence[int], plays: Plays) -> dict[str, Any]:
    episodes, errors = [], []
    for number, paths in zip(numbers, plays.paths, strict=True):
        for sample, path in enumerate(paths):
            if path.score:
                transcripts = transcripts_of(program, path.episode)
                episodes.append(Scored(number, sample, path.score.reward, transcripts))
            else:
                errors.append(path.error)
    if errors:
        problem = f"{len(errors)} episodes could not be scored. The first error: {errors[0]}"
        if not episodes:  # Such as an outage, after which this part is to be played again.
            raise UsageError(f"{problem}. {ADVICE}")
        _log.warning("%s. %s", problem, ADVICE)
    counts = {"failed_episodes": len(errors), "overlong_prompts": plays.paths.count([])}
    return {"episodes": episodes, "counts": counts}


def _chosen(
    episodes: Sequence[Scored], counts: collections.Counter[str], choice: ChoiceOptions
) -> dict[str, Any]:
    if not episodes:
        raise UsageError("Every prompt is too long. See `max_prompt_tokens`.")
    by_task = itertools.groupby(episodes, key=lambda episode: episode.task)
    laid_out = [record for _, own in by_task for record in records_of(list(own), choice)]
    records = [record for record in laid_out if _is_readable(record)]
    rewards = [episode.reward for episode in episodes]
    if not records:
        message = "No episode was kept. Their rewards are from %g to %g; see `min_reward`."
        _log.warning(message, min(rewards), max(rewards))
    return {
        "records": records,
        "reward": statistics.fmean(rewards),
        "tasks": counts["tasks"],
        "episodes": len(episodes),
        "good_episodes": sum(reward >= choice.min_reward for reward in rewards),
        "failed_episodes": counts["failed_episodes"],
        "overlong_prompts": counts["overlong_prompts"],
        "unreadable_records": len(laid_out) - len(records),
    }


def _is_readable(record: Record) -> bool:
    """An agent may send what is no conversation, such as a call without its result."""
    parse = parse_pair if "chosen" in record else parse_conversation
    try:
        parse(as_record(record, "", f"Task {record['task']}"))
    except UsageError as error:
        _log.warning("%s It is left out.", error)
        return False
    return True


def _write(file: epath.Path, records: Sequence[Record]) -> None:
    try:
        write_output(file, "".join(to_json(record) + "\n" for record in records))
    except OSError as error:
        raise UsageError(f"Cannot write `output={file}`: {error.strerror}.") from None
