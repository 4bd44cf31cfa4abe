"""OpenAI's Responses."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic

from agentrl_jax.agents.hosted import wire
from agentrl_jax.agents.hosted.exchange import Message, Refusal, Reply, Request


class _Message(pydantic.BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: wire.Content


class _Call(pydantic.BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class _Result(pydantic.BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: wire.Content


class _Reasoning(pydantic.BaseModel):
    type: Literal["reasoning"]


def _as_items(given: Any) -> Any:
    """Text stands for one message, and an item without a type is a message."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]


_Item = Annotated[_Message | _Call | _Result | _Reasoning, pydantic.Field(discriminator="type")]


class _Tool(wire.Function):
    type: Literal["function"]


class _Text(pydantic.BaseModel):
    format: wire.PlainFormat | None = None


class Body(pydantic.BaseModel):
    model: str
    input: Annotated[list[_Item], pydantic.BeforeValidator(_as_items)]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: wire.Choice | _Tool | None = None
    max_output_tokens: pydantic.PositiveInt | None = None
    stream: bool | None = None
    # These ask for what a reply would not have.
    text: _Text | None = None
    conversation: None = None
    background: Literal[False] | None = None

    def conversation_so_far(self, stored: Mapping[str, Sequence[Message]]) -> list[Message]:
        """Without the instructions. `stored` has the episode's conversations, by their last id."""
        if self.previous_response_id and self.previous_response_id not in stored:
            message = f"This episode has no response {self.previous_response_id!r:.80}."
            raise Refusal(message, "previous_response_not_found")
        messages = list(stored.get(self.previous_response_id or "", ()))
        for item in self.input:
            if isinstance(item, _Message):
                messages.append(wire.message(item.role, item.content))
            elif isinstance(item, _Result):
                messages.append(wire.message("tool", item.output, call_id=item.call_id))
            elif isinstance(item, _Call):
                follows_reply = bool(messages) and messages[-1].role == "assistant"
                reply = messages.pop() if follows_reply else Message("assistant")
                call = wire.call(item.call_id, item.name, item.arguments)
                messages.append(reply._replace(calls=(*reply.calls, call)))
        return messages

    def request(self, conversation: Sequence[Message]) -> Request:
        system = [Message("system", self.instructions)] if self.instructions else []
        choice = self.tool_choice or "auto"
        request = Request(
            model=self.model,
            messages=(*system, *conversation),
            tools=tuple(tool.as_schema() for tool in self.tools or ()),
            max_tokens=self.max_output_tokens,
            tool_choice="required" if isinstance(choice, _Tool) else choice,
            required_tool=choice.name if isinstance(choice, _Tool) else None,
        )
        return wire.checked(request)

    def whole(self, reply: Reply) -> dict[str, Any]:
        is_cut = reply.finish_reason == "length"
        return {
            "id": reply.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(_output(reply)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [tool.model_dump() for tool in self.tools or ()],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, reply: Reply) -> Iterator[wire.Event]:
        """Each item of the output is one delta."""
        whole = self.whole(reply)
        begun: dict[str, Any] = whole | {"status": "in_progress", "output": [], "usage": None}
        events: list[tuple[str, dict[str, Any]]] = [("created", {"response": begun})]
        for index, item in enumerate(whole["output"]):
            events += _events_of(index, item)
        events.append((whole["status"], {"response": whole}))
        for number, (name, content) in enumerate(events):
            kind = f"response.{name}"
            yield kind, {"type": kind, "sequence_number": number, **content}


def _output(reply: Reply) -> Iterator[dict[str, Any]]:
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content}
    if reply.message.text or not reply.message.calls:
        yield {
            "type": "message",
            "id": f"msg_{reply.id}",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": reply.message.text, "annotations": []}],
        }
    for call in reply.message.calls:
        yield {
            "type": "function_call",
            "id": f"fc_{call.id}",
            "call_id": call.id,
            "name": call.name,
            "arguments": wire.arguments_of(call),
            "status": "completed",
        }


def _events_of(index: int, item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    place = {"output_index": index, "item_id": item["id"]}
    if item["type"] == "message":
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"output_index": index, "item": item | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    elif item["type"] == "function_call":
        arguments = item["arguments"]
        yield "output_item.added", {"output_index": index, "item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", place | {"delta": arguments}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": arguments}
    else:
        yield "output_item.added", {"output_index": index, "item": item}
    yield "output_item.done", {"output_index": index, "item": item}
