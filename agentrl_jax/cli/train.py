"""`agentrl train`."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.cli import resumable
from agentrl_jax.cli import tasks as task_flags
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, Values, build
from agentrl_jax.cli.model import LoraOptions, ModelOptions
from agentrl_jax.envs.environment import check_branching
from agentrl_jax.methods.method import PRESETS, MethodOptions
from agentrl_jax.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training.loop import RunOptions
from agentrl_jax.training.reinforce import BatchOptions, Reinforce, Settings
from agentrl_jax.training.updater import UpdateOptions

GROUPS = (
    *(ModelOptions, LoraOptions, *task_flags.GROUPS, RunOptions, BatchOptions, MethodOptions),
    *(UpdateOptions, Sampling, EngineOptions, DeviceOptions),
)
FLAGS = Flags("train", *GROUPS)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values, folder = resumable.resolve(FLAGS, arguments, preset)
    settings, replicas = read_settings(values), MeshReplicas.parse(values["mesh"])
    env, tasks = (setup := task_flags.Setup(values)).training(settings.seed)
    if settings.method.growth.rounds:
        check_branching(env)
    policy = resumable.starting_policy(values, folder)
    rules = setup.rules(env, policy)
    rules.fits(tasks(0))  # A world or template that fails does so before the run is begun.
    trainer = Reinforce(policy.config, values["dtype"], replicas, rules, tasks, settings)
    return resumable.run_steps(FLAGS, values, folder, trainer, policy, replicas, setup)


def preset(values: Values) -> Values:
    return PRESETS.get(values.get("method", ""), {})


def read_settings(values: Values) -> Settings:
    return Settings(
        build(MethodOptions, values).build(),
        build(BatchOptions, values),
        build(Sampling, values),
        build(EngineOptions, values),
        build(UpdateOptions, values),
        build(RunOptions, values).seed,
    )
