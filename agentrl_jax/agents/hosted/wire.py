"""What OpenAI's two APIs have in common on the wire. A field that is not named is ignored."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic

from agentrl_jax.agents.hosted.exchange import Call, Message, Refusal, Request
from agentrl_jax.text.protocols import ToolSchema, loads_or_none

Event = tuple[str | None, Any]  # Of a stream: its name, if it has one, and its JSON.
Choice = Literal["auto", "none", "required"]
ToolName = Annotated[str, pydantic.Field(pattern=r"^[\w.-]{1,128}$")]
_NO_PARAMETERS = {"type": "object", "properties": {}}


class TextPart(pydantic.BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


Content = Annotated[list[TextPart], pydantic.BeforeValidator(_as_parts)]


class PlainFormat(pydantic.BaseModel):
    """Sampling is not constrained, so no other format could be kept to."""

    type: Literal["text"]


class Function(pydantic.BaseModel):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def as_schema(self) -> ToolSchema:
        return ToolSchema(self.name, self.description or "", self.parameters or _NO_PARAMETERS)


def parsed(kind: type[pydantic.BaseModel], body: bytes) -> Any:
    """Raises a `Refusal` that names the first bad field."""
    try:
        return kind.model_validate_json(body)
    except pydantic.ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"])) or "The body"
        raise Refusal(f"{place}: {fault['msg']}.", "invalid_value") from None


def message(role: str, content: Sequence[TextPart], **more: Any) -> Message:
    text = "\n".join(part.text for part in content)
    return Message("system" if role == "developer" else role, text, **more)


def call(id: str, name: str, arguments: str) -> Call:
    value = loads_or_none(arguments or "{}")
    if not isinstance(value, dict):
        raise Refusal(f"The arguments of the call {id!r:.80} are no JSON object.", "invalid_value")
    return Call(id, name, value)


def arguments_of(call: Call) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def checked(request: Request) -> Request:
    if not request.messages:
        raise Refusal("The request has no messages.", "invalid_value")
    names = [tool.name for tool in request.tools]
    if request.tool_choice == "required" and not names:
        raise Refusal("tool_choice requires a call, and there are no tools.", "invalid_value")
    if request.required_tool and request.required_tool not in names:
        raise Refusal(f"tool_choice names {request.required_tool!r}, no tool.", "invalid_value")
    return request
