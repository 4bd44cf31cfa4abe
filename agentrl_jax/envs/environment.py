"""An environment is a value: its tools or world, its prompt and its reward."""

import dataclasses
import functools
import inspect
import random
import shlex
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from agentrl_jax.base.arguments import expect_function
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.matching import same_answer
from agentrl_jax.envs.roles import Role, check_roles
from agentrl_jax.envs.worlds import ACTION, FORKS, World
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.tools.tool import Tool, as_tool

# Each protocol, and the answer format that goes with it.
PROTOCOLS = {"tags": "paper", "search_r1": "answer_tag", "json": "boxed"}
# Each of an environment's functions, and what it is called with.
_FUNCTIONS = {
    "reward": ("task", "episode"),
    "same_answer": ("answer", "gold"),
    "world": (),
    "context": ("task", "episode"),
    "generate": ("name",),
    "demonstrate": ("task", "rng"),
    "annotate": ("task", "episode"),
    "hint": ("task",),
    "feedback": ("task", "episode"),
    "agent": ("task", "base_url", "api_key"),
    "program": ("task", "team"),
}
_HOSTED = ("agent", "agent_command", "program")
# What an agent or a program decides for itself.
_OF_OUR_LOOP = (
    *("tools", "system_prompt", "instruction", "world", "context"),
    *("demonstrate", "annotate", "hint", "feedback"),
)


@dataclasses.dataclass(frozen=True)
class Move:
    """One turn of a demonstration: a thought, then a call of `tool` or the final `answer`."""

    tool: str | None = None
    arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    _: dataclasses.KW_ONLY
    thought: str = ""
    answer: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Environment:
    """What a policy can do, what it is told, and what it earns.

    Tools, worlds, `same_answer` and `reward` may be async, and run many at once. Each function
    gets its own copy of the task's columns and of the episode's messages.

    Attributes:
      tools: typed functions with docstrings.
      reward: `reward(task, episode)` returns a float or named floats. Unset: exact match, or the
        sum of a world's rewards.
      same_answer: `same_answer(answer, gold)` decides exact match. None: as in the AT²PO paper.
      system_prompt: None explains the tools and the answer format; "" sends no system message.
      instruction: the user message, with `{question}` in it or else the question after it.
      protocol: how tools are called: "tags", "search_r1" or "json".
      answer_format: "paper", "answer_tag", "boxed" or "plain". Unset: by the protocol.
      world: makes a `World`, on which the policy acts through the tool `action`.
      fork: how a branch gets its world: by "copy", by "replay" of its actions after a seeded reset,
        or None if actions have side effects. An agent or a program is replayed, unless it is None.
      idle_reward: for each of `max_turns` that is left when the policy stops acting early, and for
        an action that the world rejects with a `ToolError`.
      context: if set, every turn after the first starts afresh, with `context(task, episode)` in
        the place of the question.
      generate: makes the task with a given name, so that no data files are needed. A name starts
        with "eval/" if the task must be one that training never meets.
      demonstrate: `demonstrate(task, rng)` scripts the moves that `agentrl sft` trains on.
      annotate: `annotate(task, episode)` describes the episode's last turn, for credit functions.
        It returns numbers by name, such as "score", and may return a "state" of any kind.
      hint: `hint(task)` is text that would help the policy. No rollout shows it.
      feedback: `feedback(task, episode)` tells the policy of a failed attempt, before a retry.
      agent: `agent(task, base_url, api_key)` plays an episode itself, through OpenAI's API, and
        returns its reward. It may be async. It takes the place of the tools and the prompts.
      agent_command: the same as a command. It gets `OPENAI_BASE_URL`, `OPENAI_API_KEY` and the
        task's JSON on standard input, and prints the reward on its last line.
      program: `program(task, team)` plays an episode by asking roles, and returns its reward.
      roles: each `Role` by name, for a program or an agent. An agent names one as its `model`.
    """

    tools: Sequence[Callable[..., Any] | Tool] = ()
    reward: Callable[[Task, Episode], Any] | None = None
    same_answer: Callable[[str, str], Any] | None = same_answer
    system_prompt: str | None = None
    instruction: str = ""
    protocol: str = "tags"
    answer_format: str | None = None
    world: Callable[[], World] | None = None
    fork: str | None = "copy"
    idle_reward: float = -1.0
    context: Callable[[Task, Episode], str] | None = None
    generate: Callable[[str], Task] | None = None
    demonstrate: Callable[[Task, random.Random], Iterable[Move]] | None = None
    annotate: Callable[[Task, Episode], Mapping[str, Any]] | None = None
    hint: Callable[[Task], str] | None = None
    feedback: Callable[[Task, Episode], str] | None = None
    agent: Callable[[Task, str, str], Any] | None = None
    agent_command: str | None = None
    program: Callable[[Task, Any], Any] | None = None
    roles: Mapping[str, Role] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        _check_choice("protocol", self.protocol, list(PROTOCOLS))
        _check_choice("answer_format", self.answer_format, [*ANSWER_FORMATS, None])
        _check_choice("fork", self.fork, list(FORKS))
        for name, parameters in _FUNCTIONS.items():
            function = getattr(self, name)
            if function is None:
                continue
            if not callable(function):
                raise UsageError(f"An environment's {name} must be callable, not {function!r:.80}.")
            expect_function(name, function, parameters)
        if not isinstance(self.tools, list | tuple):
            raise UsageError("An environment's tools must be a list.")
        names = [tool.schema.name for tool in self._tools]
        if self.world:
            names.append(ACTION)
        for name in names:
            if names.count(name) > 1:
                raise UsageError(f"Two tools are called {name!r}. Rename one.")
        _check_hosted(self)

    @property
    def _parts(self) -> Sequence["Environment"]:
        """The environments that it mixes, if it does."""
        return ()

    @property
    def _held_out(self) -> int | None:
        """How many tasks it can generate for evaluation, unless there is no end to them."""
        return None

    @functools.cached_property
    def _tools(self) -> list[Tool]:
        return [as_tool(function) for function in self.tools]


