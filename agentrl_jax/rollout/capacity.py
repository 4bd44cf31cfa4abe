"""How large a replica's KV pool is."""

import functools
import math
from typing import Any, NamedTuple

import jax

from agentrl_jax.agents.program import Program
from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import lora
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import param_shapes, sampling_weights
from agentrl_jax.models.layers.paged_attention import PAGE, empty_cache
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.parallel.sharding import FSDP, TENSOR
from agentrl_jax.rollout.growth import Growth

_SHARE_OF_CPU_MEMORY = 0.2
_SHARE_WITH_WEIGHTS = 0.75  # Of an accelerator's memory, for the pool and all weights together.
_TRAINED_COPIES = 3  # The weights and Adam's two moments. There may also be a reference.


class PoolSize(NamedTuple):
    """Pages in the pool, and the most that one path and one tree can need."""

    pages: int
    per_path: int
    per_tree: int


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


def pool_size(
    config: ModelConfig,
    dtype: str,
    replicas: Replicas,
    program: Program,
    growth: Growth,
    kv_tokens: int | None,
    trees: int,
    reserved: int = 0,
) -> PoolSize:
    """Without `kv_tokens`, what memory affords, from one of the largest trees up to `trees`.

    `reserved` bytes of each device are taken by other models.
    """
    # Every turn, and the prompt, may leave a page partly empty.
    attempts = 1 + growth.rounds if growth.retries else 1
    per_path = program.context // PAGE + attempts * program.depth + 1
    per_prompt = program.longest_prompt // PAGE + 1
    per_response = program.longest_response // PAGE + program.depth
    per_tree = per_prompt + growth.paths * per_response
    if kv_tokens is None:
        spare = _spare_bytes(config, dtype, replicas) - reserved
        affordable = int(spare / page_bytes(config, dtype, replicas))
        pages = max(per_tree, min(trees * per_tree, affordable))
    elif kv_tokens < per_tree * PAGE:
        raise UsageError(
            f"`kv_tokens={kv_tokens}` cannot hold the largest tree that the limits allow. "
            f"Raise it to {per_tree * PAGE}, or lower `max_response_tokens`."
        )
    else:
        pages = kv_tokens // PAGE
    return PoolSize(pages=pages, per_path=per_path, per_tree=per_tree)


def page_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> int:
    """What one page takes on each device."""
    page = jax.eval_shape(lambda: empty_cache(config, 1, dtype, replicas.chip))
    return _bytes(page) // replicas.shape[TENSOR]


def weight_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> WeightBytes:
    tensor = replicas.shape[TENSOR]
    whole = _bytes(param_shapes(config)) // (tensor * replicas.shape[FSDP])
    trained = _bytes(lora.adapter_shapes(config)) if config.lora_rank else whole
    convert = functools.partial(sampling_weights, dtype=dtype)
    sampled = _bytes(jax.eval_shape(convert, lora.policy_shapes(config))) // tensor
    return WeightBytes(trained=trained, whole=whole, sampled=sampled)


def _spare_bytes(config: ModelConfig, dtype: str, replicas: Replicas) -> float:
    memory = replicas.chip.memory
    if replicas.chip.platform == "cpu":
        return _SHARE_OF_CPU_MEMORY * memory
    copy = weight_bytes(config, dtype, replicas)
    return _SHARE_WITH_WEIGHTS * memory - _TRAINED_COPIES * copy.trained - copy.whole - copy.sampled


def _bytes(shapes: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
