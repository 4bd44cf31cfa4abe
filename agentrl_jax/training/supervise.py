"""One step of supervised training, through the same packed update."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.estimators.losses import likelihood_loss
from agentrl_jax.learner.update import TrainState
from agentrl_jax.learner.updater import Example, UpdateOptions, Updater
from agentrl_jax.methods.method import Objective
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.parallel.replicas import Replicas
from agentrl_jax.training.loop import StepResult
from agentrl_jax.training.stream import draw
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_CONTEXT, NO_PARENT, ROOT

_REPORTED = ("learning_rate", "loss", "grad_norm", "skipped_updates", "packed_tokens")


class Supervise:
    """A `loop.Trainer`. `examples(position)` gives a prompt and what follows; None if too long."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: str,
        replicas: Replicas,
        examples: Callable[[int], Sequence[Span] | None],
        options: UpdateOptions,
        *,
        batch_size: int,
        width: int,
    ):
        self._examples, self._batch_size = examples, batch_size
        self.memory: Mapping[str, Any] = {}
        objective = Objective(likelihood_loss, "token-mean")
        self.updater = Updater(
            config, dtype, replicas, objective, options, most_rows=batch_size, width=width
        )

    def observe(self, scores: Mapping[str, Any]) -> None:
        """Nothing here depends on them."""

    def step(self, state: TrainState, step: int, position: int) -> StepResult:
        began = time.perf_counter()
        hint = "Raise --max_turns or the --max_*_tokens limits."
        examples, after = draw(self._examples, position, self._batch_size, hint)
        batch = self.updater.prepare([Example(chain(spans)) for spans in examples])
        state, updated = self.updater.train(state, [batch], step)
        record = {name: updated[name] for name in _REPORTED} | {
            "overlong_examples": after - position - len(examples),
            "packed_tokens_per_s": batch.packed_tokens / (time.perf_counter() - began),
        }
        return StepResult(state, after, record, [])


def chain(spans: Sequence[Span]) -> Tree:
    """A tree of one path. The first span is its prompt."""
    nodes = [Node(NO_PARENT), Node(ROOT)]
    nodes[ROOT].add_given(spans[0].tokens)
    for tokens, trained, fresh in spans[1:]:
        if fresh:
            nodes.append(Node(len(nodes) - 1, context=NO_CONTEXT))
        if trained:
            nodes[-1].add_sampled(tokens, [0.0] * len(tokens))
        else:
            nodes[-1].add_given(tokens)
    return Tree.build(dict(enumerate(nodes)), len(nodes))
