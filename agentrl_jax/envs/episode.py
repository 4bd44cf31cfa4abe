"""An episode, as a reward function sees it."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from agentrl_jax.text.chat import Message


class End(enum.StrEnum):
    """Why an episode ended. Each is a metric."""

    FINISHED = enum.auto()
    OUT_OF_TURNS = enum.auto()
    CUT = enum.auto()  # By the method, which does not need the rest. It is not scored.
    TURN_LIMIT = enum.auto()
    RESPONSE_LIMIT = enum.auto()
    CONTEXT_FULL = enum.auto()
    INVALID_CALL = enum.auto()
    TOOL_FAILURE = enum.auto()  # Or a world's. It is not the policy's fault, and is not scored.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Episode:
    """One path from the prompt.

    Attributes:
      messages: the transcript, as dictionaries with a "role" and a "content". The roles are
        "system", "user", "assistant" and "tool". Only "assistant" is the policy's own text.
        The messages of a task's `history` are marked with "history": True.
      answer: the final answer, if the policy gave one in the answer format.
      end: why it ended, as in the `end_*` metrics; None while it goes on.
      calls: how many turns called tools.
      turn_rewards: what a world paid for each of those turns.
      response_tokens: after the prompt, observations included.
      state: what its tools have kept in their `EpisodeState`.
      requests: only while an agent or a program is played by `collect`. For each reply its
        "speaker", its "tools", and the "messages" up to it.
    """

    messages: tuple[Message, ...] = ()
    answer: str | None = None
    end: str | None = None
    calls: int = 0
    turn_rewards: tuple[float, ...] = ()
    response_tokens: int = 0
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    requests: tuple[Mapping[str, Any], ...] = ()

    def texts(self, role: str) -> list[str]:
        """The contents of one role's messages, without those of the task's history."""
        played = [message for message in self.messages if not message.get("history")]
        return [message["content"] for message in played if message["role"] == role]
