"""Losses on whole examples, for learning from preferences.

A row's log-ratio S is the sum of log π − log π_ref over its trained tokens.
"""

import chex
import jax
import jax.numpy as jnp


def dpo_loss(chosen: jax.Array, rejected: jax.Array, *, beta: float = 0.1) -> jax.Array:
    """The loss of Direct Preference Optimization (Rafailov et al., 2023).

        loss = mean over pairs of −log σ(β·(S_chosen − S_rejected))

    Args:
      chosen, rejected: [pairs] S, the sum of log π − log π_ref over each side's trained tokens.
      beta: β. The larger it is, the closer the policy stays to the reference.
    """
    chosen, rejected = jnp.asarray(chosen), jnp.asarray(rejected)
    chex.assert_rank(chosen, 1)
    chex.assert_equal_shape([chosen, rejected])
    return -jax.nn.log_sigmoid(beta * (chosen - rejected)).mean()


def kto_loss(
    log_ratios: jax.Array,
    desirable: jax.Array,
    mismatched: jax.Array,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> jax.Array:
    """The loss of Kahneman-Tversky Optimization (Ethayarajh et al., 2024), as a mean over rows.

        desirable:    w_D·(1 − σ(β·(S − z)))
        undesirable:  w_U·(1 − σ(β·(z − S)))
        z = max(0, mean S of the mismatched rows), without a gradient

    Args:
      log_ratios: [rows] S, the sum of log π − log π_ref over each row's trained tokens.
      desirable: [rows] bool.
      mismatched: [any number] S of rows that join a prompt to another row's completion.
      beta: β.
      desirable_weight, undesirable_weight: w_D and w_U.
    """
    log_ratios, desirable = jnp.asarray(log_ratios), jnp.asarray(desirable)
    mismatched = jnp.asarray(mismatched)
    chex.assert_rank([log_ratios, mismatched], 1)
    chex.assert_equal_shape([log_ratios, desirable])
    z = jax.lax.stop_gradient(jnp.maximum(mismatched.sum() / max(mismatched.size, 1), 0))
    if_desirable = desirable_weight * jax.nn.sigmoid(beta * (z - log_ratios))
    if_undesirable = undesirable_weight * jax.nn.sigmoid(beta * (log_ratios - z))
    return jnp.where(desirable, if_desirable, if_undesirable).mean()
