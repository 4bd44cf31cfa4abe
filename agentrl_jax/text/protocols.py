"""How a policy is told of its tools, writes calls, and is shown their results."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from agentrl_jax.text.chat import Message


class ToolSchema(NamedTuple):
    """What a policy knows of a tool. `parameters` is the JSON Schema of an object."""

    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call as the policy wrote it. `error` says why it cannot be made, if so."""

    name: str
    arguments: Mapping[str, Any]
    error: str | None = None


class ToolProtocol(Protocol):
    """A way of writing calls and results, for one model and one set of tools.

    Attributes:
      guide: explains the tools, for the system prompt.
      stop_strings: sampling pauses after any of these.
      shows_errors: whether the policy is told of an invalid call. If not, the episode ends.
      empty_result: stands for an observation in the text whose format is checked.
    """

    guide: str
    stop_strings: tuple[str, ...]
    shows_errors: bool
    empty_result: str

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The context in which the policy answers `messages`, which may hold earlier results."""

    def parse(self, text: str, *, closed: bool) -> list[ToolCall]:
        """The calls in one sampled segment; `closed` if it ended with an end token."""

    def write(self, call: ToolCall, before: str = "") -> str:
        """A segment that starts with `before`, and that `parse` reads back as `call`."""

    def write_all(self, calls: Sequence[ToolCall], before: str) -> list[str]:
        """The segments that make `calls`: one for all of them, or else one for each."""

    def results(
        self,
        texts: Sequence[str],
        *,
        closed: bool,
        then: Sequence[Message] = (),
        names: Sequence[str] = (),
    ) -> list[int]:
        """The observation that answers calls of the tools `names`, and `then` other messages."""

    def notice(self, text: str, *, closed: bool) -> list[int]:
        """A remark to the policy that is no tool's result."""


def loads_or_none(text: str) -> Any:
    """The JSON value that a policy wrote, if it is one. Strings may hold raw line breaks."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def dumps_without(tags: Iterable[str], value: Any) -> str:
    """The value as JSON, in which escapes hide any of the `tags` that its strings hold."""
    text = json.dumps(value, ensure_ascii=False)
    for tag in tags:
        text = text.replace(tag, "\\u003c" + tag.removeprefix("<"))
    return text
