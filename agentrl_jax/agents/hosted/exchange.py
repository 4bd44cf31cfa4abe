"""What a user's code asks of the policy, and what it gets back, whichever way it asks."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from agentrl_jax.envs.episode import End
from agentrl_jax.text.protocols import ToolSchema

OVERFLOW = "context_length_exceeded"


class Call(NamedTuple):
    """A call of one of the agent's tools."""

    id: str
    name: str
    arguments: Mapping[str, Any]


class Message(NamedTuple):
    """`role` is "system", "user", "assistant" or "tool". Only the last has a `call_id`."""

    role: str
    text: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""

    @property
    def key(self) -> Hashable:
        """Equal for messages that clients may turn into each other."""
        text = self.text.strip() if self.role == "assistant" else self.text
        calls = [(x.id, x.name, json.dumps(x.arguments, sort_keys=True)) for x in self.calls]
        return self.role, text, tuple(calls), self.call_id


@dataclasses.dataclass(frozen=True)
class Request:
    """One call of the policy.

    Attributes:
      model: names a role, if there are any.
      messages, tools: the conversation so far, and what the reply may call.
      stop: strings before which the reply ends.
      max_tokens: of the reply.
      tool_choice: "auto", "none" or "required".
      required_tool: the one tool that must be called, if there is one.
    """

    model: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSchema, ...] = ()
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    tool_choice: str = "auto"
    required_tool: str | None = None

    @functools.cached_property
    def tools_json(self) -> str:
        return json.dumps(self.tools)

    @functools.cached_property
    def key(self) -> bytes:
        """Equal for requests that ask for the same."""
        messages = [message.key for message in self.messages]
        choice = self.tool_choice, self.required_tool
        content = self.model, messages, self.tools_json, self.stop, self.max_tokens, choice
        return hashlib.sha256(ascii(content).encode()).digest()


class Reply(NamedTuple):
    """The policy's answer. Its `id` follows from its place in the episode, so a replay repeats it.

    `finish_reason` is "stop", "length" or "tool_calls".
    """

    id: str
    message: Message
    finish_reason: str = "stop"
    reasoning: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Refusal(Exception):
    """A request gets no reply. `status` and `code` are OpenAI's, and `end` names a run's limit."""

    def __init__(
        self, message: str, code: str | None = None, status: int = 400, end: End | None = None
    ):
        super().__init__(message)
        self.code = code
        self.status = status
        self.end = end


Answer = Reply | Refusal
