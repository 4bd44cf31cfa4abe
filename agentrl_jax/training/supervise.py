"""Supervised training, through the same packed update."""

import collections
import dataclasses
import functools
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.agents.demonstrations import Span, demonstrate
from agentrl_jax.agents.limits import Limits
from agentrl_jax.base.errors import UsageError, reading
from agentrl_jax.base.options import build, keeping_warnings, setting_warnings
from agentrl_jax.base.progress import shown_by_default
from agentrl_jax.data.conversations import NoConversation
from agentrl_jax.data.order import shuffled
from agentrl_jax.data.stream import draw
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.options import EnvOptions
from agentrl_jax.evaluation.evaluator import Evaluation
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.objective import Likelihood, Objective
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.state import TrainState
from agentrl_jax.models.decoder import Params
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.conversations import (
    Renderer,
    make_renderer,
    read_conversations,
    settings_with_conversations,
)
from agentrl_jax.training.launch import Launch
from agentrl_jax.training.loop import Loop, StepResult
from agentrl_jax.training.options import SftOptions
from agentrl_jax.training.settings import SFT
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_CONTEXT, NO_PARENT, ROOT

Examples = Callable[[int], Sequence[Span] | None]  # By position. None, if it is too long.
_OBJECTIVE = Objective((Likelihood(),), "token-mean")
_REPORTED = ("loss", "grad_norm", "skipped_updates", "packed_tokens")
_HINT = "Raise `max_turns`, `max_prompt_tokens` or `max_response_tokens`."
_TREES_AT_ONCE = 256  # Of a validation, whose outputs stay on the devices until all are there.


def supervise(
    model: Any,
    env: Any,
    tasks: Any,
    *,
    run_dir: str | os.PathLike,
    steps: int | None,
    **options: Any,
) -> dict[str, Any]:
    """Trains a model on examples, as `agentrl sft` does, and to the same weights.

        supervise("Qwen/Qwen3-4B", None, "conversations.jsonl", run_dir="out/warm", steps=200)

    Args:
      model, run_dir, steps: as for `train`.
      env: an `Environment` or its name. None is enough for conversations.
      tasks: a file of conversations. Or tasks as for `train`, for which `env` scripts its
        demonstrations. None, if it also generates them.
      **options: any flag of `agentrl sft`, but for those that choose devices and hosts.

    Returns:
      The metrics of the last step, with its "step" and the "run_dir".
    """
    named = {"run_dir": run_dir, "steps": steps}
    given = options | {name: value for name, value in named.items() if value is not None}
    with shown_by_default(), keeping_warnings(setting_warnings()):
        return _supervise(Launch(SFT, model, env, tasks, given))


def _supervise(launch: Launch) -> dict[str, Any]:
    batch_size = build(SftOptions, launch.values).prompts_per_step
    limits = build(Limits, launch.values)
    has_env = bool(build(EnvOptions, launch.values).name)
    setup = launch.setup if has_env else None
    with_conversations = settings_with_conversations(launch.values, setup)
    renderer = functools.cache(lambda: make_renderer(setup, launch.values, launch.model))
    if "train_data" in with_conversations:
        examples = _conversations(launch, renderer)
    elif has_env:
        examples = _demonstrations(launch)
    else:
        raise UsageError(
            "Pass `env` to train on its demonstrations, or `train_data` with conversations."
        )
    trainer = Supervise(
        learner=launch.learner(_OBJECTIVE),
        examples=examples,
        batch_size=batch_size,
        response_limit=limits.max_response_tokens,
        optimizer_args=launch.optimizer_args,
    )
    evaluator: Any
    if launch.options.eval_every and "eval_data" in with_conversations:
        evaluator = _validation(launch, renderer(), trainer.learner.scorer)
    elif launch.options.eval_every and not has_env:
        raise UsageError("`eval_every` needs an `env`, or conversations as `eval_data`.")
    else:
        evaluator = launch.evaluator(has_env=has_env)
    return Loop(trainer, launch.writer(has_env=has_env), launch.options, evaluator).run("sft")


