"""Paths that begin with given replies, forks inside a turn, and tokens that are taken back."""

import dataclasses

import jax
import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Move
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.rollout.grafting import grafted
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.revising import Revising
from tests import toys

LIMITS = {"max_turns": 3, "max_prompt_tokens": 64, "max_turn_tokens": 12}
CALL = toys.ids("<search>", "x", "</search>")
PARAMS = toys.rambler(toys.CONFIG)


def grow(starts=None, *, env=None, growth=None, params=PARAMS, limits=LIMITS):
    model = toys.model(params)
    sampler = arl.Sampler(
        model, env or toys.toy_env(), growth or Growth(chains=4), limits=limits, decode_slots=16
    )
    return sampler.grow(params, [toys.task(1)], jax.random.key(0), starts=starts and [starts])


def assert_scored_as_sampled(batch, params=PARAMS):
    (tree,) = batch.trees
    (scored,) = Scorer(toys.model(params), 512).trees(params, [tree], 1.0)
    drawn = tree.sampled & np.isfinite(tree.logprobs)
    assert drawn.any()
    np.testing.assert_allclose(scored[drawn], tree.logprobs[drawn], atol=1e-4)


def first_turn(tree, path):
    return next(x for x in tree.paths if x and tree.data["path"][x] == path and not tree.parent[x])


def test_each_kind_of_reply_runs_its_tool_and_is_only_context():
    kinds = [CALL, "<search>x</search> and more", Move("search", {"query": "x"})]
    kinds.append(lambda messages: f"<search>{'x' * len(messages)}</search>")
    batch = grow([arl.Start([reply]) for reply in kinds], env=toys.toy_env(answer_format="plain"))
    tree = batch[0].tree
    for path in range(4):
        node = first_turn(tree, path)
        wanted = f"<search>x</search> <result>\n{toys.echo('x')}\n</result>"
        assert toys.text(tree.tokens[tree.span(node)]) == wanted
        assert tree.annotations["given"][node] == 1 and not tree.sampled_counts[node]
    assert tree.annotations["given"].sum() == 4
    assert_scored_as_sampled(batch)


def test_a_policy_may_take_a_turn_before_a_given_one_which_is_then_trained():
    batch = grow([arl.Start([None, CALL], trained=True)], limits=LIMITS | {"max_turn_tokens": 40})
    tree = batch[0].tree
    assert np.isfinite(tree.at_sampled(1, tree.logprobs)).all()
    assert tree.at_sampled(2, tree.tokens).tolist() == CALL
    assert np.isnan(tree.at_sampled(2, tree.logprobs)).all()
    assert np.isfinite([batch.metrics["entropy"], *tree.entropy]).all()


def test_a_fork_inside_a_turn_keeps_its_tokens_and_then_goes_its_own_way():
    source = grow()[0]
    node = next(x for x, path in source.tree.paths.items() if len(path) == 3)
    batch = grow([source.start_at(node, 2)] * 4)
    kept = toys.path(source.tree, node)[: source.tree.path_length(source.tree.parent[node]) + 2]
    texts = [toys.path(batch[0].tree, leaf).tolist() for leaf in batch[0].tree.leaves]
    assert all(text[: len(kept)] == kept.tolist() for text in texts)
    assert len({tuple(text) for text in texts}) > 1
    for leaf in batch[0].tree.leaves:
        assert not toys.path(batch[0].tree, leaf, "sampled")[: len(kept)].any()
    assert_scored_as_sampled(batch)


def test_an_opening_that_ends_within_a_stop_string_still_stops_there():
    params = toys.scripted({toys.ANY: ["x"], "sea": ["rch"], "rch": [">\n"]})
    start = arl.Start(opening=toys.ids("<search>", "x", "</", "sea"), single_turn=True)
    (episode,) = grow([start], params=params)[0].episodes.values()
    assert (episode.calls, episode.end) == (1, "cut")


def test_a_reply_over_the_limit_ends_the_episode_there():
    (episode,) = grow([arl.Start(["x" * 50])])[0].episodes.values()
    assert (episode.end, episode.texts("assistant")) == ("turn_limit", ["x" * 12])


