"""What a credit function is told of a turn that has ended."""

import math
import zlib
from typing import Any, NamedTuple

from agentrl_jax.agents.path_state import PathState
from agentrl_jax.base.errors import blamed
from agentrl_jax.envs.environment import Environment


class Notes(NamedTuple):
    """Fields of `Turns`, the environment's annotations, and the key of the state that follows."""

    data: dict[str, Any]
    annotations: dict[str, float]
    next_state: int


def notes_on(env: Environment, before: PathState, after: PathState) -> Notes:
    """A world's reward is the turn's "score", unless the environment gives another."""
    episode, first = after.episode, len(before.episode.messages)
    paid = sum(episode.turn_rewards[len(before.episode.turn_rewards) :])
    called, is_new = episode.calls > before.episode.calls, after.requests is not before.requests
    earlier = len(before.world.history) if before.world else 0
    steps = [step for _, step in after.world.history[earlier:]] if after.world else []
    invalid = (is_new and any(call.error for call in after.requests)) or any(
        s.invalid for s in steps
    )
    data = {"turn_reward": paid, "called": called, "invalid": invalid}
    seen = [m["content"] for m in episode.messages[first:] if m["role"] == "tool"]
    given: dict[str, Any] = {"state": seen}
    if after.world:
        given["score"] = paid if steps else env.idle_reward
    with blamed("The environment's `annotate`"):
        given |= env.annotate(after.task, episode) if env.annotate else {}
        state, numbers = given.pop("state"), {name: float(x) for name, x in given.items()}
        if not all(map(math.isfinite, numbers.values())):
            raise ValueError(f"{numbers} are not all finite")
    return Notes(data, numbers, state_key(state))


def state_key(state: Any) -> int:
    return zlib.crc32(ascii(state).encode()) >> 1
