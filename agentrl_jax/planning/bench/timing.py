"""Timing the steps of a workload."""

import dataclasses
import functools
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, Values, build, option
from agentrl_jax.base.progress import activity, progress
from agentrl_jax.learner.learner import Learner, LearnerOptions
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.methods.presets import preset
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.decoder import Params, init_params, param_shapes
from agentrl_jax.models.model import Model
from agentrl_jax.models.shapes import SHAPES, SMOLLM2_135M
from agentrl_jax.parallel import hardware, hosts, sharding
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.planning.bench import flops, slow_tools
from agentrl_jax.planning.bench.workloads import WORKLOADS, FixedRules, Workload
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.models import LoraOptions, ModelOptions, load_model
from agentrl_jax.training.options import TrainOptions
from agentrl_jax.training.profiling import traced
from agentrl_jax.training.reinforce import Reinforce

_FROM_THE_STEP = (
    *("rollout_s", "update_s", "sampled_tokens", "prefilled_tokens", "packed_tokens"),
    *("tokens_saved", "skipped_trees", "slot_use", "logprob_gap"),
)


@dataclasses.dataclass(frozen=True)
class BenchOptions(Options):
    workload: str = option("w1", "The fixed work to time.", choices=list(WORKLOADS))
    steps: int = option(7, "How many steps to run.", low=1)
    discard: int = option(2, "How many first steps to leave out of the medians.", low=0)
    shape: str | None = option(
        None,
        "Use random weights of this model's shape, in place of `model`. If both are unset, the "
        "shape is SmolLM2's.",
        choices=list(SHAPES),
    )
    layers: int | None = option(None, "Cut the random model to this many layers.", low=1)
    prompts_per_step: int | None = option(
        None, "The trees in each step, in place of the workload's number.", low=1
    )
    chains: int | None = option(
        None, "The chains in each tree, in place of the workload's number.", low=1, high=4096
    )
    prompt_tokens: int | None = option(
        None, "The length of a prompt, in place of the workload's.", low=1
    )
    turn_tokens: int | None = option(
        None, "The tokens that a turn samples, in place of the workload's number.", low=1
    )
    profile: bool = option(False, "Run one more step, and write its JAX trace under `run_dir`.")
    run_dir: str = option(
        "out/bench", "The folder for the trace of `profile`. Nothing else is written there."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.discard >= self.steps:
            raise UsageError(f"`steps={self.steps}` must be more than `discard={self.discard}`.")

    def sized_workload(self) -> Workload:
        usual = WORKLOADS[self.workload]
        return dataclasses.replace(
            usual,
            overrides={**usual.overrides, **({"chains": self.chains} if self.chains else {})},
            prompts_per_step=self.prompts_per_step or usual.prompts_per_step,
            prompt_tokens=self.prompt_tokens or usual.prompt_tokens,
            turn_tokens=self.turn_tokens or usual.turn_tokens,
        )

    def random_config(self) -> ModelConfig:
        config = SHAPES[self.shape or SMOLLM2_135M]
        layers = self.layers or config.num_hidden_layers
        return dataclasses.replace(config, num_hidden_layers=layers)


BENCH_GROUPS = (
    BenchOptions,
    ModelOptions,
    LoraOptions,
    OptimizerOptions,
    LearnerOptions,
    EngineOptions,
)


def bench(values: Values, started: float) -> dict[str, Any]:
    """The result of `agentrl bench`, in a process that `started` then, by `time.perf_counter`."""
    options = build(BenchOptions, values)
    model = _model(values, options)
    player = _Player(model, options, values)
    records = []
    with progress("bench", options.steps) as advance:
        for step in range(1, options.steps + 1):
            compiled = hardware.compilations()
            with activity(f"step {step} of {options.steps}"):
                record = player.play(step)
            if step == 1:
                first_step_end = time.perf_counter() - started
            compiles = hardware.compilations() - compiled
            records.append(record | {"compiles": compiles, "peak_rss_gib": _peak_rss_gib()})
            advance(record)
    if options.profile:
        with traced(RunFolder(options.run_dir)):
            player.play(options.steps + 1)
    devices = model.replicas.count * model.replicas.shape[sharding.TENSOR]
    return {
        "workload": options.workload,
        "model": values["model"] or f"random weights of {options.shape or SMOLLM2_135M}",
        "layers": model.config.num_hidden_layers,
        "device": f"{devices} x {jax.devices()[0].device_kind}",
        "dtype": model.dtype,
        "first_step_end_s": round(first_step_end, 1),
        **_summary(records, options.discard, devices, model.dtype),
    }


class _Player:
    """Plays a workload through the trainer's own step."""

    def __init__(self, model: Model, options: BenchOptions, values: Values):
        workload = options.sized_workload()
        method = preset(workload.method, **workload.overrides)
        self._config, self._trees = model.config, workload.prompts_per_step
        self._is_slow_tools = options.workload == "slow_tools"
        self._program = FixedRules(workload, model.config.vocab_size)
        engine = dataclasses.asdict(build(EngineOptions, values))
        sampler = Sampler(model, self._program, method.growth, **engine)
        sampler.reserve(self._trees)
        optimizer = build(OptimizerOptions, values).over(options.steps)
        memory = dataclasses.asdict(build(LearnerOptions, values))
        self._trainer = Reinforce(
            method=method,
            sampler=sampler,
            learner=Learner(model, method.objective, optimizer.build(), **memory),
            tasks=self._program.task,
            options=TrainOptions(
                prompts_per_step=self._trees, mini_batch_prompts=self._trees, log_trees=0
            ),
            optimizer_args=optimizer.at_step,
        )
        self._state = self._trainer.learner.init()

    def play(self, step: int) -> dict[str, float]:
        if self._is_slow_tools:
            engine, weights = self._trainer.sampler.engine, self._state.policy
            return slow_tools.measure(engine, self._program, weights, self._trees, step)
        began = time.perf_counter()
        result = self._trainer.step(self._state, Progress(step - 1, (step - 1) * self._trees))
        seconds = time.perf_counter() - began
        self._state = result.state
        by_host = hosts.exchange(self._program.take_counts())
        one_pass = flops.forward_flops(
            self._config,
            tokens=sum(tokens for tokens, _ in by_host),
            sampled=result.metrics["sampled_tokens"],
            attended=sum(attended for _, attended in by_host),
        )
        kept = {name: result.metrics[name] for name in _FROM_THE_STEP}
        return {"step_s": seconds, **kept, "tflop": 4 * one_pass / 1e12}


def _model(values: Values, options: BenchOptions) -> Model:
    chosen, lora = build(ModelOptions, values), build(LoraOptions, values)
    if chosen.model:
        if options.shape or options.layers:
            raise UsageError(
                "`shape` and `layers` are for random weights. Remove them, or `model`."
            )
        adapter = dataclasses.asdict(lora)
        return load_model(chosen.model, mesh=chosen.mesh, dtype=chosen.dtype, **adapter)
    config, replicas = lora.adapt(options.random_config()), MeshReplicas.parse(chosen.mesh)
    no_chat: Any = None
    draw = functools.partial(_random_weights, config, replicas)
    return Model(config, no_chat, chosen.compute_dtype, replicas, draw)


def _random_weights(config: ModelConfig, replicas: MeshReplicas) -> Params:
    """Each device makes only its shards."""

    def draw() -> Params:
        return init_params(config, jax.random.key(0))

    return replicas.compile_whole(draw, (), sharding.specs(param_shapes(config)))()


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
