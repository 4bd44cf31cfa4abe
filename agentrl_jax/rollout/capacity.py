"""How large a replica's KV pool is, and how many paths it decodes at once."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax

from agentrl_jax.agents.program import Program
from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import param_shapes, sampling_weights
from agentrl_jax.models.layers.page_reading import PAGES_PER_BLOCK
from agentrl_jax.models.layers.paged_attention import empty_cache
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.parallel.sharding import FSDP, TENSOR
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.options import USUAL_SLOTS, EngineOptions

_SHARE_OF_CPU_MEMORY = 0.2
_SHARE_WITH_WEIGHTS = 0.75  # Of an accelerator's memory, for the pool and all weights together.
_TRAINED_COPIES = 3  # The weights and Adam's two moments. There may also be a reference.
_MOST_SLOTS = 1024
_USUAL_SHARE_OF_CONTEXT = 1 / 4  # That a path in a slot has filled.


class PoolSize(NamedTuple):
    """A replica's room.

    Attributes:
      page: in tokens.
      pages: in the pool.
      per_path, per_tree: the most pages that one path and one tree can need.
      slots: the most in a decode call.
    """

    page: int
    pages: int
    per_path: int
    per_tree: int
    slots: int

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
    if options.kv_tokens is None:
        spare = _spare_bytes(config, dtype, replicas) - reserved
        pages = int(spare / page_bytes(config, dtype, replicas))
    elif options.kv_tokens < tree_tokens:
        raise UsageError(
            f"`kv_tokens={options.kv_tokens}` cannot hold the largest tree that the limits allow. "
            f"Raise it to {tree_tokens}, or lower `max_response_tokens`."
        )
    else:
        pages = options.kv_tokens // page
    pages = max(pages, per_tree)
    slots = options.decode_slots or _slots(replicas, pages * page, program.context)
    if options.kv_tokens is None:
        useful_trees = min(math.ceil(trees / replicas.count), 2 * slots)
        pages = min(pages, useful_trees * per_tree)
    return PoolSize(page=page, pages=pages, per_path=per_path, per_tree=per_tree, slots=slots)


def page_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> int:
    """What one page takes on each device."""
    heads = config.num_key_value_heads // replicas.shape[TENSOR]
    on_one_device = dataclasses.replace(config, num_key_value_heads=heads)
    return _bytes(jax.eval_shape(lambda: empty_cache(on_one_device, 1, dtype, replicas.chip)))


def weight_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> WeightBytes:
    tensor = replicas.shape[TENSOR]
    whole = _bytes(param_shapes(config)) // (tensor * replicas.shape[FSDP])
    trained = _bytes(lora.adapter_shapes(config)) if config.lora_rank else whole
    convert = functools.partial(sampling_weights, dtype=dtype)
    sampled = _bytes(jax.eval_shape(convert, lora.policy_shapes(config))) // tensor
    return WeightBytes(trained=trained, whole=whole, sampled=sampled)


def _slots(replicas: Replicas, pool_tokens: int, context: int) -> int:
    """An accelerator's step is bound by reading the weights, so it takes all paths that fit."""
    if replicas.chip.platform == "cpu":
        return USUAL_SLOTS
    paths = pool_tokens / (_USUAL_SHARE_OF_CONTEXT * context)
    return min(max(2 ** math.ceil(math.log2(paths)), USUAL_SLOTS), _MOST_SLOTS)


def _spare_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> float:
    memory = replicas.chip.memory
    if replicas.chip.platform == "cpu":
        return _SHARE_OF_CPU_MEMORY * memory
    copy = weight_bytes(config, dtype, replicas)
    return _SHARE_WITH_WEIGHTS * memory - copy.of_a_policy - copy.whole


def _bytes(shapes: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
