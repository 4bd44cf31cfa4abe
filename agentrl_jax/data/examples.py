"""Conversations with a weight, with a label or in pairs, from TRL's layouts."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.conversations import Conversation, parse_conversation
from agentrl_jax.data.messages import as_messages, role_of
from agentrl_jax.data.records import Columns, Record

_SIDES = ("chosen", "rejected")
_OF_OTHER_LAYOUTS = ("messages", "conversations", "conversation", "instruction", "completion")
_LABELS = {"true": 1.0, "yes": 1.0, "1": 1.0, "1.0": 1.0}
_LABELS |= {"false": 0.0, "no": 0.0, "0": 0.0, "0.0": 0.0}


class Example(NamedTuple):
    """One record.

    Attributes:
      conversations: one, or the chosen one and the rejected one.
      value: its weight, or its label as 1 or 0.
    """

    conversations: tuple[Conversation, ...]
    value: float = 1.0


def is_pair(record: Record) -> bool:
    return all(record.fields.get(side) is not None for side in _SIDES)


def label_of(record: Record) -> float | None:
    """1 or 0, if the record has a label that says true or false."""
    return _LABELS.get(str(record.fields.get("label")).strip().lower())


def parse_pair(record: Record) -> Example:
    """From "chosen" and "rejected". They follow a "prompt", or else each begins with it."""
    if not is_pair(record):
        raise UsageError(f"{record.place}: a pair needs the columns 'chosen' and 'rejected'.")
    return Example(tuple(_side(record, side) for side in _SIDES))


def parse_labelled(record: Record) -> Example:
    label = label_of(record)
    if label is None:
        raise _lacking(record, "label", "true or false")
    return Example((parse_conversation(record),), label)


def parse_weighted(record: Record) -> Example:
    weight = math.nan
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        weight = float(record.fields.get("weight"))
    if not 0 <= weight < math.inf:
        raise _lacking(record, "weight", "a number of at least 0, such as 0.5")
    return Example((parse_conversation(record),), weight)


# By the setting `objective`: a column that tells its records, and what reads one.
PARSERS: dict[str, tuple[str, Callable[[Record], Example]]] = {
    "weighted": ("weight", parse_weighted),
    "dpo": ("chosen", parse_pair),
    "kto": ("label", parse_labelled),
}


def _side(record: Record, side: str) -> Conversation:
    fields = record.fields
    prompt = fields.get("prompt") or fields.get("question")
    completion = as_messages(fields[side], "assistant")
    has_its_prompt = bool(completion) and role_of(completion[0]) in ("system", "user")
    layout: dict[str, Any]
    if has_its_prompt and not isinstance(prompt, list):
        layout = {"messages": completion}
    elif prompt:
        layout = {"prompt": prompt, "completion": completion}
    else:
        raise UsageError(
            f"{record.place}: {side!r} holds only a reply, so the pair needs a column 'prompt'."
        )
    others = dict(fields) | {name: None for name in fields if name.lower() in _OF_OTHER_LAYOUTS}
    place = f"{record.place}, {side}"
    return parse_conversation(record._replace(fields=Columns(others | layout), place=place))


def _lacking(record: Record, column: str, need: str) -> UsageError:
    if column not in record.fields:
        return UsageError(f"{record.place}: it needs a column {column!r} that is {need}.")
    found = record.fields[column]
    return UsageError(f"{record.place}: {column!r} must be {need}, not {found!r:.60}.")
