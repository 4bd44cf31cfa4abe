"""Calls in tags, such as `<search>query</search>`. The whole episode is one assistant message."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.text.chat import Chat, Message, Quoted
from agentrl_jax.text.protocols import ToolCall, ToolSchema, dumps_without, loads_or_none

PAPER_FRAME = " <result>\n{}\n</result>"
SEARCH_R1_FRAME = "\n\n<information>{}</information>\n\n"
_TAKEN = ("think", "answer", "result", "information")
_PLAIN_KEYS = ("type", "description", "default")


class TagProtocol:
    """A tool's name is its tag. It holds the tool's one argument, or else a JSON object."""

    shows_errors = False
    empty_result = PAPER_FRAME.format("")

    def __init__(self, chat: Chat, tools: Sequence[ToolSchema], frame: str = PAPER_FRAME):
        for tool in tools:
            if tool.name in _TAKEN:
                raise UsageError(f"<{tool.name}> has a meaning already. Rename that tool.")
        self._chat = chat
        self._frame = frame
        self._tools = {tool.name: tool for tool in tools}
        self.stop_strings = tuple(f"</{name}>" for name in self._tools)
        self._tags = [*self.stop_strings, *(f"<{name}>" for name in self._tools)]
        lead = "To use a tool, write its call and wait for the result. Your tools:"
        self.guide = "\n".join([lead, *map(_described, tools)]) if tools else ""

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        joined: list[Message] = []
        last_role = ""
        for message in messages:
            role, text = message["role"], message["content"]
            is_in_reply = bool(joined) and joined[-1]["role"] == "assistant"
            if is_in_reply and (role == "tool" or (role, last_role) == ("assistant", "tool")):
                more = self._framed([text]) if role == "tool" else self._chat.quote(text)
                whole = Quoted(self._chat.quote(joined[-1]["content"]) + more)
                joined[-1] = {"role": "assistant", "content": whole}
            else:
                joined.append(message)
            last_role = role
        return self._chat.prompt(joined)

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        if closed:
            return []
        for name, tool in self._tools.items():
            before, closing, _ = text.partition(f"</{name}>")
            if not closing:
                continue
            _, opening, body = before.rpartition(f"<{name}>")
            if not opening:
                return [ToolCall(name, {}, error="no opening")]
            return [_read(tool, body.strip())]
        return []

    def write(self, call: ToolCall, before: str = "") -> str:
        body = self._bare_argument(call) or dumps_without(self._tags, call.arguments)
        return f"{before}<{call.name}>{body}</{call.name}>"

    def write_all(self, calls: Sequence[ToolCall], before: str) -> list[str]:
        first, *others = calls
        return [self.write(first, before), *map(self.write, others)]

    def results(
        self,
        texts: Sequence[str],
        *,
        closed: bool,
        then: Sequence[Message] = (),
        names: Sequence[str] = (),
    ) -> list[int]:
        tokens = self._chat.encode(self._framed(texts))
        return tokens + self._chat.follow_up(then, closed=False) if then else tokens

    def notice(self, text: str, *, closed: bool) -> list[int]:
        return self._chat.encode(f"\n{text}\n")

    def _framed(self, results: Sequence[str]) -> Quoted:
        quoted = map(self._chat.quote_result, results)
        return Quoted("".join(map(self._frame.format, quoted)))

    def _bare_argument(self, call: ToolCall) -> str | None:
        """The call's one argument as text, if it has only that and it would be read back."""
        tool = self._tools.get(call.name)
        if tool is None or list(call.arguments) != [_sole_parameter(tool)]:
            return None
        ((name, value),) = call.arguments.items()
        if not isinstance(value, str):
            is_ambiguous = value is None or (isinstance(value, Mapping) and name in value)
            return None if is_ambiguous else dumps_without(self._tags, value)
        is_read_back = _read(tool, value.strip()).arguments == {name: value.strip()}
        return value if is_read_back and not any(tag in value for tag in self._tags) else None


def _properties(tool: ToolSchema) -> Mapping[str, Any]:
    return tool.parameters.get("properties", {})


def _sole_parameter(tool: ToolSchema) -> str | None:
    """The one parameter that a call must have, or else the only one that it may have."""
    names = tool.parameters.get("required") or list(_properties(tool))
    return names[0] if len(names) == 1 else None


def _read(tool: ToolSchema, body: str) -> ToolCall:
    if not body:
        error = "it is empty" if tool.parameters.get("required") else None
        return ToolCall(tool.name, {}, error=error)
    value = loads_or_none(body)
    sole = _sole_parameter(tool)
    if isinstance(value, dict) and (not sole or sole in value):
        return ToolCall(tool.name, value)
    if not sole:
        return ToolCall(tool.name, {}, error="it must hold a JSON object")
    if value is None or _takes_text(_properties(tool).get(sole, {})):
        return ToolCall(tool.name, {sole: body})
    return ToolCall(tool.name, {sole: value})


def _takes_text(schema: Mapping[str, Any]) -> bool:
    alternatives = [schema, *schema.get("anyOf", ())]
    return any(alternative.get("type") == "string" for alternative in alternatives)


def _described(tool: ToolSchema) -> str:
    """How to call one tool, for the system prompt."""
    properties = _properties(tool)
    sole = _sole_parameter(tool)
    fields = [f'"{name}": {schema.get("type", "value")}' for name, schema in properties.items()]
    as_object = "{" + ", ".join(fields) + "}" if fields else ""
    lines = [f"<{tool.name}>{sole or as_object}</{tool.name}> {tool.description}".strip()]
    if sole and len(properties) > 1:
        lines.append(f"  Or: <{tool.name}>{as_object}</{tool.name}>")
    for name, schema in properties.items():
        notes = _notes(schema, is_required=name in tool.parameters.get("required", ()))
        if notes:
            lines.append(f"  {name}: {notes}")
    definitions = tool.parameters.get("$defs")
    if definitions:
        lines.append(f"  $defs: {json.dumps(definitions, ensure_ascii=False)}")
    return "\n".join(lines)


def _notes(schema: Mapping[str, Any], *, is_required: bool) -> str:
    """What a policy should know of one parameter, besides its type."""
    notes = []
    if schema.get("description"):
        notes.append(schema["description"])
    if not is_required:
        notes.append("Optional.")
    constraints = {key: value for key, value in schema.items() if key not in _PLAIN_KEYS}
    if constraints:
        notes.append(json.dumps(constraints, ensure_ascii=False))
    return " ".join(notes)
