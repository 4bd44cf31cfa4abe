"""What `train` and `sft` share: flags that persist in a run folder, and running the loop."""

import contextlib
import dataclasses
import json
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.agents.agent_file import AGENT_FILE
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Values, build, names_of, require
from agentrl_jax.base.progress import progress
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, as_arguments
from agentrl_jax.cli.model import LoraOptions, ModelOptions
from agentrl_jax.cli.tasks import Setup
from agentrl_jax.data.records import split_names
from agentrl_jax.evaluation.evaluator import Evaluator
from agentrl_jax.parallel import hosts
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.runs.folder import ADJUSTABLE, RunFolder
from agentrl_jax.runs.storage import locked, write_whole
from agentrl_jax.training import loop
from agentrl_jax.training.policy import Policy, open_policy
from agentrl_jax.training.tracking import TrackingOptions, tracking

_OF_THE_LAUNCH = names_of(DeviceOptions)
_SECONDS_OF_STALE_FILES = 65  # NFS remembers for a minute that a file was missing.
_PATHS = ("model", "train_data", "eval_data", "corpus", "teacher")
_CODE = ("env", "tools", "reward", "method", "branching", "credit", "loss", "similarity")


def resolve(
    flags: Flags, arguments: Sequence[str], with_preset: Callable[[Values], Values] = dict
) -> tuple[Values, RunFolder]:
    """A flag's value is the first of: given, recorded by the run, the preset's, the default."""
    given = flags.given(arguments)
    devices = build(DeviceOptions, given)
    given = {name: value for name, value in given.items() if name not in _OF_THE_LAUNCH}
    given = with_absolute_paths(given)
    run = RunFolder(require(flags.defaults | given, "run_dir"))
    run.check_usable(flags.command)
    # A run that saved nothing has nothing to stay true to, so a whole command starts it afresh.
    resumes = bool(run.saved_steps()) or ("model" not in given and run.flags.exists())
    recorded = flags.recorded(run.flags.read_text()) if resumes else {}
    values = flags.defaults | (recorded | given if resumes else with_preset(given))
    if resumes:
        before = flags.defaults | recorded
        if changed := [n for n in given if n not in ADJUSTABLE and given[n] != before[n]]:
            changes = ", ".join(f"--{n} was {before[n]} and is now {given[n]}" for n in changed)
            raise UsageError(
                f"{run.path} holds a run with other settings: {changes}. Undo that to resume it, "
                f"or start from its weights with --model={run.path} and a new --run_dir."
            )
    require(values, "model")
    devices.connect(deterministic=bool(values["deterministic"]))
    values = {name: value for name, value in values.items() if name not in _OF_THE_LAUNCH}
    values["dtype"] = build(ModelOptions, values).compute_dtype
    return values | {"run_dir": str(run.path)}, run


def starting_policy(values: Values, run: RunFolder) -> Policy:
    """A run with a checkpoint no longer needs the model that it began with."""
    policy = open_policy(str(run.path) if run.saved_steps() else values["model"])
    return dataclasses.replace(policy, config=build(LoraOptions, values).adapt(policy.config))


def run_steps(
    flags: Flags,
    values: Values,
    run: RunFolder,
    trainer: loop.Trainer,
    policy: Policy,
    replicas: MeshReplicas,
    setup: Setup | None,
) -> dict[str, Any]:
    """Trains up to `--steps` or `--token_budget`, and returns the last step's metrics."""
    options, evaluator = build(loop.RunOptions, values), None
    agent, trackers = setup and setup.agent, build(TrackingOptions, values)
    if options.eval_every:
        if not setup:
            raise UsageError("--eval_every needs an --env.")
        (env, tasks), engine = setup.evaluation(), build(EngineOptions, values)
        rules, greedy = setup.rules(env, policy), Sampling(temperature=0)
        evaluator = Evaluator(
            policy.config, values["dtype"], replicas, rules, tasks, greedy, engine
        )
    elif values["eval_data"]:
        raise UsageError(
            "--eval_data is read only with --eval_every=N. Set it, or remove the data."
        )
    with contextlib.ExitStack() as held:
        _begin(run, flags.command, values, held)
        report = setup.report if setup else {}
        if hosts.is_first():
            with run.writing():
                if report:
                    run.describe_data(report)
                if agent:
                    write_whole(run.model / AGENT_FILE, json.dumps(agent, indent=2) + "\n")
        budget, done = values.get("token_budget"), max(run.saved_steps(), default=0)
        track = held.enter_context(tracking(run, trackers, values)) if hosts.is_first() else None
        records = loop.train(trainer, policy, replicas, run, options, evaluator, budget)
        held.enter_context(contextlib.closing(records))  # If a tracker fails, a save still ends.
        with (
            progress("tokens", budget, loop.sampled_tokens(run, done), by="sampled_tokens")
            if budget
            else progress(flags.command, options.steps, done)
        ) as advance:
            for record in records:
                advance(record)
                if track:
                    track(record)
        last = {"step": run.saved_steps()[-1], "run_dir": str(run.path)}
        return last | report | next(iter(run.read_metrics()[-1:]), {})


def _begin(run: RunFolder, command: str, values: Values, held: contextlib.ExitStack) -> None:
    """The first host takes the folder and records the flags, on which all hosts must agree."""
    first, *others = hosts.exchange(values)
    if differing := [name for name in first if any(own[name] != first[name] for own in others)]:
        raise UsageError(f"The hosts disagree on --{differing[0]}. Give all the same flags.")
    if hosts.is_first():
        with run.writing():
            held.enter_context(locked(run.path))
            lasting = as_arguments(values | {"profile": None})
            run.begin(command, "".join(f"{flag}\n" for flag in lasting))
    hosts.exchange(None)
    for _ in range(_SECONDS_OF_STALE_FILES):
        if len(set(hosts.exchange((run.command(), *run.saved_steps())))) == 1:
            return
        time.sleep(1)
    raise UsageError(
        f"The hosts see different files at --run_dir={run.path}. "
        "Use a gs:// path or a shared file system."
    )


def with_absolute_paths(given: Values) -> Values:
    paths = {name: absolute(given[name]) for name in _PATHS if given.get(name)}
    return given | paths | {name: _absolute_code(given[name]) for name in _CODE if given.get(name)}


def absolute(names: str) -> str:
    """Makes those of comma-separated names absolute that are files, so a run resumes anywhere."""
    paths = [(name, Path(name).expanduser()) for name in split_names(names)]
    return ",".join(str(path.resolve()) if name and path.exists() else name for name, path in paths)


def _absolute_code(references: str) -> str:
    return re.sub(r"[^,]+\.py(?=:)", lambda file: absolute(file[0]), references)
