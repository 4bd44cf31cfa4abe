"""Stages that run a scoring pass, and leave its result in a column for credit or the loss."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentrl_jax.base.copies import detached
from agentrl_jax.base.errors import Halt, UsageError, blamed
from agentrl_jax.envs.roles import POLICY
from agentrl_jax.methods.credit import SIGNAL
from agentrl_jax.methods.stages import probes
from agentrl_jax.methods.stages.named import need_own_prompt
from agentrl_jax.methods.stages.policies import only_of
from agentrl_jax.methods.stages.stage import Context, Situation, Stage, lacking
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout.batch import ADVANTAGE, Batch
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import ROOT


@dataclasses.dataclass(frozen=True)
class AnswerGain(Stage):
    """How much each turn, with its observation, raises the gold answer's mean log-probability.

    Without `of_logs`, it is how much the turn raises the exponential of that.
    """

    of_logs: bool

    def check(self, situation: Situation) -> None:
        if not situation.has_answers:
            raise lacking("tasks with answers")
        _check_context_grows(situation)

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        asked = []
        for rollout in batch:
            task = rollout.task
            if not task.answers:
                raise Halt(
                    f"This method scores the gold answer, and {task.question!r:.60} has none."
                )
            asked.append(probes.with_answers(rollout.tree, context.rules, task.answers[0]))
        gains = []
        for tree, means in zip(batch.trees, _mean_logprobs(asked, batch, context), strict=True):
            after_turn = means[len(tree.parent) :]
            if not self.of_logs:
                after_turn = np.exp(after_turn)
            gains.append(np.where(probes.is_inner(tree), after_turn - after_turn[tree.parent], 0))
        return batch.with_column("per_turn", SIGNAL, gains), state


@dataclasses.dataclass(frozen=True)
class ObservationGain(Stage):
    """How much likelier each turn's observation makes the next turn than a placeholder would."""

    def check(self, situation: Situation) -> None:
        _check_context_grows(situation)

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        blinded = [probes.with_blinded_turns(tree, context.rules) for tree in batch.trees]
        gains = []
        for tree, means in zip(batch.trees, _mean_logprobs(blinded, batch, context), strict=True):
            size = len(tree.parent)
            seeing, blind = means[:size], means[2 * size :]
            is_later = (tree.parent > ROOT) & (tree.sampled_counts > 0)
            totals = np.bincount(tree.parent[is_later], (seeing - blind)[is_later], size)
            children = np.bincount(tree.parent[is_later], minlength=size)
            gains.append(totals / np.maximum(children, 1))
        return batch.with_column("per_turn", SIGNAL, gains), state


@dataclasses.dataclass(frozen=True)
class HintEvidence(Stage):
    """Each turn's log-probability with the environment's hint in the prompt, less the sampler's."""

    def check(self, situation: Situation) -> None:
        if not situation.env.hint:
            raise lacking("an environment with a `hint`")
        _check_context_grows(situation)

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        rules = context.rules
        assert rules.env.hint
        with blamed("The environment's hint"):
            prompts = [rules.prompt(x.task, rules.env.hint(detached(x.task))) for x in batch]
        prompts = hosts.exchange(prompts)[0]  # All hosts must pack alike.
        hinted = list(map(probes.with_prompt, batch.trees, prompts))
        scored = context.scorer.trees(context.train_state.policy, hinted, batch.temperature)
        evidence = [
            probes.turn_means(probe, logprobs - probe.logprobs) * probe.sampled_counts
            for probe, logprobs in zip(hinted, scored, strict=True)
        ]
        return batch.with_column("per_turn", SIGNAL, evidence), state


@dataclasses.dataclass(frozen=True)
class CriticValue(Stage):
    """The value at the last token before each turn, from the head of the policy that took it."""

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        columns = [np.zeros(len(tree.parent), np.float32) for tree in batch.trees]
        for policy in (POLICY, *context.train_state.others):
            weights = context.train_state.of(policy).with_critic
            trees = batch.trees
            if context.train_state.others:
                trees = [only_of(policy, rollout, context.rules.policies) for rollout in batch]
            scored = context.scorer.trees(weights, trees, batch.temperature, "values")
            for tree, by_token, by_turn in zip(trees, scored, columns, strict=True):
                for node in tree.paths:
                    if len(values := tree.at_sampled(node, by_token)):
                        by_turn[node] = values[0]
        return batch.with_column("per_turn", SIGNAL, columns), state


@dataclasses.dataclass(frozen=True)
class Teacher(Stage):
    """Adds to each token's advantage a teacher's log-probability of it, less the sampler's."""

    teacher: Any

    def check(self, situation: Situation) -> None:
        if not self.teacher:
            raise UsageError("A method with `signal=teacher`, such as opd, needs `teacher=MODEL`.")

    def frozen_models(self) -> Mapping[str, Any]:
        return {"teacher": self.teacher}

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        teacher = context.frozen["teacher"]
        batch = teacher.scorer.score(teacher.weights, batch, "teacher")
        advantages = [x.per_token["teacher"] - x.tree.logprobs for x in batch]
        return batch.with_column("per_token", ADVANTAGE, advantages), state


BY_NAME: dict[str, Stage] = {
    "answer_gain": AnswerGain(of_logs=True),
    "answer_probability": AnswerGain(of_logs=False),
    "observation": ObservationGain(),
    "hint": HintEvidence(),
    "critic": CriticValue(),
}


def _mean_logprobs(trees: Sequence[Tree], batch: Batch, context: Context) -> list[np.ndarray]:
    """Per tree, [N] the mean log-probability of each node's scored tokens, under the policy."""
    scored = context.scorer.trees(context.train_state.policy, trees, batch.temperature)
    return list(map(probes.turn_means, trees, scored))


def _check_context_grows(situation: Situation) -> None:
    need_own_prompt(situation)
    if situation.env.context:
        raise lacking("a context that grows, and this one is rebuilt each turn")
