"""Trees of joint actions, for roles that act at once and share each reward."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from agentrl_jax.base.errors import Halt, UsageError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment, is_hosted, refuse_side_effects
from agentrl_jax.estimators.call_credit import CALL_REWARD, HAS_CALL_REWARD
from agentrl_jax.methods.stages.named import NamedStage
from agentrl_jax.methods.stages.stage import Context, Grow, Situation, lacking
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.rollout.starts import Start

Replies = tuple[list[int], ...]  # The tokens of each turn of a path.
_MOST_NODES = 4096  # In one round of one task.


@dataclasses.dataclass(eq=False)
class Joint:
    """A state in which each role samples K replies.

    Attributes:
      actions: for each joint action, the number of each role's reply in it.
      rewards: the team's, for each joint action.
      children: by the number of a joint action, the state that it leads to.
    """

    actions: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)
    children: dict[int, "Joint"] = dataclasses.field(default_factory=dict)

    def returns(self) -> list[float]:
        """For each joint action, G = its reward + the mean G in the state that it leads to."""
        later = {i: child.returns() for i, child in self.children.items()}
        return [x + statistics.fmean(later.get(i) or [0]) for i, x in enumerate(self.rewards)]

    def reply_returns(self, role: int, replies: int) -> np.ndarray:
        """[replies] for each reply of a role, the sum of G over its joint actions."""
        numbers = [action[role] for action in self.actions]
        return np.bincount(np.array(numbers, int), self.returns(), replies)


@dataclasses.dataclass(eq=False)
class _Open:
    """A state with the replies that lead to it and, once they are sampled, its own."""

    task: Task
    before: Replies
    joint: Joint = dataclasses.field(default_factory=Joint)
    rollout: Any = None


@dataclasses.dataclass(frozen=True)
class JointActions(NamedStage):
    """Branches on each joint action of a program's roles (MAGRPO, OpenMLRL/CoMLRL).

    In each round the program must ask every role once, in the same order. The round's reward is
    that of its last call. Without such rewards, the last round earns the episode's. Each state
    becomes a tree of its own, in which a reply's reward is its return.

    Attributes:
      chains: K, the replies of each role in each state.
      cross: play all combinations of replies, and not only those with equal numbers. No role may
        then be shown another's reply of the same round.
      stop_above: a state whose mean reward exceeds this has no children.
    """

    comes_first: ClassVar[bool] = True
    chains: int
    cross: bool = False
    stop_above: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.cross, bool):
            raise UsageError("`stage_args`: cross must be true or false.")
        if type(self.stop_above) not in (int, float, type(None)):
            raise UsageError("`stage_args`: stop_above must be a number.")

    def check(self, situation: Situation) -> None:
        if not is_hosted(situation.env):
            raise lacking("a program or an agent, whose roles act together")
        refuse_side_effects(situation.env)

    def around_growing(self, grow: Grow, state: Any, context: Context) -> Grow:
        def grow_states(tasks: Sequence[Task] | None = None, **limits: Any) -> Batch:
            def play(tasks: Sequence[Task], starts: Sequence[Sequence[Start]]) -> Batch:
                return grow(tasks, starts=starts, **limits)

            return self._grown(play, tasks or context.draw(), _team_size(context.rules.env))

        return grow_states

    def _grown(self, play: Callable[..., Batch], tasks: Sequence[Task], roles: int) -> Batch:
        level, states = [_Open(task, ()) for task in tasks], []
        while level:
            if len(level) > _MOST_NODES * len(tasks):
                raise Halt(f"A round has over {_MOST_NODES} states per task. Lower `chains`.")
            starts = [[Start(state.before)] * self.chains for state in level]
            batch, rollouts = _in_order(play, [state.task for state in level], starts)
            for state, rollout in zip(level, rollouts, strict=True):
                state.rollout = rollout
            level = [state for state in level if state.rollout and state.rollout.tree.leaves]
            states += level
            level = self._played_together(play, level, roles)
        rollouts = [_as_group(state, roles) for state in states]
        capacity = 2 ** math.ceil(math.log2(max(len(rollouts), 1)))  # Few sizes are compiled.
        return dataclasses.replace(batch.with_rollouts(rollouts), capacity=capacity)

    def _played_together(
        self, play: Callable[..., Batch], level: Sequence[_Open], roles: int
    ) -> list[_Open]:
        """Fills in each state's joint actions, and returns the states that they lead to."""
        paths = {}  # By a state and a joint action, a rollout and a leaf that play it.
        wanted = []
        for state in level:
            leaves = _chains(state.rollout)
            for i, leaf in enumerate(leaves):
                paths[state, (i,) * roles] = state.rollout, leaf
            if self.cross:
                actions = itertools.product(range(len(leaves)), repeat=roles)
                wanted += [(state, action) for action in actions if len(set(action)) > 1]
        wanted = [each for each in wanted if len(_joined(*each)) == len(each[0].before) + roles]
        if wanted:
            starts = [[Start(_joined(state, action))] for state, action in wanted]
            _, rollouts = _in_order(play, [state.task for state, _ in wanted], starts)
            for each, rollout in zip(wanted, rollouts, strict=True):
                if rollout and rollout.tree.leaves:
                    paths[each] = rollout, rollout.tree.leaves[0]

        following: dict[_Open, dict[int, _Open]] = {state: {} for state in level}
        for (state, action), (rollout, leaf) in paths.items():
            end = len(state.before) + roles
            if len(rollout.tree.paths[leaf]) - 1 > end:
                child = _Open(state.task, _joined(state, action))
                following[state][len(state.joint.actions)] = child
            state.joint.actions.append(action)
            state.joint.rewards.append(_round_reward(rollout, leaf, len(state.before), roles))
        next_level: list[_Open] = []
        for state, children in following.items():
            if self.stop_above is None or statistics.fmean(state.joint.rewards) <= self.stop_above:
                state.joint.children = {i: child.joint for i, child in children.items()}
                next_level += children.values()
        return next_level


