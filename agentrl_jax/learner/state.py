"""What training changes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax

from agentrl_jax.envs.roles import POLICY
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import Params
from agentrl_jax.rollout.policies import Policies, Weights

VALUE_HEAD = "value_head"  # [D + 1] weights, and a bias, on the policy's last hidden state.


class TrainState(NamedTuple):
    """The weights that training changes, and the optimiser's state. It is a pytree.

    `state.policy` is what a sampler takes.

    Attributes:
      params: the trained weights, in float32. With LoRA, only the adapter. They may include a
        "value_head". The weights under "layers" have a leading axis over the layers. Layers of
        other shapes are under "layers_2" and so on.
      optimizer: the optax state.
      reference: the starting weights, if the objective or an adapter needs them.
      others: if roles train more policies, the state of each by its name. They share `reference`.
    """

    params: Params
    optimizer: optax.OptState
    reference: Params | None = None
    others: Mapping[str, "TrainState"] = {}

    def of(self, policy: str) -> "TrainState":
        """The state of one policy alone."""
        own = self if policy == POLICY else self.others[policy]
        return TrainState(own.params, own.optimizer, self.reference)

    @property
    def base(self) -> Params | None:
        """What the trained weights adapt, if they are an adapter."""
        return None if "embed_tokens" in self.params else self.reference

    @property
    def with_critic(self) -> Params:
        """The policy's weights, and the value head if there is one."""
        return lora.attach(self.base, self.params) if self.base else self.params

    @property
    def policy(self) -> Params:
        """The weights to sample and score with, including any adapter. Nothing is copied."""
        return {name: x for name, x in self.with_critic.items() if name != VALUE_HEAD}

    @property
    def policies(self) -> Weights:
        """`policy`, together with the weights of any `others`."""
        others = {name: self.of(name).policy for name in self.others}
        return Policies(self.policy, others) if others else self.policy

    def __repr__(self) -> str:
        def count(arrays: Any) -> str:
            return f"{sum(getattr(x, 'size', 1) for x in jax.tree.leaves(arrays)):,}"

        others = f"optimizer={count(self.optimizer)}, reference={count(self.reference)}"
        return f"TrainState(params={count(self.params)} numbers, {others})"
