"""Reading checkpoints of format 1, which knew only Adam, and kept all stages' state together."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models.decoder import Params


def adam_like(params: Params) -> optax.ScaleByAdamState:
    """The shapes and shardings of the optimiser's state in format 1, from those of the weights."""
    mesh = jax.tree.leaves(params)[0].sharding.mesh
    count: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=NamedSharding(mesh, PartitionSpec()))
    return optax.ScaleByAdamState(count=count, mu=params, nu=params)


def optimizer_state(adam: optax.ScaleByAdamState, like: optax.OptState) -> optax.OptState:
    """`like`, with each count and moment of its Adam states taken from `adam`."""
    saved = dict(jax.tree.leaves_with_path(adam))

    def from_adam(path: tuple, _: Any) -> jax.Array:
        for start in range(len(path)):
            if path[start:] in saved:
                value = saved[path[start:]]
                return jnp.copy(value) if value.ndim == 0 else value  # A count may occur twice.
        raise UsageError("This run was trained with AdamW, and resumes with no other `optimizer`.")

    return jax.tree.map_with_path(from_adam, like)


def stage_states(memory: Mapping[str, Any] | None) -> dict[str, Any]:
    memory, states = memory or {}, dict[str, Any]()
    if "successes" in memory:
        states["replay"] = {"files": [], "inherited": memory["successes"]}
    if "entropies" in memory:
        states["corridor"] = memory["entropies"]
    if "best_em" in memory:
        states["abstention"] = {"best_em": memory["best_em"], "setbacks": memory["setbacks"]}
    return states
