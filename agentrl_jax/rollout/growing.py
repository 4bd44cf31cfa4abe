"""A tree while it grows: its open turns, and what each is waiting for."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.executor import Job, Memo, Outcome
from agentrl_jax.envs.reward import Score
from agentrl_jax.envs.rules import PathState, Rules, Transition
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
    """A node, the path's state as of its last token, and its place in the KV cache.

    Attributes:
      id: 1 + path × depth + level, so it does not depend on timing.
      position: of its first token.
      budget: tokens that it may still sample in this segment. 0 while it waits, and once closed.
      segment_start: where in its tokens the segment began.
      stop_state: in the stop automaton.
      pages: hold its first `cached` tokens. `hidden` is the model's state after those.
      next_context: if set, the prompt with which each of its children starts afresh.
    """

    id: int
    parent: "Turn | None"
    node: Node
    state: PathState
    position: int = 0
    budget: int = 0
    segment_start: int = 0
    stop_state: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0
    hidden: np.ndarray | None = None
    next_context: Sequence[int] = ()

    def lineage(self) -> Iterator["Turn"]:
        """The turns that it sees: from the root, or the last fresh turn, down to this one."""
        if self.parent and not self.node.fresh:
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
        state, prompt = rules.start(task)
        root = Turn(ROOT, None, Node(NO_PARENT), state)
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
            self._apply(turn, self._rules.after_segment(turn.state, segment, stop_state == STOPPED))

    def add_outcomes(self, turn: Turn, outcomes: Sequence[Outcome]) -> None:
        """Takes in the outcomes of the jobs that were submitted for `turn`."""
        if not turn.state.episode.end:
            self._apply(turn, self._rules.after_calls(turn.state, outcomes))
            return
        del self.open[turn.id]
        self._episodes[turn.id] = turn.state.episode
        if not outcomes[0].error:
            self._scores[turn.id], turn.node.reward = outcomes[0].value, outcomes[0].value.reward

    def freeze(self) -> Rollout:
        tree = Tree.build({i: turn.node for i, turn in self.turns.items()}, self._slots)
        return Rollout(self.turns[ROOT].state.task, tree, self._episodes, self._scores)

    def _fork(self, parents: Iterable[int]) -> None:
        for parent in (self.turns[i] for i in parents):
            id_ = 1 + self._paths * self._rules.depth + self._level(parent)
            self._go_on(self._open_turn(parent, id_))
            self._paths += 1

    def _level(self, turn: Turn) -> int:
        """Its distance from the root."""
        return 0 if turn.id == ROOT else 1 + (turn.id - 1) % self._rules.depth

    def _open_turn(self, parent: Turn, id_: int) -> Turn:
        node = Node(parent.id, fresh=bool(parent.next_context))
        node.add_given(parent.next_context)
        position = 0 if node.fresh else parent.position + len(parent.node.tokens)
        turn = Turn(id_, parent, node, parent.state, position)
        self.turns[id_] = self.open[id_] = turn
        return turn

    def _apply(self, turn: Turn, transition: Transition) -> None:
        self._counts.update(transition.events)
        turn.state, turn.budget = transition.state, 0
        turn.next_context, paid = transition.context, turn.state.episode.turn_rewards
        turn.node.turn_reward = sum(paid[self._level(turn) - 1 :])
        turn.node.add_given(transition.tokens)
        if transition.jobs:
            self._submit((self, turn), transition.jobs, self._memo)
        elif transition.opens_turn:
            del self.open[turn.id]
            self._go_on(self._open_turn(turn, turn.id + 1))
        else:
            self._go_on(turn)

    def _go_on(self, turn: Turn) -> None:
        if turn.state.episode.end:
            scorer = self._rules.scorer(turn.state, training=self._training)
            self._submit((self, turn), [scorer], self._memo)
        else:
            turn.budget = self._rules.budget(turn.state)
            turn.segment_start, turn.stop_state = len(turn.node.tokens), 0
