"""A recipe's memory per chip, from the TPU's or the GPU's compiler or from arithmetic."""

import logging
import math
import re
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from agentrl_jax.learner.activations import choose_lengths, layer_bytes, token_bytes
from agentrl_jax.models import lora
from agentrl_jax.models.decoder import param_shapes
from agentrl_jax.parallel.mesh import make_mesh, mesh_shape
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.parallel.sharding import AXES, DATA, EXPERT, TENSOR
from agentrl_jax.planning.audit import audit_decode
from agentrl_jax.planning.recipe import Recipe
from agentrl_jax.planning.rehearsal import Understudy, rehearse
from agentrl_jax.planning.topologies import GIB, Topology, compile_only_devices
from agentrl_jax.rollout import capacity
from agentrl_jax.rollout.options import PREFILL_SIZES
from agentrl_jax.rollout.programs import PREFILL_CHUNK
from agentrl_jax.tree.cutting import sequence_lengths

_log = logging.getLogger(__name__)
USABLE_SHARE = 0.9
_STATE = ("weights", "optimizer", "reference")
# What is on a chip together.
PHASES = {
    "rollout": (*_STATE, "sampling_weights", "kv_pool", "rollout_work"),
    "update": (*_STATE, "gradient", "update_work"),
}
_ROLLOUT_PROGRAMS = (
    "sampling_weights",
    "empty_cache",
    "prefill",
    "copy_pages",
    "copy_states",
    "decode",
)
# The programs whose results stay on the chip, as these parts.
_MAKERS = {
    "sampling_weights": "sampling_weights",
    "empty_cache": "kv_pool",
    "zero_gradient": "gradient",
}


class _Compiled(NamedTuple):
    """The compiler's sizes of the parts and estimates of times, and what `audit_decode` found."""

    parts: dict[str, int]
    seconds: dict[str, float]
    decode_loop: dict[str, float]


def plan(recipe: Recipe, name: str, topology: Topology) -> dict[str, Any]:
    """The result of `agentrl plan`. `name` is the topology's."""
    chip, prompts = topology.chip, recipe.training.prompts_per_step
    mesh: Any = AbstractMesh(tuple(mesh_shape(recipe.mesh, topology.chips)), AXES)
    devices = compile_only_devices(topology)
    if devices:
        mesh = make_mesh(recipe.mesh, devices)
    replicas = MeshReplicas(mesh, chip)
    recipe.config.check_mesh(replicas.shape)
    pool = capacity.pool_size(
        recipe.config,
        recipe.dtype,
        replicas,
        recipe.program,
        recipe.method.growth.sized(recipe.program.depth),
        recipe.engine,
        recipe.growing_trees,
    )
    parts = _estimate(recipe, replicas, pool)
    seconds: dict[str, float] = {}
    decode_loop: dict[str, float] = {}
    method = "arithmetic estimate"
    limit = USABLE_SHARE * chip.memory
    is_hopeless = _phase_bytes(parts | {"rollout_work": 0})["rollout"] > limit
    if devices and not is_hopeless:
        method = f"{chip.platform.upper()} compiler"
        parts, seconds, decode_loop = _compile(recipe, replicas, parts)
    phases = _phase_bytes(parts)
    over = {phase for phase, size in phases.items() if size > limit}
    return {
        "fits": not over,
        "bytes_per_chip": max(phases.values()),
        "limit_per_chip": int(limit),
        "method": method,
        "topology": name,
        "mesh": dict(replicas.shape),
        "phases": phases,
        "parts": parts,
        "kv_tokens": pool.pages * pool.page,
        "decode_slots": pool.slots,
        "trees_per_wave": min(pool.sure_trees * replicas.count, prompts),
        "compiler_estimate_s": seconds,
        "decode_loop": decode_loop,
        "advice": _advice(recipe, replicas, pool, over) if over else [],
    }


def _phase_bytes(parts: dict[str, int]) -> dict[str, int]:
    return {phase: sum(parts[name] for name in names) for phase, names in PHASES.items()}


def _estimate(recipe: Recipe, replicas: MeshReplicas, pool: capacity.PoolSize) -> dict[str, int]:
    """What stays on a chip is exact but for padding. The two working parts are rough."""
    config, options, tensor = recipe.config, recipe.learner, replicas.shape[TENSOR]
    weights = capacity.weight_bytes(config, recipe.dtype, replicas)
    lengths = choose_lengths(config, replicas, options.micro_batch_tokens, options.rematerialize)
    activations = max(
        length * token_bytes(config, replicas.shape, kept=length <= lengths.kept)
        for length in sequence_lengths(lengths.budget, max(lengths.longest, recipe.program.context))
    )
    head = 10 * config.vocab_size * config.hidden_size // tensor  # Gathered, and two gradients.
    logits = 16 * pool.slots * config.vocab_size
    prefill = PREFILL_SIZES[-1] * PREFILL_CHUNK * layer_bytes(config, {**replicas.shape, EXPERT: 1})
    has_reference = config.lora_rank or "reference" in recipe.method.objective.columns
    return {
        "weights": weights.trained,
        "optimizer": round(_optimizer_copies(recipe) * weights.trained),
        "reference": weights.whole if has_reference else 0,
        "sampling_weights": weights.sampled,
        "kv_pool": capacity.cache_bytes(
            config, recipe.dtype, replicas, pages=pool.pages, states=pool.states
        ),
        "rollout_work": max(prefill, logits),
        "gradient": weights.trained,
        "update_work": weights.trained + head + activations,
    }


