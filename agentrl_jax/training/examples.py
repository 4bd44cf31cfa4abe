"""Examples in tokens, as the trees and batches that a learner takes."""

import collections
import time
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.data.tasks import Task
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_CONTEXT, NO_PARENT, ROOT

TOO_LONG_HINT = "Raise `max_turns`, `max_prompt_tokens` or `max_response_tokens`."
_REPORTED = ("loss", "grad_norm", "skipped_updates", "packed_tokens")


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


def step_metrics(updated: Mapping[str, Any], *, overlong: int, began: float) -> dict[str, Any]:
    """Those of a supervised step, from its update's. It began at this `time.perf_counter`."""
    metrics = {name: updated[name] for name in _REPORTED}
    metrics["overlong_examples"] = overlong
    metrics["packed_tokens_per_s"] = updated["packed_tokens"] / (time.perf_counter() - began)
    return metrics
