"""Stateful environments, and how a branch gets the state of its fork point."""

import copy
import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

from agentrl_jax.base.errors import Halt, blamed
from agentrl_jax.data.tasks import Task
from agentrl_jax.text.protocols import ToolSchema
from agentrl_jax.tools.waiting import resolve

ACTION = "action"  # The tool through which a policy acts, and that tool's one parameter.
FORKS = ("copy", "replay", None)


@dataclasses.dataclass(frozen=True)
class Step:
    """What an action led to.

    Attributes:
      observation: the text that the policy sees next.
      reward: for this action.
      done: whether the episode is over.
      solved: whether it succeeded. Exact match counts this.
      invalid: whether the action was not allowed. Some methods charge for that.
    """

    observation: str
    reward: float = 0.0
    done: bool = False
    solved: bool = False
    invalid: bool = False


class World(Protocol):
    """The state of one episode, on which a policy acts.

    Both methods may be async. They run under the deadline of a tool, for many worlds at once.
    Unless a world is forked by copy, its `close()` is called, if it has one.
    """

    def reset(self, task: Task, seed: int) -> str:
        """Starts an episode, and returns the first observation. A task always has one seed."""

    def step(self, action: str) -> Step:
        """Its docstring, or the world's `action_guide`, tells the policy the actions."""


class Snapshot(NamedTuple):
    """A world after some actions.

    Attributes:
      opening: the first observation.
      history: each action so far, with what it led to.
      ready: holds the world itself, until a path that does not copy it takes it away.
    """

    opening: str
    history: tuple[tuple[str, Step], ...]
    ready: list[World]

    @property
    def last(self) -> Step:
        if not self.history:
            return Step(self.opening)
        _, step = self.history[-1]
        return step


@dataclasses.dataclass(frozen=True)
class Worlds:
    """Moves between snapshots. A snapshot can be continued any number of times."""

    make: Callable[[], World]
    fork: str | None

    def schema(self) -> ToolSchema:
        """Of the tool through which the policy acts."""
        with blamed("Making the world"):
            world = self.make()
            _close(world)
            guide = getattr(world, "action_guide", None) or world.step.__doc__
        description = " ".join((guide or "Takes one action.").split())
        parameters = {
            "type": "object",
            "properties": {ACTION: {"type": "string"}},
            "required": [ACTION],
        }
        return ToolSchema(ACTION, description, parameters)

    def start(self, task: Task) -> Snapshot:
        """The snapshot before any action."""
        with blamed("The world's reset"):
            world, opening = self._reset(task)
        if self.fork == "copy":
            with blamed('The world cannot be copied, so give it fork="replay". Copying'):
                return Snapshot(opening, history=(), ready=[copy.deepcopy(world)])
        _close(world)
        return Snapshot(opening, history=(), ready=[])

    def advance(self, task: Task, snapshot: Snapshot, action: str) -> Snapshot:
        """The snapshot after one more action."""
        world = self._restore(task, snapshot)
        try:
            step = _step(world, action)
        except BaseException:
            _close(world)
            raise
        history = (*snapshot.history, (action, step))
        return Snapshot(snapshot.opening, history, ready=[world])

    def leave(self, snapshot: Snapshot) -> None:
        """Closes the world of a path that has ended."""
        if self.fork == "copy":
            return
        world = _take(snapshot)
        if world is not None:
            _close(world)

    def _restore(self, task: Task, snapshot: Snapshot) -> World:
        if self.fork == "copy":
            return copy.deepcopy(snapshot.ready[0])
        world = _take(snapshot)
        return self._replay(task, snapshot) if world is None else world

    def _replay(self, task: Task, snapshot: Snapshot) -> World:
        assert self.fork == "replay" or not snapshot.history
        world, opening = self._reset(task)
        if opening != snapshot.opening:
            raise Halt(
                f"The world diverged at its reset: {opening!r:.150} was {snapshot.opening!r:.150}. "
                "A task's paths share one prompt, so one seed must give one first observation."
            )
        for number, (action, recorded) in enumerate(snapshot.history, 1):
            step = _step(world, action)
            if step != recorded:
                raise Halt(
                    f"A replay of the world diverged at action {number}, {action!r:.40}: "
                    f"{step!r:.150} was {recorded!r:.150}. "
                    'Draw all its randomness from the seed of `reset`, or give it fork="copy".'
                )
        return world

    def _reset(self, task: Task) -> tuple[World, str]:
        seed = _seed_of(task)
        world = self.make()
        opening = resolve(world.reset(task, seed))
        if not isinstance(opening, str):
            raise TypeError(f"it must return text, not {opening!r:.80}")
        return world, opening


def _seed_of(task: Task) -> int:
    column = task.columns.get("seed")
    if column in (None, ""):
        return zlib.crc32(task.question.encode(errors="replace"))
    return int(column)


def _step(world: World, action: str) -> Step:
    step = resolve(world.step(action))
    if not isinstance(step, Step) or not isinstance(step.observation, str):
        raise Halt(f"A world's step must return a Step with text, not {step!r:.80}.")
    if not math.isfinite(step.reward):
        raise ValueError(f"the reward is {step.reward}")
    return step


def _take(snapshot: Snapshot) -> World | None:
    try:
        return snapshot.ready.pop()  # Siblings may ask at once, and only one gets it.
    except IndexError:
        return None


def _close(world: World) -> None:
    close = getattr(world, "close", None)
    if close:
        resolve(close())
