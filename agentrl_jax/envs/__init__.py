"""Tasks, environments and rewards. No JAX."""

from agentrl_jax.base.errors import ToolError
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.gym import GymWorld
from agentrl_jax.envs.environment import Environment, Move
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.judge import Judge
from agentrl_jax.envs.roles import Role
from agentrl_jax.envs.worlds import Step, World
from agentrl_jax.tools.tool import EpisodeState, tool

__all__ = [
    "Environment",
    "Episode",
    "EpisodeState",
    "GymWorld",
    "Judge",
    "Move",
    "Role",
    "Step",
    "Task",
    "ToolError",
    "World",
    "tool",
]
