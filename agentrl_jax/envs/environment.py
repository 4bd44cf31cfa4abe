"""What a task domain provides. The rules that all domains share are in `episode`."""

import random
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, TypeVar

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.reward import Score
from agentrl_jax.text.chat import Message
from agentrl_jax.text.protocols import ToolCall, ToolProtocol

Tool = Callable[..., str]
Function = TypeVar("Function", bound=Tool)


def pure(tool: Function) -> Function:
    """Declares that a tool has no effects, and answers equal arguments alike within one task.

    Each tree then runs it once for each set of arguments.
    """
    tool.pure = True  # type: ignore[attr-defined]
    return tool


class ScriptedTurn(NamedTuple):
    """Some text, then a call. The last turn of a script makes none."""

    text: str
    call: ToolCall | None = None


class Environment(Protocol):
    """Tools and `score` run on the executor's threads, many at once."""

    protocol: ToolProtocol

    def messages(self, task: Task) -> list[Message]:
        """The prompt."""

    def tools(self, task: Task) -> Mapping[str, Tool]:
        """The tools by name."""

    def score(self, task: Task, response: str, *, training: bool) -> Score:
        """Scores what the policy wrote. Observations appear in `response` without their bodies."""

    def script(self, task: Task, rng: random.Random) -> list[ScriptedTurn]:
        """A demonstration, for the supervised warm start."""
