"""A tree while it grows: its open turns, and what each is waiting for."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from agentrl_jax.agents.program import (
    CONTINUE,
    WITHDRAWN,
    Context,
    Finish,
    Mode,
    Program,
    RunJobs,
    Sample,
    Sampled,
    Transition,
)
from agentrl_jax.base.errors import Halt
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.rollout import segments
from agentrl_jax.rollout.batch import Failure, Rollout
from agentrl_jax.rollout.call_rewards import CallRewards
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.routes import with_routes
from agentrl_jax.rollout.starts import Start
from agentrl_jax.rollout.stopping import StopAutomaton
from agentrl_jax.rollout.turn import Drawn, Equals, Turn
from agentrl_jax.text.stops import STOPPED
from agentrl_jax.tools.executor import Job, Memo, Outcome
from agentrl_jax.tree.tree import Node, Tree, fork_point, turns_of
from agentrl_jax.tree.turns import NO_CONTEXT, NO_PARENT, NO_PICK, ROOT, Turns

_EXPERT = "The expert"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What the trees of one submission have in common.

    Attributes:
      program: plays each path.
      mode: in which it plays them.
      growth: sized for the program.
      stops: for all of the program's.
      frozen_roles: those that sample with weights of their own, and are not trained.
      version: of the policy's weights when the trees are planted.
      cut_after: if set, a path is cut after so many turns.
      starts: if there are any, the tree has one path for each, and does not branch.
    """

    program: Program
    mode: Mode
    growth: Growth
    stops: StopAutomaton
    frozen_roles: Collection[str]
    version: int
    cut_after: int | None
    starts: Sequence[Start] = ()


class Draw(NamedTuple):
    """An event: tokens were sampled for the turn with this id."""

    turn: int
    drawn: Drawn


class Round(NamedTuple):
    """An event: the tree branched at these picks."""

    picks: Sequence[int]


class Handover(NamedTuple):
    """An event: the weights of this version took over."""

    version: int


Event = Draw | Round | Handover
Submit = Callable[[tuple["GrowingTree", Turn], Sequence[Job], Memo], None]


