"""The ways in which models write their tool calls."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.text import thinking
from agentrl_jax.text.protocols import ToolCall, ToolSchema, dumps_without, loads_or_none

_TAGS = ("<tool_call>", "</tool_call>", thinking.OPEN, thinking.CLOSE)
_OBJECT = re.compile(r'\{\s*"')
_START_OF_CALL = re.compile(r'\{\s*"(name|type)"\s*:')
_DECODER = json.JSONDecoder(strict=False)
_NOT_JSON = ToolCall("", {}, "the call is not valid JSON")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


class CallForm:
    """Hermes's and Qwen3's: each call is a JSON object between two marks. Other forms extend it.

    Attributes:
      marks: the texts before and after a call.
      gap: between a reply's prose and its first call.
      separator: between two calls.
    """

    marks = ("<tool_call>", "</tool_call>")
    gap = "\n"
    separator = "\n"

    def __init__(self, tools: Sequence[ToolSchema] = ()):
        self._tools = {tool.name: tool for tool in tools}

    def split(self, text: str) -> tuple[str, list[ToolCall]]:
        """The text outside the calls, and the calls."""
        opening, closing = self.marks
        prose, *blocks = text.split(opening)
        parts = [block.partition(closing) if closing else (block, "", "") for block in blocks]
        calls = [call for body, _, _ in parts for call in self._read(body)]
        return prose + "".join(after for _, _, after in parts), calls

    def write(self, calls: Sequence[ToolCall]) -> str:
        opening, closing = self.marks
        return self.separator.join(opening + self._body(call) + closing for call in calls)

    def opening(self, name: str | None) -> str:
        """How any call begins, or one of the tool `name`."""
        return '<tool_call>\n{"name":' + (f" {json.dumps(name)}," if name else "")

    def _read(self, body: str) -> list[ToolCall]:
        return [_from_json(loads_or_none(body))]

    def _body(self, call: ToolCall) -> str:
        return f"\n{dumps_without(_TAGS, {'name': call.name, 'arguments': call.arguments})}\n"


class BareCalls(CallForm):
    """Llama 3's: JSON objects with a name and parameters, among any other text."""

    marks = ("", "")
    separator = "; "

    def split(self, text: str) -> tuple[str, list[ToolCall]]:
        """An object that opens the message or follows a call need only begin like a call."""
        calls: list[ToolCall] = []
        position = 0
        while start := _OBJECT.search(text, position):
            begins_like_call = bool(_START_OF_CALL.match(text, start.start()))
            try:
                value, end = _DECODER.raw_decode(text, start.start())
            except (ValueError, RecursionError) as error:
                if begins_like_call:
                    return "", [*calls, _NOT_JSON]
                position = max(getattr(error, "pos", len(text)), start.end())
                continue
            is_first = position == 0 and not text[: start.start()].strip()
            has_arguments = "parameters" in value or "arguments" in value
            if ("name" in value and has_arguments) or (begins_like_call and (is_first or calls)):
                calls.append(_from_json(value))
            position = end
        return "", calls

    def opening(self, name: str | None) -> str:
        return super().opening(name).removeprefix("<tool_call>\n")

    def _body(self, call: ToolCall) -> str:
        return dumps_without(_TAGS, {"name": call.name, "parameters": call.arguments})


class ListedCalls(CallForm):
    """Granite 3's: one mark, and then a JSON list of all calls."""

    marks = ("<|tool_call|>", "")
    gap = ""

    def write(self, calls: Sequence[ToolCall]) -> str:
        listed = [{"name": call.name, "arguments": call.arguments} for call in calls]
        return self.marks[0] + dumps_without((self.marks[0], *_TAGS), listed)

    def opening(self, name: str | None) -> str:
        return self.marks[0] + "[" + super().opening(name).removeprefix("<tool_call>\n")

    def _read(self, body: str) -> list[ToolCall]:
        value = loads_or_none(body)
        return list(map(_from_json, value if isinstance(value, list) and value else [value]))


class XmlCalls(CallForm):
    """Qwen3.5's: `<function=NAME>` with a `<parameter=NAME>` for each argument.

    Values are written without quotes, so a parameter's schema decides whether one is text.
    """

    gap = "\n\n"
    _FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*)</function>\s*", re.DOTALL)
    _PARAMETER = re.compile(
        r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
    )

    def opening(self, name: str | None) -> str:
        return "<tool_call>\n<function=" + (f"{name}>\n" if name else "")

    def _read(self, body: str) -> list[ToolCall]:
        function = self._FUNCTION.fullmatch(body)
        if not function:
            return [ToolCall("", {}, "the call is not of the form <function=NAME>...</function>")]
        name, rest = function[1], function[2].strip()
        arguments = {}
        position = 0
        while position < len(rest):
            parameter = self._PARAMETER.match(rest, position)
            if not parameter:
                return [
                    ToolCall(name, {}, "write each argument as <parameter=NAME>...</parameter>")
                ]
            arguments[parameter[1]] = self._value(name, parameter[1], parameter[2])
            position = parameter.end()
        return [ToolCall(name, arguments)]

    def _body(self, call: ToolCall) -> str:
        lines = [f"<function={call.name}>"]
        for name, value in call.arguments.items():
            text = dumps_without(_TAGS, value) if isinstance(value, dict | list) else str(value)
            lines += [f"<parameter={name}>", text, "</parameter>"]
        return "\n".join(["", *lines, "</function>", ""])

    def _value(self, function: str, parameter: str, text: str) -> Any:
        tool = self._tools.get(function)
        types = _types(tool.parameters.get("properties", {}).get(parameter, {})) if tool else set()
        constant = text.strip().lower()
        if "string" in types:
            return None if "null" in types and constant in ("none", "null") else text
        if constant in _CONSTANTS:
            return _CONSTANTS[constant]
        value = loads_or_none(text)
        return text if value is None else value


