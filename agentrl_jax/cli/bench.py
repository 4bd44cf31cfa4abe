"""`agentrl bench`."""

import dataclasses
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax

from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, build
from agentrl_jax.cli.model import ModelOptions
from agentrl_jax.cli.progress import progress
from agentrl_jax.errors import UsageError
from agentrl_jax.models.decoder import init_params
from agentrl_jax.models.shapes import SHAPES, SMOLLM2_135M
from agentrl_jax.options import Options, option
from agentrl_jax.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.reinforce import BatchOptions, Reinforce, Settings
from agentrl_jax.training.updater import UpdateOptions
from agentrl_jax.training.workloads import WORKLOADS, FixedRules

_TIMES = ("step_s", "rollout_s", "update_s")


@dataclasses.dataclass(frozen=True)
class BenchOptions(Options):
    workload: str = option("w1", "See docs/performance.md.", choices=list(WORKLOADS))
    steps: int = option(7, "Steps to run.", low=1)
    discard: int = option(2, "First steps, left out of the medians.", low=0)


FLAGS = Flags("bench", BenchOptions, ModelOptions, UpdateOptions, EngineOptions, DeviceOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    """Without `--model`, the weights are random and have the shape of SmolLM2-135M."""
    values = FLAGS.parse(arguments)
    options, model = build(BenchOptions, values), build(ModelOptions, values)
    if options.discard >= options.steps:
        raise UsageError(f"--steps={options.steps} must be more than --discard={options.discard}.")
    build(DeviceOptions, values).connect(deterministic=values["deterministic"])
    workload, replicas = WORKLOADS[options.workload], MeshReplicas.parse(model.mesh)
    settings = Settings(
        workload.method.build(),
        BatchOptions(workload.prompts, workload.prompts, log_trees=0),
        engine=build(EngineOptions, values),
        update=build(UpdateOptions, values),
    )
    policy = open_policy(model.model) if model.model else None
    config = policy.config if policy else SHAPES[SMOLLM2_135M]
    rules = FixedRules(workload, config.vocab_size)
    trainer = Reinforce(config, model.compute_dtype, replicas, rules, rules.task, settings)
    state = trainer.updater.start(
        policy.read_params() if policy else init_params(config, jax.random.key(0))
    )

    records, position = [], 0
    with progress("bench", options.steps) as advance:
        for step in range(1, options.steps + 1):
            began = time.perf_counter()
            state, position, record, _ = trainer.step(state, step, position)
            records.append(record | {"step_s": time.perf_counter() - began})
            advance(records[-1])
    per_step = {name: [round(record[name], 3) for record in records] for name in _TIMES}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "workload": options.workload,
        "model": model.model or "random weights",
        "device": f"{replicas.mesh.size} x {jax.devices()[0].device_kind}",
        "dtype": model.compute_dtype,
        **{name: statistics.median(per_step[name][options.discard :]) for name in _TIMES},
        "peak_rss_gib": round(peak / (2**30 if sys.platform == "darwin" else 2**20), 2),
        **{name: records[-1][name] for name in ("sampled_tokens", "packed_tokens", "logprob_gap")},
        "per_step": per_step,
    }
