"""Equal turns are computed once, and that changes nothing that is sampled or learnt."""

import collections

import jax
import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.pool import Pool
from agentrl_jax.rollout.turn import Turn
from agentrl_jax.training.examples import batch_of
from agentrl_jax.tree.merging import Runs
from agentrl_jax.tree.packing import pack
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_CONTEXT
from tests import flat, toys
from tests.test_rollout import assert_fresh_logprobs, assert_same_trees, says
from tests.test_update import TURN, WIDTH, assert_same_update, learner_for, nudged, packed_update
from tests.toys import ANY, END, grow, toy_env

TREE = Growth(chains=6, rounds=2, branches=3)


def turn(parent, sampled, observed=(), reward=0.0, context=None):
    node = Node(parent, reward=reward, context=context)
    node.add_sampled(sampled, [-0.1 * token for token in sampled])
    node.add_given(observed)
    return node


def repeating_tree():
    """Of its 31 tokens, nodes 2, 6 and 9 repeat 8, and nodes 3 and 7 begin with 4 more repeats."""
    nodes = [
        turn(-1, [], [1, 2, 3]),
        turn(0, [4, 5], [6, 7]),
        turn(0, [4, 5], [6, 7]),
        turn(0, [4, 5], [6, 8]),  # Another observation.
        turn(0, [9, 10], reward=0.5),  # The tokens of node 5, in another context.
        turn(1, [9, 10], reward=1),
        turn(2, [9, 10], reward=-1),
        turn(2, [9, 11, 12], reward=2),
        turn(3, [9, 10], reward=3),
        turn(0, [9, 10], reward=-2),
        turn(1, [13, 14, 15], reward=4),
    ]
    return Tree.build(dict(enumerate(nodes)), len(nodes))


def test_texts_share_their_beginnings_within_turns_and_across_trees():
    other = Tree.build({0: turn(-1, [], [1, 2, 4]), 1: turn(0, [4, 5])}, 2)
    runs = Runs([repeating_tree(), other])

    def text(number, node):
        return [runs.tokens[run].tolist() for run in runs.seen_by(number, node)]

    assert runs.seen_by(0, 5) == runs.seen_by(0, 6)
    assert text(0, 7) == [[1, 2], [3], [4, 5, 6], [7], [9], [11, 12]]
    assert text(1, 1) == [[1, 2], [4], [4, 5]]
    assert sum(map(len, runs.tokens)) == 19 + 3


def test_merged_and_unmerged_trees_give_the_same_gradient(monkeypatch):
    batch = give_credit(batch_of([repeating_tree()], WIDTH), estimators.tree_credit)
    old = toys.random_params()
    weights = nudged(old, 9), old
    merged, minibatch = packed_update(learner_for(), batch, *weights)
    assert (minibatch.tree_tokens, minibatch.packed_tokens) == (31, 19)
    assert_same_update(merged, *flat.update(TURN, batch, *weights))

    monkeypatch.setattr(Runs, "_add_text", Runs._new_run)
    unmerged, minibatch = packed_update(learner_for(), batch, *weights)
    assert minibatch.packed_tokens == 31
    assert_same_update(merged, unmerged.loss, unmerged.gradient)


def test_copies_of_a_turn_are_cut_when_their_entries_fill_a_sequence():
    nodes = [turn(-1, [], [1])] + [turn(0, [2] * 50)] * 12
    packing = pack([Tree.build(dict(enumerate(nodes)), 13)], budget=64)
    # A sequence of 64 has room for 256 entries, and so for five copies.
    assert [packed.is_entry.sum() for packed in packing.sequences] == [250, 250, 100]
    assert (packing.size, packing.distinct) == (3 * 51, 51)


def test_a_row_that_repeats_itself_gets_a_sequence_as_wide_as_it_is():
    nodes = [turn(-1, [], [1])]
    nodes += [turn(parent, [2] * 30, context=NO_CONTEXT) for parent in range(4)]
    (packed,) = pack([Tree.build(dict(enumerate(nodes)), 5)], budget=64, whole_rows=True).sequences
    assert (packed.tokens.shape[1], packed.column.max()) == (128, 119)