class PythonCalls(CallForm):
    """OLMo 3's: one pair of marks around lines such as `name(count=3)`. They are only parsed."""

    marks = ("<function_calls>", "</function_calls>")
    gap = ""

    def write(self, calls: Sequence[ToolCall]) -> str:
        opening, closing = self.marks
        return opening + "\n".join(map(self._body, calls)) + closing

    def opening(self, name: str | None) -> str:
        return self.marks[0] + (f"{name}(" if name else "")

    def _read(self, body: str) -> list[ToolCall]:
        try:
            # A tool's name need not be one of Python's.
            line_start = re.compile(r"^[ \t]*([\w.-]+)\(", re.MULTILINE)
            statements = ast.parse(line_start.sub(r'_("\1", ', body.strip())).body
            calls = [_from_python(statement) for statement in statements]
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            calls = []
        return calls or [ToolCall("", {}, "write each call as name(parameter=value) on a line")]

    def _body(self, call: ToolCall) -> str:
        hidden = (*self.marks, *_TAGS)
        arguments = (f"{name}={dumps_without(hidden, x)}" for name, x in call.arguments.items())
        return f"{call.name}({', '.join(arguments)})"


class GemmaCalls(CallForm):
    """Gemma 4's: `call:NAME{key:value}`, with bare keys, and a token of its own for quotes."""

    marks = ("<|tool_call>", "<tool_call|>")
    gap = ""
    separator = ""
    QUOTE = '<|"|>'
    _CALL = re.compile(r"\s*call:([^{\s]+)(\{.*\})\s*", re.DOTALL)
    _KEY = re.compile(r'(?<=[{,])\s*([^{}\[\],:"]+?)\s*:')

    def opening(self, name: str | None) -> str:
        return "<|tool_call>call:" + (name + "{" if name else "")

    def _read(self, body: str) -> list[ToolCall]:
        call = self._CALL.fullmatch(body)
        arguments = loads_or_none(self._as_json(call[2])) if call else None
        if call is None or not isinstance(arguments, dict):
            return [ToolCall("", {}, "the call is not of the form call:NAME{parameter:value}")]
        return [ToolCall(call[1], arguments)]

    def _body(self, call: ToolCall) -> str:
        return f"call:{call.name}{self._spelt(call.arguments)}"

    def _as_json(self, text: str) -> str:
        def outside_quotes(part: str) -> str:
            part = self._KEY.sub(lambda key: json.dumps(key[1]) + ":", part)
            return re.sub(r"(?<=[:,\[])\s*None\b", "null", part)

        parts = enumerate(text.split(self.QUOTE))
        return "".join(json.dumps(part) if i % 2 else outside_quotes(part) for i, part in parts)

    def _spelt(self, value: Any) -> str:
        if isinstance(value, str):
            return self.QUOTE + value + self.QUOTE
        if isinstance(value, Mapping):
            keys = sorted(value, key=str.lower)
            return "{" + ",".join(f"{key}:{self._spelt(value[key])}" for key in keys) + "}"
        if isinstance(value, list | tuple):
            return "[" + ",".join(map(self._spelt, value)) + "]"
        return "None" if value is None else json.dumps(value)


def _from_json(call: Any) -> ToolCall:
    if call is None:
        return _NOT_JSON
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", {}, 'the call has no "name"')
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, dict):
        return ToolCall(call["name"], {}, '"arguments" must be an object')
    return ToolCall(call["name"], arguments)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _from_python(statement: ast.stmt) -> ToolCall:
    """Of a call whose first argument is the tool's name. It raises `ValueError` for other code."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("_"), [ast.Constant(str(name)), *unnamed], keywords)):
            if unnamed or not all(keyword.arg for keyword in keywords):
                return ToolCall(name, {}, "give each argument by its name")
            values = {x.arg: ast.literal_eval(_JsonConstants().visit(x.value)) for x in keywords}
            return ToolCall(name, json.loads(json.dumps(values)))
    raise ValueError("It is no call.")


def _types(schema: Any) -> set[str]:
    """Those that a JSON Schema allows, as far as it names them."""
    if not isinstance(schema, Mapping):
        return set()
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    if any(isinstance(choice, str) for choice in schema.get("enum", ())):
        types.add("string")
    return types.union(*map(_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))
