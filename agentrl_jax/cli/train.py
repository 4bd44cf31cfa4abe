"""`agentrl train`."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from agentrl_jax.agents.rules import Limits
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import load
from agentrl_jax.base.options import Options, Values, build, option
from agentrl_jax.cli import methods, resumable
from agentrl_jax.cli import tasks as task_flags
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.model import LoraOptions, ModelOptions
from agentrl_jax.learner.updater import UpdateOptions
from agentrl_jax.methods.compose import MethodOptions
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.rollout.sampling import Sampling
from agentrl_jax.training import requirements
from agentrl_jax.training.loop import RunOptions
from agentrl_jax.training.policy import Policy, open_policy
from agentrl_jax.training.reinforce import BatchOptions, Reinforce, Settings, Teacher
from agentrl_jax.training.tracking import TrackingOptions

_log = logging.getLogger(__name__)
_SETTINGS_OF = {
    "branching": ("branching_args", "split_budget"),
    "credit": ("credit_args", "gamma", "lam", "step_weight", "invalid_cost"),
    "loss": ("loss_args", "keep_gradient"),
}


@dataclasses.dataclass(frozen=True)
class TrainOptions(Options):
    token_budget: int | None = option(None, "Stop early, once this many were sampled.", low=1)
    teacher: str | None = option(None, "A frozen model to distil, with the tokenizer of --model.")


GROUPS = (
    *(
        ModelOptions,
        LoraOptions,
        *task_flags.GROUPS,
        RunOptions,
        BatchOptions,
        MethodOptions,
        TrainOptions,
        TrackingOptions,
    ),
    *(UpdateOptions, Sampling, EngineOptions, DeviceOptions),
)
FLAGS = Flags("train", *GROUPS)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values, folder = resumable.resolve(FLAGS, arguments, with_preset)
    build(TrainOptions, values)
    settings, replicas = read_settings(values), MeshReplicas.parse(values["mesh"])
    env, tasks = (setup := task_flags.Setup(values)).training(settings.seed)
    sizes = settings.batch.prompts_per_step, values["max_response_tokens"]
    requirements.check(settings.method, env, tasks(0), *sizes)
    if (settings.method.signal == "teacher") != bool(values["teacher"]):
        raise UsageError(
            "--teacher=MODEL goes with a method that has --signal=teacher, such as opd."
        )
    if values["similarity"]:
        load(values["similarity"], "similarity")
    if values["shaping"] == "abstention" and not values["eval_every"]:
        _log.warning("Without --eval_every, the reward for abstaining stays in its early stage.")
    policy = resumable.starting_policy(values, folder)
    rules = setup.rules(env, policy)
    rules.fits(tasks(0))  # A world or template that fails does so before the run is begun.
    teacher = _teacher(values["teacher"], policy, replicas) if values["teacher"] else None
    trainer = Reinforce(policy.config, values["dtype"], replicas, rules, tasks, settings, teacher)
    return resumable.run_steps(FLAGS, values, folder, trainer, policy, replicas, setup)


def with_preset(values: Values) -> Values:
    """Adds the settings of their --method, except those for any block that `values` replace."""
    own = methods.preset(values.get("method", "at2po"), FLAGS)
    replaced = (block for block in _SETTINGS_OF if values.get(block) not in (None, own.get(block)))
    dropped = {name for block in replaced for name in _SETTINGS_OF[block]}
    return {name: value for name, value in own.items() if name not in dropped} | values


def _teacher(name: str, student: Policy, replicas: MeshReplicas) -> Teacher:
    teacher = open_policy(name)
    if teacher.chat.tokenizer.token_texts() != student.chat.tokenizer.token_texts():
        raise UsageError(f"--teacher={name} has another tokenizer than --model.")
    return Teacher(teacher.config, replicas.share(teacher.read_params()))


def read_settings(values: Values) -> Settings:
    return Settings(
        build(MethodOptions, values).build(build(Limits, values).max_turns),
        build(BatchOptions, values),
        build(Sampling, values),
        build(EngineOptions, values),
        build(UpdateOptions, values),
        build(RunOptions, values).seed,
    )
