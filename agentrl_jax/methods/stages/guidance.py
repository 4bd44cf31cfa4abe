"""Stages in which an expert takes some of the turns."""

import dataclasses
import functools
import random
from collections.abc import Sequence
from typing import Any, ClassVar

from agentrl_jax.agents.rules import Rules
from agentrl_jax.base.copies import detached
from agentrl_jax.base.errors import Halt, UsageError, blamed
from agentrl_jax.data.tasks import Task
from agentrl_jax.methods.experts import Expert
from agentrl_jax.methods.stages.named import NamedStage, need_own_prompt, positive
from agentrl_jax.methods.stages.stage import Context, Grow, Situation, lacking
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.rollout.metrics import share
from agentrl_jax.rollout.starts import GIVEN, Start
from agentrl_jax.text.chat import Message
from agentrl_jax.tree.tree import Node, Tree


@dataclasses.dataclass(frozen=True)
class ExpertStarts(NamedStage):
    """Starts each chain near the end of a demonstration, and further back in time (after IPA).

    Its state is the number of the demonstration's last turns that are left to the policy. It starts
    at 1. That it is one number for all tasks, and the rule by which it grows, are our choices.

    Attributes:
      chains: for each task.
      advance_at: once this share of a step's episodes has a positive reward, one more turn is left.
    """

    comes_first: ClassVar[bool] = True
    chains: int
    advance_at: float = 0.6

    def check(self, situation: Situation) -> None:
        need_own_prompt(situation)
        if not situation.env.demonstrate:
            raise lacking("an environment that can `demonstrate`")

    def init(self) -> int:
        return 1

    def around_growing(self, grow: Grow, state: int, context: Context) -> Grow:
        def start_of(task: Task) -> Start:
            assert context.rules.env.demonstrate
            rng = random.Random(int(context.rng.integers(2**32)))
            with blamed("The environment's `demonstrate`"):
                moves = list(context.rules.env.demonstrate(detached(task), rng))
            return Start(moves[:-state], trained=True)

        def grow_from_starts(tasks: Sequence[Task] | None = None, **limits: Any) -> Batch:
            tasks = context.draw() if tasks is None else tasks
            return grow(tasks, starts=[[start_of(x)] * self.chains for x in tasks], **limits)

        return grow_from_starts

    def apply(self, batch: Batch, state: int, context: Context) -> tuple[Batch, int]:
        solved = share(x.reward > 0 for rollout in context.grown for x in rollout.scores.values())
        advances = solved >= self.advance_at and state < context.rules.depth
        return batch.with_metrics(policy_turns=state), state + 1 if advances else state


@dataclasses.dataclass(frozen=True)
class ExpertLabels(NamedStage):
    """Lets an expert take some turns, and trains on its reply in every state (after DAgger).

    Attributes:
      chains: for each task.
      expert: an `Expert`, or a source that it takes. It must write as the policy is to.
      model: as the expert's server names it.
      fade_steps: over which its chance of taking a turn falls from 1 to 0. This line is our choice.
    """

    comes_first: ClassVar[bool] = True
    chains: int
    expert: Any = None
    model: str | None = None
    fade_steps: int = positive(10)

    def check(self, situation: Situation) -> None:
        need_own_prompt(situation)
        assert self._expert

    def around_growing(self, grow: Grow, state: Any, context: Context) -> Grow:
        def draw_start() -> Start:
            takes = context.rng.random(context.rules.depth) < self._chance(context.step)
            return Start([self._expert if x else None for x in takes], trained=True)

        def grow_together(tasks: Sequence[Task] | None = None, **limits: Any) -> Batch:
            tasks = context.draw() if tasks is None else tasks
            starts = [[draw_start() for _ in range(self.chains)] for _ in tasks]
            return grow(tasks, starts=starts, **limits)

        return grow_together

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        states = [_states_of_the_policy(rollout) for rollout in batch]
        distinct = {ascii(messages): messages for own in states for messages in own.values()}
        replies = dict(zip(distinct, self._expert.ask_all([*distinct.values()]), strict=True))
        failures = list(replies.values()).count(None)
        if 2 * failures > len(replies):
            raise Halt(f"The expert gave no label for {failures} of {len(replies)} states.")
        trees = []
        for rollout, own in zip(batch, states, strict=True):
            labels = {node: replies[ascii(messages)] for node, messages in own.items()}
            trees.append(_labelled(rollout.tree, labels, context.rules))
        metrics = {"expert_labels": len(replies) - failures, "expert_failures": failures}
        batch = batch.with_metrics(expert_share=self._chance(context.step), **metrics)
        return batch.with_trees(trees), state

    @functools.cached_property
    def _expert(self) -> Expert:
        if self.expert is None:
            raise UsageError("""DAgger needs `stage_args='{"expert": "file.py:function"}'`.""")
        is_made = isinstance(self.expert, Expert)
        return self.expert if is_made else Expert(self.expert, model=self.model)

    def _chance(self, step: int) -> float:
        return max(0.0, 1 - (step - 1) / self.fade_steps)


def _states_of_the_policy(rollout: Rollout) -> dict[int, Sequence[Message]]:
    """For each turn that the policy took, the messages before it."""
    tree = rollout.tree
    states: dict[int, Sequence[Message]] = {}
    for leaf in tree.leaves:
        messages = rollout.episodes[leaf].messages
        spoken = [i for i, x in enumerate(messages) if x["role"] == "assistant"]
        played = [i for i in spoken if not messages[i].get("history")]
        for node, place in zip(tree.paths[leaf][1:], played, strict=False):
            if GIVEN not in tree.annotations or not tree.annotations[GIVEN][node]:
                states[node] = messages[:place]
    return states


def _labelled(tree: Tree, labels: dict[int, str | None], rules: Rules) -> Tree:
    """Every turn becomes mere context, and gets a sibling that holds the expert's reply."""
    slots, nodes = len(tree.parent), tree.nodes()
    for i, node in list(nodes.items()):
        if not any(node.sampled):
            continue
        prompt = node.tokens[: node.sampled.index(True)]  # A rebuilt context, if it has one.
        reply = tree.at_sampled(i, tree.tokens).tolist()
        if i in labels:
            text, lead = labels[i], rules.chat.lead(prompt or nodes[node.parent].tokens)
            reply = [] if text is None else rules.dialogue.tokens_of(text, lead)
        if reply:
            label = nodes[slots + i] = Node(node.parent, context=node.context)
            label.add_given(prompt)
            label.add_sampled(reply, [float("nan")] * len(reply))
        node.sampled = [False] * len(node.tokens)
        node.logprobs = [0.0] * len(node.tokens)
    return Tree.build(nodes, 2 * slots)
