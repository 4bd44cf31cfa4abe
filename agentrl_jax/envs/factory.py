"""From settings to an environment."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.base.arguments import expect_function, paths_text, wrong_type
from agentrl_jax.base.errors import UsageError, blamed, reading
from agentrl_jax.base.imports import json_object, load
from agentrl_jax.base.options import (
    Options,
    Values,
    build,
    defaults_of,
    names_of,
    refuse_unknown,
    require,
)
from agentrl_jax.data.documents import own_paragraphs, read_documents
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin import (
    gym,
    lookup,
    math,
    openenv,
    reasoning,
    search,
    searchgym,
    sokoban,
    sql,
    textarena,
)
from agentrl_jax.envs.environment import Environment, is_hosted
from agentrl_jax.envs.judge import Judge
from agentrl_jax.envs.memory import from_memory
from agentrl_jax.envs.mix import Mix, make_mix
from agentrl_jax.envs.options import CHOICES, GROUPS, NAMES, EnvOptions, JudgeOptions, SearchOptions
from agentrl_jax.envs.recorded import recordable, refuse_lost
from agentrl_jax.envs.roles import as_roles
from agentrl_jax.envs.tasks import Tasks
from agentrl_jax.tools.bm25 import Bm25
from agentrl_jax.tools.mcp_servers import mcp_tools
from agentrl_jax.tools.retriever import Retriever
from agentrl_jax.tools.sandbox import SandboxOptions
from agentrl_jax.tools.tool import Tool

_FACTORIES: dict[str, Callable[..., Environment]] = {
    "qa": lambda: Environment(),
    "lookup": lookup.lookup,
    "sokoban": sokoban.sokoban,
    "searchgym": searchgym.searchgym,
    "sql": sql.sql,
    "frozenlake": gym.frozenlake,
    "gym": gym.gym,
    "textarena": textarena.textarena,
    "openenv": openenv.openenv,
    "mix": lambda **parts: make_mix(parts, Environments),
}
# The environments that are made from settings of their own, and the arguments that they take too.
_ARGUMENTS_OF = {"search": (), "math": ("python",)}
_SANDBOXED = ("math", "reasoning_gym")
_DEFAULTS = defaults_of(*GROUPS)
del _DEFAULTS["chat_template_args"]  # It shapes the prompt, but is no part of an environment.
_TRIALS = 8  # Questions with which a retrieval server is tried.
_ANY_QUESTION = "What is the name of the first year, place or person?"


def make_env(name: Any = None, **settings: Any) -> Environment:
    """Makes an environment: the tools or the world that a policy acts on, and its reward.

        env = make_env("search", corpus="wiki.jsonl")
        env = make_env("lookup", max_hops=2)
        env = make_env(tools=[calculator], reward=is_right)

    Args:
      name: "qa" (no tools of its own), "search", "math", "sql", "lookup", "searchgym",
        "sokoban", "frozenlake", "gym", "reasoning_gym", "textarena", "openenv" or "mix"; a function
        that returns an `Environment`, or its name as "package.module:name" or "file.py:name"; or an
        `Environment` to adapt. Unset: "qa", if there are tools, a reward or an agent.
      **settings: those below. Any other keyword goes to the environment's factory.
        env_args: a dictionary of more arguments for the factory.
        tools: more tools, as typed functions with docstrings, or as their names.
        mcp: more tools, from an MCP server's URL or command, or from a JSON file of servers.
        mcp_read_only: no MCP tool has side effects, whatever it says.
        reward: a function of (task, episode), its name, or "judge". Unset: the environment's.
        agent, agent_command: your own agent, as a function, its name or a command. See
          `Environment`.
        agent_replay: whether a tree may branch by running the agent again (True).
        roles: for an agent, a dictionary with each `Role`, or with its arguments.
        protocol: how tools are called: "tags" (the default), "search_r1" or "json".
        answer_format: "paper", "answer_tag", "boxed" or "plain". Unset: by the protocol.
        system_prompt: unset, it explains the tools and the answer format.
        instruction: the user message, around "{question}" or before the question.
        rebuild_context: each turn sees past calls and results, but no reasoning.
        corpus: for "search", files of documents, or `Tasks` that carry their own paragraphs.
        retriever_url: for "search", a retrieval server in place of a corpus.
        retriever_timeout, retriever_patience: seconds for a request (60), and of an outage (600).
        search_results: pages shown per search (3).
        python: for "math", whether the policy has a Python tool (True).
        code_timeout, code_memory_mib: the limits of model-written code (10 s, 1024), for "math"
          and "reasoning_gym".
        unsafe_code: run that code without isolation, with your files and network.
        judge_url, judge_model: for the judge, an OpenAI-compatible server and its model.
        judge_rubric, judge_cache: see `Judge`.
        judge_rate, judge_patience: the most requests per minute, and seconds of an outage (600).
    """
    if "env" in settings:
        raise UsageError("make_env takes the environment first, as `name`.")
    if "chat_template_args" in settings:
        raise UsageError("Pass `chat_template_args` to Sampler, train or evaluate instead.")
    values = {key: value for key, value in settings.items() if key in _DEFAULTS}
    keywords = {key: value for key, value in settings.items() if key not in _DEFAULTS}
    check_name(build(EnvOptions, _with_paths_as_text(values | {"env": name})).name, "name")
    if keywords:
        _refuse_unknown_keywords(name or "qa", keywords)
        values["env_args"] = json_object(values.get("env_args"), "env_args") | keywords
    if name == "search" and values.get("corpus") is None and not values.get("retriever_url"):
        raise UsageError(
            "A search needs something to search. Pass `corpus` (files of documents, or tasks from "
            "load_tasks that carry their own paragraphs) or `retriever_url`."
        )
    return Environments(values | {"env": name}).make([])


def settings_of(env: Environment) -> Values | None:
    """The settings that made `env`, as a run records them. None if it was built by hand."""
    settings = getattr(env, "_settings", None)
    return None if settings is None else dict(settings)


class Environments:
    """Makes the environment of some settings. Servers, indexes and a user's factory start once.

    Attributes:
      name: of the environment, or of its factory.
      settings: as a run records them.
    """

    def __init__(self, values: Mapping[str, Any]):
        values = {name: values.get(name, default) for name, default in _DEFAULTS.items()}
        for name, value in values.items():
            refuse_lost(value, name)
        self._values = _with_paths_as_text(values)
        self._options = build(EnvOptions, self._values)
        check_name(self._options.name, "env")
        self.name: str = recordable(self._options.name)
        self._arguments = json_object(self._options.env_args, "env_args")
        self._search_options = build(SearchOptions, self._values)
        if self.name != "search":
            self._refuse_settings(SearchOptions, only_for="`env=search`")
        if self.name not in _SANDBOXED:
            self._refuse_settings(SandboxOptions, only_for="`env=math` and `env=reasoning_gym`")
        if self._options.reward != "judge":
            self._refuse_settings(JudgeOptions, only_for="`reward=judge`")
        if self.name in _ARGUMENTS_OF:
            owner = f"`env={self.name}`, in its `env_args`,"
            refuse_unknown(self._arguments, _ARGUMENTS_OF[self.name], owner)
        self._tool_references = _tool_references(self._options.tools)
        self.settings = {name: recordable(value) for name, value in self._values.items()}

    def make(self, tasks: Sequence[Task]) -> Environment:
        """A search without a corpus reads the paragraphs of `tasks`."""
        options = self._search_options
        if self.name != "search" or options.corpus:
            return self._for_any_tasks
        if not options.retriever_url:
            return self._search(_paragraph_index(tasks).search)
        trials = [task.question for task in tasks[:_TRIALS]] or [_ANY_QUESTION]
        retriever = Retriever(
            options.retriever_url,
            options.search_results,
            trials,
            timeout=options.retriever_timeout,
            patience=options.retriever_patience,
        )
        return self._search(retriever.search)

    def _refuse_settings(self, group: type[Options], *, only_for: str) -> None:
        options = build(group, self._values)
        for field in dataclasses.fields(options):
            if getattr(options, field.name) != field.default:
                raise UsageError(f"Remove `{field.name}`: it is only for {only_for}.")

    @functools.cached_property
    def _for_any_tasks(self) -> Environment:
        if self.name == "search":
            corpus = self._values["corpus"]
            if isinstance(corpus, Tasks):
                return self._search(_paragraph_index(corpus.listed).search)
            with reading("corpus"):
                pages = read_documents(corpus)
            return self._search(Bm25(pages).search)
        if self.name == "math":
            env = math.math(build(SandboxOptions, self._values), **self._arguments)
            return self._customised(env)
        if self.name == "reasoning_gym":
            sandbox = build(SandboxOptions, self._values)
            return self._customised(reasoning.reasoning_gym(sandbox, **self._arguments))
        return self._customised(self._from_factory())

    def _from_factory(self) -> Environment:
        factory = _factory(self._options.name)
        if isinstance(factory, Environment) and not self._arguments:
            return factory
        given = f"`env={self.name}`"
        with blamed(given):
            try:
                inspect.signature(factory).bind(**self._arguments)
            except TypeError as error:
                message = f"{given} with its `env_args`: {error}."
                if callable(factory):
                    message += f" It takes: {', '.join(inspect.signature(factory).parameters)}."
                raise UsageError(message) from None
            env = factory(**self._arguments)
        if not isinstance(env, Environment):
            raise UsageError(f"{given} gave {env!r:.60}, not an envs.Environment.")
        return env

    def _search(self, retrieve: search.Retrieve) -> Environment:
        protocol = self._options.protocol or "tags"
        env = search.search(retrieve, self._search_options.search_results, protocol)
        return self._customised(env)

    def _customised(self, env: Environment) -> Environment:
        """A copy of `env` with what the settings add or replace, which remembers them."""
        options = self._options
        changes = {
            "protocol": options.protocol,
            "answer_format": options.answer_format,
            "system_prompt": options.system_prompt,
            "instruction": options.instruction,
            "reward": self._reward,
            "agent": load(options.agent or None, "agent"),
            "agent_command": options.agent_command or None,
            "roles": as_roles(options.roles) if options.roles else None,
        }
        if env.world and options.answer_format:
            raise UsageError(f"Remove `answer_format`: `env={self.name}` takes no answer.")
        if options.rebuild_context:
            changes["context"] = env.context or from_memory
        changes = {name: value for name, value in changes.items() if value is not None}
        if self._more_tools:
            changes["tools"] = [*env.tools, *self._more_tools]
        if isinstance(env, Mix) and changes:
            raise UsageError(f"Set `{next(iter(changes))}` in the parts of the mix, not beside it.")
        if changes.keys() & {"agent", "agent_command"}:
            changes["demonstrate"] = None  # An agent may play another environment's tasks.
        env = dataclasses.replace(env, **changes)
        if is_hosted(env) and options.protocol not in (None, "json"):
            raise UsageError("Remove `protocol`: an agent's tool calls are always JSON.")
        if not options.agent_replay:
            if not is_hosted(env):
                raise UsageError("Remove `agent_replay`: it is only for an agent or a program.")
            env = dataclasses.replace(env, fork=None)
        # Not a field, so that a copy with other fields does not claim the same settings.
        object.__setattr__(env, "_settings", self.settings)
        return env

    @functools.cached_property
    def _more_tools(self) -> list[Any]:
        options = self._options
        tools = [load(reference, "tools") for reference in self._tool_references]
        if options.mcp:
            return tools + mcp_tools(options.mcp, read_only=options.mcp_read_only)
        if options.mcp_read_only:
            raise UsageError("Remove `mcp_read_only`: it is only for `mcp`.")
        return tools

    @functools.cached_property
    def _reward(self) -> Any:
        reference = self._options.reward
        if reference is None or reference == "":
            return None
        if reference == "judge":
            return _judge(self._values)
        reward = load(reference, "reward")
        expect_function("reward", reward, ("task", "episode"))
        return reward


def _with_paths_as_text(values: Values) -> Values:
    values = dict(values)
    for name in ("mcp", "judge_cache"):
        if isinstance(values.get(name), os.PathLike):
            values[name] = os.fspath(values[name])
    corpus = values.get("corpus")
    if corpus is not None and not isinstance(corpus, str | Tasks):
        values["corpus"] = paths_text(corpus, "corpus")
    return values


def check_name(name: Any, setting: str) -> None:
    """Raises unless `name` could stand for an environment. It imports nothing."""
    if name is None:
        raise UsageError(f"`{setting}` is required: use {CHOICES}.")
    if isinstance(name, str):
        if name not in NAMES and ":" not in name:
            raise UsageError(f"`{setting}={name}` is unknown: use {CHOICES}.")
    elif not callable(name) and not isinstance(name, Environment):
        raise wrong_type(setting, "a name, a function or an Environment", name)


def _factory(name: Any) -> Any:
    if isinstance(name, str) and name in _FACTORIES:
        return _FACTORIES[name]
    return load(name, "env")


def _refuse_unknown_keywords(name: Any, keywords: Values) -> None:
    if name == "reasoning_gym":  # Each of its datasets has arguments of its own.
        return
    known = names_of(*GROUPS)
    if isinstance(name, str) and name in _ARGUMENTS_OF:
        known |= set(_ARGUMENTS_OF[name])
    elif callable(factory := _factory(name)):
        parameters = inspect.signature(factory).parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return
        known |= set(parameters)
    refuse_unknown(keywords, known, f"make_env({name!r})" if isinstance(name, str) else "make_env")


def _tool_references(tools: Any) -> list[Any]:
    """The functions, or their names."""
    if tools is None or tools == "":
        return []
    if isinstance(tools, str):
        return list(tools.split(","))
    references = list(tools) if isinstance(tools, list | tuple) else [tools]
    for reference in references:
        if not isinstance(reference, str | Tool) and not callable(reference):
            raise wrong_type("tools", "functions or their names", reference)
    return references


def _paragraph_index(tasks: Sequence[Task]) -> Bm25:
    pages = dict.fromkeys(page for task in tasks for page in own_paragraphs(task.columns))
    if not pages:
        raise UsageError(
            "These tasks have no paragraphs to search: pass `corpus` or `retriever_url`."
        )
    return Bm25(list(pages))


def _judge(values: Values) -> Judge:
    options = build(JudgeOptions, values)
    judge = Judge(
        require(values, "judge_url"),
        require(values, "judge_model"),
        rubric=options.judge_rubric,
        requests_per_minute=options.judge_rate,
        cache=options.judge_cache,
        patience=options.judge_patience,
    )
    judge.check()
    return judge
