"""Work that is left out changes no result."""

import collections
import dataclasses
import threading
from unittest import mock

import chex
import jax
import numpy as np
import pytest

from agentrl_jax import estimators
from agentrl_jax.envs import tool
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.tools.executor import Executor, Job, Outcome
from tests import flat, toys
from tests.test_executor import finish
from tests.test_rollout import TREE, assert_same_trees
from tests.test_update import (
    TURN,
    assert_same_update,
    examples,
    learner_for,
    nudged,
    packed_update,
    totals_of,
    train,
)
from tests.toys import toy_env


def with_equal_rewards(batch, count, credit=estimators.tree_credit):
    """In the first `count` trees."""
    trees = batch.trees
    for i in range(count):
        trees[i] = dataclasses.replace(trees[i], reward=np.full_like(trees[i].reward, 0.1))
    return give_credit(batch.with_trees(trees), credit)


@pytest.mark.parametrize("credit", [estimators.tree_credit, estimators.grpo_credit])
def test_a_tree_without_advantages_is_not_packed_but_still_weighs(credit):
    batch, old = with_equal_rewards(examples(0), 1, credit), toys.random_params()
    totals, minibatch = packed_update(learner_for(skips=True), batch, nudged(old, 1), old)
    assert minibatch.skipped_trees == 1
    assert minibatch.packed_tokens == sum(len(tree.tokens) for tree in batch.trees[1:])
    assert_same_update(totals, *flat.update(TURN, batch, nudged(old, 1), old))


@pytest.mark.parametrize(
    ("changes", "skips"),
    [({}, False), ({"kl_weight": 0.1}, True), ({"entropy_scaling": True}, True)],
)
def test_it_is_packed_if_another_term_may_need_it(changes, skips):
    learner = learner_for(TURN._replace(**changes), skips=skips)
    (minibatch,) = learner.pack(with_equal_rewards(examples(0), 3), trees=3)
    assert minibatch.skipped_trees == 0 < minibatch.packed_tokens


def test_momentum_and_decay_go_on_when_every_tree_is_skipped():
    batches, results = [examples(0), with_equal_rewards(examples(1), 3)], []
    for skips in (False, True):
        learner = learner_for(skips=skips)
        results.append(jax.device_get(train(learner, learner.init(), batches, rate=1e-2)))
    (wanted, all_seen), (got, metrics) = results
    chex.assert_trees_all_equal(got, wanted)
    assert (metrics["skipped_trees"], all_seen["skipped_trees"]) == (3, 0)
    for name in ("loss", "grad_norm", "clip_fraction"):
        assert metrics[name] == all_seen[name]


def test_the_first_mini_batch_needs_no_pass_for_old_logprobs():
    learner, batches = learner_for(), [examples(0), examples(1)]
    state = learner.init()
    (first,), (second,) = (learner.pack(batch, trees=3) for batch in batches)
    with_pass = totals_of(learner, state, learner.score(state.policy, first, "old"))
    without = totals_of(learner, state, first, on_policy=True)
    assert_same_update(without, with_pass.loss, with_pass.gradient)
    with mock.patch.object(learner, "score", wraps=learner.score) as score:
        train(learner, state, batches, rate=1e-6)
    scored = [call.args[1].packed_tokens for call in score.call_args_list]
    assert scored == [second.packed_tokens] != [first.packed_tokens]


def test_a_cached_tool_runs_once_per_tree_and_query_and_gives_the_same_trees():
    def search(task, query: str):
        """Depends on its task."""
        calls.append((task.question, query))
        return toys.echo(query + task.question)

    results = []
    for cache in (False, True):
        calls, using = [], toys.rules(toy_env(tools=[tool(cache=cache)(search)]))
        rollouts, counts = toys.grow(toys.searcher(), trees=3, growth=TREE, using=using)
        assert len(calls) == counts["tool_calls"] - counts["reused_calls"]
        results.append((rollouts, collections.Counter(calls)))
    (wanted, repeated), (got, once) = results
    assert_same_trees(got, wanted)
    assert max(repeated.values()) > 1 and once == dict.fromkeys(repeated, 1)


@pytest.mark.parametrize(
    "failure", [lambda: 1 / 0, threading.Event().wait], ids=["raises", "hangs"]
)
def test_a_failure_is_not_shared_or_remembered(failure):
    memo = {}
    with Executor(workers=2, timeout=0.5) as executor:
        executor.submit("first", [Job("", failure, "key"), Job("", lambda: 1, "key")], memo)
        failed, follower = finish(executor)["first"]
        executor.submit("later", [Job("", lambda: 2, "key"), Job("", lambda: 3, "key")], memo)
        later = finish(executor)["later"]
    assert failed.error and follower == Outcome(1)
    assert later == [Outcome(2), Outcome(2, reused=True)]