def tools_of(env: Environment) -> dict[str, Tool]:
    return {tool.schema.name: tool for tool in env._tools}


def is_hosted(env: Environment) -> bool:
    """Whether a user's code plays the episodes, and calls the policy as it likes."""
    return any(getattr(env, name) for name in _HOSTED)


def is_plain(env: Environment) -> bool:
    """Whether it has one prompt and one set of tools, which our own loop plays."""
    return not is_hosted(env) and not env._parts


def leaves_of(env: Environment) -> Sequence[Environment]:
    """The parts of a mix, or else the environment itself."""
    return env._parts or [env]


def refuse_side_effects(env: Environment) -> None:
    """A branch continues from a past turn, but what a side effect did since stays done."""
    for part in env._parts:
        refuse_side_effects(part)
    if is_hosted(env) and not env.fork:
        raise UsageError(
            "A branch would run the agent again, and that is forbidden (see `agent_replay`). "
            "Use a chain method, such as `method=grpo`, or set `rounds=0`."
        )
    tools = [*env._tools, *(tool for role in env.roles.values() for tool in role._tools)]
    culprits = [f"The tool {tool.schema.name}" for tool in tools if tool.side_effects]
    if env.world and not env.fork:
        culprits.append("The world")
    if culprits:
        raise UsageError(
            f"{culprits[0]} has side effects, so a tree cannot branch after it. "
            "Use a chain method, such as `method=grpo`, or set `rounds=0`."
        )


def _check_hosted(env: Environment) -> None:
    players = [name for name in _HOSTED if getattr(env, name)]
    if len(players) > 1:
        raise UsageError(f"Pass `{players[0]}` or `{players[1]}`, not both.")
    if not players:
        if env.roles:
            raise UsageError("`roles` need an `agent`, an `agent_command` or a program.")
        return
    for name in _OF_OUR_LOOP:
        if getattr(env, name):
            raise UsageError(f"`{players[0]}` has its own loop and prompts. Remove `{name}`.")
    if inspect.iscoroutinefunction(env.program):
        raise UsageError("A program cannot be async. Use team.together to ask roles at once.")
    if env.agent_command:
        _check_command(env.agent_command)
    check_roles(env.roles, may_have_tools=bool(env.program))


def _check_command(command: str) -> None:
    try:
        executable, *_ = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"`agent_command={command}` cannot be read: {error}.") from None
    if not shutil.which(executable):
        raise UsageError(f"`agent_command={command}`: there is no program {executable!r}.")


def _check_choice(name: str, value: Any, allowed: list[Any]) -> None:
    if value not in allowed:
        raise UsageError(f"An environment's {name} is {value!r}; use one of {allowed}.")
