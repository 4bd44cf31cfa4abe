"""A tree while it grows: its open turns, and what each is waiting for."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode, Rules, Transition
from agentrl_jax.envs.executor import Job, Memo, Outcome
from agentrl_jax.envs.reward import Score
from agentrl_jax.methods.method import Growth
from agentrl_jax.text.stops import STOPPED
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_PARENT, ROOT


class Rollout(NamedTuple):
    """A grown tree with each leaf's episode and score. A leaf whose scorer failed has no score."""

    task: Task
    tree: Tree
    episodes: dict[int, Episode]
    scores: dict[int, Score]


@dataclasses.dataclass(eq=False)
class Turn:
    """A node, the episode as of its last token, and its place in the KV cache.

    Attributes:
      id: 1 + path × depth + level, so it does not depend on timing.
      position: of its first token.
      budget: tokens that it may still sample in this segment. 0 while it waits, and once closed.
      segment_start: where in its tokens the segment began.
      stop_state: in the stop automaton.
      pages: hold its first `cached` tokens. `hidden` is the model's state after those.
    """

    id: int
    parent: "Turn | None"
    node: Node
    episode: Episode
    position: int = 0
    budget: int = 0
    segment_start: int = 0
    stop_state: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0
    hidden: np.ndarray | None = None

    def lineage(self) -> Iterator["Turn"]:
        """From the root down to this turn."""
        if self.parent:
            yield from self.parent.lineage()
        yield self


class GrowingTree:
    """Applies the episode rules to one tree. It runs neither the model nor any job.

    Attributes:
      number: the task's place in the step.
      turns: all so far, by id.
      open: the last turn of each path that is not yet scored, by id.
      rounds_left: of branching.
    """

    def __init__(
        self,
        number: int,
        task: Task,
        rules: Rules,
        growth: Growth,
        *,
        training: bool,
        submit: Callable[[tuple["GrowingTree", Turn], Sequence[Job], Memo], None],
        counts: collections.Counter[str],
    ):
        self.number, self.rounds_left = number, growth.rounds
        self._rules, self._training, self._submit, self._counts = rules, training, submit, counts
        self._memo = Memo()
        self._slots, self._paths = 1 + growth.paths * rules.depth, 0
        episode, prompt = rules.start(task)
        root = Turn(ROOT, None, Node(NO_PARENT), episode)
        root.node.add_given(prompt)
        self.turns, self.open = {ROOT: root}, dict[int, Turn]()
        self._episodes, self._scores = dict[int, Episode](), dict[int, Score]()
        self._fork([ROOT] * growth.chains)

    def branch(self, picks: Iterable[int]) -> None:
        """Starts a round: each pick gets a sibling, and the root a new chain."""
        self.rounds_left -= 1
        self._fork(map(self.freeze().tree.fork_point, picks))

    def add_sampled(
        self, turn: Turn, tokens: list[int], logprobs: list[float], stop_state: int
    ) -> None:
        turn.node.add_sampled(tokens, logprobs)
        turn.budget, turn.stop_state = turn.budget - len(tokens), stop_state
        if stop_state == STOPPED or not turn.budget:
            segment = turn.node.tokens[turn.segment_start :]
            self._apply(
                turn, self._rules.after_segment(turn.episode, segment, stop_state == STOPPED)
            )

    def add_outcomes(self, turn: Turn, outcomes: Sequence[Outcome]) -> None:
        """Takes in the outcomes of the jobs that were submitted for `turn`."""
        if not turn.episode.end:
            self._apply(turn, self._rules.after_calls(turn.episode, outcomes))
            return
        del self.open[turn.id]
        self._episodes[turn.id] = turn.episode
        if not outcomes[0].error:
            self._scores[turn.id], turn.node.reward = outcomes[0].value, outcomes[0].value.reward

    def freeze(self) -> Rollout:
        tree = Tree.build({i: turn.node for i, turn in self.turns.items()}, self._slots)
        return Rollout(self.turns[ROOT].episode.task, tree, self._episodes, self._scores)

    def _fork(self, parents: Iterable[int]) -> None:
        for parent in (self.turns[i] for i in parents):
            level = len(list(parent.lineage())) - 1
            self._go_on(self._open_turn(parent, 1 + self._paths * self._rules.depth + level))
            self._paths += 1

    def _open_turn(self, parent: Turn, id_: int) -> Turn:
        position = parent.position + len(parent.node.tokens)
        turn = Turn(id_, parent, Node(parent.id), parent.episode, position)
        self.turns[id_] = self.open[id_] = turn
        return turn

    def _apply(self, turn: Turn, transition: Transition) -> None:
        self._counts.update(transition.events)
        turn.episode, turn.budget = transition.episode, 0
        turn.node.add_given(transition.tokens)
        if transition.jobs:
            self._submit((self, turn), transition.jobs, self._memo)
        elif transition.opens_turn:
            del self.open[turn.id]
            self._go_on(self._open_turn(turn, turn.id + 1))
        else:
            self._go_on(turn)

    def _go_on(self, turn: Turn) -> None:
        if turn.episode.end:
            scorer = self._rules.scorer(turn.episode, training=self._training)
            self._submit((self, turn), [scorer], self._memo)
        else:
            turn.budget = self._rules.budget(turn.episode)
            turn.segment_start, turn.stop_state = len(turn.node.tokens), 0