@pytest.mark.parametrize("expert", [lambda messages: 1 / 0, lambda messages: 7])
def test_an_expert_that_fails_costs_only_its_own_path(expert):
    batch = grow([arl.Start([expert]), arl.Start(), arl.Start()])
    (failure,) = batch[0].failures.values()
    assert failure.error.startswith("The expert failed") and len(batch[0].tree.leaves) == 2
    assert batch.metrics["failed_episodes"] == 1


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([arl.Start()] * 5, "from 1 to 4"),
        (["text"], "lists of Start"),
        ([arl.Start("text")], "must be a list"),
        ([arl.Start([[9999]])], "must be token ids"),
        ([arl.Start(opening=[-1])], "opening must be"),
    ],
)
def test_bad_starts_are_refused(starts, message):
    with pytest.raises(UsageError, match=message):
        grow(starts)


def test_grafting_shares_the_prefix_and_leaves_out_a_branch_with_another_past():
    source = grow()[0]
    node = next(x for x, path in source.tree.paths.items() if len(path) == 3)
    starts = [source.start_at(node)] * 2
    joined = grafted(source, grow(starts)[0], [node, node])
    tree = joined.tree
    assert list(tree.parent).count(source.tree.parent[node]) == 3
    assert set(joined.scores) == set(joined.episodes) == set(tree.leaves) and len(tree.leaves) == 6
    assert_scored_as_sampled(grow().with_rollouts([joined]))

    other = grow(starts, env=toys.toy_env(search=lambda query: "Doc"))[0]
    assert grafted(source, other, [node, node]).tree.leaves == source.tree.leaves


RULES = Revising(least_tokens=4, window=2, flatness=0.1, most_tokens=9, sameness=0.3, resamples=2)


def test_thinking_stalls_at_the_first_flat_window():
    assert RULES.stall([], [0, 1, 0, 0.5, 0.55, 0.5, 1]) == 6
    assert RULES.stall([], [0, 0.1, 0, 0.1]) is None
    assert RULES.stall([[5.0]], [0, 0.1, 0, 0.1]) == 4  # An earlier turn widens the scale.
    assert RULES.stall([], [0, 1] * 6) == 9


def test_a_turn_repeats_if_its_geometric_mean_is_near_the_last_but_not_equal():
    assert RULES.repeats([[0, 1], [0.25, 1]], [0.36, 1])  # 0.5 and 0.6
    assert not RULES.repeats([[0, 1], [0.25, 1]], [0.81, 1])  # 0.5 and 0.9
    assert not RULES.repeats([[0, 1], [0.25, 1]], [1, 0.25])
    assert not RULES.repeats([], [0.2, 0.3])


def revising(**changes):
    return Growth(chains=4, head_entropy=True, revising=dataclasses.replace(RULES, **changes))


def test_a_discarded_turn_never_reaches_its_tool_and_is_sampled_anew():
    queries = []
    env = toys.toy_env(search=lambda query: queries.append(query) or "Doc")
    batch = grow(env=env, growth=revising(sameness=2.0))
    assert batch.counts["resampled_turns"] > 4
    assert len(queries) == sum(episode.calls for episode in batch[0].episodes.values())
    assert batch.counts["sampled_tokens"] > batch[0].tree.sampled.sum()
    assert_scored_as_sampled(batch)

    plain = grow(env=env)[0].tree
    tree, first, second = batch[0].tree, [], []
    for node in tree.paths.keys() & plain.paths.keys() - {0}:
        is_same = np.array_equal(tree.tokens[tree.span(node)], plain.tokens[plain.span(node)])
        (second if tree.parent[node] else first).append(is_same)
    assert all(first) and not all(second)


def test_stalled_thinking_is_closed_once_by_tokens_that_are_not_trained():
    env = toys.toy_env(instruction="{question}")
    limits = LIMITS | {"max_turn_tokens": 30, "max_turns": 0}
    params = toys.scripted({toys.ANY: ["x", "y"]}, noise=0.02)
    model = toys.model(params)
    template = toys.TEMPLATE.replace("assistant\n'", "assistant\n<think>'")
    chat = type(model.chat)(model.chat.tokenizer, template, model.chat.eos_ids, {"bos_token": ""})
    growth = revising(flatness=0.0, most_tokens=5)
    sampler = arl.Sampler(
        dataclasses.replace(model, chat=chat), env, growth, limits=limits, decode_slots=16
    )
    batch = sampler.grow(params, [toys.task(1)], jax.random.key(0))
    tree = batch[0].tree
    for leaf in tree.leaves:
        assert tree.sampled[tree.span(leaf)].tolist() == [True] * 5 + [False] * 7 + [True] * 18
        assert toys.text(tree.tokens[tree.span(leaf)][5:12]) == "</think>"
    assert batch.counts["closed_thoughts"] == 4
    assert_scored_as_sampled(batch, params)
    assert not grow(growth=growth, params=params, limits=limits).counts["closed_thoughts"]
