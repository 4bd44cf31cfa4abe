"""How a policy writes tool calls, and how it is shown their results."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from agentrl_jax.text.chat import Chat


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call as the policy wrote it. `error` says why it cannot be made, if so."""

    name: str
    arguments: Mapping[str, Any]
    error: str | None = None


class ToolProtocol(Protocol):
    """A way of writing calls and results.

    Attributes:
      stop_strings: sampling pauses after any of these.
      shows_errors: whether the policy is told of a bad or failed call. If not, the episode ends.
      empty_result: stands for an observation in the text that the scorer reads.
    """

    stop_strings: tuple[str, ...]
    shows_errors: bool
    empty_result: str

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        """The calls in one sampled segment; `closed` if it ended with an end token."""

    def write(self, call: ToolCall) -> str:
        """The text that `parse` reads back as `call`."""

    def results(self, chat: Chat, texts: Sequence[str], *, closed: bool) -> list[int]:
        """The observation that answers a segment's calls."""

    def notice(self, chat: Chat, text: str, *, closed: bool) -> list[int]:
        """A remark to the policy that is no tool's result."""


class TagProtocol:
    """AT²PO's: `<search>query</search>`, then `<result>…</result>`, all in one message."""

    shows_errors = False
    empty_result = " <result>\n\n</result>"

    def __init__(self, parameters: Mapping[str, str]):
        """`parameters` maps each tool's name, which is its tag, to its one parameter."""
        self._parameters = parameters
        self.stop_strings = tuple(f"</{name}>" for name in parameters)

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        for name, parameter in self._parameters.items():
            before, closing, _ = text.partition(f"</{name}>")
            if closing and not closed:
                _, opening, body = before.rpartition(f"<{name}>")
                body = body.strip() if opening else ""
                return [ToolCall(name, {parameter: body}, None if body else "the call is empty")]
        return []

    def write(self, call: ToolCall) -> str:
        return f"<{call.name}>{call.arguments[self._parameters[call.name]]}</{call.name}>"

    def results(self, chat: Chat, texts: Sequence[str], *, closed: bool) -> list[int]:
        return chat.tokenizer.encode("".join(f" <result>\n{text}\n</result>" for text in texts))

    def notice(self, chat: Chat, text: str, *, closed: bool) -> list[int]:
        return chat.tokenizer.encode(f"\n{text}\n")


class JsonProtocol:
    """Hermes-style: JSON in `<tool_call>` tags, answered in the next user message."""

    stop_strings: tuple[str, ...] = ()
    shows_errors = True
    empty_result = "\n"

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        blocks = text.split("<tool_call>")[1:]
        return [_read_call(block.partition("</tool_call>")[0]) for block in blocks]

    def write(self, call: ToolCall) -> str:
        body = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        return f"<tool_call>\n{body}\n</tool_call>"

    def results(self, chat: Chat, texts: Sequence[str], *, closed: bool) -> list[int]:
        blocks = (f"<tool_response>\n{text}\n</tool_response>" for text in texts)
        return self.notice(chat, "\n".join(blocks), closed=closed)

    def notice(self, chat: Chat, text: str, *, closed: bool) -> list[int]:
        return chat.follow_up([{"role": "user", "content": text}], closed=closed)


def _read_call(body: str) -> ToolCall:
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        return ToolCall("", {}, "the call is not valid JSON")
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", {}, 'the call has no "name"')
    if not isinstance(call.get("arguments"), dict):
        return ToolCall(call["name"], {}, '"arguments" must be an object')
    return ToolCall(call["name"], call["arguments"])
