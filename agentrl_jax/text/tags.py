"""Calls in tags, such as `<search>query</search>`. The whole episode is one assistant message."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.text.chat import Chat, Message
from agentrl_jax.text.protocols import ToolCall, ToolSchema, loads_or_none

PAPER_FRAME = " <result>\n{}\n</result>"
SEARCH_R1_FRAME = "\n\n<information>{}</information>\n\n"
_TAKEN = ("think", "answer", "result", "information")


class TagProtocol:
    """A tool's name is its tag. It holds the tool's one argument, or else a JSON object."""

    shows_errors = False
    empty_result = PAPER_FRAME.format("")

    def __init__(self, chat: Chat, tools: Sequence[ToolSchema], frame: str = PAPER_FRAME):
        for tool in tools:
            if tool.name in _TAKEN:
                raise UsageError(f"<{tool.name}> has a meaning already. Rename that tool.")
        self._chat, self._frame, self._tools = chat, frame, {tool.name: tool for tool in tools}
        self.stop_strings = tuple(f"</{name}>" for name in self._tools)
        lead = "To use a tool, write its call and wait for the result. Your tools:"
        self.guide = "\n".join([lead, *map(_described, tools)]) if tools else ""

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._chat.prompt(messages)

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        for name, tool in self._tools.items():
            before, closing, _ = text.partition(f"</{name}>")
            if closing and not closed:
                _, opening, body = before.rpartition(f"<{name}>")
                return [_read(tool, body.strip()) if opening else ToolCall(name, {}, "no opening")]
        return []

    def write(self, call: ToolCall, before: str = "") -> str:
        body: Any = call.arguments
        if sole := _sole_parameter(self._tools[call.name]):
            body = call.arguments[sole] if call.arguments.keys() == {sole} else body
        text = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)
        return f"{before}<{call.name}>{text}</{call.name}>"

    def results(self, texts: Sequence[str], *, closed: bool) -> list[int]:
        return self._chat.tokenizer.encode("".join(map(self._frame.format, texts)))

    def notice(self, text: str, *, closed: bool) -> list[int]:
        return self._chat.tokenizer.encode(f"\n{text}\n")


def _properties(tool: ToolSchema) -> Mapping[str, Any]:
    return tool.parameters.get("properties", {})


def _sole_parameter(tool: ToolSchema) -> str | None:
    """The one parameter that a call must have, or else the only one that it may have."""
    names = tool.parameters.get("required") or list(_properties(tool))
    return names[0] if len(names) == 1 else None


def _read(tool: ToolSchema, body: str) -> ToolCall:
    if not body:
        return ToolCall(tool.name, {}, "it is empty" if tool.parameters.get("required") else None)
    value, sole = loads_or_none(body), _sole_parameter(tool)
    if isinstance(value, dict) and (not sole or sole in value):
        return ToolCall(tool.name, value)
    if not sole:
        return ToolCall(tool.name, {}, "it must hold a JSON object")
    schema = _properties(tool).get(sole, {})
    is_text = any(kind.get("type") == "string" for kind in (schema, *schema.get("anyOf", ())))
    return ToolCall(tool.name, {sole: body if is_text or value is None else value})


def _described(tool: ToolSchema) -> str:
    properties, required = _properties(tool), tool.parameters.get("required", ())
    fields = ", ".join(
        f'"{name}": {part.get("type", "value")}' for name, part in properties.items()
    )
    body = _sole_parameter(tool) or (f"{{{fields}}}" if fields else "")
    lines = [f"<{tool.name}>{body}</{tool.name}> {tool.description}".strip()]
    if _sole_parameter(tool) and len(properties) > 1:
        lines.append(f"  Or: <{tool.name}>{{{fields}}}</{tool.name}>")
    for name, part in properties.items():
        notes = [part.get("description", ""), "" if name in required else "Optional."]
        plain = ("type", "description", "default")
        if rest := {key: value for key, value in part.items() if key not in plain}:
            notes.append(json.dumps(rest, ensure_ascii=False))
        if any(notes):
            lines.append(f"  {name}: {' '.join(filter(None, notes))}")
    if definitions := tool.parameters.get("$defs"):
        lines.append(f"  $defs: {json.dumps(definitions, ensure_ascii=False)}")
    return "\n".join(lines)
