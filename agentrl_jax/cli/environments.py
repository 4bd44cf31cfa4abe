"""The flags that make an environment: a named one, and what they add to it or replace."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from agentrl_jax.agents.dialogue import from_memory
from agentrl_jax.base.errors import UsageError, blamed
from agentrl_jax.base.imports import json_object, load
from agentrl_jax.base.options import Options, Values, build, option, require
from agentrl_jax.data.documents import own_paragraphs, read_documents
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin import gym, lookup, math, search, sokoban
from agentrl_jax.envs.environment import PROTOCOLS, Environment
from agentrl_jax.envs.judge import Judge
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.tools.bm25 import Bm25
from agentrl_jax.tools.mcp_servers import mcp_tools
from agentrl_jax.tools.retriever import Retriever
from agentrl_jax.tools.sandbox import SandboxOptions

_FACTORIES: dict[str, Callable[..., Environment]] = {
    "qa": lambda: Environment(),
    "lookup": lookup.lookup,
    "sokoban": sokoban.sokoban,
    "frozenlake": gym.frozenlake,
    "gym": gym.gym,
}
_TRIALS = 8  # Questions with which a retrieval server is tried.
_ANY_QUESTION = "What is the name of the first year, place or person?"
NAMES = (*_FACTORIES, "search", "math")
_CHOICES = f"{', '.join(NAMES)} or package.module:factory"


@dataclasses.dataclass(frozen=True)
class EnvOptions(Options):
    env: str | None = option(
        None, f"One of {_CHOICES}. Unset: qa, with --tools, --mcp or --reward."
    )
    env_args: str | None = option(None, "A JSON object of arguments for the environment's factory.")
    tools: str | None = option(None, "More tools: comma-separated package.module:function.")
    mcp: str | None = option(None, "More tools: an MCP server's URL or command, or a JSON file.")
    mcp_read_only: bool = option(False, "No MCP tool has side effects, whatever it says.")
    reward: str | None = option(None, "package.module:function, or judge.")
    protocol: str | None = option(None, "How tools are called. Unset: tags.", choices=[*PROTOCOLS])
    answer_format: str | None = option(None, "Unset: by --protocol.", choices=[*ANSWER_FORMATS])
    system_prompt: str | None = option(
        None, "Text or @FILE. Unset: it explains the tools and the answer format.", text=True
    )
    instruction: str | None = option(
        None, "Text or @FILE: the user message, around {question} or before it.", text=True
    )
    chat_template_args: str | None = option(None, 'JSON, such as {"enable_thinking": false}.')
    rebuild_context: bool = option(
        False, "Each turn sees past calls and results, but no reasoning."
    )

    @property
    def name(self) -> str | None:
        return self.env or ("qa" if self.tools or self.mcp or self.reward else None)


@dataclasses.dataclass(frozen=True)
class SearchOptions(Options):
    corpus: str | None = option(None, "Files of documents. Unset: the tasks' own paragraphs.")
    search_results: int = option(3, "Pages shown per search.", low=1, high=100)
    retriever_url: str | None = option(None, "A retrieval server, in place of --corpus.")
    retriever_timeout: float = option(60.0, "Seconds for one request to it.", low=0.001)
    retriever_patience: float = option(600.0, "Seconds of its outage before the run stops.", low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.corpus and self.retriever_url:
            raise UsageError("Pass --corpus or --retriever_url, not both.")


@dataclasses.dataclass(frozen=True)
class JudgeOptions(Options):
    judge_url: str | None = option(None, "An OpenAI-compatible server. $JUDGE_API_KEY is its key.")
    judge_model: str | None = option(None, "As that server names it.")
    judge_rubric: str | None = option(None, "Text or @FILE. Unset: is it right?", text=True)
    judge_rate: float | None = option(None, "Most requests per minute and host.", low=0.001)
    judge_cache: str | None = option(None, "An SQLite file that keeps the scores across runs.")


GROUPS = (EnvOptions, SearchOptions, SandboxOptions, JudgeOptions)


class Environments:
    """Makes a command's environment. Servers, indexes and a user's factory start only once."""

    def __init__(self, values: Values):
        self._values, self._options = values, build(EnvOptions, values)
        if (name := self._options.name) not in NAMES and ":" not in (name or ""):
            problem = f"--env={name} is unknown" if name else "--env is required"
            raise UsageError(f"{problem}: use {_CHOICES}.")
        self.name, self._arguments = str(name), json_object(self._options.env_args, "env_args")
        for group, used, by in (
            (SearchOptions, name == "search", "--env=search"),
            (SandboxOptions, name == "math", "--env=math"),
            (JudgeOptions, self._options.reward == "judge", "--reward=judge"),
        ):
            for field in dataclasses.fields(build(group, values)):
                if not used and values[field.name] != field.default:
                    raise UsageError(f"Remove --{field.name}: it is only for {by}.")
        if self._arguments and name in ("search", "math"):
            raise UsageError(f"--env={name} takes no --env_args.")

    def make(self, tasks: Sequence[Task]) -> Environment:
        """A search without a corpus reads the paragraphs of `tasks`."""
        options = build(SearchOptions, self._values)
        if self.name != "search" or options.corpus:
            return self._shared
        if url := options.retriever_url:
            trials = [task.question for task in tasks[:_TRIALS]] or [_ANY_QUESTION]
            waits = options.retriever_timeout, options.retriever_patience
            return self._search(Retriever(url, options.search_results, trials, *waits).search)
        pages = dict.fromkeys(page for task in tasks for page in own_paragraphs(task.columns))
        if not pages:
            raise UsageError(
                "These tasks have no paragraphs to search: pass --corpus or --retriever_url."
            )
        return self._search(Bm25(list(pages)).search)

    @functools.cached_property
    def _shared(self) -> Environment:
        if self.name == "search":
            return self._search(Bm25(read_documents(self._values["corpus"])).search)
        if self.name == "math":
            return self._customised(math.math(build(SandboxOptions, self._values)))
        factory = _FACTORIES.get(self.name) or load(self.name, "env")
        if isinstance(factory, Environment) and not self._arguments:
            return self._customised(factory)
        with blamed(f"--env={self.name}"):
            try:
                (signature := inspect.signature(factory)).bind(**self._arguments)
            except TypeError as error:
                takes = (
                    f" It takes: {', '.join(signature.parameters)}." if callable(factory) else ""
                )
                raise UsageError(
                    f"--env={self.name} with its --env_args: {error}.{takes}"
                ) from None
            env = factory(**self._arguments)
        if not isinstance(env, Environment):
            raise UsageError(f"--env={self.name} gave {env!r:.60}, not an envs.Environment.")
        return self._customised(env)

    def _search(self, retrieve: search.Retrieve) -> Environment:
        results = build(SearchOptions, self._values).search_results
        return self._customised(search.search(retrieve, results, self._options.protocol or "tags"))

    def _customised(self, env: Environment) -> Environment:
        names = "protocol", "answer_format", "system_prompt", "instruction"
        changes = {name: getattr(self._options, name) for name in names} | {"reward": self._reward}
        if env.world and self._options.answer_format:
            raise UsageError(f"Remove --answer_format: --env={self.name} takes no answer.")
        if self._options.rebuild_context:
            changes["context"] = env.context or from_memory
        changes = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(env, tools=[*env.tools, *self._more_tools], **changes)

    @functools.cached_property
    def _more_tools(self) -> list[Any]:
        options = self._options
        tools = [load(name, "tools") for name in options.tools.split(",")] if options.tools else []
        if options.mcp_read_only and not options.mcp:
            raise UsageError("Remove --mcp_read_only: it is only for --mcp.")
        return tools + (
            mcp_tools(options.mcp, read_only=options.mcp_read_only) if options.mcp else []
        )

    @functools.cached_property
    def _reward(self) -> Any:
        if (reference := self._options.reward) == "judge":
            return _judge(self._values)
        if not reference:
            return None
        try:
            inspect.signature(reward := load(reference, "reward")).bind("task", "episode")
        except TypeError as error:
            raise UsageError(f"--reward={reference} must take (task, episode): {error}.") from None
        return reward


def _judge(values: Values) -> Judge:
    options = build(JudgeOptions, values)
    judge = Judge(
        require(values, "judge_url"),
        require(values, "judge_model"),
        rubric=options.judge_rubric,
        requests_per_minute=options.judge_rate,
        cache=options.judge_cache,
    )
    judge.check()
    return judge
