"""Gymnasium's environments as worlds: any of them by its id, and FrozenLake as an example."""

import functools
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError, import_extra
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.splits import belongs
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.worlds import Step

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_COLOURED = re.compile(r"(?:\x1b\[[1-9][\d;]*m)+([^\x1b]+)")
_LAKE = (
    "Cross the frozen lake to the goal, and fall into no hole.\nP you, G goal, H hole, F and S ice"
)


class GymWorld:
    """A `World` around a Gymnasium environment whose actions are discrete or text.

    An episode is solved if `info["is_success"]` says so or, without that, if it terminates with a
    positive reward.

    Args:
      env: a new environment.
      actions: a name for each discrete action. Unset: their numbers.
      describe: `describe(env, observation)` is the text to show. Unset: the environment's "ansi"
        picture, or else the observation as it prints.
      idle_reward: for a name that is no action. It changes nothing.
    """

    def __init__(
        self,
        env: Any,
        *,
        actions: Sequence[str] | None = None,
        describe: Callable[[Any, Any], str] | None = None,
        idle_reward: float = -1.0,
    ):
        import gymnasium

        self._env = env
        self._describe = describe or _picture
        self._idle_reward = idle_reward
        self._actions: dict[str, int] | None = None
        space = env.action_space
        if isinstance(space, gymnasium.spaces.Discrete):
            numbers = range(space.start, space.start + space.n)
            names = actions or [str(number) for number in numbers]
            if len(names) != len(numbers):
                raise UsageError(f"{len(names)} names were given for {len(numbers)} actions.")
            self._actions = dict(zip(map(str.lower, names), numbers, strict=True))
            self.action_guide = f"Takes one action: {', '.join(names)}."
        elif isinstance(space, gymnasium.spaces.Text):
            self.action_guide = "Takes one action."
        else:
            raise UsageError(f"A policy can take Discrete or Text actions, not {space}.")

    def reset(self, task: Task, seed: int) -> str:
        observation, _ = self._env.reset(seed=seed)
        return self._describe(self._env, observation)

    def step(self, action: str) -> Step:
        choice = self._actions.get(action.strip().lower()) if self._actions else action
        if choice is None:
            return Step(f"That is no action. {self.action_guide}", self._idle_reward, invalid=True)
        observation, reward, terminated, truncated, info = self._env.step(choice)
        solved = bool(info.get("is_success", terminated and reward > 0))
        text = self._describe(self._env, observation)
        return Step(text, float(reward), done=bool(terminated or truncated), solved=solved)

    def close(self) -> None:
        self._env.close()


def gym(
    id: str, actions: Sequence[str] | None = None, idle_reward: float = -1.0, **settings: Any
) -> Environment:
    """`gymnasium.make(id, **settings)`, with a task for each seed."""
    gymnasium = import_extra("gymnasium", "gym", "`env=gym`")
    probe = gymnasium.make(id, **settings)
    probe.close()
    if "ansi" in probe.metadata.get("render_modes", ()):
        settings = {"render_mode": "ansi"} | settings

    def make() -> GymWorld:
        return GymWorld(gymnasium.make(id, **settings), actions=actions, idle_reward=idle_reward)

    return Environment(
        world=make,
        idle_reward=idle_reward,
        fork="replay",
        generate=functools.partial(_seeded, id),
    )


def frozenlake(size: int = 4, slippery: bool = False) -> Environment:
    """FrozenLake, on a new map for each task."""
    gymnasium = import_extra("gymnasium", "gym", "`env=frozenlake`")
    from gymnasium.envs.toy_text.frozen_lake import generate_random_map

    if not isinstance(size, int) or not 3 <= size <= 32:
        raise UsageError("FrozenLake takes a size of 3 to 32.")

    class NewMaps(gymnasium.Wrapper):  # type: ignore[name-defined]
        def reset(self, *, seed: int, options: None = None) -> Any:
            rows = generate_random_map(size, seed=seed)
            self.env = gymnasium.make("FrozenLake-v1", desc=rows, is_slippery=slippery)
            return self.env.reset(seed=seed)

    def make() -> GymWorld:
        lake = NewMaps(gymnasium.make("FrozenLake-v1"))
        return GymWorld(lake, actions=["left", "down", "right", "up"], describe=_lake)

    def generate(name: str) -> Task:
        attempt = 0
        while True:
            task = _seeded("frozenlake", f"{name}/{attempt}")
            rows = generate_random_map(size, seed=task.columns["seed"])
            if belongs(name, str(rows)):
                return task
            attempt += 1

    return Environment(instruction=_LAKE, world=make, fork="replay", generate=generate)


def _seeded(source: str, name: str) -> Task:
    return Task("", source=source, columns={"seed": zlib.crc32(name.encode())})


def _picture(env: Any, observation: Any) -> str:
    if env.render_mode != "ansi":
        return str(observation)
    # A picture may mark things by colour alone, so brackets take its place.
    return _COLOURS.sub("", _COLOURED.sub(r"[\1]", env.render())).strip()


def _lake(env: Any, position: int) -> str:
    cells = [cell.decode() for cell in env.unwrapped.desc.flat]
    width = env.unwrapped.ncol
    cells[position] = "P"
    return "\n".join(" ".join(cells[at : at + width]) for at in range(0, len(cells), width))
