"""Chat transcripts, for supervised training."""

import itertools
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.records import Record

Conversation = list[dict[str, str]]


def parse_conversation(record: Record) -> Conversation:
    """The record's `messages`: roles and contents, with a reply that follows a prompt."""
    messages = record.fields.get("messages")
    if not isinstance(messages, list) or not all(map(_is_message, messages)):
        raise UsageError(f'{record.place}: "messages" must list a "role" and a "content" for each.')
    roles = [message["role"] for message in messages]
    if "assistant" not in roles or roles[0] == "assistant":
        raise UsageError(f"{record.place}: a conversation needs a prompt, then an assistant reply.")
    if ("assistant", "assistant") in itertools.pairwise(roles):
        raise UsageError(f"{record.place}: two assistant messages in a row; join them.")
    if any(message.get("tool_calls") for message in messages):
        raise UsageError(f'{record.place}: write "tool_calls" into the message\'s content.')
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("role"), str) and isinstance(value.get("content"), str)
