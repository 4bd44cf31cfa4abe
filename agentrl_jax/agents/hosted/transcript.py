"""From a request to the tokens of its prompt, and from sampled tokens to a reply."""

import functools
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from agentrl_jax.agents.hosted.exchange import Call, Message, Reply, Request
from agentrl_jax.agents.program import Sampled
from agentrl_jax.text import chat as plain
from agentrl_jax.text import thinking
from agentrl_jax.text.chat import Chat
from agentrl_jax.text.native import JsonProtocol, native_protocol
from agentrl_jax.text.protocols import ToolCall, ToolSchema

# By a conversation that ends with a reply, the tokens with which it was sampled.
Known = Mapping[Hashable, tuple[int, ...]]


class Prompt(NamedTuple):
    """A request in tokens.

    Attributes:
      tokens: all that the reply sees.
      known_messages: how many of the request's messages have kept their sampled tokens.
      lead: thinking tags with which the template has begun the reply.
      opening: the beginning of a call that was required, with which the tokens end.
    """

    tokens: tuple[int, ...]
    known_messages: int
    lead: str
    opening: str


class Read(NamedTuple):
    """A reply, with all of its `text`. `is_whole` if the reply stands for all that was sampled."""

    reply: Reply
    text: str
    is_whole: bool
    has_invalid_call: bool


class Transcript:
    """Writes requests and reads replies in one model's words."""

    def __init__(self, chat: Chat):
        self._chat = chat
        self._protocol = functools.lru_cache(maxsize=64)(self._make_protocol)
        self._protocol("[]")  # It raises if the template's form of calls cannot be read.

    def prompt(self, request: Request, known: Known) -> Prompt:
        """The longest known beginning keeps its tokens, and only what follows it is rendered."""
        protocol = self._protocol(request.tools_json)
        messages = request.messages
        keys = tuple(message.key for message in messages)
        ends = [n for n in range(1, len(messages)) if messages[n - 1].role == "assistant"]
        count = next((n for n in reversed(ends) if (request.tools_json, keys[:n]) in known), 0)
        rest = self.written(request, messages[count:])
        if count:
            earlier = known[request.tools_json, keys[:count]]
            is_closed = earlier[-1] in self._chat.eos_ids
            names = [call.name for call in messages[count - 1].calls]
            tokens = [*earlier, *protocol.results([], closed=is_closed, then=rest, names=names)]
        else:
            tokens = protocol.prompt(rest)
        lead = self._chat.lead(tokens)
        opening = ""
        if request.tool_choice == "required" and lead != thinking.OPEN:
            opening = protocol.opening(request.required_tool)
            tokens += self._chat.encode(opening)
        return Prompt(tuple(tokens), count, lead, opening)

    def written(self, request: Request, messages: Sequence[Message]) -> list[plain.Message]:
        """Messages as a role and a content, with their calls in the text."""
        protocol = self._protocol(request.tools_json)
        written: list[plain.Message] = []
        for message in messages:
            text = message.text
            if message.calls:
                calls = [ToolCall(call.name, call.arguments) for call in message.calls]
                (text,) = protocol.write_all(calls, text)
            written.append({"role": message.role, "content": text})
        return written

    def read(self, request: Request, prompt: Prompt, sampled: Sampled, number: int) -> Read:
        """`number` counts the episode's answers. A call that cannot be read stays text."""
        whole = self._chat.decode(sampled.tokens)
        stops = [whole.index(stop) for stop in request.stop if stop in whole]
        text = prompt.opening + whole[: min(stops, default=None)]
        if prompt.lead == thinking.OPEN and not thinking.starts_thinking(text):
            text = thinking.OPEN + text
        reasoning, spoken = _split_thinking(text)

        protocol = self._protocol(request.tools_json)
        may_call = bool(request.tools) and request.tool_choice != "none"
        found = protocol.parse(spoken, closed=True) if may_call else []
        has_invalid_call = any(call.error for call in found)
        calls: tuple[Call, ...] = ()
        if found and not has_invalid_call:
            calls = tuple(
                Call(f"call_{number}_{i}", call.name, call.arguments)
                for i, call in enumerate(found)
            )
            spoken = protocol.without_calls(spoken)
        finish_reason = "tool_calls" if calls else "stop"
        if not sampled.stopped:
            finish_reason = "length"
        reply = Reply(
            id=reply_id(number),
            message=Message("assistant", spoken.strip(), calls),
            finish_reason=finish_reason,
            reasoning=reasoning.strip(),
            prompt_tokens=len(prompt.tokens),
            completion_tokens=len(sampled.tokens),
        )
        return Read(reply, text, is_whole=not stops, has_invalid_call=has_invalid_call)

    def _make_protocol(self, tools_json: str) -> JsonProtocol:
        return native_protocol(self._chat, [ToolSchema(*tool) for tool in json.loads(tools_json)])


def conversation_key(request: Request, reply: Reply) -> Hashable:
    """Under which the tokens of a reply are `Known`."""
    keys = tuple(message.key for message in (*request.messages, reply.message))
    return request.tools_json, keys


def as_conversation(request: Request, reply: Reply) -> dict[str, Any]:
    """The "messages" and the "tools" of a request and its reply, in OpenAI's layout."""
    messages = [_in_openai_layout(message) for message in (*request.messages, reply.message)]
    if reply.reasoning:
        messages[-1]["reasoning_content"] = reply.reasoning
    return {"messages": messages, "tools": [tool._asdict() for tool in request.tools]}


def _in_openai_layout(message: Message) -> dict[str, Any]:
    laid_out: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.call_id:
        laid_out["tool_call_id"] = message.call_id
    for call in message.calls:
        function = {"name": call.name, "arguments": dict(call.arguments)}
        entry = {"id": call.id, "type": "function", "function": function}
        laid_out.setdefault("tool_calls", []).append(entry)
    return laid_out


def reply_id(number: int) -> str:
    return f"reply-{number}"


def _split_thinking(text: str) -> tuple[str, str]:
    if not thinking.starts_thinking(text):
        return "", text
    reasoning, _, spoken = text.partition(thinking.OPEN)[2].partition(thinking.CLOSE)
    return reasoning, spoken
