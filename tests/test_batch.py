"""The edits that a user's stage makes to a batch."""

import json
import re

import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax.base.errors import UsageError
from agentrl_jax.rollout.batch import Batch, Rollout
from tests import toys


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    rollouts = tuple(Rollout(toys.task(i), toys.random_tree(rng), {}, {}) for i in range(2))
    return Batch(rollouts, {}, {}, temperature=1.0, response_limit=64)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda b: b.with_rollouts(b.trees), "`rollouts` must be items of a batch"),
        (lambda b: b.with_trees(b.rollouts), "`trees` must be trees"),
        (lambda b: b.with_trees(b.trees[:1]), "`trees` needs one item for each of the 2 rollouts"),
        (lambda b: b.with_column("turn", "x", [np.zeros(8)] * 2), "`level` must be"),
        (lambda b: b.with_column("per_turn", "x", [np.zeros(8)]), "`values` needs one item"),
        (lambda b: b.with_column("per_row", "x", [1.0, 0.0]), "shape () for rollout 0"),
        (
            lambda b: b.with_column("per_token", "x", [np.zeros(8)] * 2),
            "`values` has the shape (8,)",
        ),
        (lambda b: b.with_metrics(lengths=np.zeros(2)), "`lengths` must be one number"),
    ],
)
def test_a_wrong_edit_names_its_argument(batch, edit, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        edit(batch)


def test_metrics_from_numpy_and_jax_can_be_logged(batch):
    batch = batch.with_metrics(mean=np.float32(0.5), count=jnp.int32(3), plain=2)
    assert json.dumps(batch.metrics) == '{"mean": 0.5, "count": 3, "plain": 2}'
