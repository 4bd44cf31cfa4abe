"""Equal turns as one node, for branching and credit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agentrl_jax import testing
from agentrl_jax.estimators import Turns
from agentrl_jax.estimators.pooling import doubt_branching, rival_credit
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_CONTEXT

# Four chains of two turns: a x, a y, b z and b z. The second fails, and so does the last.
# The outcomes are thus +1, −1, +1, −1. The turns a, x and y have a likelihood of ½, ¼ and ¼, and
# b and z of ½ and 1.
TURNS = Turns(
    parent=jnp.array([-1, 0, 1, 0, 3, 0, 5, 0, 7, -1]),
    original=jnp.array([0, 1, 2, 1, 4, 5, 6, 5, 6, 0]),
    reward=jnp.array([0.0, 0, 1, 0, 0, 0, 1, 0, 0, 0]),
    entropy=jnp.log(jnp.array([1.0, 2, 2, 2, 2, 2, 1, 2, 1, 1])),
    tokens=jnp.array([0, 1, 2, 1, 2, 1, 1, 1, 1, 0]),
)


def shares(turns):
    picks = doubt_branching(turns, jax.random.key(0), count=4000)
    return np.bincount(picks, minlength=len(turns.parent)) / 4000


def test_a_turn_equals_another_only_with_the_same_tokens_role_and_past():
    nodes = [Node(-1), Node(0), Node(1), Node(0), Node(3), Node(0), Node(5)]
    nodes += [Node(0, role=1), Node(3, context=NO_CONTEXT)]
    for node, token in zip(nodes, [9, 1, 2, 1, 2, 3, 2, 1, 2], strict=True):
        node.add_given([token])
    tree = Tree.build(dict(enumerate(nodes)), 10)
    assert tree.turns.original.tolist() == [0, 1, 2, 1, 2, 5, 6, 7, 8, 0]


def test_the_blame_falls_where_paths_part():
    # x has one rival, of −1, and a's baseline is 0. So A(x) = 1 − (−1 + 0) / 2.
    advantage = rival_credit(TURNS).turn_advantage
    assert advantage.tolist() == pytest.approx([0, 0, 1.5, 0, -1.5, 0, 0, 0, 0, 0], abs=1e-5)


def test_a_turn_without_rivals_keeps_the_advantage_of_its_parent():
    # Now a's episodes have +1 and b's −1. For a, b = (−2 + 0) / 3. For x, it is (1 − ⅔) / 2.
    turns = dataclasses.replace(TURNS, reward=jnp.array([0.0, 0, 1, 0, 1, 0, 0, 0, 0, 0]))
    expected = [0, 5 / 3, 5 / 6, 5 / 3, 5 / 6, -5 / 3, -5 / 3, -5 / 3, -5 / 3, 0]
    assert rival_credit(turns).turn_advantage.tolist() == pytest.approx(expected, abs=1e-5)


def test_no_branch_goes_where_a_sample_could_not_be_new():
    """a and b are all that can follow the prompt, and z all that can follow b."""
    assert shares(TURNS) == pytest.approx([0, 0, 0.5, 0, 0.5, 0, 0, 0, 0, 0], abs=0.03)


def test_branches_follow_the_doubt_about_the_outcome():
    # One chain of three succeeds, and half of all samples would be new. After the prompt, q is ⅓.
    # After the first turn it is ⅔ in that chain, and ⅙ in the others: weights of 8, 8, 5 and 5.
    turns = Turns(
        parent=jnp.array([-1, 0, 1, 0, 3, 0, 5]),
        reward=jnp.array([0.0, -1, 3, -1, -1, -1, -1]),
        entropy=jnp.log(jnp.array([1.0, 6, 2, 6, 2, 6, 2])),
        tokens=jnp.ones(7, int),
    )
    assert shares(turns) == pytest.approx(np.array([0, 8, 24, 8, 15, 8, 15]) / 78, abs=0.03)


def test_equal_rewards_start_new_chains_and_give_no_advantage():
    turns = dataclasses.replace(TURNS, reward=jnp.full(10, 0.3))
    assert shares(turns)[0] == 1
    assert not rival_credit(turns).turn_advantage.any()


@pytest.mark.slow
def test_both_pass_the_checks_for_users_functions():
    testing.check_credit(rival_credit)
    testing.check_branching(doubt_branching)