def _optimizer_copies(recipe: Recipe) -> float:
    """The size of the optimiser's state over that of the trained weights: 2 for Adam."""

    def array_bytes(shapes: Any) -> int:
        arrays = [x for x in jax.tree.leaves(shapes) if x.ndim]
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)

    config = recipe.config
    trained = lora.adapter_shapes(config) if config.lora_rank else param_shapes(config)
    state = jax.eval_shape(recipe.optimizer.build().init, trained)
    return array_bytes(state) / array_bytes(trained)


def _compile(recipe: Recipe, replicas: MeshReplicas, estimate: dict[str, int]) -> _Compiled:
    parts = estimate | {"rollout_work": 0, "update_work": 0}
    seconds = {}
    decode_loop: dict[str, float] = {}

    def measure(traced: jax.stages.Traced) -> None:
        name = traced.fun_name
        _log.info("Compiling %s.", name)
        try:
            compiled = traced.lower().compile()
        except jax.errors.JaxRuntimeError as error:
            work = _overflow(error, replicas.chip.memory)
        else:
            sizes: Any = compiled.memory_analysis()
            work = sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
            if name in _MAKERS:
                parts[_MAKERS[name]] = sizes.output_size_in_bytes
            else:
                work += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
                if replicas.chip.platform == "tpu":
                    seconds[name] = _seconds(compiled)
            if name == "decode" and replicas.chip.platform == "gpu":
                decode_loop.update(_audit(compiled))
            if name == "sampling_weights":  # The pool does not exist yet.
                work -= parts["kv_pool"]
        part = "rollout_work" if name in _ROLLOUT_PROGRAMS else "update_work"
        parts[part] = max(parts[part], work)

    rehearse(recipe, Understudy(replicas.mesh, replicas.chip, measure))
    padded = parts["gradient"]  # It has the shapes of the weights.
    copies = {name: padded * estimate[name] // estimate["weights"] for name in _STATE}
    return _Compiled(parts | copies, seconds, decode_loop)


def _audit(compiled: jax.stages.Compiled) -> dict[str, float]:
    def on_one_device(x: Any, place: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(place.shard_shape(x.shape), x.dtype)

    (weights, _, _, cache, _, _), _ = compiled.args_info
    (weight_places, _, _, cache_places, _, _), _ = compiled.input_shardings
    weights, cache = jax.tree.map(on_one_device, (weights, cache), (weight_places, cache_places))
    return audit_decode(str(compiled.as_text()), weights, cache)


def _seconds(compiled: jax.stages.Compiled) -> float:
    """The compiler counts each loop once, and adds −1 for each operation that it cannot price."""
    total = dict(compiled.cost_analysis() or {}).get("optimal_seconds", 0.0)
    return total % 1 if total < 0 else total  # So counted, no program takes a whole second.


def _overflow(error: Exception, memory: int) -> int:
    """The working memory of a program that the compiler refused for its size."""
    if "RESOURCE_EXHAUSTED" not in str(error):
        raise error
    found = re.search(r"temporaries \(([\d.]+)G", str(error))
    _log.warning("The compiler said: %s", str(error).partition("\n")[0][:200])
    return int(float(found[1]) * GIB) if found else memory


def _advice(
    recipe: Recipe, replicas: MeshReplicas, pool: capacity.PoolSize, over: set[str]
) -> list[str]:
    """The settings that would shrink the phases in `over`."""
    tips = []
    if replicas.shape[TENSOR] < min(4, recipe.config.num_key_value_heads):
        tips.append(
            "Raise tensor in `mesh`: it divides the sampling weights, the KV pool and activations."
        )
    if replicas.shape[DATA] > 1:
        tips.append(
            "Move data to fsdp in `mesh`: fsdp divides the weights, optimiser and gradient."
        )
    if "rollout" in over:
        if pool.pages > pool.per_tree:
            least = pool.per_tree * pool.page
            tips.append(f"Lower `kv_tokens`, down to {least}: trees then grow in more waves.")
        tips.append(
            "Lower `chains`, `branches` or `max_response_tokens`: the pool holds a whole tree."
        )
    if "update" in over:
        longest_path = recipe.program.context
        if not recipe.learner.rematerialize:
            tips.append("Set `rematerialize`.")
        if recipe.learner.micro_batch_tokens != longest_path:
            tips.append(f"Set `micro_batch_tokens={longest_path}`: the longest path, and no more.")
        tips.append("Lower `max_response_tokens`: a micro-batch holds a whole path.")
    if recipe.dtype == "float32":
        tips.append("Set `dtype=bfloat16`.")
    return [*tips, "Or choose a larger `topology`."]
