"""What the stages make of failed episodes, and of a user's code that changes its task."""

from unittest import mock

import numpy as np
import pytest

from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.reward import Score
from agentrl_jax.methods.stages import filters, signals
from agentrl_jax.methods.stages.stage import Context
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.training.examples import batch_of
from tests import toys

TREE = toys.random_tree(np.random.default_rng(0))


def batch_with(rollout):
    return batch_of([TREE], 128).with_rollouts([rollout])


def context_with(scorer=None, rules=None):
    return Context(1, np.random.default_rng(0), mock.Mock(), scorer, rules, {}, None)


@pytest.mark.parametrize(
    ("episodes", "rewards", "kept"), [(2, [0, 1], 1), (2, [1, 1], 0), (1, [1], 1), (2, [1], 0)]
)
def test_refilling_keeps_a_single_path_only_if_it_never_had_rivals(episodes, rewards, kept):
    scores = dict(enumerate(map(Score, rewards)))
    batch = batch_with(Rollout(Task("q"), TREE, dict.fromkeys(range(episodes)), scores))
    grow = filters.Refill(0, 0).around_growing(lambda tasks: batch, None, context_with())
    assert len(grow()) == kept


def test_a_hint_cannot_change_its_task():
    task = Task("q", columns={"hints": ["psst"]})
    rules = toys.rules(toys.toy_env(hint=lambda task: task.columns["hints"].pop()))
    scorer = mock.Mock()
    scorer.trees = lambda weights, trees, temperature: [tree.logprobs for tree in trees]
    batch = batch_with(Rollout(task, TREE, {}, {}))
    signals.HintEvidence().apply(batch, None, context_with(scorer, rules))
    assert task.columns == {"hints": ["psst"]}
