"""The flags that choose tasks, and the environment in which they are played."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agentrl_jax.agents import agent_file
from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.base.errors import UsageError, blamed
from agentrl_jax.base.imports import json_object
from agentrl_jax.base.options import Options, Values, build, option
from agentrl_jax.cli import environments
from agentrl_jax.cli.flags import Flags, as_arguments
from agentrl_jax.data.order import shuffled, spread
from agentrl_jax.data.tasks import ColumnOptions, Task, overlap, read_tasks
from agentrl_jax.envs.environment import Environment
from agentrl_jax.runs.folder import RunFolder, to_json
from agentrl_jax.text.chat import Chat

if TYPE_CHECKING:  # `inspect` reads a file without loading JAX.
    from agentrl_jax.training.policy import Policy

_log = logging.getLogger(__name__)
_GENERATED_EVAL_TASKS = 512


@dataclasses.dataclass(frozen=True)
class DataOptions(Options):
    train_data: str | None = option(None, "Comma-separated files, or tfds:NAME/SPLIT.")
    eval_data: str | None = option(None, "The same, for evaluation.")
    eval_set: str | None = option(None, "Of generated tasks: each name gives another held-out set.")
    limit: int | None = option(None, "Use this many tasks, spread over the sources.", low=1)


GROUPS = (DataOptions, ColumnOptions, *environments.GROUPS, Limits)
_DEFAULTS = {field.name: field.default for group in GROUPS for field in dataclasses.fields(group)}
# A model's folder may come from anyone, so the flags that it brings name no code, file or server.
_PORTABLE = (
    *("env_args", "protocol", "answer_format", "system_prompt", "instruction"),
    *(
        "chat_template_args",
        "search_results",
        "rebuild_context",
        *(f.name for f in dataclasses.fields(Limits)),
    ),
)
_OF_THE_ENV = ("env", "tools", "mcp")
_SAFE = set(environments.NAMES) - {"gym"}
_PROMPT = ("system_prompt", "instruction", "protocol", "answer_format", "tools")


class Setup:
    """A command's tasks and environment.

    Attributes:
      report: counts of what the files that were read hold, and of what was left out.
      agent: the content of `agent.json`, once there are rules.
    """

    def __init__(self, values: Values):
        self._data, self._columns = build(DataOptions, values), build(ColumnOptions, values)
        self._limits, self._environments = build(Limits, values), environments.Environments(values)
        self._values = values
        self._read = functools.cache(lambda names: read_tasks(names, self._columns))
        self.report: dict[str, int] = {}
        self.agent: dict[str, Any] | None = None

    def training(self, seed: int) -> tuple[Environment, Callable[[int], Task]]:
        """With an endless stream of tasks."""
        env, tasks = self._split("train_data")
        if tasks:
            return env, shuffled(tasks, seed)
        limit = self._data.limit
        return env, lambda i: _generated(env, f"train/{seed}/{i % limit if limit else i}")

    def evaluation(self) -> tuple[Environment, list[Task]]:
        env, tasks = self._split("eval_data")
        if not tasks:
            count = self._data.limit or _GENERATED_EVAL_TASKS
            name = f"eval/{self._data.eval_set}" if self._data.eval_set else "eval"
            return env, [_generated(env, f"{name}/{i}") for i in range(count)]
        if self._data.eval_set:
            raise UsageError("--eval_set is for generated tasks. Remove it, or --eval_data.")
        if self._data.train_data:
            self.report["overlap"] = len(both := overlap(self._read(self._data.train_data), tasks))
            if both:
                message = "%d of %d evaluation questions are also in --train_data, such as %.80r."
                _log.warning(message, len(both), len(tasks), both[0].question)
        return env, tasks

    def rules(self, env: Environment, model: "Policy") -> Rules:
        chat = with_template_arguments(model.chat, self._values)
        rules = Rules(env, chat, self._limits, model.config.context)
        if not self.agent:
            name = self._environments.name
            flags = {
                flag: self._values[flag]
                for flag in _PORTABLE
                if self._values[flag] != _DEFAULTS[flag]
            }
            flags |= {} if name in _SAFE else {"env_args": None}  # A user's own may hold a secret.
            self.agent = agent_file.describe(
                rules, flags | {"env": name if name in _SAFE else None}
            )
            trained = agent_file.read(model.folder) or self.agent
            if changed := [
                key for key in _PROMPT if to_json(trained[key]) != to_json(self.agent[key])
            ]:
                _log.warning("The model was trained with another %s.", " and ".join(changed))
        return rules

    def environment(self) -> Environment:
        """For questions that are not known yet."""
        files = self._data.eval_data or self._data.train_data
        return self._environments.make(self._read(files) if files else [])

    def _split(self, flag: str) -> tuple[Environment, list[Task]]:
        """No tasks, if the environment is to generate them."""
        name, files = self._environments.name, getattr(self._data, flag)
        if files and name == "lookup":
            raise UsageError(f"--env=lookup generates its own world. Remove --{flag}.")
        if not files:
            if name in ("search", "math") or not (env := self._environments.make([])).generate:
                raise UsageError(f"--env={name} needs questions: pass --{flag}=FILE.")
            return env, []
        env = self._environments.make(tasks := self._read(files))
        blank = [task for task in tasks if not (task.answers or env.world)]
        if len(blank) == len(tasks) and not env.reward:
            raise UsageError(f"--{flag} has no answers. Pass --answer_column or --reward.")
        if 0 < len(blank) < len(tasks):
            fate = "Only the reward scores them" if env.reward else "They are left out"
            message = "--%s: %d of %d questions have no answer, such as %.80r. %s."
            _log.warning(message, flag, len(blank), len(tasks), blank[0].question, fate)
        if blank and not env.reward:
            tasks = [task for task in tasks if task.answers]
        tasks, prefix = spread(tasks, self._data.limit), flag.removesuffix("data")
        self.report |= {f"{prefix}tasks": len(tasks), f"{prefix}blank_answers": len(blank)}
        return env, tasks


def with_template_arguments(chat: Chat, values: Values) -> Chat:
    return chat.with_arguments(json_object(values["chat_template_args"], "chat_template_args"))


def with_recorded_task(flags: Flags, given: Values) -> Values:
    """`--model` brings the task flags that it was trained with, unless `--env` names another."""
    if not (model := given.get("model")):
        return flags.defaults | given
    own = {"limit", "train_data", "unsafe_code"}
    for rivals in ({"corpus", "retriever_url"}, {"eval_data", "eval_set"}):
        own |= rivals if given.keys() & rivals else set()
    is_run = (run := RunFolder(model)).command()
    recorded = flags.recorded(run.flags.read_text(), _DEFAULTS.keys() - own) if is_run else {}
    if not is_run or any(given.get(x) not in (None, recorded.get(x)) for x in _OF_THE_ENV):
        recorded = flags.given(as_arguments(_portable(model, given.get("env"))))
    if recorded:
        _log.info("Task flags that are not given are those that the model was trained with.")
    return flags.defaults | recorded | given


def _portable(model: str, named_env: str | None) -> Values:
    """The flags in the model's `agent.json`, unless they are for another environment."""
    from agentrl_jax.training.policy import local_folder

    if not (agent := agent_file.read(local_folder(model, with_weights=False))):
        return {}
    env = agent["flags"].get("env")
    if (named if (named := named_env or env) in _SAFE else None) != env:
        return {}
    return {name: x for name, x in agent["flags"].items() if name in _PORTABLE} | {"env": env}


def _generated(env: Environment, name: str) -> Task:
    assert env.generate
    with blamed("The environment's `generate`"):
        if not isinstance(task := env.generate(name), Task):
            raise TypeError(f"it must return a Task, not {task!r:.60}")
    return task
