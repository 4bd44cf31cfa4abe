"""The names and the layout that Hugging Face's files, and PEFT's, give to our parameters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.models.config import ModelConfig, is_stack
from agentrl_jax.models.decoder import Params
from agentrl_jax.models.description import DeltaNet

# Within a layer. Any other parameter NAME is NAME.weight.
_NAMES = {
    **{f"{x}_proj": f"self_attn.{x}_proj.weight" for x in "qkvo"},
    **{f"{x}_bias": f"self_attn.{x}_proj.bias" for x in "qkv"},
    **{f"{x}_norm": f"self_attn.{x}_norm.weight" for x in "qk"},
    **{f"{x}_wide_norm": f"self_attn.{x}_norm.weight" for x in "qk"},
    **{x: f"linear_attn.{x}.weight" for x in ("in_proj_qkv", "in_proj_z", "out_proj", "conv1d")},
    "in_proj_beta": "linear_attn.in_proj_b.weight",
    "in_proj_decay": "linear_attn.in_proj_a.weight",
    "log_rate": "linear_attn.A_log",
    "step_bias": "linear_attn.dt_bias",
    "delta_norm": "linear_attn.norm.weight",
    **{x: f"mlp.{x}.weight" for x in ("gate_proj", "up_proj", "down_proj", "shared_expert_gate")},
    "router": "mlp.gate.weight",
    "experts_gate_up": "mlp.experts.gate_up_proj",
    "experts_down": "mlp.experts.down_proj",
    "router_scale": "router.scale",
    "expert_scale": "router.per_expert_scale",
    "layer_scalar": "layer_scalar",
}
_MATRICES_OF_AN_EXPERT = {
    "experts_gate_up": ("gate_proj", "up_proj"),
    "experts_down": ("down_proj",),
}
_BY_KEY_HEAD = ("in_proj_qkv", "in_proj_qkv_b", "conv1d")
ADAPTER_HALVES = {"_a": "lora_A.weight", "_b": "lora_B.weight"}


class Place(NamedTuple):
    """Where a file's tensor is in the parameters.

    Attributes:
      name: in the file.
      keys: of its array.
      leading: its index on that array's first axes, such as its layer and its expert.
      rows: the part of the next axis that it fills.
      order: if our rows lie otherwise, the file's row for each of ours.
    """

    name: str
    keys: tuple[str, ...]
    leading: tuple[int, ...] = ()
    rows: slice = slice(None)
    order: np.ndarray | None = None

    @property
    def where(self) -> tuple:
        return (*self.leading, self.rows)

    def array_in(self, params: Params) -> Any:
        array = params[self.keys[0]]
        return array[self.keys[1]] if len(self.keys) > 1 else array

    def as_in_file(self, ours: np.ndarray) -> np.ndarray:
        return ours if self.order is None else ours[np.argsort(self.order)]

    def as_ours(self, tensor: np.ndarray) -> np.ndarray:
        return tensor if self.order is None else tensor[self.order]


def places(
    params: Params, config: ModelConfig, split_experts: bool | None = None
) -> Iterator[Place]:
    """Of each tensor of a model's or an adapter's `params`, in the order in which files hold them.

    Each expert's matrices are tensors of their own if `split_experts`, or else the family, says so.
    """
    if split_experts is None:
        split_experts = config.family.splits_experts
    prefix = "model.language_model" if config.whole else "model"
    outside = [key for key in params if not is_stack(key) and key != "lm_head"]
    for key in sorted(set(outside) - {"norm"}):
        yield Place(f"{prefix}.{key}.weight", (key,))
    for number, (stack, row) in enumerate(config.rows):
        for key, array in params[stack].items():
            place = Place(f"{prefix}.layers.{number}.", (stack, key), (row,))
            if split_experts and key in _MATRICES_OF_AN_EXPERT:
                yield from _by_expert(place, array.shape)
            else:
                name = place.name + name_in_layer(config, key)
                yield place._replace(name=name, order=_order(config.layers[number].mixer, key))
    if "norm" in params:
        yield Place(f"{prefix}.norm.weight", ("norm",))
    if "lm_head" in params:
        yield Place("lm_head.weight", ("lm_head",))


def name_in_layer(config: ModelConfig, key: str) -> str:
    if half := ADAPTER_HALVES.get(key[-2:]):
        return name_in_layer(config, key[:-2]).removesuffix("weight") + half
    return config.family.tensor_names.get(key) or _NAMES.get(key, f"{key}.weight")


def named(params: Params, config: ModelConfig) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor as a file holds it, with its name."""
    for place in places(params, config):
        yield place.name, place.as_in_file(place.array_in(params)[place.where])


def _by_expert(of_layer: Place, shape: tuple[int, ...]) -> Iterator[Place]:
    matrices = _MATRICES_OF_AN_EXPERT[of_layer.keys[-1]]
    _, experts, rows, _ = shape
    size = rows // len(matrices)
    for expert in range(experts):
        for number, matrix in enumerate(matrices):
            yield of_layer._replace(
                name=f"{of_layer.name}mlp.experts.{expert}.{matrix}.weight",
                leading=(*of_layer.leading, expert),
                rows=slice(number * size, (number + 1) * size)
                if len(matrices) > 1
                else slice(None),
            )


def _order(mixer: Any, key: str) -> np.ndarray | None:
    """A file has all queries, then all keys, and then all values."""
    if not isinstance(mixer, DeltaNet) or key not in _BY_KEY_HEAD:
        return None
    key_width = mixer.key_heads * mixer.key_size
    parts = np.split(np.arange(mixer.key_heads * mixer.channels), [key_width, 2 * key_width])
    return np.hstack([part.reshape(mixer.key_heads, -1) for part in parts]).ravel()
