"""Supervised training, through the same packed update."""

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
from agentrl_jax.data.examples import Example
from agentrl_jax.data.order import shuffled
from agentrl_jax.data.stream import draw
from agentrl_jax.envs.options import EnvOptions
from agentrl_jax.evaluation.evaluator import Evaluation
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.objective import Likelihood, Objective
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.state import TrainState
from agentrl_jax.training import offline
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.conversations import (
    Renderer,
    make_renderer,
    read_conversations,
    read_examples,
    settings_with_conversations,
)
from agentrl_jax.training.examples import TOO_LONG_HINT, batch_of, chain, step_metrics
from agentrl_jax.training.launch import Launch
from agentrl_jax.training.loop import Evaluator, Loop, StepResult, Trainer
from agentrl_jax.training.options import ObjectiveOptions, SftOptions
from agentrl_jax.training.settings import SFT
from agentrl_jax.tree.tree import Tree

Examples = Callable[[int], Sequence[Span] | None]  # By position. None, if it is too long.
_Assembled = tuple[Trainer, Callable[[], Evaluator]]  # And what makes its validation.
_OBJECTIVE = Objective((Likelihood(),), "token-mean")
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
        supervise("out/warm", None, "pairs.jsonl", run_dir="out/dpo", steps=100, objective="dpo")

    Args:
      model, run_dir, steps: as for `train`.
      env: an `Environment` or its name. None is enough for conversations.
      tasks: a file of conversations. Or tasks as for `train`, for which `env` scripts its
        demonstrations. None, if it also generates them.
      **options: any flag of `agentrl sft`, but for those that choose devices and hosts. With
        `objective` as "weighted", "dpo" or "kto", the file's records have a weight, are pairs,
        or have a label.

    Returns:
      The metrics of the last step, with its "step" and the "run_dir".
    """
    named = {"run_dir": run_dir, "steps": steps}
    given = options | {name: value for name, value in named.items() if value is not None}
    with shown_by_default(), keeping_warnings(setting_warnings()):
        return _supervise(Launch(SFT, model, env, tasks, given))


def _supervise(launch: Launch) -> dict[str, Any]:
    objective = build(ObjectiveOptions, launch.values)
    objective.refuse_unread()
    has_env = bool(build(EnvOptions, launch.values).name)
    setup = launch.setup if has_env else None
    in_files = settings_with_conversations(launch.values, setup)
    renderer = functools.cache(lambda: make_renderer(setup, launch.values, launch.model))
    assemble = _on_likelihood if objective.objective == "likelihood" else _offline
    trainer, validation = assemble(launch, renderer, "train_data" in in_files)
    evaluator: Any
    if launch.options.eval_every and "eval_data" in in_files:
        evaluator = validation()
    elif launch.options.eval_every and not has_env:
        raise UsageError("`eval_every` needs an `env`, or conversations as `eval_data`.")
    else:
        evaluator = launch.evaluator(has_env=has_env)
    return Loop(trainer, launch.writer(has_env=has_env), launch.options, evaluator).run("sft")


def _on_likelihood(launch: Launch, renderer: Callable[[], Renderer], has_file: bool) -> _Assembled:
    batch_size = build(SftOptions, launch.values).prompts_per_step
    response_limit = build(Limits, launch.values).max_response_tokens
    if has_file:
        examples = _conversations(launch, renderer)
    elif build(EnvOptions, launch.values).name:
        examples = _demonstrations(launch)
    else:
        raise UsageError(
            "Pass `env` to train on its demonstrations, or `train_data` with conversations."
        )
    learner = launch.learner(_OBJECTIVE)
    trainer = Supervise(learner, examples, batch_size, response_limit, launch.optimizer_args)
    return trainer, lambda: _validation(launch, renderer(), learner.scorer)


def _offline(launch: Launch, renderer: Callable[[], Renderer], has_file: bool) -> _Assembled:
    options = build(ObjectiveOptions, launch.values)
    batch_size = build(SftOptions, launch.values).prompts_per_step
    response_limit = build(Limits, launch.values).max_response_tokens
    if not has_file:
        raise UsageError(f"`objective={options.objective}` needs a file as `train_data`.")
    if options.objective == "kto" and batch_size < 2:
        raise UsageError("KTO compares examples, so `prompts_per_step` must be at least 2.")
    training = _checked_examples(launch, renderer, "train_data")
    learner = launch.learner(offline.objective_of(options))
    loss = offline.loss_of(options, training)

    def stream(examples: Sequence[Example]) -> offline.Examples:
        order = {"batch_size": batch_size, "seed": launch.options.seed}
        return offline.Examples(examples, renderer(), learner.scorer, **order)

    def validation() -> offline.OfflineValidation:
        held_out = _checked_examples(launch, renderer, "eval_data")
        return offline.OfflineValidation(stream(held_out), loss)

    examples = stream(training)
    trainer = offline.Offline(learner, examples, loss, response_limit, launch.optimizer_args)
    return trainer, validation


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
        examples, position = draw(self.examples, progress.position, self.batch_size, TOO_LONG_HINT)
        batch = batch_of([chain(spans) for spans in examples], self.response_limit)
        minibatches = self.learner.pack(batch, trees=self.batch_size)
        if not minibatches:
            raise UsageError(f"No example of step {step} has an assistant's turn to train on.")
        optimizer_args = self.optimizer_args(step)
        state, updated = self.learner.update(state, minibatches[0], **optimizer_args)
        overlong = position - progress.position - len(examples)
        metrics = optimizer_args | step_metrics(updated, overlong=overlong, began=began)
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

    def __call__(self, state: TrainState) -> Evaluation:
        total = 0.0
        for first in range(0, len(self.trees), _TREES_AT_ONCE):
            trees = self.trees[first : first + _TREES_AT_ONCE]
            for logprobs in self.scorer.trees(state.policy, trees, temperature=1.0):
                total -= float(logprobs.sum())
        tokens = sum(int(tree.sampled.sum()) for tree in self.trees)
        counts = {"conversations": len(self.trees), "overlong_examples": self.overlong}
        return Evaluation({"loss": total / tokens, **counts}, predictions=[])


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


def _checked_examples(
    launch: Launch, renderer: Callable[[], Renderer], setting: str
) -> list[Example]:
    examples = read_examples(launch.values, setting)
    with reading(setting):
        for conversation in (each for example in examples for each in example.conversations):
            renderer().transcriber.check(conversation)
    return examples


def _validation(launch: Launch, renderer: Renderer, scorer: Scorer) -> ValidationLoss:
    conversations = read_conversations(launch.values, "eval_data")
    with reading("eval_data"):
        rendered = [renderer.spans(conversation) for conversation in conversations]
    trees = [chain(spans) for spans in rendered if spans]
    if not trees:
        raise UsageError(f"Every conversation of `eval_data` is too long. {TOO_LONG_HINT}")
    return ValidationLoss(scorer, trees, overlong=len(rendered) - len(trees))
