"""The weights of a program's frozen roles, from the names of their models."""

from agentrl_jax.agents.program import Program
from agentrl_jax.base.errors import reading
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.rollout.arguments import frozen_weights
from agentrl_jax.training.models import load_model


def frozen_roles(program: Program, model: Model) -> dict[str, Params]:
    """By role, on the model's devices."""
    weights = {}
    for role, source in program.frozen_models.items():
        with reading("roles"):
            loaded = source if isinstance(source, Model) else load_model(source)
        weights[role] = frozen_weights(role, loaded, model)
    return weights