def _team_size(env: Environment) -> int:
    return len([role for role in env.roles.values() if not role.script]) or 1


def _in_order(
    play: Callable[..., Batch], tasks: Sequence[Task], starts: Sequence[Sequence[Start]]
) -> tuple[Batch, list[Any]]:
    """A batch leaves out the tasks whose prompt is too long. Here those get None."""
    batch = play(tasks, starts)
    left = list(batch)[::-1]
    return batch, [left.pop() if left and left[-1].task == task else None for task in tasks]


def _chains(rollout: Rollout) -> list[int]:
    return sorted(rollout.tree.leaves, key=lambda leaf: rollout.tree.data["path"][leaf])


def _round(rollout: Rollout, leaf: int, turns_before: int, roles: int) -> tuple[int, ...]:
    """The turns of a path's round. They are fewer than the roles if the episode ends in it."""
    return rollout.tree.paths[leaf][1 + turns_before :][:roles]


def _joined(state: _Open, action: Sequence[int]) -> Replies:
    """The replies up to the end of a joint action, as far as the roles have given them."""

    def replies() -> Iterator[list[int]]:
        tree, leaves = state.rollout.tree, _chains(state.rollout)
        for role, number in enumerate(action):
            turns = _round(state.rollout, leaves[number], len(state.before), len(action))
            if role < len(turns):
                yield tree.at_sampled(turns[role], tree.tokens).tolist()

    joined = (*state.before, *replies())
    if not all(joined):
        raise Halt("Joint actions need the replies of trained roles. Make a frozen one a script.")
    return joined


def _round_reward(rollout: Rollout, leaf: int, turns_before: int, roles: int) -> float:
    tree = rollout.tree
    turns = _round(rollout, leaf, turns_before, roles)
    speakers = tree.data["role"][list(turns)].tolist()
    in_first_round = tree.data["role"][list(_round(rollout, leaf, 0, len(turns)))].tolist()
    if len(set(speakers)) < len(speakers) or speakers != in_first_round:
        raise Halt("For joint actions, each round must ask every role once, in the same order.")
    call_rewards = rollout.call_rewards()
    if call_rewards.keys() & set(tree.paths[leaf]):
        return call_rewards.get(turns[-1], 0.0) if turns else 0.0
    return float(tree.reward[leaf]) if not turns or turns[-1] == leaf else 0.0


def _as_group(state: _Open, roles: int) -> Rollout:
    """The state's tree up to the end of its round, with each reply's return as its reward."""
    rollout, leaves = state.rollout, _chains(state.rollout)
    tree = rollout.tree
    returns = [state.joint.reply_returns(role, len(leaves)) for role in range(roles)]
    call_rewards, reward = np.zeros((2, len(tree.parent)), np.float32)
    leaf_of = {}
    for number, leaf in enumerate(leaves):
        turns = _round(rollout, leaf, len(state.before), roles)
        for role, turn in enumerate(turns):
            call_rewards[turn] = returns[role][number]
        end = turns[-1] if turns else leaf
        leaf_of[end], reward[end] = leaf, tree.reward[leaf]
    given = {CALL_REWARD: call_rewards, HAS_CALL_REWARD: np.ones_like(reward)}
    tree = dataclasses.replace(tree, reward=reward, annotations=tree.annotations | given)
    return dataclasses.replace(
        rollout,
        tree=tree.keep(leaf_of),
        episodes={end: rollout.episodes[leaf] for end, leaf in leaf_of.items()},
        scores={end: rollout.scores[leaf] for end, leaf in leaf_of.items()},
    )
