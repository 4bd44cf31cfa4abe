"""Counting how the experts are used."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.parts.mlp import NO_ROUTE, Routing


class Usage(NamedTuple):
    """Counts that add up over passes. A visit is one token in one layer with experts.

    Attributes:
      loads: [layers, experts] the tokens that each expert got.
      visits: all of them.
      replayed: those that took a recorded route.
      changed: those in which the router would have chosen other experts than it recorded.
    """

    loads: Any
    visits: Any
    replayed: Any
    changed: Any

    @classmethod
    def zero(cls, config: ModelConfig) -> "Usage | None":
        """None for a model without experts."""
        if not config.experts:
            return None
        loads = jnp.zeros((config.num_hidden_layers, config.experts.count), int)
        return cls(loads, *jnp.zeros(3, int))

    def add(self, layer: jax.Array, routing: Routing, routes: Any, is_real: jax.Array) -> "Usage":
        """With one layer's visits by L tokens, which had the recorded `routes` or None."""
        is_replayed = False if routes is None else routes[:, 0] != NO_ROUTE
        is_changed = (routing.taken.sort(axis=1) != routing.preferred.sort(axis=1)).any(axis=1)
        return Usage(
            loads=self.loads.at[layer, routing.taken].add(is_real[:, None].astype(int)),
            visits=self.visits + is_real.sum(),
            replayed=self.replayed + (is_real & is_replayed).sum(),
            changed=self.changed + (is_real & is_changed).sum(),
        )

    def metrics(self) -> dict[str, float]:
        """Of counts on the host."""
        loads = self.loads[self.loads.any(axis=1)]
        return {
            "expert_load": float((loads.max(axis=1) / loads.mean(axis=1)).mean()),
            "idle_experts": float((loads == 0).mean()),
            "replayed_routes": float(self.replayed / self.visits),
            "changed_routes": float(self.changed / max(self.replayed, 1)),
        }
