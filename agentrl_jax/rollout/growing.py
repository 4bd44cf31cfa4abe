"""A tree while it grows: its open turns, and what each is waiting for."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from agentrl_jax.agents.notes import state_key
from agentrl_jax.agents.path_state import PathState, Transition
from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.errors import Halt
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import End, Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.text.stops import STOPPED
from agentrl_jax.tools.executor import Job, Memo, Outcome
from agentrl_jax.tree.tree import Node, Tree, fork_point
from agentrl_jax.tree.turns import NO_CONTEXT, NO_PARENT, NO_PICK, ROOT

_HEAD = 20  # The positions of a turn that `head_entropy` covers.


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
      next_state: the key of the state that its children see.
      stops_here: its path is cut after it.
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
    next_state: int = 0
    stops_here: bool = False

    def lineage(self) -> Iterator["Turn"]:
        """The turns that it sees: from the root, or the last fresh turn, down to this one."""
        if self.parent and self.node.context != NO_CONTEXT:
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
        self._memo, self._growth = Memo(), growth
        self._slots, self._paths = 1 + growth.paths * rules.depth, 0
        state, prompt = rules.start(task)
        root = Turn(ROOT, None, Node(NO_PARENT), state)
        root.next_state = state_key([state.world.opening or task.question] if state.world else None)
        root.node.add_given(prompt)
        self.turns, self.open = {ROOT: root}, dict[int, Turn]()
        self._episodes, self._scores = dict[int, Episode](), dict[int, Score]()
        for _ in range(growth.chains):
            self._fork(root, root)

    @property
    def round(self) -> int:
        """Rounds of branching that have begun."""
        return self._growth.rounds - self.rounds_left

    def branch(self, picks: Iterable[int]) -> None:
        """Starts a round: each pick gets a sibling or a retry, and the root a new chain."""
        self.rounds_left -= 1
        for pick in (pick for pick in picks if pick != NO_PICK):
            if pick not in self.turns:
                raise Halt(f"The branching function picked node {pick}, which is not in the tree.")
            turn = self.turns[pick]
            if not self._growth.retries:
                self._fork(self.turns[fork_point(turn.node.parent)], turn)
            elif not turn.state.episode.end or self._give_feedback(turn):
                self._fork(turn, turn)
        if self._paths == self._growth.paths:
            self.rounds_left = 0

    def add_sampled(
        self,
        turn: Turn,
        tokens: list[int],
        logprobs: list[float],
        stop_state: int,
        tops: list[float],
    ) -> None:
        """`tops` are the tokens' terms of `Turns.head_entropy`, if that is measured."""
        if tops:
            own, done = turn.node.data, sum(turn.node.sampled)
            own["head_entropy"] = own.get("head_entropy", 0) + sum(tops[: max(_HEAD - done, 0)])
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
            score = self._scores[turn.id] = outcomes[0].value
            turn.node.reward, data = (
                0.0 if math.isnan(score.reward) else score.reward,
                turn.node.data,
            )
            data |= {"ended": True, "invalid": data.get("invalid") or not score.well_formed}

    def freeze(self) -> Rollout:
        tree = Tree.build({i: turn.node for i, turn in self.turns.items()}, self._slots)
        return Rollout(self.turns[ROOT].state.task, tree, self._episodes, self._scores)

    def _give_feedback(self, leaf: Turn) -> bool:
        if retry := self._rules.retry(leaf.state):
            leaf.state = retry.state
            leaf.node.add_given(retry.tokens)
        return bool(retry)

    def _fork(self, parent: Turn, picked: Turn) -> None:
        id_ = 1 + self._paths * self._rules.depth + parent.state.episode.calls
        origin = picked.node.data.get("origin", self._paths)
        turn = self._open_turn(
            parent, id_, {"path": self._paths, "round": self.round, "origin": origin}
        )
        turn.stops_here = bool(self.round) and self._growth.single_turns
        self._paths += 1
        self._go_on(turn)

    def _open_turn(self, parent: Turn, id_: int, lineage: dict[str, int]) -> Turn:
        node = Node(
            parent.id,
            context=NO_CONTEXT if parent.next_context else None,
            data=lineage | {"state": parent.next_state},
        )
        node.add_given(parent.next_context)
        position = 0 if node.context == NO_CONTEXT else parent.position + len(parent.node.tokens)
        turn = Turn(id_, parent, node, parent.state, position)
        self.turns[id_] = self.open[id_] = turn
        return turn

    def _apply(self, turn: Turn, transition: Transition) -> None:
        self._counts.update(transition.events)
        state, calls = transition.state, transition.state.episode.calls
        if transition.opens_turn and (turn.stops_here or calls == self._rules.cut_after):
            transition = Transition(state.recorded(end=End.CUT))
        turn.state, turn.budget, turn.next_context = transition.state, 0, transition.context
        turn.node.add_given(transition.tokens)
        if self._training and (transition.opens_turn or turn.state.episode.end):
            assert turn.parent
            data, turn.node.annotations, turn.next_state = self._rules.notes(
                turn.parent.state, state
            )
            turn.node.data |= data
        if transition.jobs:
            self._submit((self, turn), transition.jobs, self._memo)
        elif transition.opens_turn:
            del self.open[turn.id]
            lineage = {name: turn.node.data[name] for name in ("path", "round", "origin")}
            self._go_on(self._open_turn(turn, turn.id + 1, lineage))
        else:
            self._go_on(turn)

    def _go_on(self, turn: Turn) -> None:
        if turn.state.episode.end:
            scorer = self._rules.scorer(turn.state, training=self._training)
            self._submit((self, turn), [scorer], self._memo)
        else:
            turn.budget = self._rules.budget(turn.state)
            turn.segment_start, turn.stop_state = len(turn.node.tokens), 0
