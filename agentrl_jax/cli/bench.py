"""`agentrl bench`."""

import dataclasses
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option
from agentrl_jax.base.progress import progress
from agentrl_jax.cli import process
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.model import LoraOptions, ModelOptions
from agentrl_jax.learner.updater import UpdateOptions
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, init_params, param_shapes
from agentrl_jax.models.shapes import SHAPES, SMOLLM2_135M
from agentrl_jax.parallel import hardware, hosts
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.planning.bench import flops, slow_tools
from agentrl_jax.planning.bench.workloads import WORKLOADS, FixedRules, Workload
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.profiling import traced
from agentrl_jax.training.reinforce import BatchOptions, Reinforce, Settings

_FROM_THE_STEP = (
    *("rollout_s", "update_s", "sampled_tokens", "prefilled_tokens", "packed_tokens"),
    *("tokens_saved", "skipped_trees", "slot_use", "logprob_gap"),
)


@dataclasses.dataclass(frozen=True)
class BenchOptions(Options):
    workload: str = option("w1", "See docs/performance.md.", choices=list(WORKLOADS))
    steps: int = option(7, "Steps to run.", low=1)
    discard: int = option(2, "First steps, left out of the medians.", low=0)
    shape: str | None = option(
        None, "Random weights in place of --model. Unset: SmolLM2's.", choices=list(SHAPES)
    )
    layers: int | None = option(None, "Cuts the random model to this depth.", low=1)
    prompts_per_step: int | None = option(None, "In place of the workload's.", low=1)
    chains: int | None = option(None, "In place of the workload's.", low=1, high=4096)
    prompt_tokens: int | None = option(None, "In place of the workload's.", low=1)
    turn_tokens: int | None = option(None, "In place of the workload's.", low=1)
    profile: bool = option(False, "Run one more step, and write its JAX trace under --run_dir.")
    run_dir: str = option("out/bench", "Only --profile writes there.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.discard >= self.steps:
            raise UsageError(f"--steps={self.steps} must be more than --discard={self.discard}.")

    def sized_workload(self) -> Workload:
        base = WORKLOADS[self.workload]
        names = "prompts_per_step", "prompt_tokens", "turn_tokens"
        sizes = {name: getattr(self, name) or getattr(base, name) for name in names}
        method = dataclasses.replace(base.method, chains=self.chains or base.method.chains)
        return dataclasses.replace(base, method=method, **sizes)

    def random_config(self) -> ModelConfig:
        config = SHAPES[self.shape or SMOLLM2_135M]
        return dataclasses.replace(
            config, num_hidden_layers=self.layers or config.num_hidden_layers
        )


FLAGS = Flags(
    "bench", BenchOptions, ModelOptions, LoraOptions, UpdateOptions, EngineOptions, DeviceOptions
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = FLAGS.parse(arguments)
    options, model = build(BenchOptions, values), build(ModelOptions, values)
    if model.model and (options.shape or options.layers):
        raise UsageError("--shape and --layers are for random weights. Remove them, or --model.")
    build(DeviceOptions, values).connect(deterministic=values["deterministic"])
    workload, replicas = options.sized_workload(), MeshReplicas.parse(model.mesh)
    trees, folder = workload.prompts_per_step, RunFolder(options.run_dir)
    settings = Settings(
        workload.method.build(),
        BatchOptions(trees, trees, log_trees=0),
        engine=build(EngineOptions, values),
        update=build(UpdateOptions, values),
    )
    policy = open_policy(model.model) if model.model else None
    config = build(LoraOptions, values).adapt(policy.config if policy else options.random_config())
    rules = FixedRules(workload, config.vocab_size)
    trainer = Reinforce(config, model.compute_dtype, replicas, rules, rules.task, settings)
    state = trainer.updater.start(policy.read_params() if policy else _draw(config, replicas))

    def play(step: int) -> dict[str, float]:
        nonlocal state
        if options.workload == "slow_tools":
            return slow_tools.measure(trainer.engine, rules, state.policy, trees, step)
        began = time.perf_counter()
        state, _, record, _ = trainer.step(state, step, (step - 1) * trees)
        seconds, sampled = time.perf_counter() - began, record["sampled_tokens"]
        tokens, attended = map(sum, zip(*hosts.exchange(rules.take_counts()), strict=True))
        work = 4 * flops.forward_flops(config, tokens=tokens, sampled=sampled, attended=attended)
        kept = {name: record[name] for name in _FROM_THE_STEP}
        return {"step_s": seconds, **kept, "tflop": work / 1e12}

    records = []
    with progress("bench", options.steps) as advance:
        for step in range(1, options.steps + 1):
            compiled, record = hardware.compilations(), play(step)
            if step == 1:
                first_step_end = time.perf_counter() - process.STARTED
            compiles = hardware.compilations() - compiled
            records.append(record | {"compiles": compiles, "peak_rss_gib": _peak_rss_gib()})
            advance(record)
    if options.profile:
        with traced(folder):
            play(options.steps + 1)
    return {
        "workload": options.workload,
        "model": model.model or f"random weights of {options.shape or SMOLLM2_135M}",
        "layers": config.num_hidden_layers,
        "device": f"{replicas.mesh.size} x {jax.devices()[0].device_kind}",
        "dtype": model.compute_dtype,
        "first_step_end_s": round(first_step_end, 1),
        **_summary(records, options.discard, replicas.mesh.size, model.compute_dtype),
    }


def _draw(config: ModelConfig, replicas: MeshReplicas) -> Params:
    """Random weights, of which each device makes only its shards."""
    places = jax.tree.map(lambda x: x.sharding, replicas.abstract(param_shapes(config)))
    return jax.jit(lambda: init_params(config, jax.random.key(0)), out_shardings=places)()


def _summary(records: Sequence[dict], discard: int, devices: int, dtype: str) -> dict[str, Any]:
    per_step = {name: [record[name] for record in records] for name in records[0]}
    summary = {name: statistics.median(series[discard:]) for name, series in per_step.items()}
    summary["peak_rss_gib"] = records[-1]["peak_rss_gib"]
    if used := (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"):
        summary["peak_device_gib"] = used / 2**30
    if "tflop" in summary:
        peak, summary["peak_from"] = flops.peak_flops(devices, dtype)
        summary["peak_tflop_per_s"] = peak / 1e12
        summary["flop_utilization"] = summary["tflop"] * 1e12 / summary["step_s"] / peak
    shown = [name for name in per_step if name.endswith(("_s", "_gib", "compiles", "bound"))]
    return _rounded(summary | {"per_step": {name: per_step[name] for name in shown}})


def _rounded(values: Any) -> Any:
    return jax.tree.map(lambda x: float(f"{x:.5g}") if isinstance(x, float) else x, values)


def _peak_rss_gib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**30 if sys.platform == "darwin" else 2**20)
