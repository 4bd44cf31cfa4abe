"""Where a path stands when a user's code plays it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agentrl_jax.agents.hosted.exchange import Answer, Request
from agentrl_jax.agents.hosted.session import Session
from agentrl_jax.agents.hosted.transcript import Known, Prompt
from agentrl_jax.agents.program import Mode
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode


class Exchange(NamedTuple):
    """A request's key, the seconds for which it was awaited, and what it was answered."""

    key: bytes
    seconds: float
    answer: Answer


class Text(NamedTuple):
    """All the tokens up to the end of a turn, and the name of the weights that have read them."""

    weights: str
    tokens: tuple[int, ...]


class Asked(NamedTuple):
    """A request that the policy is to answer.

    Attributes:
      key, seconds: as in `Exchange`.
      request: with the role's instruction.
      role, weights: the names of its role, and of the weights that speak for that.
      prompt: its tokens.
      budget: the most tokens that the reply may have.
    """

    key: bytes
    seconds: float
    request: Request
    role: str
    weights: str
    prompt: Prompt
    budget: int


@dataclasses.dataclass(frozen=True)
class History:
    """One path so far.

    Attributes:
      task, mode: what is played, and how.
      episode: the part that a reward sees.
      exchanges: every request that has been answered, in that order. A replay repeats them.
      texts: of the root, and of each turn that has been sampled.
      known: the tokens of the conversations that a request may continue.
      places: by the id of each sampled reply, its index in `texts`.
      data: fields of `Turns` about the last turn.
      asked: the request that is being answered.
      live: holds the run that has made that request, until the first path to go on takes it.
    """

    task: Task
    mode: Mode
    episode: Episode = dataclasses.field(default_factory=Episode)
    exchanges: tuple[Exchange, ...] = ()
    texts: tuple[Text, ...] = ()
    known: Known = dataclasses.field(default_factory=dict)
    places: Mapping[str, int] = dataclasses.field(default_factory=dict)
    data: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    asked: Asked | None = None
    live: list[Session] = dataclasses.field(default_factory=list)

    @property
    def turns(self) -> int:
        return len(self.places)

    def with_exchange(self, exchange: Exchange) -> "History":
        return dataclasses.replace(self, exchanges=(*self.exchanges, exchange))

    def with_episode(self, messages: Sequence[Mapping] = (), **changes: object) -> "History":
        """With more messages, and other changes to its episode."""
        changes["messages"] = (*self.episode.messages, *messages)
        episode = dataclasses.replace(self.episode, **changes)  # type: ignore[arg-type]
        return dataclasses.replace(self, episode=episode)

    def longest_beginning(self, weights: str, tokens: tuple[int, ...]) -> tuple[int | None, int]:
        """The index and the length of the longest text that begins `tokens`, for these weights."""
        best, longest = None, 0
        for index, text in enumerate(self.texts):
            length = len(text.tokens)
            if text.weights == weights and length > longest and tokens[:length] == text.tokens:
                best, longest = index, length
        return best, longest