def test_equal_chains_take_one_slot_and_one_prefill():
    calls = []
    env = toy_env(lambda query: calls.append(query) or "y")
    options = {"growth": Growth(5), "using": toys.rules(env), "deterministic": True}
    (rollout,), counts = grow(says("<search>", "x", "</search>"), **options)
    assert (counts["sampled_tokens"], counts["decoded_tokens"]) == (5 * 4, 4)
    assert counts["prefilled_tokens"] == rollout.tree.length[0] - 1 + len("<y>")
    assert calls == ["x"] * 5


def creature_of_habit():
    """It mostly repeats a letter, so paths part after any number of tokens, on any page."""
    follows = {ANY: ["<search>"], "<search>": ["x"], "\n</result>": ["<search>", END]}
    params = toys.scripted(follows | dict.fromkeys("xy", ("x", "y", "</search>")), noise=0.01)
    params["lm_head"][toys.ids("y", "</search>")] *= 0.9
    return params


@pytest.fixture(scope="module")
def merged():
    return grow(creature_of_habit(), trees=4, growth=TREE, deterministic=True)


def test_paths_that_share_slots_sample_what_they_would_alone(merged, monkeypatch):
    rollouts, counts = merged
    assert_fresh_logprobs(rollouts, creature_of_habit())

    monkeypatch.setattr(Turn, "text", lambda turn: turn)
    alone, counts_alone = grow(creature_of_habit(), trees=4, growth=TREE, deterministic=True)
    assert_same_trees(rollouts, alone)
    assert counts["decoded_tokens"] < counts_alone["decoded_tokens"] == counts["sampled_tokens"]
    assert counts["prefilled_tokens"] < counts_alone["prefilled_tokens"]


def test_equal_turns_have_exactly_equal_entropy(merged):
    entropies = collections.defaultdict(list)
    for number, rollout in enumerate(merged[0]):
        tree = rollout.tree
        for node in list(tree.paths)[1:]:
            text = toys.path(tree, node).tobytes()
            entropies[number, text].append((tree.data["round"][node], tree.entropy[node]))
    assert any(len({round for round, _ in found}) > 1 for found in entropies.values())
    assert all(len({entropy for _, entropy in found}) == 1 for found in entropies.values())


def test_a_finished_tree_leaves_no_page_behind(monkeypatch):
    left = []

    def remove(pool, tree, real=Pool.remove):
        real(pool, tree)
        if not pool.trees:
            left.append(pool._size.pages - len(set(pool._free)))

    monkeypatch.setattr(Pool, "remove", remove)
    grow(creature_of_habit(), trees=4, growth=TREE)
    assert left == [0]


def test_more_equal_paths_than_a_call_holds_wait_their_turn(monkeypatch):
    options = {"growth": Growth(90), "decode_slots": 4, "using": toys.rules(max_turns=0)}
    together, _ = grow(creature_of_habit(), **options)
    monkeypatch.setattr(Turn, "text", lambda turn: turn)
    assert_same_trees(together, grow(creature_of_habit(), **options)[0])


@pytest.mark.slow
def test_a_mesh_attaches_branches_where_one_device_does(warm):
    env = arl.make_env("lookup")
    tasks = [env.generate(f"train/{i}") for i in range(8)]
    trees = []
    for mesh in ("data=1", "data=4,tensor=2"):
        model = arl.load_model(warm, mesh=mesh, dtype="float32")
        sampler = arl.Sampler(model, env, arl.preset("at2po").growth, decode_slots=16)
        batch = sampler.grow(model.weights(), tasks, jax.random.key(7))
        assert batch.metrics["merged_samples"] > 0
        trees.append(batch.trees)
    for one, many in zip(*trees, strict=True):
        np.testing.assert_array_equal(one.parent, many.parent)
        np.testing.assert_array_equal(one.tokens, many.tokens)
