"""Trees that carry over an update."""

import contextlib
import itertools
import json
import threading

import chex
import numpy as np
import pytest

from agentrl_jax.data.tasks import Task
from agentrl_jax.learner.correction import Corrected
from agentrl_jax.methods.presets import method_of
from agentrl_jax.rollout.carrying import CarryingSampler, Seat
from agentrl_jax.rollout.engine import step_key
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.runs.folder import RunFolder
from tests import reference, toys
from tests.commands import weights
from tests.test_step import SMALL, train_toy
from tests.toys import toy_env


def task_at(position):
    return Task(toys.task(position).question, (str(position),), "toy")


def positions_of(batch):
    return [int(rollout.task.answers[0]) for rollout in batch]


class Steps(contextlib.AbstractContextManager):
    """Batches of 4 trees, for which 5 grow."""

    def __init__(self, env=None, max_staleness=2, first_position=0, **options):
        arguments = toys.model(), toys.rules(env), Growth(3, 1, 2)
        options = {"decode_slots": 16, "deterministic": True} | options
        self.sampler = CarryingSampler(
            *arguments, tasks=task_at, max_staleness=max_staleness, **options
        )
        self.sampler.reserve(4)
        self.stream = itertools.count(first_position)
        self.carried = ()

    def __exit__(self, *_):
        self.sampler.close()

    def grow(self, version, params=None):
        batch, self.carried = self.sampler.grow_on(
            params or toys.searcher(),
            self.carried,
            lambda count: itertools.islice(self.stream, count),
            step_key(0, version),
            trees=4,
            version=version,
        )
        return batch


def test_a_slow_reward_holds_up_no_step_until_its_tree_is_due():
    may_end, calls = threading.Event(), []

    def reward(task, episode):
        if task.answers == ("1",):
            calls.append(may_end.wait(280))
        return 0.0

    with Steps(toy_env(reward=reward), deterministic=False) as steps:
        assert positions_of(steps.grow(0)) == [0, 2, 3, 4]
        assert positions_of(steps.grow(1)) == [5, 6, 7, 8]
        threading.Timer(1, may_end.set).start()  # The four new trees would be ready before that.
        third = positions_of(steps.grow(2))
    assert third[0] == 1 and sorted([*third[1:], steps.carried[0].position]) == [9, 10, 11, 12]
    assert calls == [True] * 5  # Those that began in the first step were not run again.


def test_each_token_has_the_logprob_of_the_weights_that_sampled_it():
    by_version = [toys.searcher() for _ in range(4)]
    for version, params in enumerate(by_version):
        params["lm_head"][toys.ids("x", "<search>")] *= 1 + 0.02 * version
    mixed_trees = 0
    with Steps() as steps:
        for version, params in enumerate(by_version):
            for tree in steps.grow(version, params).trees:
                mixed_trees += len(set(tree.data["version"][list(tree.paths)[1:]])) > 1
                for leaf in tree.leaves:
                    tokens, sampled = toys.path(tree, leaf), toys.path(tree, leaf, "sampled")
                    fresh = np.array(
                        [reference.logprobs(toys.CONFIG, x, tokens) for x in by_version]
                    )
                    recorded = toys.path(tree, leaf, "logprobs")
                    fits = np.abs(fresh - recorded) < 1e-4
                    assert fits[:, sampled].any(axis=0).all()
                    if tree.length[leaf]:  # A turn has the version of its first token.
                        assert fits[tree.data["version"][leaf], -tree.length[leaf]]
    assert mixed_trees


def as_saved(seats):
    return [Seat(*fields) for fields in json.loads(json.dumps(seats))]


def test_a_new_sampler_goes_on_from_the_record_as_the_old_one_does():
    with Steps() as straight:
        for version in range(4):
            straight.grow(version)
            position = next(straight.stream)
            straight.stream = itertools.count(position)
            with Steps(first_position=position) as resumed:
                resumed.carried = as_saved(straight.carried)
                got, wanted = resumed.grow(version + 1), straight.grow(version + 1)
            chex.assert_trees_all_equal(got.trees, wanted.trees)
            assert got.counts == wanted.counts and resumed.carried == straight.carried


def test_a_tree_whose_tool_now_answers_otherwise_starts_again(caplog):
    with Steps() as before, Steps(toy_env(lambda query: "changed"), 1, 5) as after:
        before.grow(0)
        after.carried = (seat,) = as_saved(before.carried)
        batch = after.grow(1)
    assert batch.counts["restarted_trees"] == 1 and "start again" in caplog.text
    assert positions_of(batch)[0] == seat.position
    assert set(batch[0].tree.data["version"][list(batch[0].tree.paths)[1:]]) == {1}


def test_a_run_resumes_exactly(toy_folder, tmp_path):
    settings = SMALL | {"max_staleness": 2, "deterministic": True, "learning_rate": 1e-4}
    train_toy(toy_folder, tmp_path / "straight", "at2po", 4, **settings)
    train_toy(toy_folder, tmp_path / "resumed", "at2po", 2, **settings)
    train_toy(toy_folder, tmp_path / "resumed", "at2po", 4, **settings)
    chex.assert_trees_all_equal(weights(tmp_path / "straight"), weights(tmp_path / "resumed"))
    first, _, third, _ = RunFolder(tmp_path / "resumed").read_metrics()
    assert first["staleness"] == third["restarted_trees"] == 0 < third["staleness"]
    assert first["correction_weight"] == pytest.approx(1, abs=1e-4)
    assert first["logprob_gap"] < 1e-4 < third["logprob_gap"]


@pytest.mark.parametrize(
    ("settings", "bounds"),
    [
        ({}, None),
        ({"max_staleness": 1}, (None, 2)),
        ({"max_staleness": 1, "correction": "none"}, None),
        ({"correction": "mask"}, (0.5, 5)),
        ({"correction": "truncate", "correction_high": 3}, (None, 3)),
    ],
)
def test_a_staleness_brings_a_correction_unless_one_is_chosen(settings, bounds):
    (term,) = method_of(settings).objective.terms
    assert ((term.low, term.high) if isinstance(term, Corrected) else None) == bounds
