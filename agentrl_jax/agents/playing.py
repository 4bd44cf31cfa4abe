"""Which program plays an environment."""

import dataclasses

from agentrl_jax.agents.hosted.program import Hosted
from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.mixed import Mixed
from agentrl_jax.agents.rules import Rules
from agentrl_jax.envs.environment import Environment, is_hosted
from agentrl_jax.envs.mix import Mix
from agentrl_jax.text.chat import Chat

EnvProgram = Rules | Hosted | Mixed  # Each has its `env` and its `limits`.


def program_for(env: Environment, chat: Chat, limits: Limits, model_context: int) -> EnvProgram:
    if isinstance(env, Mix):
        parts = {}
        for name, part in env.parts.items():
            own_limits = dataclasses.replace(limits, **part.limits)
            parts[name] = program_for(part.env, chat, own_limits, model_context)
        return Mixed(env, parts, limits)
    kind = Hosted if is_hosted(env) else Rules
    return kind(env, chat, limits, model_context)
