"""Where a path stands, and what the rules say happens next."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.worlds import Snapshot
from agentrl_jax.text.protocols import ToolCall
from agentrl_jax.tools.executor import Job, Outcome


@dataclasses.dataclass(frozen=True)
class PathState:
    """One path so far.

    Attributes:
      task: the question.
      context_tokens: what the model sees now.
      episode: the part that a reward sees.
      turn_tokens: sampled in the current turn.
      response: the policy's text, with empty observations, so that no page can earn a reward.
      closed: whether the last segment ended with an end token.
      requests, results: this turn's calls, and the outcomes of the first so many.
      world: after the last action.
      turn_reward: what the world has paid in this turn.
    """

    task: Task
    context_tokens: int
    episode: Episode = dataclasses.field(default_factory=Episode)
    turn_tokens: int = 0
    response: str = ""
    closed: bool = False
    requests: tuple[ToolCall, ...] = ()
    results: tuple[Outcome, ...] = ()
    world: Snapshot | None = None
    turn_reward: float = 0.0

    def recorded(self, **changes: Any) -> "PathState":
        return dataclasses.replace(self, episode=dataclasses.replace(self.episode, **changes))

    def longer(self, tokens: int, role: str = "", *texts: str) -> "PathState":
        """With more tokens in its response, and the messages that they stand for."""
        messages = (*self.episode.messages, *({"role": role, "content": text} for text in texts))
        grown = dataclasses.replace(self, context_tokens=self.context_tokens + tokens)
        total = self.episode.response_tokens + tokens
        return grown.recorded(messages=messages, response_tokens=total)


class Transition(NamedTuple):
    """What happens next.

    Attributes:
      state: the new one.
      tokens: to append to the context, untrained.
      opens_turn: whether a new turn starts after `tokens`.
      jobs: to run, and to pass to `after_calls`, before anything else.
      events: names from `rules.EVENTS`.
      context: if set, the new turn sees these tokens and none before them.
    """

    state: PathState
    tokens: Sequence[int] = ()
    opens_turn: bool = False
    jobs: Sequence[Job] = ()
    events: Sequence[str] = ()
    context: Sequence[int] = ()
