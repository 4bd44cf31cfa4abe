"""A recipe's memory per chip, from the TPU compiler or from arithmetic."""

import dataclasses
import logging
import re
from typing import Any

import jax
from jax.sharding import AbstractMesh

from agentrl_jax.agents.rules import Limits, Rules
from agentrl_jax.data.tasks import Task
from agentrl_jax.learner.activations import choose_lengths, layer_bytes, token_bytes
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.layers.paged_attention import PAGE
from agentrl_jax.parallel.replicas import MeshReplicas, make_mesh, mesh_shape
from agentrl_jax.parallel.sharding import AXES, FSDP, TENSOR
from agentrl_jax.planning.rehearsal import SizesOnly, Understudy, rehearse
from agentrl_jax.planning.topologies import GIB, Topology, compile_only_tpus
from agentrl_jax.rollout import capacity
from agentrl_jax.rollout.engine import PREFILL_SIZES
from agentrl_jax.rollout.programs import PREFILL_CHUNK
from agentrl_jax.training.reinforce import Reinforce, Settings
from agentrl_jax.tree.packing import sequence_lengths

_log = logging.getLogger(__name__)
USABLE_SHARE = 0.9
_STATE = ("weights", "optimizer", "reference")
# What is on a chip together.
PHASES = {
    "rollout": (*_STATE, "sampling_weights", "kv_pool", "rollout_work"),
    "update": (*_STATE, "gradient", "update_work"),
}
_ROLLOUT_PROGRAMS = ("sampling_weights", "empty_cache", "prefill", "decode")
# The programs whose results stay on the chip, as these parts.
_MAKERS = {
    "sampling_weights": "sampling_weights",
    "empty_cache": "kv_pool",
    "zero_totals": "gradient",
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All of a run that decides its memory."""

    config: ModelConfig
    dtype: str
    mesh: str | None
    limits: Limits
    settings: Settings


def plan(recipe: Recipe, name: str, topology: Topology) -> dict[str, Any]:
    """The result of `agentrl plan`, which `docs/planning.md` describes."""
    config, settings, chip = recipe.config, recipe.settings, topology.chip
    mesh: Any = AbstractMesh(tuple(mesh_shape(recipe.mesh, topology.chips)), AXES)
    if chip.platform == "tpu":
        mesh = make_mesh(recipe.mesh, compile_only_tpus(name))
    replicas, rules = (
        MeshReplicas(mesh, chip),
        SizesOnly(recipe.limits, config.context),
    )
    config.check_mesh(replicas.shape)
    pool = capacity.pool_size(
        config,
        recipe.dtype,
        replicas,
        rules,
        settings.method.growth,
        settings.engine.kv_tokens,
        settings.engine.trees_at_once(settings.batch.prompts_per_step, replicas.count),
    )
    parts, seconds = _estimate(recipe, replicas, rules, pool.pages), dict[str, float]()
    limit, method = USABLE_SHARE * chip.memory, "arithmetic estimate"
    hopeless = _phase_bytes(parts | {"rollout_work": 0})["rollout"] > limit
    if chip.platform == "tpu" and not hopeless:
        method, (parts, seconds) = "TPU compiler", _compile(recipe, replicas, rules, parts)
    phases = _phase_bytes(parts)
    return {
        "fits": max(phases.values()) <= limit,
        "bytes_per_chip": max(phases.values()),
        "limit_per_chip": int(limit),
        "method": method,
        "topology": name,
        "mesh": dict(replicas.shape),
        "phases": phases,
        "parts": parts,
        "kv_tokens": pool.pages * PAGE,
        "trees_per_wave": min(
            pool.pages // pool.per_tree * replicas.count, settings.batch.prompts_per_step
        ),
        "compiler_estimate_s": seconds,
        "advice": _advice(recipe, replicas, rules, pool, {p for p in phases if phases[p] > limit}),
    }


def _phase_bytes(parts: dict[str, int]) -> dict[str, int]:
    return {phase: sum(parts[name] for name in names) for phase, names in PHASES.items()}


def _estimate(recipe: Recipe, replicas: MeshReplicas, rules: Rules, pages: int) -> dict[str, int]:
    """What stays on a chip is exact but for padding. The two working parts are rough."""
    config, update, tensor = recipe.config, recipe.settings.update, replicas.shape[TENSOR]
    trained, whole, sampled = capacity.weight_bytes(config, recipe.dtype, replicas)
    lengths = choose_lengths(config, replicas, update.micro_batch_tokens, update.rematerialize)
    activations = max(
        length * token_bytes(config, tensor, kept=length <= lengths.kept)
        for length in sequence_lengths(lengths.budget, max(lengths.longest, rules.context))
    )
    head = 10 * config.vocab_size * config.hidden_size // tensor  # Gathered, and two gradients.
    logits = 16 * recipe.settings.engine.decode_slots * config.vocab_size
    return {
        "weights": trained,
        "optimizer": 2 * trained,
        "reference": whole if recipe.settings.method.objective.kl_weight or config.lora_rank else 0,
        "sampling_weights": sampled,
        "kv_pool": pages * capacity.page_bytes(config, recipe.dtype, replicas),
        "rollout_work": max(
            PREFILL_SIZES[-1] * PREFILL_CHUNK * layer_bytes(config, tensor), logits
        ),
        "gradient": trained,
        "update_work": trained + head + activations,
    }


def _compile(
    recipe: Recipe, replicas: MeshReplicas, rules: Rules, estimate: dict[str, int]
) -> tuple[dict[str, int], dict[str, float]]:
    """The parts as the compiler sizes them, and its estimates of the programs' times."""
    parts, seconds = estimate | {"rollout_work": 0, "update_work": 0}, {}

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
                seconds[name] = _seconds(compiled)
            if name == "sampling_weights":  # The pool does not exist yet.
                work -= parts["kv_pool"]
        part = "rollout_work" if name in _ROLLOUT_PROGRAMS else "update_work"
        parts[part] = max(parts[part], work)

    understudy, settings = Understudy(replicas.mesh, replicas.chip, measure), recipe.settings
    no_tasks = list[Task]().__getitem__
    trainer = Reinforce(recipe.config, recipe.dtype, understudy, rules, no_tasks, settings)
    rehearse(trainer, understudy, rules, settings)
    padded = parts["gradient"]  # It has the shapes of the weights.
    copies = {name: padded * estimate[name] // estimate["weights"] for name in _STATE}
    return parts | copies, seconds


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
    recipe: Recipe, replicas: MeshReplicas, rules: Rules, pool: capacity.PoolSize, over: set[str]
) -> list[str]:
    """The flags that would shrink the phases in `over`."""
    update, shape = recipe.settings.update, replicas.shape
    tips = [
        (
            over and shape[TENSOR] < min(4, recipe.config.num_key_value_heads),
            "Raise tensor in --mesh: it divides the sampling weights, the KV pool and activations.",
        ),
        (
            over and shape[FSDP] < replicas.count,
            "Move data to fsdp in --mesh: fsdp divides the weights, optimiser and gradient.",
        ),
        (
            "rollout" in over and pool.pages > pool.per_tree,
            f"Lower --kv_tokens, down to {pool.per_tree * PAGE}: trees then grow in more waves.",
        ),
        (
            "rollout" in over,
            "Lower --chains, --branches or --max_response_tokens: the pool holds a whole tree.",
        ),
        ("update" in over and update.rematerialize is not True, "Set --rematerialize."),
        (
            "update" in over and update.micro_batch_tokens != rules.context,
            f"Set --micro_batch_tokens={rules.context}: the longest path, and no more.",
        ),
        ("update" in over, "Lower --max_response_tokens: a micro-batch holds a whole path."),
        (over and recipe.dtype == "float32", "Set --dtype=bfloat16."),
        (over, "Or choose a larger --topology."),
    ]
    return [tip for applies, tip in tips if applies]
