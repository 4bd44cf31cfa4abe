"""How large a replica's KV pool is, and how many paths it decodes at once."""

import functools
import math
from typing import Any, NamedTuple

import jax

from agentrl_jax.agents.program import Program
from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import lora
from agentrl_jax.models.cache import empty_cache
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import param_shapes, sampling_weights
from agentrl_jax.models.layers.page_reading import PAGES_PER_BLOCK
from agentrl_jax.parallel import sharding
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.parallel.sharding import TENSOR
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.options import USUAL_SLOTS, EngineOptions

_SHARE_OF_CPU_MEMORY = 0.2
_SHARE_WITH_WEIGHTS = 0.75  # Of an accelerator's memory, for the pool and all weights together.
_TRAINED_COPIES = 3  # The weights and Adam's two moments. There may also be a reference.
_SHARE_FOR_STATES = 0.5  # Of the room for the pool.
_MOST_SLOTS = 1024
_USUAL_SHARE_OF_CONTEXT = 1 / 4  # That a path in a slot has filled.


class PoolSize(NamedTuple):
    """A replica's room.

    Attributes:
      page: in tokens.
      pages: in the pool.
      per_path, per_tree: the most pages that one path and one tree can need.
      slots: the most in a decode call.
      states: of recurrent layers, in the pool. A model without such layers has 0.
      states_per_tree: the most that one tree's open turns can need.
    """

    page: int
    pages: int
    per_path: int
    per_tree: int
    slots: int
    states: int = 0
    states_per_tree: int = 0

    @property
    def sure_trees(self) -> int:
        """How many of the largest trees fit."""
        trees = self.pages // self.per_tree
        return min(trees, self.states // self.states_per_tree) if self.states else trees

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)


class WeightBytes(NamedTuple):
    """What one copy of the weights takes on each device.

    Attributes:
      trained: the adapter or, without one, the same as `whole`.
      whole: the base model in float32.
      sampled: the copy that the sampler reads.
    """

    trained: int
    whole: int
    sampled: int

    @property
    def of_a_policy(self) -> int:
        """What each trained policy takes, beside any reference."""
        return _TRAINED_COPIES * self.trained + self.sampled


def pool_size(
    config: ModelConfig,
    dtype: str,
    replicas: Replicas,
    program: Program,
    growth: Growth,
    options: EngineOptions,
    trees: int,
    reserved: int = 0,
) -> PoolSize:
    """What `options` leave unset follows from the memory, and from the `trees` of all replicas.

    The pool holds at least one of the largest trees. `reserved` bytes of each device are taken by
    other models.
    """
    page = replicas.chip.page
    block = PAGES_PER_BLOCK * page
    per_path = math.ceil(program.context / block) * PAGES_PER_BLOCK
    # Every turn may begin with a copy of a page, and end within another.
    per_response = program.longest_response // page + 2 * program.depth
    per_tree = math.ceil(program.longest_prompt / page) + growth.paths * per_response
    tree_tokens = program.longest_prompt + growth.paths * program.longest_response
    trees = math.ceil(trees / replicas.count)
    spare = _spare_bytes(config, dtype, replicas) - reserved
    states = states_per_tree = 0
    if config.is_recurrent:
        states_per_tree = 2 * growth.paths + 1  # While a path decodes, its last state may be kept.
        state_bytes = cache_bytes(config, dtype, replicas, states=1)
        room = int(_SHARE_FOR_STATES * spare / (states_per_tree * state_bytes))
        states = states_per_tree * max(min(room, trees, _MOST_SLOTS), 1)
        spare -= states * state_bytes
    if options.kv_tokens is None:
        pages = int(spare / max(cache_bytes(config, dtype, replicas, pages=1), 1))
    elif options.kv_tokens < tree_tokens:
        raise UsageError(
            f"`kv_tokens={options.kv_tokens}` cannot hold the largest tree that the limits allow. "
            f"Raise it to {tree_tokens}, or lower `max_response_tokens`."
        )
    else:
        pages = options.kv_tokens // page
    pages = max(pages, per_tree)
    paths = pages * page / (_USUAL_SHARE_OF_CONTEXT * program.context)
    slots = options.decode_slots or _slots(replicas, min(paths, states / 2) if states else paths)
    if options.kv_tokens is None:
        useful_trees = min(trees, 2 * slots)
        pages = min(pages, useful_trees * per_tree)
    return PoolSize(page, pages, per_path, per_tree, slots, states, states_per_tree)


def cache_bytes(
    config: ModelConfig, dtype: str, replicas: Replicas, *, pages: int = 0, states: int = 0
) -> int:
    """What so many pages and states take on each device."""
    allocate = functools.partial(empty_cache, config, pages, dtype, replicas.chip, states)
    traced = jax.make_jaxpr(allocate, axis_env=[(TENSOR, replicas.shape[TENSOR])])()
    return _bytes(traced.out_avals)


def weight_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> WeightBytes:
    whole = _shard_bytes(param_shapes(config), replicas)
    trained = _bytes(lora.adapter_shapes(config)) if config.lora_rank else whole
    convert = functools.partial(sampling_weights, config=config, dtype=dtype)
    sampled = _bytes(jax.eval_shape(convert, lora.policy_shapes(config))) // replicas.shape[TENSOR]
    return WeightBytes(trained=trained, whole=whole, sampled=sampled)


def _shard_bytes(shapes: Any, replicas: Replicas) -> int:
    def of_one_device(x: Any, spec: Any) -> int:
        axes = jax.tree.leaves(tuple(spec))
        return _bytes(x) // math.prod(replicas.shape[axis] for axis in axes)

    return sum(jax.tree.leaves(jax.tree.map(of_one_device, shapes, sharding.specs(shapes))))


def _slots(replicas: Replicas, paths: float) -> int:
    """An accelerator's step is bound by reading the weights, so it takes all `paths` that fit."""
    if replicas.chip.platform == "cpu":
        return USUAL_SLOTS
    return min(max(2 ** math.ceil(math.log2(paths)), USUAL_SLOTS), _MOST_SLOTS)


def _spare_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> float:
    memory = replicas.chip.memory
    if replicas.chip.platform == "cpu":
        return _SHARE_OF_CPU_MEMORY * memory
    copy = weight_bytes(config, dtype, replicas)
    return _SHARE_WITH_WEIGHTS * memory - copy.of_a_policy - copy.whole


def _bytes(shapes: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
