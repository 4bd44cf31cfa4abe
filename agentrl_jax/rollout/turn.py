"""A turn while its tree grows, and the memory that finds its equals."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from agentrl_jax.agents.program import Sample, Transition
from agentrl_jax.rollout.routes import Span
from agentrl_jax.rollout.starts import Start
from agentrl_jax.tree.tree import Node

_MOST_IDS = 2**24


class Drawn(NamedTuple):
    """What one decode call sampled for a turn.

    Attributes:
      tokens, logprobs: of equal length.
      stop_state: in the stop automaton, after the tokens.
      top_entropies: each token's term of `Turns.head_entropy`; none if that is not measured.
    """

    tokens: list[int]
    logprobs: list[float]
    stop_state: int
    top_entropies: list[float]


@dataclasses.dataclass(eq=False)
class Turn:
    """A node, the program's state as of its last token, and its place in the KV cache.

    Its inputs are the last token of its context, and then its own. The last input is never cached:
    a decode call starts with it, for this turn or for one that continues it.

    Attributes:
      id: 1 + path × depth + level, so it does not depend on timing.
      node: its tokens, and what is recorded about it.
      parent: the turn before it on its path.
      seen: the originals of the turns whose tokens come before its own, in their order.
      original: once it has been continued, the first turn that was equal to it, or itself.
      weights: the name of those that sample it: a frozen role, or a policy. None: the main one.
      is_trained: False for a frozen role.
      level: how many turns of its attempt came before it.
      carried: the last token of its context, if there is one.
      position: of its first input.
      state: of the program.
      sequel: the transition with which each of its children opens, once it can have any.
      next_state: `Turns.state` of its children.
      is_last: its path is cut after it.
      start: what is left of its path's, if that has one.
      request: that of its current segment.
      awaits_reply: a job is writing that segment.
      entropies: the top entropy at each token that the segment has sampled, if that is measured.
      rewinds, resamples: how often some of its tokens were taken back, and how often all.
      budget: tokens that it may still sample in this segment. 0 while it waits, and once closed.
      segment_start: where in its tokens the segment began.
      stop_state: in the stop automaton.
      stop_strings: those of the segment that the automaton does not know.
      handovers: how many tokens it had at each change of the weights that sample for it.
      pages: hold its context and its inputs, up to the position `cached`.
      place: for recurrent layers, that of their state at `cached` in the pool.
      routes: for experts, those that its inputs took.
    """

    id: int
    node: Node
    parent: "Turn | None" = None
    seen: tuple["Turn", ...] = ()
    original: "Turn | None" = None
    weights: str | None = None
    is_trained: bool = True
    level: int = 0
    carried: tuple[int, ...] = ()
    position: int = 0
    state: Any = None
    sequel: Transition | None = None
    next_state: int = 0
    is_last: bool = False
    start: Start | None = None
    request: Sample | None = None
    awaits_reply: bool = False
    entropies: list[float] = dataclasses.field(default_factory=list)
    rewinds: int = 0
    resamples: int = 0
    budget: int = 0
    segment_start: int = 0
    stop_state: int = 0
    stop_strings: tuple[str, ...] = ()
    handovers: tuple[int, ...] = ()
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0
    place: int | None = None
    routes: tuple[Span, ...] = ()

    @property
    def stream(self) -> int:
        """Of its random numbers, which must be new after a rewind."""
        return self.id + self.rewinds * _MOST_IDS

    @property
    def inputs(self) -> list[int]:
        return [*self.carried, *self.node.tokens]

    @property
    def last_input(self) -> int:
        return (self.node.tokens or self.carried)[-1]

    @property
    def length(self) -> int:
        """Of its context and its own tokens together."""
        return self.position + len(self.carried) + len(self.node.tokens)

    @property
    def last_position(self) -> int:
        """That of its last input. All before it must be cached before anything is sampled."""
        return max(self.length - 1, 0)

    def lineage(self) -> tuple["Turn", ...]:
        """The turns whose pages it reads, ending with itself."""
        return *self.seen, self

    def path(self) -> list["Turn"]:
        """The turns from the root down to this one."""
        return [self] if self.parent is None else [*self.parent.path(), self]

    def text(self) -> Hashable:
        """Equal for two turns of a tree if the same weights have read the same tokens in both."""
        return self.weights, self.seen[-1:], tuple(self.node.tokens)

    def start_afresh(self) -> None:
        """Makes it see no other turn."""
        self.seen = ()
        self.carried = ()
        self.position = 0

    def continue_from(self, original: "Turn") -> None:
        """Makes it see the tokens of `original`, and all that it saw."""
        self.seen = original.lineage()
        self.carried = (original.last_input,) if original.length else ()
        self.position = original.last_position


class Equals:
    """The first turn of one tree to have had each text."""

    def __init__(self) -> None:
        self._originals: dict[Hashable, Turn] = {}
        self._measures: dict[Hashable, tuple[list[float], float]] = {}

    def original_of(self, turn: Turn) -> Turn:
        """For a turn that gets no more tokens."""
        if turn.original is None:
            turn.original = self._originals.setdefault(turn.text(), turn)
        return turn.original

    def align(self, turn: Turn) -> None:
        """Gives a turn the log-probabilities of the first for which the same weights drew the same.

        Calls of different sizes round differently. Equal turns must tie exactly in entropy, or
        rounding would decide which of them gets a branch.
        """
        node = turn.node
        own = list(node.logprobs), node.data.get("head_entropy", 0.0)
        unscored = tuple(map(math.isnan, node.logprobs)) if turn.start else ()
        key = turn.text(), tuple(node.sampled), unscored, node.version, turn.handovers
        logprobs, head_entropy = self._measures.setdefault(key, own)
        node.logprobs = list(logprobs)
        node.data["head_entropy"] = head_entropy
