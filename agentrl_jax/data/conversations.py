"""Chat transcripts for supervised training, from the layouts of the common data sets."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.messages import (
    Message,
    as_messages,
    decoded,
    parse_messages,
    parse_tools,
    role_of,
)
from agentrl_jax.data.records import Record

Fields = Mapping[str, Any]
# The column that names the protocol of a record which holds an episode, with all its prompts.
PLAYED_IN = "played_in"


class NoConversation(UsageError):
    """A record has none of the layouts."""


class Conversation(NamedTuple):
    """One record.

    Attributes:
      messages: as `parse_messages` returns them.
      tools: the schemas that the record offers, as `parse_tools` returns them.
      columns: the whole record.
      place: its file and line, for messages.
    """

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    columns: Fields
    place: str

    @property
    def played_in(self) -> str | None:
        """The protocol of the episode that it holds, if it is to be taken as it stands."""
        return self.columns.get(PLAYED_IN) or None


def is_conversation(record: Record) -> bool:
    """Whether it has one of the layouts, with a reply, and does not end in a question."""
    roles = [role_of(message) for message in _listed_messages(record.fields) or ()]
    return "assistant" in roles and roles[-1] != "user"


def parse_conversation(record: Record) -> Conversation:
    """The record's messages, in which a reply follows a prompt, and its tools."""
    fields, place = record.fields, record.place
    listed = _listed_messages(fields)
    if listed is None and "chosen" in fields:
        raise UsageError(f"{place} is a pair. Train on pairs with `objective=dpo`.")
    if listed is None:
        layouts = "; or ".join(" with ".join(map(repr, columns)) for columns in _LAYOUTS)
        raise NoConversation(f"{place}: a conversation needs the columns {layouts}.")
    system = fields.get("system") or fields.get("system_prompt")
    if system and listed and role_of(listed[0]) != "system":
        listed = [_said("system", system), *listed]
    messages = parse_messages(listed, place)
    roles = [message["role"] for message in messages]
    if "assistant" not in roles or roles[0] == "assistant":
        raise UsageError(f"{place}: a conversation needs a prompt, then an assistant reply.")
    if ("assistant", "assistant") in itertools.pairwise(roles):
        raise UsageError(f"{place}: two assistant messages in a row; join them.")
    if all(message.get("weight") == 0 for message in messages if message["role"] == "assistant"):
        raise UsageError(f'{place}: every reply has a "weight" of 0, so none would be trained on.')
    tools = parse_tools(fields.get("tools") or fields.get("functions"), place)
    return Conversation(messages, tools, fields, place)


def _listed_messages(fields: Fields) -> list[Any] | None:
    """The messages of the first layout whose columns the record has, still unchecked."""
    for columns, adapter in _LAYOUTS.items():
        values = [fields.get(column) for column in columns]
        if None not in values:
            return adapter(fields, *values)
    return None


def _said(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _from_list(fields: Fields, messages: Any) -> list[Any]:
    messages = decoded(messages)
    return messages if isinstance(messages, list) else [messages]


def _from_alpaca(fields: Fields, instruction: Any, output: Any) -> list[Any]:
    messages = []
    for pair in _from_list(fields, fields.get("history") or []):
        is_pair = isinstance(pair, list) and len(pair) == 2
        messages += [_said("user", pair[0]), _said("assistant", pair[1])] if is_pair else [pair]
    if fields.get("input") not in (None, ""):
        instruction = f"{instruction}\n\n{fields['input']}"
    return [*messages, _said("user", instruction), _said("assistant", output)]


def _from_completion(fields: Fields, prompt: Any, completion: Any) -> list[Any]:
    """TRL's, in which both are texts or lists of messages. Only the completion is trained on."""
    prompt, completion = as_messages(prompt, "user"), as_messages(completion, "assistant")
    untrained = [{**item, "weight": 0} if role_of(item) == "assistant" else item for item in prompt]
    return [*untrained, *completion]


# The columns that tell a layout, and what makes a list of messages of the record and their values.
_LAYOUTS: dict[tuple[str, ...], Callable[..., list[Any]]] = {
    ("messages",): _from_list,  # OpenAI's.
    ("conversations",): _from_list,  # ShareGPT's.
    ("conversation",): _from_list,
    ("instruction", "output"): _from_alpaca,
    ("prompt", "completion"): _from_completion,
}
# By which a table's header is recognised.
HEADERS = (*(name for columns in _LAYOUTS for name in columns), "chosen", "rejected")
