"""experiments/lookup/credit.py."""

import numpy as np
import pytest

from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.runs.settings import as_arguments
from agentrl_jax.tree.tree import Node, Tree
from experiments.lookup import credit
from tests import toys
from tests.commands import LOOKUP

OPPOSITE = """
from agentrl_jax import estimators
import jax

def opposite(turns):
    return jax.tree.map(lambda x: -x, estimators.tree_credit(turns))
"""


def test_turns_are_compared_with_the_change_in_value_and_with_the_gain_over_the_prompt():
    tree = Tree.build({0: Node(-1), 1: Node(0), 2: Node(1), 3: Node(1)}, 4)
    by_turn, by_row = {"advantage": np.zeros(4)}, {"advantage": np.r_[0, 0, 3, -1]}
    rollout = Rollout(toys.task(), tree, {}, {}, per_turn=by_turn, per_row=by_row)
    table = credit.turn_table(rollout, {0: 0.25, 1: 0.5, 2: 1.0, 3: 0.0})
    assert table.tolist() == [[1, 0.25, 0.25], [3, 0.5, 0.75], [-1, -0.5, -0.25]]
    assert credit.correlations([table, table])[:, 0] == pytest.approx([2 / (13 / 3) ** 0.5, 1])


def test_a_users_estimator_that_negates_ours_gets_the_opposite_correlation(warm, tmp_path):
    (tmp_path / "own.py").write_text(OPPOSITE)
    (tmp_path / "ours.flags").write_text("")
    (tmp_path / "own.flags").write_text(f"--credit={tmp_path}/own.py:opposite")
    flags = LOOKUP | {"model": warm, "questions": 16, "rollouts": 4, "deterministic": True}
    flags |= {"chains": 3, "rounds": 1, "branches": 2}
    table = credit.check([f"{tmp_path}/ours.flags", f"{tmp_path}/own.flags", *as_arguments(flags)])
    ours, own = (float(row[-1].split()[0]) for row in table.rows)
    assert ours > 0.3 and own == -ours
