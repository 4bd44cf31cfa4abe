"""TextArena's games for one player (Guertler et al., 2025), as worlds."""

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

from agentrl_jax.base.errors import UsageError, import_extra
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.splits import seed_for
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.worlds import Step

_GLOBAL_RANDOM = threading.Lock()  # The games seed and draw from the module `random`.


class Game:
    """A `World` around a game without wrappers, which would repeat the whole history each turn."""

    action_guide = "Makes one move, written as the game asks for it."

    def __init__(self, env: Any):
        self._env = env
        self._random_state = random.Random(0).getstate()

    def reset(self, task: Task, seed: int) -> str:
        with self._own_random_numbers():
            random.seed(seed)
            self._env.reset(num_players=1, seed=seed)
            return self._news()

    def step(self, action: str) -> Step:
        move = action if "[" in action and "]" in action else f"[{action}]"
        with self._own_random_numbers():
            errors = self._env.state.error_count
            done, _ = self._env.step(move)
            news = self._news()
            if not done:
                return Step(news, invalid=self._env.state.error_count > errors)
            rewards, details = self._env.close()
        # The games pay for the progress so far even then, which would reward giving up.
        is_forfeit = bool(details[0].get("invalid_move"))
        reward = min(rewards[0], 0) if is_forfeit else rewards[0]
        text = f"{news}\n{details[0].get('reason') or ''}".strip()
        return Step(text, float(reward), done=True, solved=bool(reward >= 1), invalid=is_forfeit)

    def _news(self) -> str:
        """The game's messages since the last move."""
        player, messages = self._env.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != player)

    @contextlib.contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        with _GLOBAL_RANDOM:
            outside = random.getstate()
            random.setstate(self._random_state)
            try:
                yield
            finally:
                self._random_state = random.getstate()
                random.setstate(outside)


def textarena(id: str, **arguments: Any) -> Environment:
    """`textarena.make(id, **arguments)`, with a task for each seed."""
    library = import_extra("textarena", "textarena", "`env=textarena`")

    def make() -> Game:
        env = library.make(id, **arguments)
        while isinstance(env, library.Wrapper):
            env = env.env
        return Game(env)

    def generate(name: str) -> Task:
        return Task("", source=id, columns={"seed": seed_for(name)})

    try:
        make().reset(Task(""), seed=0)
    except AssertionError as error:
        raise UsageError(f"TextArena's {id} cannot be played by one player: {error}") from None
    return Environment(world=make, idle_reward=0.0, generate=generate)
