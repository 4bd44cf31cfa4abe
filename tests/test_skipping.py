"""Work that is left out changes no result."""

import collections
import dataclasses
import threading

import chex
import jax
import numpy as np
import pytest

from agentrl_jax import estimators
from agentrl_jax.envs import tool
from agentrl_jax.learner.updater import Example
from agentrl_jax.tools.executor import Executor, Job, Outcome
from tests import toys
from tests.test_executor import finish
from tests.test_rollout import TREE, assert_same_trees
from tests.test_update import TURN, assert_same_update, examples, flat_update, nudged, updater_for
from tests.toys import toy_env

SKIPPING = dataclasses.replace(TURN, needs_advantage=True)


def with_equal_rewards(example, credit=estimators.tree_credit):
    tree = dataclasses.replace(example.tree, reward=np.full_like(example.tree.reward, 0.1))
    return Example(tree, jax.device_get(jax.jit(credit)(tree.turns)))


@pytest.mark.parametrize("credit", [estimators.tree_credit, estimators.grpo_credit])
def test_a_tree_without_advantages_is_not_packed_but_still_weighs(credit):
    first, *others = examples(0, credit)
    batch, old = [with_equal_rewards(first, credit), *others], toys.random_params()
    updater, params = updater_for(SKIPPING), nudged(old, 1)
    prepared = updater.prepare(batch)
    scores = updater.score(updater.start(old).params, prepared)
    totals = jax.device_get(updater.totals(updater.start(params), prepared, scores))
    assert prepared.skipped_trees == 1
    assert prepared.packed_tokens == sum(len(tree.tokens) for tree, *_ in others)
    assert_same_update(totals, *flat_update(TURN, batch, params, old))


@pytest.mark.parametrize("objective", [TURN, dataclasses.replace(SKIPPING, kl_weight=0.1)])
def test_it_is_packed_if_another_term_may_need_it(objective):
    prepared = updater_for(objective).prepare([with_equal_rewards(examples(0)[0])])
    assert prepared.skipped_trees == 0 < prepared.packed_tokens


def test_momentum_and_decay_go_on_when_every_tree_is_skipped():
    batches, results = [examples(0), list(map(with_equal_rewards, examples(1)))], []
    for objective in (TURN, SKIPPING):
        updater = updater_for(objective, learning_rate=1e-2)
        prepared = [updater.prepare(batch) for batch in batches]
        results.append(
            jax.device_get(updater.train(updater.start(toys.random_params()), prepared, 1))
        )
    (wanted, all_seen), (got, metrics) = results
    chex.assert_trees_all_equal(got, wanted)
    assert (metrics["skipped_trees"], all_seen["skipped_trees"]) == (3, 0)
    for name in ("loss", "grad_norm", "clip_fraction"):
        assert metrics[name] == all_seen[name]


def test_the_first_mini_batch_needs_no_pass_for_old_logprobs(monkeypatch):
    state = (updater := updater_for()).start(toys.random_params())
    first, second = (updater.prepare(examples(seed)) for seed in range(2))
    with_pass = updater.totals(state, first, updater.score(state.params, first))
    assert_same_update(
        jax.device_get(updater.totals(state, first)), with_pass.loss, with_pass.gradient
    )
    scored, score = [], updater.score
    monkeypatch.setattr(updater, "score", lambda w, batch: scored.append(batch) or score(w, batch))
    updater.train(state, [first, second], 1)
    assert [batch is second for batch in scored] == [True]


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
