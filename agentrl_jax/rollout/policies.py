"""The weights of a program whose roles train more than one policy."""

from collections.abc import Mapping
from typing import NamedTuple

from agentrl_jax.models.decoder import Params


class Policies(NamedTuple):
    """The main policy's weights, and those of the others by name. It is a pytree."""

    main: Params
    others: Mapping[str, Params]


Weights = Params | Policies


def as_policies(weights: Weights) -> Policies:
    return weights if isinstance(weights, Policies) else Policies(weights, {})
