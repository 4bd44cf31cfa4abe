"""Played episodes as the conversations that `agentrl sft` reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from agentrl_jax.agents.dialogue import Dialogue
from agentrl_jax.agents.playing import EnvProgram
from agentrl_jax.agents.rules import Rules
from agentrl_jax.data.conversations import PLAYED_IN
from agentrl_jax.envs.episode import Episode
from agentrl_jax.text import thinking
from agentrl_jax.text.chat import Message
from agentrl_jax.text.native import JsonProtocol


class Transcript(NamedTuple):
    """What the policy was given, what followed, and the record's columns that go with them."""

    prompt: list[Message]
    completion: list[Message]
    columns: dict[str, Any]


def transcripts_of(program: EnvProgram, episode: Episode) -> list[Transcript]:
    """One for the whole episode or, of an agent or a program, one for each reply."""
    if isinstance(program, Rules):
        return _whole(program, episode)
    transcripts = []
    for asked in episode.requests:
        *prompt, reply = asked["messages"]
        columns = {"tools": asked["tools"], PLAYED_IN: "json", "speaker": asked["speaker"]}
        transcripts.append(Transcript(prompt, [reply], columns))
    return transcripts


def _whole(rules: Rules, episode: Episode) -> list[Transcript]:
    """What follows the last reply is left out, since nothing is learnt from it."""
    messages = episode.messages
    replies = [i for i, x in enumerate(messages) if x["role"] == "assistant" and "history" not in x]
    if not replies:
        return []
    portable = [_portable(rules.dialogue, x, messages[i + 1 :]) for i, x in enumerate(messages)]
    tools = [schema._asdict() for schema in rules.dialogue.schemas]
    first, last = replies[0], replies[-1]
    columns = {"tools": tools, PLAYED_IN: rules.env.protocol}
    return [Transcript(portable[:first], portable[first : last + 1], columns)]


def _portable(dialogue: Dialogue, message: Message, later: Sequence[Message]) -> Message:
    """Valid calls in a template's own form become `tool_calls`, which any template can write."""
    text, protocol = message["content"], dialogue.protocol
    plain = {"role": message["role"], "content": text}
    if message["role"] != "assistant" or not isinstance(protocol, JsonProtocol):
        return plain
    calls = protocol.parse(text, closed=True)
    are_answered = [x["role"] for x in later[: len(calls)]] == ["tool"] * len(calls)
    if not calls or not are_answered or any(call.error for call in calls):
        return plain
    thought, closing, said = text.rpartition(thinking.CLOSE)
    functions = [{"name": call.name, "arguments": dict(call.arguments)} for call in calls]
    return {
        "role": "assistant",
        "content": thought + closing + protocol.without_calls(said),
        "tool_calls": [{"type": "function", "function": function} for function in functions],
    }
