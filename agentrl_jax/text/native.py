"""JSON tool calls, in the form that the model's own chat template gives them."""

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.text import thinking
from agentrl_jax.text.chat import Chat, Message, Quoted
from agentrl_jax.text.protocols import ToolCall, ToolSchema, dumps_without, loads_or_none

_PROBE = "probe_function"
_PROBE_TOOL = ToolSchema("probe_offer", "Probes.", {"type": "object", "properties": {}})
_QUESTION = {"role": "user", "content": "?"}
_TAGS = ("<tool_call>", "</tool_call>", thinking.OPEN, thinking.CLOSE)
_OBJECT = re.compile(r'\{\s*"')
_START_OF_CALL = re.compile(r'\{\s*"(name|type)"\s*:')
_DECODER = json.JSONDecoder(strict=False)
_NOT_JSON = ToolCall("", {}, "the call is not valid JSON")
STAND_IN = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\nWrite each call like this:\n"
    '<tool_call>\n{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}\n</tool_call>'
)


class JsonProtocol:
    """A turn is a whole assistant message, with any number of calls.

    Hermes and Qwen put each call in `<tool_call>` tags. Llama 3 writes them as bare JSON.
    A template that knows no tools gets the first form, explained in the system message. One
    that has no role for results gets them in a user message.
    """

    guide = ""
    stop_strings: tuple[str, ...] = ()
    shows_errors = True
    empty_result = "\n"

    def __init__(self, chat: Chat, tools: Sequence[ToolSchema]):
        self._tools = [_offered(tool) for tool in tools]
        probing = chat.with_tools([_offered(_PROBE_TOOL)])
        self._native = knows_tools(chat)
        self._tagged = not self._native or _writes_tags(probing)
        self._has_tool_role = self._native and probing.shows("tool")
        self._chat = chat.with_tools(self._tools) if self._native and tools else chat

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        messages = self._in_known_roles(messages)
        if self._native or not self._tools:
            return self._chat.prompt(messages)
        listed = (json.dumps(tool, ensure_ascii=False) for tool in self._tools)
        system = STAND_IN.format(tools="\n".join(listed))
        if messages and messages[0]["role"] == "system":
            system = messages[0]["content"] + "\n\n" + system
            messages = messages[1:]
        return self._chat.prompt([{"role": "system", "content": system}, *messages])

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        text = thinking.spoken(text)  # A call that is only considered is not made.
        return split_tagged_calls(text)[1] if self._tagged else _bare_calls(text)

    def write(self, call: ToolCall, before: str = "") -> str:
        if not self._tagged:
            return before + dumps_without(_TAGS, {"name": call.name, "parameters": call.arguments})
        body = dumps_without(_TAGS, {"name": call.name, "arguments": call.arguments})
        return f"{before}<tool_call>\n{body}\n</tool_call>"

    def write_all(self, calls: Sequence[ToolCall], before: str) -> list[str]:
        if before and not before.endswith("\n"):
            before += "\n"
        separator = "\n" if self._tagged else "; "
        return [before + separator.join(map(self.write, calls))]

    def opening(self, name: str | None) -> str:
        """How any call begins, or one of the tool `name`. A reply that is given it makes a call."""
        tag = "<tool_call>\n" if self._tagged else ""
        return f'{tag}{{"name":' + (f" {json.dumps(name)}," if name else "")

    def without_calls(self, text: str) -> str:
        """What a reply with calls says beside them."""
        return split_tagged_calls(text)[0] if self._tagged else ""

    def results(
        self, texts: Sequence[str], *, closed: bool, then: Sequence[Message] = ()
    ) -> list[int]:
        messages = [{"role": "tool", "content": text} for text in texts]
        return self._chat.follow_up(self._in_known_roles([*messages, *then]), closed=closed)

    def notice(self, text: str, *, closed: bool) -> list[int]:
        return self._chat.follow_up([{"role": "user", "content": text}], closed=closed)

    def _in_known_roles(self, messages: Sequence[Message]) -> list[Message]:
        known: list[Message] = []
        for role, group in itertools.groupby(messages, key=lambda message: message["role"]):
            if role != "tool" or self._has_tool_role:
                known += group
                continue
            texts = (self._chat.quote_result(message["content"]) for message in group)
            blocks = (f"<tool_response>\n{text}\n</tool_response>" for text in texts)
            known.append({"role": "user", "content": Quoted("\n".join(blocks))})
        return known


def knows_tools(chat: Chat) -> bool:
    """Whether the model's template shows the tools that it is given."""
    return _PROBE_TOOL.name in chat.with_tools([_offered(_PROBE_TOOL)]).render([_QUESTION])


def split_tagged_calls(text: str) -> tuple[str, list[ToolCall]]:
    """The text outside `<tool_call>` tags, and the calls inside them."""
    prose, *blocks = text.split("<tool_call>")
    parts = [block.partition("</tool_call>") for block in blocks]
    calls = [_read_call(loads_or_none(body)) for body, _, _ in parts]
    return prose + "".join(after for _, _, after in parts), calls


def _offered(tool: ToolSchema) -> dict[str, Any]:
    """As chat templates expect a tool."""
    return {"type": "function", "function": tool._asdict()}


def _bare_calls(text: str) -> list[ToolCall]:
    """Llama 3's: JSON objects with a name and parameters, among any other text.

    An object that opens the message or follows a call is a call as soon as it begins like one.
    """
    calls: list[ToolCall] = []
    position = 0
    while start := _OBJECT.search(text, position):
        begins_like_call = bool(_START_OF_CALL.match(text, start.start()))
        try:
            value, end = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            if begins_like_call:
                return [*calls, _NOT_JSON]
            position = max(getattr(error, "pos", len(text)), start.end())
            continue
        is_first = position == 0 and not text[: start.start()].strip()
        has_arguments = "parameters" in value or "arguments" in value
        if ("name" in value and has_arguments) or (begins_like_call and (is_first or calls)):
            calls.append(_read_call(value))
        position = end
    return calls


def _writes_tags(chat: Chat) -> bool:
    """Whether the template puts a call in tags. It raises if it has a form that we cannot read."""
    call = {"id": "000000000", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = chat.render([_QUESTION, reply])
    if _PROBE not in text or re.search(rf'<tool_call>\s*\{{\s*"name":\s*"{_PROBE}"', text):
        return True
    if re.search(rf'\{{"name": "{_PROBE}", "parameters"', text):
        return False
    start = max(text.index(_PROBE) - 30, 0)
    raise UsageError(
        "`protocol=json` reads the calls of Hermes, Qwen and Llama 3, and this model's template "
        f"writes {text[start : start + 80]!r}. Use `protocol=tags`."
    )


def _read_call(call: Any) -> ToolCall:
    if call is None:
        return _NOT_JSON
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", {}, 'the call has no "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        return ToolCall(call["name"], {}, '"arguments" must be an object')
    return ToolCall(call["name"], arguments)
