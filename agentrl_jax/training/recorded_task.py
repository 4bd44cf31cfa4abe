"""The task that a model was trained on, for a command that names none. It loads no JAX.

A model's folder may come from anyone. From the hub, and from an export, only `agent.json` is read,
and only those of its settings that name no code, file or server. A run folder brings all its
settings, and those that run code or reach a server are shown first.
"""

import logging
from collections.abc import Mapping
from typing import Any

from agentrl_jax.agents import agent_file
from agentrl_jax.base.arguments import path_text
from agentrl_jax.base.options import Values, build, defaults_of, fields_of, names_of
from agentrl_jax.data.tasks import ColumnOptions
from agentrl_jax.envs import options as env_options
from agentrl_jax.envs.recorded import is_lost
from agentrl_jax.runs import settings as recorded_settings
from agentrl_jax.runs.drawing import printable
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.setup import GROUPS, PORTABLE, PORTABLE_ENVS

_log = logging.getLogger(__name__)
_OF_THE_TRAINING_DATA = {"train_data", "limit"}
_REACHING_OUT = (
    *("mcp", "agent_command", "roles", "stage_args"),
    *("judge_url", "judge_cache", "retriever_url", "unsafe_code", "wandb"),
)
_AGENTS = {"agent", "agent_command"}
# A colon in one of these names code.
CODE_SETTINGS = (
    *("env", "tools", "reward", "agent"),
    *("method", "branching", "credit", "loss", "stage", "similarity", "optimizer"),
)


def with_recorded_task(given: Mapping[str, Any]) -> Values:
    """Adds the task settings that the model was trained with, unless `given` names another task.

    It adds no defaults, and no data to train on.
    """
    return _recorded_task(given, left_out=_OF_THE_TRAINING_DATA) | dict(given)


def task_to_train_on(given: Mapping[str, Any], *, has_tasks: bool) -> Values:
    """The task settings of the model's own training, if `given` names no environment.

    Those at their defaults are left out, so that a method's preset still decides them.

    Args:
      given: the caller's settings.
      has_tasks: whether tasks are passed beside them.
    """
    if build(env_options.EnvOptions, given).name or is_lost(given.get("model")):
        return {}
    left_out = set() if given.get("eval_every") else {"eval_data", "eval_set"}
    if has_tasks or given.get("train_data"):
        left_out |= _OF_THE_TRAINING_DATA | names_of(ColumnOptions)
    recorded, defaults = _recorded_task(given, left_out), defaults_of(*GROUPS)
    return {name: value for name, value in recorded.items() if value != defaults[name]}


def show_what_will_run(run: RunFolder, taken: Mapping[str, Any]) -> None:
    """Names the code, commands and servers among the settings `taken` from a run's record."""
    names = [name for name in CODE_SETTINGS if ":" in str(taken.get(name))]
    if taken.get("env") in env_options.OPEN_NAMES:
        names.append("env")
    if "env" in names:
        names.append("env_args")
    shown = [f"`{name}={taken[name]}`" for name in (*names, *_REACHING_OUT) if taken.get(name)]
    if shown:
        message = f"The run in {run.path} names this, which will now be run or used: "
        _log.warning("%s", printable(message + ", ".join(shown)))


def _recorded_task(given: Mapping[str, Any], left_out: set[str]) -> Values:
    """The settings that `given` lacks."""
    if not given.get("model"):
        return {}
    model = path_text(given["model"], "model")
    run = RunFolder(model)
    recorded = _settings_of_run(run, given, left_out)
    if recorded is None and any(map(given.get, _AGENTS)):
        return {}
    if recorded is None:
        recorded = _settings_of_agent(model, given.get("env"))
    taken = {name: value for name, value in recorded.items() if name not in given}
    if taken:
        _log.info("Task settings that are not given are those that the model was trained with.")
        show_what_will_run(run, taken | {"env": recorded.get("env")})
    return taken


def _settings_of_run(run: RunFolder, given: Mapping[str, Any], left_out: set[str]) -> Values | None:
    """None if no run has recorded any, or if it had another environment than `given` names."""
    if not run.command() or not run.flags.exists():
        return None
    left_out = left_out | {"unsafe_code"}
    if run.command() == "sft":  # Files that it counted no tasks in hold conversations.
        counts = run.data_counts()
        left_out |= {f"{use}_data" for use in ("train", "eval") if f"{use}_tasks" not in counts}
    for rivals in ({"corpus", "retriever_url"}, {"eval_data", "eval_set"}, _AGENTS):
        if given.keys() & rivals:
            left_out |= rivals
    whole = recorded_settings.read(run.read_flags(), fields_of(*GROUPS))
    if any(map(given.get, _AGENTS)) and not any(map(whole.get, _AGENTS)):
        return None
    recorded = {name: value for name, value in whole.items() if name not in left_out}
    for name in ("env", "tools", "mcp"):
        is_given_again = is_lost(recorded.get(name)) and given.get(name) not in env_options.NAMES
        if not is_given_again and given.get(name) not in (None, recorded.get(name)):
            return None
    return recorded


def _settings_of_agent(model: str, named_env: Any) -> Values:
    """The settings in the model's `agent.json`, unless they are for another environment."""
    from agentrl_jax.training.policy import local_folder  # It loads JAX.

    agent = agent_file.read(local_folder(model, with_weights=False))
    if not agent:
        return {}
    trained_env = agent["flags"].get("env")
    env = named_env or trained_env
    if env not in PORTABLE_ENVS:
        env = None
    if env != trained_env:
        return {}
    settings = {name: agent["flags"].get(name) for name in PORTABLE} | {"env": env}
    if env is None:  # They would go to Gymnasium or to the user's factory, and could name code.
        del settings["env_args"]
    return {name: value for name, value in settings.items() if value is not None}