class GrowingTree:
    """Plays a program on each path of one tree. It runs neither the model nor any job.

    Attributes:
      number: the task's place in the step.
      planted: the version of the weights at that time.
      turns: all so far, by id.
      open: by id, the last turn of each unfinished path. Until there are paths, the root.
      rounds_left: of branching.
      events: all that has happened to it, but for its jobs. With those, they would grow it again.
    """

    def __init__(
        self,
        number: int,
        task: Task,
        recipe: Recipe,
        submit: Submit,
        counts: collections.Counter[str],
    ):
        self.number = number
        self.planted = recipe.version
        self.rounds_left = 0 if recipe.starts else recipe.growth.rounds
        self.events: list[Event] = []
        self.has_started = False
        self._version = recipe.version
        self._requests: list[Turn] = []
        self._task = task
        self._recipe = recipe
        self._program = recipe.program
        self._submit = submit
        self._counts = counts
        self._memo = Memo()
        self._equals = Equals()
        self._paths = 0
        self._episodes: dict[int, Episode] = {}
        self._scores: dict[int, Score] = {}
        self._failures: dict[int, Failure] = {}
        self._call_rewards = CallRewards()
        root = Turn(ROOT, Node(NO_PARENT), weights=self._weights_of(self._program.roles[0]))
        self.turns = {ROOT: root}
        self.open = {ROOT: root}

    @property
    def wanted_slots(self) -> int:
        """How many of its turns have tokens to sample, or will as soon as it has a prompt."""
        if ROOT in self.open:
            return len(self._recipe.starts) or self._recipe.growth.chains
        return len([turn for turn in self.open.values() if turn.budget])

    def start(self) -> None:
        """Begins the task, unless that has been done."""
        if not self.has_started:
            self.has_started = True
            self._follow(self.turns[ROOT], self._program.start(self._task, self._recipe.mode))

    def take_requests(self) -> list[Turn]:
        """The turns that have begun a segment since the last call."""
        requests, self._requests = self._requests, []
        return requests

    def add_drawn(self, turn: Turn, drawn: Drawn) -> bool:
        """Appends sampled tokens. If they end a segment, resumes the program and returns True."""
        self.events.append(Draw(turn.id, drawn))
        segments.add_drawn(turn, drawn)
        if revising := self._recipe.growth.revising:
            assert self._program.chat
            event = segments.revise(turn, revising, self._recipe.stops, self._program.chat)
            self._counts.update([event] if event else [])
        if not segments.has_ended(turn):
            return False
        self._end_segment(turn)
        return True

    def hand_over(self, version: int) -> None:
        """Goes on with other weights. A turn keeps the version of its first sampled token."""
        if version == self._version:
            return
        self.events.append(Handover(version))
        self._version = version
        for turn in self.turns.values():  # They were the old weights', and a checkpoint has none.
            turn.routes = ()
        for turn in self.open.values():
            if any(turn.node.sampled):
                turn.handovers += (len(turn.node.tokens),)
            elif turn.id != ROOT and turn.is_trained:
                turn.node.version = version

    def add_outcomes(self, turn: Turn, outcomes: Sequence[Outcome]) -> None:
        """Resumes the program with the outcomes of the jobs that were submitted for `turn`."""
        if not turn.awaits_reply:
            self._follow(turn, self._program.resume(turn.state, outcomes))
            return
        assert turn.request
        turn.awaits_reply = False
        if error := outcomes[0].error:
            self._follow(turn, self._program.fail(turn.state, f"{_EXPERT} failed: {error}"))
        else:
            turn.budget = turn.request.budget
            self._give(turn, outcomes[0].value)

    def branch(self, picks: Sequence[int]) -> None:
        """Starts a round: each pick gets a sibling or a retry, and the root a new chain."""
        self.events.append(Round(picks))
        self.rounds_left -= 1
        for pick in picks:
            if pick == NO_PICK:
                continue
            if pick not in self.turns:
                raise Halt(f"The branching function picked node {pick}, which is not in the tree.")
            picked = self.turns[pick]
            if self._recipe.growth.retries:
                self._retry(picked)
            else:
                self._fork(self.turns[fork_point(picked.node.parent)], picked)
        if self._paths == self._recipe.growth.paths:
            self.rounds_left = 0

    def so_far(self) -> Turns:
        """The tree as a branching function sees it."""
        return turns_of(self._nodes(), self._node_slots)

    def freeze(self) -> Rollout:
        tree = Tree.build(self._nodes(), self._node_slots)
        if self._recipe.mode.training:
            tree = with_routes(tree, self.turns)
        failures = dict(sorted(self._failures.items()))
        roles = self._program.roles
        return Rollout(
            self._task, tree, self._episodes, self._scores, failures=failures, roles=roles
        )

    @property
    def _node_slots(self) -> int:
        return 1 + self._recipe.growth.paths * self._program.depth

    def _nodes(self) -> dict[int, Node]:
        return {turn.id: turn.node for turn in self.turns.values()}

    def _follow(self, turn: Turn, transition: Transition) -> None:
        """Records a transition in the current turn, and acts on its request."""
        self._counts.update(transition.events)
        turn.budget = 0
        if transition.notes:
            turn.node.data.update(transition.notes.data)
            turn.node.annotations.update(transition.notes.annotations)
            turn.next_state = transition.notes.next_state
        if transition.opens_turn and self._is_cut_after(turn):
            transition = self._program.cut(transition.state)
        turn.state = transition.state
        turn.node.add_given(transition.tokens)
        if transition.opens_turn:
            self._close(turn, transition)
            return
        if isinstance(transition.request, Sample):
            self._check_or_cast(turn, transition.request)
        self._act_on(turn, transition)

    def _is_cut_after(self, turn: Turn) -> bool:
        if turn.id == ROOT:
            return False
        return turn.is_last or turn.level + 1 == self._recipe.cut_after

    def _close(self, turn: Turn, sequel: Transition) -> None:
        """Ends a turn that has a sequel, and opens the next."""
        del self.open[turn.id]
        turn.sequel = sequel
        if turn.id == ROOT:
            chains: Sequence[Start | None] = [None] * self._recipe.growth.chains
            for start in self._recipe.starts or chains:
                turn.start = start  # A child takes its parent's.
                self._fork(turn, turn)
        else:
            path = {name: turn.node.data[name] for name in ("path", "round", "origin")}
            self._act_on(self._open_child(turn, path), sequel)

    def _retry(self, leaf: Turn) -> None:
        if leaf.id in self._failures:  # A retry would bring its turns back into training.
            return
        if leaf.sequel is None:
            leaf.sequel = self._program.retry(leaf.state)
            if leaf.sequel is None:
                return
            leaf.node.add_given(leaf.sequel.tokens)
        self._fork(leaf, leaf)

    def _fork(self, parent: Turn, picked: Turn) -> None:
        """Starts a new path with a child of `parent`."""
        assert parent.sequel
        growth = self._recipe.growth
        round_number = 0 if self._recipe.starts else growth.rounds - self.rounds_left
        origin = picked.node.data.get("origin", self._paths)
        path = {"path": self._paths, "round": round_number, "origin": origin}
        self._paths += 1
        turn = self._open_child(parent, path)
        turn.is_last = growth.single_turns and round_number > 0
        self._act_on(turn, parent.sequel)

    def _open_child(self, parent: Turn, path: dict[str, int]) -> Turn:
        """`path` has the fields of `Turns` that all turns of a path share."""
        assert parent.sequel
        begins_attempt = parent.id == ROOT or parent.id in self._episodes
        level = 0 if begins_attempt else parent.level + 1
        if level >= self._program.depth:
            raise Halt(f"The program took more turns than its depth, {self._program.depth}.")
        turn = Turn(
            id=1 + path["path"] * self._program.depth + level,
            node=Node(parent.id, data={**path, "state": parent.next_state}),
            parent=parent,
            level=level,
            state=parent.sequel.state,
            start=parent.start,
        )
        request = parent.sequel.request
        if isinstance(request, Sample):
            self._cast(turn, request.role, request.context)
        else:
            self._cast(turn, self._program.roles[parent.node.role], CONTINUE)
        self.turns[turn.id] = turn
        self.open[turn.id] = turn
        return turn

    def _cast(self, turn: Turn, role: str, context: Context) -> None:
        """Gives a turn that has no tokens its role and its context."""
        assert turn.parent
        if role not in self._program.roles:
            raise Halt(f"The program asked for the role {role!r}, which is not among its roles.")
        turn.weights = self._weights_of(role)
        turn.is_trained = role not in self._recipe.frozen_roles
        turn.start_afresh()
        turn.node.role = self._program.roles.index(role)
        turn.node.version = self._version if turn.is_trained else 0
        turn.node.context = NO_CONTEXT
        turn.node.add_given(context.tokens)
        if context.turn == -1:
            self._continue(turn.parent, turn)
        elif context.turn is not None:
            self._continue(turn.parent.path()[context.turn], turn)

    def _continue(self, earlier: Turn, turn: Turn) -> None:
        if earlier.weights != turn.weights:
            raise Halt(
                "A turn cannot continue a context that other weights have read. "
                "Give it those tokens in a context of its own."
            )
        turn.node.context = earlier.id
        turn.continue_from(self._equals.original_of(earlier))

    def _act_on(self, turn: Turn, transition: Transition) -> None:
        request = transition.request
        if isinstance(request, Sample):
            self._begin_segment(turn, request)
        elif isinstance(request, RunJobs):
            self._submit((self, turn), request.jobs, self._memo)
        else:
            self._finish(turn, request)

    def _begin_segment(self, turn: Turn, request: Sample) -> None:
        length = turn.length
        if length == 0:
            raise Halt("The program asked to sample with no token to go on from.")
        if not 0 < request.budget <= self._program.context - length:
            raise Halt(
                f"The program asked for {request.budget} tokens after {length}, "
                f"and its context has {self._program.context}."
            )
        segments.begin(turn, request, self._recipe.stops)
        reply = segments.take_from_start(turn, self._program.chat)
        if reply is None or isinstance(reply, list | tuple):
            self._give(turn, reply or ())
            return
        turn.awaits_reply = True
        turn.budget = 0
        write = functools.partial(self._program.tokens_of, turn.state, reply)
        self._submit((self, turn), [Job(_EXPERT, write)], self._memo)

    def _give(self, turn: Turn, tokens: Sequence[int]) -> None:
        """Begins the segment with these tokens. The policy samples whatever they leave of it."""
        if turn.start:
            segments.add_given(turn, tokens, self._recipe.stops, trained=turn.start.trained)
        if segments.has_ended(turn):
            self._end_segment(turn)
        else:
            self._requests.append(turn)

    def _end_segment(self, turn: Turn) -> None:
        self._equals.align(turn)
        segment = Sampled(turn.node.tokens[turn.segment_start :], turn.stop_state == STOPPED)
        self._follow(turn, self._program.resume(turn.state, segment))

    def _finish(self, turn: Turn, finish: Finish) -> None:
        del self.open[turn.id]
        if turn.id == ROOT:
            self.rounds_left = 0
            return
        if finish.reason == WITHDRAWN:
            del self.turns[turn.id]
            self.rounds_left = 0
            return
        self._episodes[turn.id] = dataclasses.replace(finish.episode, end=finish.reason)
        score = finish.score
        if score is None:
            self._failures[turn.id] = Failure(finish.error, self._program.wrong_score(self._task))
            return
        self._scores[turn.id] = score
        self._call_rewards.add(turn, finish.call_rewards)
        turn.node.reward = 0.0 if math.isnan(score.reward) else score.reward
        turn.node.data["ended"] = True
        if not score.well_formed:
            turn.node.data["invalid"] = True

    def _check_or_cast(self, turn: Turn, request: Sample) -> None:
        """For a request that opens no turn."""
        if turn.id != ROOT and not turn.node.tokens:
            self._cast(turn, request.role, request.context)
            return
        role = self._program.roles[turn.node.role]
        if turn.id == ROOT or request.role != role or request.context != CONTINUE:
            raise Halt(
                "A program must open a turn to sample at first, or in a new role or context."
            )

    def _weights_of(self, role: str) -> str | None:
        return role if role in self._recipe.frozen_roles else self._program.policies.get(role)
