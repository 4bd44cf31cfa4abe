"""The weights of a program's roles, from the names of models and from a run's checkpoint."""

import logging

from agentrl_jax.agents.program import Program
from agentrl_jax.base.errors import reading
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.model import Model
from agentrl_jax.rollout.arguments import frozen_weights
from agentrl_jax.rollout.policies import Policies
from agentrl_jax.training.models import load_model
from agentrl_jax.training.policy import open_policy, saved_policies

_log = logging.getLogger(__name__)


def frozen_roles(program: Program, model: Model) -> dict[str, Params]:
    """By role, on the model's devices."""
    weights = {}
    for role, source in program.frozen_models.items():
        with reading("roles"):
            loaded = source if isinstance(source, Model) else load_model(source)
        weights[role] = frozen_weights(role, loaded, model)
    return weights


def trained_policies(program: Program, model: Model, name: str, step: int | None) -> Policies:
    """`model` is the main policy of `name` at `step`. It stands in for any that is missing."""
    main = model.weights()
    saved = saved_policies(name, step)
    others = {}
    for policy in program.other_policies:
        if policy in saved:
            others[policy] = open_policy(name, step, policy=policy).read_shards(model.replicas)
        else:
            _log.warning("`model=%s` has no policy %r, so its main one plays it.", name, policy)
            others[policy] = main
    return Policies(main, others)
