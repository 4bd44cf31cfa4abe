"""From settings to a command's environment and tasks. It loads no JAX."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from agentrl_jax.agents import agent_file
from agentrl_jax.agents.playing import EnvProgram, program_for
from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import json_object
from agentrl_jax.base.options import Values, build, defaults_of, fields_of, names_of
from agentrl_jax.data.tasks import ColumnOptions, Task, overlap
from agentrl_jax.envs import options as env_options
from agentrl_jax.envs.environment import Environment, is_hosted
from agentrl_jax.envs.factory import Environments, settings_of
from agentrl_jax.envs.memory import from_memory
from agentrl_jax.envs.mix import Mix
from agentrl_jax.envs.recorded import is_lost, recordable, refuse_lost
from agentrl_jax.envs.tasks import DataOptions, Tasks, listed_tasks
from agentrl_jax.runs.folder import to_json
from agentrl_jax.runs.settings import IN_PYTHON
from agentrl_jax.text.chat import Chat

if TYPE_CHECKING:
    from agentrl_jax.models.model import Model
    from agentrl_jax.training.policy import Policy

_log = logging.getLogger(__name__)
Played = TypeVar("Played", bound=EnvProgram)

GROUPS = (DataOptions, ColumnOptions, *env_options.GROUPS, Limits)
DATA_SETTINGS = ("train_data", "eval_data", "corpus")
_DEFAULTS = defaults_of(*GROUPS)
# A model's folder may come from anyone, so the settings it brings name no code, file or server.
PORTABLE = (
    "env_args",
    "protocol",
    "answer_format",
    "system_prompt",
    "instruction",
    "chat_template_args",
    "search_results",
    "rebuild_context",
    *fields_of(Limits),
)
PORTABLE_ENVS = env_options.OWN_NAMES
_OF_THE_PROMPT = ("system_prompt", "instruction", "protocol", "answer_format", "tools")


class Setup:
    """A command's environment and tasks.

    Args:
      values: settings by name. Those of `GROUPS` are read, and missing ones keep their defaults.
      env: a name, or an `Environment`. That replaces the settings that would make one, though
        `rebuild_context` can still be switched on.
      tasks, eval_tasks: in place of the files to train and to evaluate on; anything that
        `load_tasks` takes or returns. `Tasks` keep their own seed, limit and columns.

    Attributes:
      report: counts of what the tasks that were read hold, and of what was left out.
      agent: the content of `agent.json`, once there are rules.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        *,
        env: Any = None,
        tasks: Any = None,
        eval_tasks: Any = None,
    ):
        objects = {"env": env, "train_data": tasks, "eval_data": eval_tasks}
        self._values = {name: values.get(name, default) for name, default in _DEFAULTS.items()}
        self._values |= {name: value for name, value in objects.items() if value is not None}
        self._data = build(DataOptions, self._values)
        self._columns = build(ColumnOptions, self._values)
        self._limits = build(Limits, self._values)
        self._shown_as = {
            "train_data": "train_data" if tasks is None else "tasks",
            "eval_data": "eval_data" if eval_tasks is None else "eval_tasks",
        }
        self._environments: Environments | None = None
        if isinstance(env, Environment):
            self._values |= settings_of(env) or _settings_of_hand_built()
            if values.get("rebuild_context"):  # A method may ask for it.
                self._values["rebuild_context"] = True
        else:
            self._environments = Environments(self._values)
            self._values |= self._environments.settings
        self._env = env
        self._name = build(env_options.EnvOptions, self._values).name
        self._loaded: dict[str, Tasks | None] = {}
        self._mixed_tasks: list[Task] = []
        self.report: dict[str, int] = {}
        self.agent: dict[str, Any] | None = None

    @property
    def settings(self) -> Values:
        """All settings of `GROUPS`, as a run records them: an object by its name, if it has one."""
        settings = dict(self._values)
        for name in ("eval_data", "train_data"):
            if not isinstance(settings[name], str | None):
                settings[name] = self._origin(self._load(name))
        training, evaluation = self._values["train_data"], self._values["eval_data"]
        if isinstance(training, Tasks):
            settings |= {"limit": training.limit} | dataclasses.asdict(training.columns)
            settings["eval_set"] = settings["eval_set"] or training.eval_set
        if isinstance(evaluation, Tasks):
            settings["eval_set"] = evaluation.eval_set
            # A run records one limit and one choice of columns, so others cannot be recorded.
            has_other_columns = evaluation.columns != build(ColumnOptions, settings)
            if evaluation.limit != settings["limit"] or (evaluation.files and has_other_columns):
                settings["eval_data"] = IN_PYTHON
        return {name: recordable(value) for name, value in settings.items()}

    def training(self, seed: int) -> tuple[Environment, Tasks]:
        env, tasks = self._split("train_data")
        self._mixed_tasks = env.listed_tasks() if isinstance(env, Mix) else []
        if not isinstance(self._values["train_data"], Tasks):
            tasks = dataclasses.replace(tasks, seed=seed)
        return env, tasks

    def evaluation(self) -> tuple[Environment, list[Task]]:
        env, tasks = self._split("eval_data")
        if tasks.generator:
            return env, tasks.all()
        if self._data.eval_set:
            raise UsageError("`eval_set` is for generated tasks. Remove it, or `eval_data`.")
        training = self._load("train_data")
        if training and training.listed:
            in_both = overlap(training.listed, tasks)
            self.report["overlap"] = len(in_both)
            if in_both:
                message = "%d of %d evaluation questions are also in `%s`, such as %.80r."
                shown = self._shown_as["train_data"]
                _log.warning(message, len(in_both), len(tasks), shown, in_both[0].question)
        return env, tasks.all()

    def holds_no_tasks(self, setting: str) -> None:
        """Leaves the files of "train_data" or "eval_data" unread, since they hold conversations."""
        self._loaded[setting] = None

    def unnamed_tasks(self) -> Tasks | None:
        """The tasks to train on, if they were passed as a list or the parts of a mix list them."""
        if self._mixed_tasks:
            return Tasks(listed=self._mixed_tasks)
        tasks = None if isinstance(self._values["train_data"], str) else self._load("train_data")
        return None if tasks is None or tasks.generator or tasks.files else tasks

    def environment(self) -> Environment:
        """For questions that are not known yet."""
        for name in ("eval_data", "train_data"):
            tasks = None if is_lost(self._values[name]) else self._load(name)
            if tasks:
                return self._make_env(tasks)
        return self._make_env(None)

    def program(self, env: Environment, model: "Model | Policy") -> EnvProgram:
        """The first call also describes the agent, and warns if the model knows another prompt."""
        chat = with_template_arguments(model.chat, self._values)
        return self._described(program_for(env, chat, self._limits, model.config.context), model)

    def rules(self, env: Environment, model: "Model | Policy") -> Rules:
        """As `program`, for a command that cannot play an agent or a mix."""
        chat = with_template_arguments(model.chat, self._values)
        return self._described(Rules(env, chat, self._limits, model.config.context), model)

    def _described(self, program: Played, model: "Model | Policy") -> Played:
        if not self.agent:
            settings = self._portable_settings()
            if is_hosted(program.env):  # Without the agent, the name would be another task.
                settings = {key: x for key, x in settings.items() if key not in ("env", "env_args")}
            self.agent = agent_file.describe(program, settings)
            trained = agent_file.read(model.folder) if model.folder else None
            if trained:
                _warn_of_changes(trained, self.agent)
        return program

    def _portable_settings(self) -> Values:
        settings = {}
        for name in PORTABLE:
            value = recordable(self._values[name])
            if value != _DEFAULTS[name] and not is_lost(value):
                settings[name] = value
        if self._name in PORTABLE_ENVS and not is_lost(self._values["env_args"]):
            return settings | {"env": self._name}
        settings.pop("env_args", None)  # Those of a user's factory may hold a secret.
        return settings

    def _split(self, setting: str) -> tuple[Environment, Tasks]:
        """The environment and the tasks for "train_data" or "eval_data"."""
        shown = self._shown_as[setting]
        if self._name in ("lookup", "searchgym") and _lists_tasks(self._values[setting]):
            raise UsageError(f"`env={self._name}` generates its own world. Remove `{shown}`.")
        tasks = self._load(setting)
        if tasks is None:
            env = None if self._name in ("search", "math") else self._make_env(None)
            if not env or not env.generate:
                needy = "The environment" if is_lost(self._name) else f"`env={self._name}`"
                raise UsageError(f"{needy} needs questions: pass `{shown}=FILE`.")
            return env, self._generated_by(env)
        env = self._make_env(tasks)
        if tasks.generator:
            return env, tasks
        usable = tasks.usable_in(env, shown)
        prefix = setting.removesuffix("data")
        self.report[f"{prefix}tasks"] = len(usable)
        self.report[f"{prefix}blank_answers"] = len(tasks.unanswered(env))
        return env, usable

    def _load(self, setting: str) -> Tasks | None:
        """What "train_data" or "eval_data" holds, if it is set. Each is read once."""
        if setting not in self._loaded:
            self._loaded[setting] = self._read(self._values[setting], self._shown_as[setting])
        return self._loaded[setting]

    def _read(self, source: Any, shown: str) -> Tasks | None:
        refuse_lost(source, shown)
        if source is None or (isinstance(source, str) and not source):
            return None
        if isinstance(source, Tasks):
            return source
        if isinstance(source, Environment):
            if not source.generate:
                raise UsageError(f"`{shown}` is an environment that generates no tasks.")
            return self._generated_by(source)
        tasks = listed_tasks(source, self._columns, shown)
        return dataclasses.replace(tasks, limit=self._data.limit)

    def _generated_by(self, env: Environment) -> Tasks:
        limit, eval_set = self._data.limit, self._data.eval_set
        training = self._values["train_data"]
        if isinstance(training, Tasks):  # As the run records them, so that it resumes alike.
            limit, eval_set = training.limit, eval_set or training.eval_set
        return Tasks(generator=env, limit=limit, eval_set=eval_set)

    def _origin(self, tasks: Tasks | None) -> str | None:
        """The files of `tasks`, or None if this environment generates them."""
        if tasks is None:
            return None
        if not tasks.generator:
            return tasks.files or IN_PYTHON
        if tasks.generator is self._env:
            return None
        settings = settings_of(tasks.generator)
        is_same = settings and all(self._values[name] == settings[name] for name in settings)
        return None if is_same else IN_PYTHON

    def _make_env(self, tasks: Tasks | None) -> Environment:
        if self._environments:
            return self._environments.make(tasks.listed if tasks else [])
        if self._values["rebuild_context"] and not self._env.context:
            return dataclasses.replace(self._env, context=from_memory)
        return self._env


def with_template_arguments(chat: Chat, values: Mapping[str, Any]) -> Chat:
    arguments = values.get("chat_template_args")
    refuse_lost(arguments, "chat_template_args")
    return chat.with_arguments(json_object(arguments, "chat_template_args"))


def _lists_tasks(source: Any) -> bool:
    """Whether it is given, and is not generated."""
    if isinstance(source, Tasks):
        return source.generator is None
    return bool(source) and not isinstance(source, Environment)


def _settings_of_hand_built() -> Values:
    names = names_of(*env_options.GROUPS) - {"chat_template_args"}
    return {name: _DEFAULTS[name] for name in names} | {"env": IN_PYTHON}


def _warn_of_changes(trained: Mapping[str, Any], agent: Mapping[str, Any]) -> None:
    keys = [key for key in _OF_THE_PROMPT if key in agent]
    changed = [key for key in keys if to_json(trained.get(key)) != to_json(agent[key])]
    if changed:
        _log.warning("The model was trained with another %s.", " and ".join(changed))
