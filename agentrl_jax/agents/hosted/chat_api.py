"""OpenAI's chat completions."""

import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic

from agentrl_jax.agents.hosted import wire
from agentrl_jax.agents.hosted.exchange import Reply, Request

_Stop = Annotated[str, pydantic.Field(min_length=1, max_length=1024)]


class _Called(pydantic.BaseModel):
    name: str
    arguments: str = ""


class _Call(pydantic.BaseModel):
    id: str = ""
    function: _Called


class _Message(pydantic.BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: wire.Content = []
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Tool(pydantic.BaseModel):
    type: Literal["function"]
    function: wire.Function


class _StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class Body(pydantic.BaseModel):
    model: str
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: wire.Choice | _Tool | None = None
    stop: _Stop | Annotated[list[_Stop], pydantic.Field(max_length=64)] | None = None
    max_tokens: pydantic.PositiveInt | None = None
    max_completion_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    # These ask for what a reply would not have.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: wire.PlainFormat | None = None

    def request(self) -> Request:
        messages = []
        for each in self.messages:
            calls = each.tool_calls or ()
            made = tuple(wire.call(x.id, x.function.name, x.function.arguments) for x in calls)
            call_id = each.tool_call_id or ""
            messages.append(wire.message(each.role, each.content, calls=made, call_id=call_id))
        choice = self.tool_choice or "auto"
        request = Request(
            model=self.model,
            messages=tuple(messages),
            tools=tuple(tool.function.as_schema() for tool in self.tools or ()),
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            tool_choice="required" if isinstance(choice, _Tool) else choice,
            required_tool=choice.function.name if isinstance(choice, _Tool) else None,
        )
        return wire.checked(request)

    def whole(self, reply: Reply) -> dict[str, Any]:
        choice = {"index": 0, "message": _message(reply), "finish_reason": reply.finish_reason}
        return self._head(reply, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}

    def events(self, reply: Reply) -> Iterator[wire.Event]:
        """The whole reply is one delta."""
        head = self._head(reply, "chat.completion.chunk")
        delta = _message(reply)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        for content, reason in ((delta, None), ({}, reply.finish_reason)):
            choice = {"index": 0, "delta": content, "finish_reason": reason}
            yield None, head | {"choices": [choice]}
        if self.stream_options and self.stream_options.include_usage:
            yield None, head | {"choices": [], "usage": _usage(reply)}
        yield None, "[DONE]"

    def _head(self, reply: Reply, kind: str) -> dict[str, Any]:
        return {"id": reply.id, "object": kind, "created": int(time.time()), "model": self.model}


def _message(reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.message.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.message.calls:
        message["content"] = reply.message.text or None
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": wire.arguments_of(call)},
            }
            for call in reply.message.calls
        ]
    return message


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
