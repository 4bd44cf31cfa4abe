"""`agentrl sft`."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

from agentrl_jax.cli import resumable
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags, build
from agentrl_jax.cli.model import ModelOptions
from agentrl_jax.cli.tasks import TaskOptions
from agentrl_jax.data.conversations import Conversation, parse_conversation
from agentrl_jax.data.records import read_records
from agentrl_jax.data.tasks import shuffled
from agentrl_jax.envs.demonstrations import Span, conversation_spans, demonstrate
from agentrl_jax.envs.episode import Limits, Rules
from agentrl_jax.errors import UsageError
from agentrl_jax.options import Options, option
from agentrl_jax.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.training.loop import RunOptions
from agentrl_jax.training.supervise import Supervise
from agentrl_jax.training.updater import UpdateOptions


@dataclasses.dataclass(frozen=True)
class SftOptions(Options):
    prompts_per_step: int = option(8, "Examples per update.", low=1)


FLAGS = Flags(
    "sft",
    *(ModelOptions, TaskOptions, RunOptions, SftOptions, UpdateOptions, Limits, EngineOptions),
    DeviceOptions,
    learning_rate=2e-5,
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    """With `--env`, the environment scripts the examples. Without, the data are conversations."""
    values, folder = resumable.resolve(FLAGS, arguments)
    task, limits = build(TaskOptions, values), build(Limits, values)
    seed, batch_size = build(RunOptions, values).seed, build(SftOptions, values).prompts_per_step
    update, replicas = build(UpdateOptions, values), MeshReplicas.parse(values["mesh"])
    if task.env:
        tasks, env = task.training_tasks(seed), task.environment()
    else:
        conversations = _conversations(task, seed)
    policy = resumable.starting_policy(values, folder)
    context = policy.config.max_position_embeddings
    rules = Rules(env, policy.chat, limits, context) if task.env else None

    def example(position: int) -> list[Span] | None:
        if rules:
            return demonstrate(rules, tasks(position), random.Random(f"{seed}/{position}"))
        spans = conversation_spans(policy.chat, conversations(position))
        prompt, total = len(spans[0].tokens), sum(len(span.tokens) for span in spans)
        fits = prompt <= limits.max_prompt_tokens and total - prompt <= limits.max_response_tokens
        return spans if fits and total <= context else None

    width = min(limits.max_response_tokens, context)
    trainer = Supervise(
        policy.config,
        values["dtype"],
        replicas,
        example,
        update,
        batch_size=batch_size,
        width=width,
    )
    return resumable.run_steps(FLAGS, values, folder, trainer, policy, replicas, rules)


def _conversations(task: TaskOptions, seed: int) -> Callable[[int], Conversation]:
    records = list(read_records(task.train_data))[: task.limit] if task.train_data else []
    if not records or "messages" not in records[0].fields:
        raise UsageError(
            'Pass --env to train on its demonstrations, or --train_data with "messages" per record.'
        )
    return shuffled([parse_conversation(record) for record in records], seed)
