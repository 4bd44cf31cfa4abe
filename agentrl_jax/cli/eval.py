"""`agentrl eval`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from agentrl_jax import hosts
from agentrl_jax.cli import tasks as task_flags
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, build, require
from agentrl_jax.cli.model import ModelOptions
from agentrl_jax.cli.progress import progress
from agentrl_jax.options import Options, option
from agentrl_jax.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training.evaluation import Evaluator
from agentrl_jax.training.policy import open_policy


@dataclasses.dataclass(frozen=True)
class EvalOptions(Options):
    seed: int = option(0, "For sampling, at a temperature above 0.", low=0)


FLAGS = Flags(
    "eval",
    *(ModelOptions, *task_flags.GROUPS, EvalOptions, Sampling, EngineOptions, DeviceOptions),
    temperature=0.0,
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = task_flags.with_recorded_task(FLAGS, FLAGS.given(arguments))
    build(DeviceOptions, values).connect(deterministic=values["deterministic"])
    name, dtype = require(values, "model"), build(ModelOptions, values).compute_dtype
    sampling, engine = build(Sampling, values), build(EngineOptions, values)
    seed, replicas = build(EvalOptions, values).seed, MeshReplicas.parse(values["mesh"])
    env, tasks = (setup := task_flags.Setup(values)).evaluation()
    policy = open_policy(name)
    rules = setup.rules(env, policy)
    evaluator = Evaluator(policy.config, dtype, replicas, rules, tasks, sampling, engine)
    with progress("eval", len(hosts.own_share(len(evaluator.tasks)))) as advance:
        return evaluator(replicas.share(policy.read_params()), seed, advance) | setup.report
