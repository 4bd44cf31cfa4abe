"""Low-rank adapters (Hu et al., 2021) on the projections: W·x + (α/r)·B·A·x.

Routers and the experts that they choose from get none.
"""

from typing import Any

import jax
import numpy as np

from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, param_shapes
from agentrl_jax.models.layers.matmul import contract
from agentrl_jax.parallel.sharding import PROJECTIONS


def adapter_shapes(config: ModelConfig) -> Params:
    """For each projection, A as `NAME_a` [layers, r, in] and B as `NAME_b` [layers, out, r]."""
    base = param_shapes(config)
    shapes: Params = {stack: {} for stack in config.stacks}
    for stack, of_stack in shapes.items():
        for name in filter(base[stack].__contains__, PROJECTIONS):
            weight = base[stack][name]
            layers, outputs, inputs = weight.shape
            of_stack[f"{name}_a"] = weight.update(shape=(layers, config.lora_rank, inputs))
            of_stack[f"{name}_b"] = weight.update(shape=(layers, outputs, config.lora_rank))
    return shapes


def init_adapter(config: ModelConfig, seed: int) -> Params:
    """As in PEFT, A is uniform within ±1/√in and B is 0. So the policy starts as its base."""
    rng = np.random.default_rng(seed)

    def draw(path: tuple, x: Any) -> np.ndarray:
        # B is drawn too, between 0 and 0, since skipping it would change the next A.
        bound = x.shape[-1] ** -0.5 if path[-1].key.endswith("_a") else 0.0
        return rng.uniform(-bound, bound, x.shape).astype(np.float32)

    return jax.tree.map_with_path(draw, adapter_shapes(config))


def first_adapter(config: ModelConfig, starting: Params, seed: int) -> Params:
    """The adapter that the `starting` weights have, or else a new one."""
    shapes = adapter_shapes(config)
    if not shapes["layers"].keys() <= starting["layers"].keys():
        return init_adapter(config, seed)
    return part_of(starting, shapes)


def attach(base: Params, adapter: Params) -> Params:
    """The weights that the decoder runs on. Nothing is copied. It replaces any earlier adapter."""
    return base | adapter | {key: base[key] | adapter[key] for key in adapter if key in base}


def merge(base: Params, adapter: Params, *, scale: float) -> Params:
    """Weights without an adapter that compute the same: W + scale·B·A."""
    merged = dict(base)
    for stack, halves in adapter.items():
        layers = merged[stack] = dict(base[stack])
        for name in filter(layers.__contains__, PROJECTIONS):
            down, up = halves[f"{name}_a"], halves[f"{name}_b"]
            layers[name] += scale * contract("lor,lri->loi", up, down, "float32")
    return merged


def part_of(weights: Params, shapes: Params) -> Params:
    """Those of the weights that `shapes` has, such as the base's or the adapter's."""
    return {
        key: part_of(weights[key], inner) if isinstance(inner, dict) else weights[key]
        for key, inner in shapes.items()
    }


def policy_shapes(config: ModelConfig) -> Params:
    """The base's weights and any adapter's."""
    base = param_shapes(config)
    return attach(base, adapter_shapes(config)) if config.lora_rank else base


def starting_shapes(config: ModelConfig) -> Params:
    """Of the weights that training starts from, which include an adapter that it continues."""
    return policy_shapes(config) if config.lora_base else param_shapes(config)
