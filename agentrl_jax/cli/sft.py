"""`agentrl sft`."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

from agentrl_jax.agents.demonstrations import Span, conversation_spans, demonstrate
from agentrl_jax.agents.rules import Limits
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option
from agentrl_jax.cli import resumable
from agentrl_jax.cli import tasks as task_flags
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.environments import EnvOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.model import LoraOptions, ModelOptions
from agentrl_jax.data.conversations import Conversation, parse_conversation
from agentrl_jax.data.order import shuffled
from agentrl_jax.data.records import read_records
from agentrl_jax.learner.updater import UpdateOptions
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.rollout.engine import EngineOptions
from agentrl_jax.training.loop import RunOptions
from agentrl_jax.training.supervise import Supervise
from agentrl_jax.training.tracking import TrackingOptions


@dataclasses.dataclass(frozen=True)
class SftOptions(Options):
    prompts_per_step: int = option(8, "Examples per update.", low=1)


FLAGS = Flags(
    "sft",
    *(
        ModelOptions,
        LoraOptions,
        *task_flags.GROUPS,
        RunOptions,
        SftOptions,
        TrackingOptions,
        UpdateOptions,
        EngineOptions,
    ),
    DeviceOptions,
    learning_rate=2e-5,
)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    """With `--env`, the environment scripts the examples. Without, the data are conversations."""
    values, folder = resumable.resolve(FLAGS, arguments)
    setup = task_flags.Setup(values) if build(EnvOptions, values).name else None
    limits = build(Limits, values)
    seed, batch_size = build(RunOptions, values).seed, build(SftOptions, values).prompts_per_step
    update, replicas = build(UpdateOptions, values), MeshReplicas.parse(values["mesh"])
    if setup:
        env, tasks = setup.training(seed)
        if not env.demonstrate:
            raise UsageError(
                "This environment scripts no demonstrations. Give it a `demonstrate` function, "
                "or train on conversations, without --env and --tools."
            )
    else:
        conversations = _conversations(build(task_flags.DataOptions, values), seed)
    policy = resumable.starting_policy(values, folder)
    context = policy.config.context
    rules = setup.rules(env, policy) if setup else None
    chat = task_flags.with_template_arguments(policy.chat, values)

    def example(position: int) -> list[Span] | None:
        if rules:
            return demonstrate(rules, tasks(position), random.Random(f"{seed}/{position}"))
        spans = conversation_spans(chat, conversations(position))
        prompt, total = len(spans[0].tokens), sum(len(span.tokens) for span in spans)
        fits = prompt <= limits.max_prompt_tokens and total - prompt <= limits.max_response_tokens
        return spans if fits and total <= context else None

    width = rules.longest_response if rules else min(limits.max_response_tokens, context)
    trainer = Supervise(
        policy.config,
        values["dtype"],
        replicas,
        example,
        update,
        batch_size=batch_size,
        width=width,
    )
    return resumable.run_steps(FLAGS, values, folder, trainer, policy, replicas, setup)


def _conversations(data: task_flags.DataOptions, seed: int) -> Callable[[int], Conversation]:
    records = list(read_records(data.train_data))[: data.limit] if data.train_data else []
    if not records or "messages" not in records[0].fields:
        raise UsageError(
            'Pass --env to train on its demonstrations, or --train_data with "messages" per record.'
        )
    return shuffled([parse_conversation(record) for record in records], seed)
