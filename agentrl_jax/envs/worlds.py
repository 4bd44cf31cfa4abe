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
    """What an action led to. `solved` is what `em` counts. Some methods charge for `invalid`."""

    observation: str
    reward: float = 0.0
    done: bool = False
    solved: bool = False
    invalid: bool = False


class World(Protocol):
    """Both methods may be async. Unless it is forked by copy, its `close()` is called, if any."""

    def reset(self, task: Task, seed: int) -> str:
        """Starts an episode, and returns the first observation. A task always has one seed."""

    def step(self, action: str) -> Step:
        """Its docstring, or the world's `action_guide`, tells the policy the actions."""


class Snapshot(NamedTuple):
    """A world after some actions. `ready` holds it, until a replaying path takes it away."""

    opening: str
    history: tuple[tuple[str, Step], ...]
    ready: list[World]

    @property
    def last(self) -> Step:
        return self.history[-1][1] if self.history else Step(self.opening)


@dataclasses.dataclass(frozen=True)
class Worlds:
    """Moves between snapshots. A snapshot can be continued any number of times."""

    make: Callable[[], World]
    fork: str | None

    def schema(self) -> ToolSchema:
        with blamed("Making the world"):
            _close(world := self.make())
            guide = getattr(world, "action_guide", None) or world.step.__doc__
        description = " ".join((guide or "Takes one action.").split())
        action = {"properties": {ACTION: {"type": "string"}}, "required": [ACTION]}
        return ToolSchema(ACTION, description, {"type": "object", **action})

    def start(self, task: Task) -> Snapshot:
        with blamed("The world's reset"):
            world, opening = self._reset(task)
        if self.fork == "copy":
            with blamed('The world cannot be copied, so give it fork="replay". Copying'):
                return Snapshot(opening, (), [copy.deepcopy(world)])
        _close(world)
        return Snapshot(opening, (), [])

    def advance(self, task: Task, snapshot: Snapshot, action: str) -> Snapshot:
        world = self._restore(task, snapshot)
        try:
            step = _step(world, action)
        except BaseException:
            _close(world)
            raise
        return Snapshot(snapshot.opening, (*snapshot.history, (action, step)), [world])

    def leave(self, snapshot: Snapshot) -> None:
        if self.fork != "copy" and (world := _take(snapshot)) is not None:
            _close(world)

    def _restore(self, task: Task, snapshot: Snapshot) -> World:
        if self.fork == "copy":
            return copy.deepcopy(snapshot.ready[0])
        if (world := _take(snapshot)) is not None:
            return world
        assert self.fork or not snapshot.history
        world, opening = self._reset(task)
        if opening != snapshot.opening:
            raise Halt(
                f"The world diverged at its reset: {opening!r:.150} was {snapshot.opening!r:.150}. "
                "A task's paths share one prompt, so one seed must give one first observation."
            )
        for number, (action, step) in enumerate(snapshot.history, 1):
            _check_same(_step(world, action), step, f"action {number}, {action!r:.40}")
        return world

    def _reset(self, task: Task) -> tuple[World, str]:
        own = task.columns.get("seed")
        seed = zlib.crc32(task.question.encode(errors="replace")) if own in (None, "") else int(own)
        opening = resolve((world := self.make()).reset(task, seed))
        if not isinstance(opening, str):
            raise TypeError(f"it must return text, not {opening!r:.80}")
        return world, opening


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
    if close := getattr(world, "close", None):
        resolve(close())


def _check_same(now: object, before: object, where: str) -> None:
    if now != before:
        raise Halt(
            f"A replay of the world diverged at {where}: {now!r:.150} was {before!r:.150}. "
            'Draw all its randomness from the seed of `reset`, or give it fork="copy".'
        )
