"""A method of one's own: `--method=experiments/presets/early_bird.py:METHOD`."""

import jax.numpy as jnp

from agentrl_jax import estimators


def credit(turns, *, decay=1.0):
    """Each turn's return, compared with those of the other turns at its depth."""
    returns = estimators.discounted_sum(turns, estimators.step_rewards(turns), decay)
    advantage = estimators.zscore(returns, turns.parent >= 0, estimators.depths(turns.parent))
    return estimators.Credit(returns, advantage, jnp.zeros_like(returns))


METHOD = {"method": "grpo", "chains": 8, "credit": credit, "credit_args": {"decay": 0.9}}
