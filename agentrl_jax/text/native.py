"""JSON tool calls, in the form that the model's own chat template gives them."""

import json
import re
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.text.chat import Chat, Message
from agentrl_jax.text.protocols import ToolCall, ToolSchema, loads_or_none

_PROBE = "probe_function"
_STAND_IN = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\nWrite each call like this:\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}\n</tool_call>'
)


class JsonProtocol:
    """A turn is a whole assistant message, with any number of calls.

    Hermes and Qwen put each call in `<tool_call>` tags. With Llama 3, the calls are the message.
    A template that knows no tools gets the first form, explained in the system message.
    """

    guide = ""
    stop_strings: tuple[str, ...] = ()
    shows_errors = True
    empty_result = "\n"

    def __init__(self, chat: Chat, tools: Sequence[ToolSchema]):
        self._chat = chat
        self._tools = [_offered(tool) for tool in tools]
        probe = _offered(ToolSchema(name=_PROBE, description="", parameters={}))
        self._native = _PROBE in chat.render([{"role": "user", "content": "?"}], tools=[probe])
        self._tagged = not self._native or _writes_tags(chat)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        if self._native or not self._tools:
            return self._chat.prompt(messages, self._tools)
        system = _STAND_IN.format(tools="\n".join(map(_dumps, self._tools)))
        if messages and messages[0]["role"] == "system":
            system = messages[0]["content"] + "\n\n" + system
            messages = messages[1:]
        return self._chat.prompt([{"role": "system", "content": system}, *messages])

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        text = text.rpartition("</think>")[2]  # A call that is only considered is not made.
        bodies = _tagged_calls(text) if self._tagged else _bare_calls(text)
        return [_read_call(body) for body in bodies]

    def write(self, call: ToolCall, before: str = "") -> str:
        if not self._tagged:
            return before + _dumps({"name": call.name, "parameters": call.arguments})
        body = _dumps({"name": call.name, "arguments": call.arguments})
        return f"{before}<tool_call>\n{body}\n</tool_call>"

    def results(self, texts: Sequence[str], *, closed: bool) -> list[int]:
        if self._native:
            messages = [{"role": "tool", "content": text} for text in texts]
            return self._chat.follow_up(messages, closed=closed)
        blocks = (f"<tool_response>\n{text}\n</tool_response>" for text in texts)
        return self.notice("\n".join(blocks), closed=closed)

    def notice(self, text: str, *, closed: bool) -> list[int]:
        return self._chat.follow_up([{"role": "user", "content": text}], closed=closed)


def _offered(tool: ToolSchema) -> dict[str, Any]:
    """As chat templates expect a tool."""
    return {"type": "function", "function": tool._asdict()}


def _tagged_calls(text: str) -> list[str]:
    _, *blocks = text.split("<tool_call>")
    return [block.partition("</tool_call>")[0] for block in blocks]


def _bare_calls(text: str) -> list[str]:
    """Llama 3's: the whole message is JSON objects, between semicolons or line breaks."""
    text = re.sub(r"^<\|python_tag\|>|<\|\w+\|>$", "", text.strip())
    if not re.match(r'\s*\{\s*"(name|type)"', text):
        return []
    return re.split(r'(?<=\})\s*[;\n]\s*(?=\{\s*"name")', text)


def _writes_tags(chat: Chat) -> bool:
    """Whether the template puts a call in tags. It raises if it has a form that we cannot read."""
    call = {"id": "000000000", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = chat.render([{"role": "user", "content": "?"}, reply])
    if _PROBE not in text or re.search(rf'<tool_call>\s*\{{\s*"name":\s*"{_PROBE}"', text):
        return True
    if re.search(rf'\{{"name": "{_PROBE}", "parameters"', text):
        return False
    start = max(text.index(_PROBE) - 30, 0)
    raise UsageError(
        "`protocol=json` reads the calls of Hermes, Qwen and Llama 3, and this model's template "
        f"writes {text[start : start + 80]!r}. Use `protocol=tags`."
    )


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_call(body: str) -> ToolCall:
    call = loads_or_none(body)
    if call is None:
        return ToolCall("", {}, "the call is not valid JSON")
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", {}, 'the call has no "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        return ToolCall(call["name"], {}, '"arguments" must be an object')
    return ToolCall(call["name"], arguments)