@dataclasses.dataclass(frozen=True)
class Supervise:
    """A `loop.Trainer`, which takes one update per step."""

    learner: Learner
    examples: Examples
    batch_size: int
    response_limit: int
    optimizer_args: Callable[[int], dict[str, Any]]

    def step(self, state: TrainState, progress: Progress) -> StepResult:
        step, began = progress.step + 1, time.perf_counter()
        examples, position = draw(self.examples, progress.position, self.batch_size, _HINT)
        batch = batch_of([chain(spans) for spans in examples], self.response_limit)
        minibatches = self.learner.pack(batch, trees=self.batch_size)
        if not minibatches:
            raise UsageError(f"No example of step {step} has an assistant's turn to train on.")
        optimizer_args = self.optimizer_args(step)
        state, updated = self.learner.update(state, minibatches[0], **optimizer_args)
        metrics = optimizer_args | {name: updated[name] for name in _REPORTED}
        metrics["overlong_examples"] = position - progress.position - len(examples)
        metrics["packed_tokens_per_s"] = updated["packed_tokens"] / (time.perf_counter() - began)
        return StepResult(state, Progress(step, position), metrics, [])

    def observe(self, progress: Progress, scores: Mapping[str, Any]) -> Progress:
        """Nothing here depends on the scores."""
        return progress


@dataclasses.dataclass(frozen=True)
class ValidationLoss:
    """An evaluator: the loss of training, as a mean over all trained tokens of held-out trees."""

    scorer: Scorer
    trees: Sequence[Tree]
    overlong: int

    def __call__(self, weights: Params) -> Evaluation:
        total = 0.0
        for first in range(0, len(self.trees), _TREES_AT_ONCE):
            trees = self.trees[first : first + _TREES_AT_ONCE]
            for logprobs in self.scorer.trees(weights, trees, temperature=1.0):
                total -= float(logprobs.sum())
        tokens = sum(int(tree.sampled.sum()) for tree in self.trees)
        counts = {"conversations": len(self.trees), "overlong_examples": self.overlong}
        return Evaluation({"loss": total / tokens, **counts}, predictions=[])


def chain(spans: Sequence[Span]) -> Tree:
    """A tree of one path. The first span is its prompt."""
    nodes = [Node(NO_PARENT), Node(ROOT)]
    nodes[ROOT].add_given(spans[0].tokens)
    for span in spans[1:]:
        if span.fresh:
            nodes.append(Node(len(nodes) - 1, context=NO_CONTEXT))
        if span.trained:
            nodes[-1].add_sampled(span.tokens, [0.0] * len(span.tokens))
        else:
            nodes[-1].add_given(span.tokens)
    return Tree.build(dict(enumerate(nodes)), len(nodes))


def batch_of(trees: Sequence[Tree], response_limit: int, temperature: float = 1.0) -> Batch:
    """A batch of trees that were not sampled."""
    rollouts = tuple(Rollout(Task("", ()), tree, {}, {}) for tree in trees)
    return Batch(rollouts, {}, collections.Counter(), temperature, response_limit)


def _demonstrations(launch: Launch) -> Examples:
    seed = launch.options.seed
    env, tasks = launch.setup.training(seed)
    if not env.demonstrate:
        raise UsageError(
            "This environment scripts no demonstrations. Give it a `demonstrate` function, "
            "or pass conversations as `train_data`."
        )
    rules = launch.setup.rules(env, launch.model)

    def example(position: int) -> Sequence[Span] | None:
        return demonstrate(rules, tasks.at(position), random.Random(f"{seed}/{position}"))

    return example


def _conversations(launch: Launch, renderer: Callable[[], Renderer]) -> Examples:
    """The file is read before `renderer` opens the model."""
    try:
        conversations = read_conversations(launch.values, "train_data")
    except NoConversation as error:
        raise UsageError(f"{error} For questions, pass an `env` with demonstrations.") from None
    with reading("train_data"):
        for conversation in conversations:
            renderer().transcriber.check(conversation)
    conversation_at = shuffled(conversations, launch.options.seed)
    return lambda position: renderer().spans(conversation_at(position))


def _validation(launch: Launch, renderer: Renderer, scorer: Scorer) -> ValidationLoss:
    conversations = read_conversations(launch.values, "eval_data")
    with reading("eval_data"):
        rendered = [renderer.spans(conversation) for conversation in conversations]
    trees = [chain(spans) for spans in rendered if spans]
    if not trees:
        raise UsageError(f"Every conversation of `eval_data` is too long. {_HINT}")
    return ValidationLoss(scorer, trees, overlong=len(rendered) - len(trees))
