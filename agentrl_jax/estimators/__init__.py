"""Branching, credit and losses, as pure functions that work under `jit`, `vmap` and `pmap`.

Tree functions take one tree; add `jax.vmap` for a batch. Losses take ordinary [rows, tokens]
arrays and need no tree.
"""

from agentrl_jax.estimators.branching import entropy_branching, random_branching
from agentrl_jax.estimators.credit import (
    Credit,
    grpo_advantage,
    grpo_credit,
    tree_credit,
)
from agentrl_jax.estimators.losses import LossOutput, kl_penalty, ppo_loss, sequence_loss, turn_loss
from agentrl_jax.estimators.normalization import zscore
from agentrl_jax.estimators.preferences import dpo_loss, kto_loss
from agentrl_jax.estimators.propagation import discounted_sum, step_rewards
from agentrl_jax.estimators.rows import token_weights, turn_ids_from_mask
from agentrl_jax.tree.turns import Turns, depths, is_leaf

__all__ = [
    "Credit",
    "LossOutput",
    "Turns",
    "depths",
    "discounted_sum",
    "dpo_loss",
    "entropy_branching",
    "grpo_advantage",
    "grpo_credit",
    "is_leaf",
    "kl_penalty",
    "kto_loss",
    "ppo_loss",
    "random_branching",
    "sequence_loss",
    "step_rewards",
    "token_weights",
    "tree_credit",
    "turn_ids_from_mask",
    "turn_loss",
    "zscore",
]
