"""`agentrl train`."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.cli import resumable
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, Values, build
from agentrl_jax.cli.model import ModelOptions
from agentrl_jax.cli.tasks import TaskOptions
from agentrl_jax.envs.episode import Limits, Rules
from agentrl_jax.methods.method import PRESETS, MethodOptions
from agentrl_jax.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training.loop import RunOptions
from agentrl_jax.training.reinforce import BatchOptions, Reinforce, Settings
from agentrl_jax.training.updater import UpdateOptions

GROUPS = (
    *(ModelOptions, TaskOptions, RunOptions, BatchOptions, MethodOptions),
    *(UpdateOptions, Limits, Sampling, EngineOptions, DeviceOptions),
)
FLAGS = Flags("train", *GROUPS)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values, folder = resumable.resolve(FLAGS, arguments, preset)
    settings, task = read_settings(values), build(TaskOptions, values)
    limits, replicas = build(Limits, values), MeshReplicas.parse(values["mesh"])
    tasks, env = task.training_tasks(settings.seed), task.environment()
    policy = resumable.starting_policy(values, folder)
    rules = Rules(env, policy.chat, limits, policy.config.max_position_embeddings)
    trainer = Reinforce(policy.config, values["dtype"], replicas, rules, tasks, settings)
    return resumable.run_steps(FLAGS, values, folder, trainer, policy, replicas, rules)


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
