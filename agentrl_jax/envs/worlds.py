"""Stateful environments, and how a branch gets the state of its fork point."""

import contextlib
import copy
import dataclasses
import inspect
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from agentrl_jax.base.copies import detached
from agentrl_jax.base.errors import Halt, ToolError, UsageError, blamed
from agentrl_jax.data.tasks import Task
from agentrl_jax.text.protocols import ToolCall, ToolSchema
from agentrl_jax.tools.tool import Tool, as_tool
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
    Unless a world is forked by copy, its `close()` is called, if it has one. That happens only
    after a `reset`.

    In place of `step`, it may have several actions with typed arguments: methods that are marked
    with `@tool`, have docstrings, and return a `Step`.
    """

    def reset(self, task: Task, seed: int) -> str:
        """Starts an episode, and returns the first observation. A task always has one seed."""

    def step(self, action: str) -> Step:
        """Its docstring, or the world's `action_guide`, tells the policy the actions.

        It may raise a `ToolError` for a bad action, which then earns the `idle_reward`.
        """


class Snapshot(NamedTuple):
    """A world after some actions.

    Attributes:
      opening: the first observation.
      history: each action so far, with what it led to.
      ready: holds the world itself, until a path that does not copy it takes it away.
    """

    opening: str
    history: tuple[tuple[ToolCall, Step], ...]
    ready: list[World]

    @property
    def last(self) -> Step:
        if not self.history:
            return Step(self.opening)
        _, step = self.history[-1]
        return step


@dataclasses.dataclass(frozen=True)
class Worlds:
    """Moves between snapshots. A snapshot can be continued any number of times.

    Attributes:
      make, fork, idle_reward: the environment's `world`, `fork` and `idle_reward`.
      unused: holds the world that was made to read its guide, until an episode takes it.
    """

    make: Callable[[], World]
    fork: str | None
    idle_reward: float = -1.0
    unused: list[World] = dataclasses.field(default_factory=list)

    def actions(self) -> dict[str, Tool]:
        """By name, how the policy acts. Only their schemas and checks are used."""
        with blamed("Making the world"):
            world = self.make()
            tools = [_text_action(world)] if hasattr(world, "step") else _typed_actions(world)
        self.unused.append(world)
        return {tool.schema.name: tool for tool in tools}

    def start(self, task: Task) -> Snapshot:
        """The snapshot before any action."""
        world, opening = self._reset(task)
        if self.fork == "copy":
            with blamed('The world cannot be copied, so give it fork="replay". Copying'):
                return Snapshot(opening, history=(), ready=[copy.deepcopy(world)])
        return Snapshot(opening, history=(), ready=[world])

    def opening(self, task: Task) -> str:
        """The first observation of a world that is not played."""
        with blamed("The world's reset"):
            snapshot = self.start(task)
            self.leave(snapshot)
        return snapshot.opening

    def advance(self, task: Task, snapshot: Snapshot, action: ToolCall) -> Snapshot:
        """The snapshot after one more action."""
        world = self._restore(task, snapshot)
        with _closed_on_error(world):
            step = self._step(world, action)
        history = (*snapshot.history, (action, step))
        return Snapshot(snapshot.opening, history, ready=[world])

    def leave(self, snapshot: Snapshot) -> None:
        """Closes the world of a path that has ended."""
        if self.fork == "copy":
            return
        world = _take(snapshot.ready)
        if world is not None:
            _close(world)

    def _restore(self, task: Task, snapshot: Snapshot) -> World:
        if self.fork == "copy":
            return copy.deepcopy(snapshot.ready[0])
        world = _take(snapshot.ready)
        if world is None:
            world, opening = self._reset(task)
            with _closed_on_error(world):
                self._replay(world, opening, snapshot)
        return world

    def _replay(self, world: World, opening: str, snapshot: Snapshot) -> None:
        assert self.fork == "replay" or not snapshot.history
        if opening != snapshot.opening:
            raise Halt(
                f"The world diverged at its reset: {opening!r:.150} was {snapshot.opening!r:.150}. "
                "A task's paths share one prompt, so one seed must give one first observation."
            )
        for number, (action, recorded) in enumerate(snapshot.history, 1):
            step = self._step(world, action)
            if step != recorded:
                raise Halt(
                    f"A replay of the world diverged at action {number}, {_shown(action):.60}: "
                    f"{step!r:.150} was {recorded!r:.150}. "
                    'Draw all its randomness from the seed of `reset`, or give it fork="copy".'
                )

    def _reset(self, task: Task) -> tuple[World, str]:
        seed = _seed_of(task)
        world = _take(self.unused)
        if world is None:
            world = self.make()
        with _closed_on_error(world):
            opening = resolve(world.reset(detached(task), seed))
            if not isinstance(opening, str):
                raise Halt(f"A world's reset must return text, not {opening!r:.80}.")
        return world, opening

    def _step(self, world: World, action: ToolCall) -> Step:
        try:
            if hasattr(world, "step"):
                step = resolve(world.step(str(action.arguments[ACTION])))
            else:
                step = resolve(getattr(world, action.name)(**copy.deepcopy(action.arguments)))
        except ToolError as rejection:
            return Step(f"Error: {rejection.reason}", self.idle_reward, invalid=True)
        if not isinstance(step, Step) or not isinstance(step.observation, str):
            raise Halt(f"A world's step must return a Step with text, not {step!r:.80}.")
        if not math.isfinite(step.reward):
            raise ValueError(f"the reward is {step.reward}")
        return step


def _text_action(world: World) -> Tool:
    guide = getattr(world, "action_guide", None) or world.step.__doc__
    description = " ".join((guide or "Takes one action.").split())
    parameters = {
        "type": "object",
        "properties": {ACTION: {"type": "string"}},
        "required": [ACTION],
    }

    def check(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if arguments.keys() != {ACTION}:
            raise ValueError(f'its one argument is "{ACTION}"')
        return arguments

    return described_action(ToolSchema(ACTION, description, parameters), check)


def _typed_actions(world: Any) -> list[Tool]:
    """A world whose actions are only known at run time lists them as `action_tools`."""
    if hasattr(world, "action_tools"):
        return world.action_tools
    methods = inspect.getmembers(type(world), lambda member: hasattr(member, "tool_options"))
    if not methods:
        raise UsageError("A world needs a method `step`, or methods that are marked with @tool.")
    return [as_tool(getattr(world, name)) for name, _ in methods]


def described_action(schema: ToolSchema, check: Callable = dict) -> Tool:
    """An action as the policy knows it. `Worlds` performs it, so its function is never called."""
    return Tool(schema, function=lambda task, arguments: None, check=check)


def _shown(action: ToolCall) -> str:
    if action.arguments.keys() == {ACTION}:
        return repr(action.arguments[ACTION])
    return f"{action.name}({dict(action.arguments)})"


def _seed_of(task: Task) -> int:
    column = task.columns.get("seed")
    if column in (None, ""):
        return zlib.crc32(task.question.encode(errors="replace"))
    return int(column)


@contextlib.contextmanager
def _closed_on_error(world: World) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            _close(world)
        raise


def _take(holder: list[World]) -> World | None:
    try:
        return holder.pop()  # Siblings may ask at once, and only one gets it.
    except IndexError:
        return None


def _close(world: World) -> None:
    close = getattr(world, "close", None)
    if close:
        resolve(close())
