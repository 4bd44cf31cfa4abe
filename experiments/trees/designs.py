"""The designs that lost to the preset `pooled`. The folder `designs` combines them."""

from agentrl_jax.estimators import is_leaf, zscore
from agentrl_jax.estimators.pooling import draw_turns, pools_of
from agentrl_jax.estimators.turn_credit import credit_of
from agentrl_jax.tree.turns import checked


def value_credit(turns):
    """A turn's advantage is its pool's mean outcome."""
    turns = checked(turns)
    value = _pools(turns).mean
    return credit_of(turns, turn=value, value=value)


def step_credit(turns):
    """It is that mean less the one before the turn, and so is 0 unless paths part there."""
    turns = checked(turns)
    value = _pools(turns).mean
    return credit_of(turns, turn=value - value[turns.parent], value=value)


def parting_branching(turns, key, *, count):
    """Branches where paths have parted, by how much their outcomes then differed."""
    turns = checked(turns)
    pools = _pools(turns)
    gap = pools.mean - pools.mean[turns.parent]
    return draw_turns(turns, pools, gap**2, key, count)


def _pools(turns):
    outcome = zscore(turns.reward, is_leaf(turns.parent), deviation="population")
    return pools_of(turns, outcome)
