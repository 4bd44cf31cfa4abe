"""Policy losses on [R, W] arrays: R rows, each an episode, padded to W tokens."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.estimators.rows import UNTRAINED

_MAX_LOG_RATIO = 10.0
_MAX_KL = 10
_MAX_EXPONENT = 80.0  # Keeps exp finite in float32; an overflow would turn a 0 gradient into NaN.


class LossOutput(NamedTuple):
    """Three scalars.

    Attributes:
      loss: the weighted sum over tokens, to minimise.
      clip_fraction: share of trained tokens whose clipped term is the strictly larger one.
      approx_kl: mean of old_logprobs − logprobs over trained tokens.
    """

    loss: jax.Array
    clip_fraction: jax.Array
    approx_kl: jax.Array


class _Tokens(NamedTuple):
    """A loss's [R, W] inputs, with zeros at untrained tokens."""

    log_ratio: jax.Array
    advantages: jax.Array
    weights: jax.Array
    is_trained: jax.Array


def turn_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_low: float = 0.003,
    clip_high: float = 0.004,
    clip_scale: jax.Array | float = 1.0,
) -> LossOutput:
    """A clipped loss with one ratio, and so one clip, per turn (AT²PO, arXiv 2601.04767).

    With δ the mean of ℓ − ℓ_old over the token's turn, and sg a stopped gradient:

        s = exp(min(sg(δ) + ℓ − sg(ℓ), 10))
        l = max(−A·s, −A·clip(s, 1 − clip_low, 1 + clip_high))

    The paper's weights are "seq-mean-token-mean".

    Args:
      logprobs: [R, W] ℓ, under the current policy. Gradients flow through nothing else.
      old_logprobs: [R, W] ℓ_old, under the policy that sampled the rows.
      advantages: [R, W] A.
      turn_ids: [R, W] from 0 within each row, and −1 on untrained tokens. There the other arrays
        may hold anything, NaN included.
      weights: [R, W] each token's share of the loss, as from `token_weights`.
      clip_low: how far the ratio may fall below 1.
      clip_high: how far it may rise above 1.
      clip_scale: a factor on both, as one number or [R, W].

    Returns:
      The weighted sum of l, with two statistics.
    """
    tokens = trained_tokens(logprobs, old_logprobs, advantages, turn_ids, weights)
    frozen = jax.lax.stop_gradient(tokens.log_ratio)
    turn_mean = jax.vmap(turn_means)(frozen, jnp.asarray(turn_ids))
    # This has the value of the turn's mean, and the gradient of the token's own log-ratio.
    exponent = turn_mean + (tokens.log_ratio - frozen)
    ratio = jnp.exp(jnp.where(exponent > _MAX_LOG_RATIO, _MAX_LOG_RATIO, exponent))
    losses, is_clipped = _clipped_surrogate(
        ratio, tokens.advantages, clip_scale * clip_low, clip_scale * clip_high
    )
    return summed(losses, is_clipped, tokens)


def ppo_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
    clip_scale: jax.Array | float = 1.0,
    keep_gradient: bool = False,
) -> LossOutput:
    """PPO's loss, with a ratio per token and a dual clip, as in GRPO (arXiv 2402.03300).

        ρ = exp(ℓ − ℓ_old)
        u = max(−A·ρ, −A·clip(ρ, 1 − clip_low, 1 + clip_high))
        l = min(u, −A·dual_clip) if A < 0, or else u

    Args:
      logprobs: [R, W] ℓ, under the current policy. Gradients flow through nothing else.
      old_logprobs: [R, W] ℓ_old, under the policy that sampled the rows.
      advantages: [R, W] A.
      turn_ids: [R, W] from 0 within each row, and −1 on untrained tokens. There the other arrays
        may hold anything, NaN included.
      weights: [R, W] each token's share of the loss, as from `token_weights`.
      clip_low: how far the ratio may fall below 1.
      clip_high: how far it may rise above 1.
      dual_clip: the largest ratio that counts where A is negative.
      clip_scale: a factor on both clip widths, as one number or [R, W].
      keep_gradient: whether a token clipped from above keeps a gradient, as in AEPO (arXiv
        2510.14545). The upper bound is then multiplied by ρ/sg(ρ), with sg a stopped gradient.

    Returns:
      The weighted sum of l, with two statistics.
    """
    tokens = trained_tokens(logprobs, old_logprobs, advantages, turn_ids, weights)
    ratio = jnp.exp(jnp.minimum(tokens.log_ratio, _MAX_EXPONENT))
    losses, is_clipped = _clipped_surrogate(
        ratio, tokens.advantages, clip_scale * clip_low, clip_scale * clip_high
    )
    if keep_gradient:
        one_with_gradient = jnp.exp(tokens.log_ratio - jax.lax.stop_gradient(tokens.log_ratio))
        losses *= jnp.where(is_clipped & (ratio > 1), one_with_gradient, 1)
    cap = -tokens.advantages * dual_clip
    losses = jnp.where((tokens.advantages < 0) & (losses > cap), cap, losses)
    return summed(losses, is_clipped, tokens)


def sequence_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_low: float = 3e-4,
    clip_high: float = 4e-4,
    clip_scale: jax.Array | float = 1.0,
) -> LossOutput:
    """A clipped loss with one ratio, and so one clip, per row (GSPO, arXiv 2507.18071).

    With δ the mean of ℓ − ℓ_old over the row's trained tokens, and sg a stopped gradient:

        s = exp(min(sg(δ) + ℓ − sg(ℓ), 10))
        l = max(−A·s, −A·clip(s, 1 − clip_low, 1 + clip_high))

    Args:
      logprobs: [R, W] ℓ, under the current policy. Gradients flow through nothing else.
      old_logprobs: [R, W] ℓ_old, under the policy that sampled the rows.
      advantages: [R, W] A.
      turn_ids: [R, W] from 0 within each row, and −1 on untrained tokens. There the other arrays
        may hold anything, NaN included.
      weights: [R, W] each token's share of the loss, as from `token_weights`.
      clip_low: how far the ratio may fall below 1.
      clip_high: how far it may rise above 1.
      clip_scale: a factor on both, as one number or [R, W].

    Returns:
      The weighted sum of l, with two statistics.
    """
    one_turn_per_row = jnp.minimum(turn_ids, 0)
    return turn_loss(
        logprobs,
        old_logprobs,
        advantages,
        one_turn_per_row,
        weights,
        clip_low=clip_low,
        clip_high=clip_high,
        clip_scale=clip_scale,
    )


def kl_penalty(logprobs: jax.Array, reference_logprobs: jax.Array, weights: jax.Array) -> jax.Array:
    """Estimates KL(policy ‖ reference) from sampled tokens, as in GRPO (arXiv 2402.03300).

        d = reference_logprobs − logprobs
        KL = Σ weights · min(exp d − d − 1, 10)

    Args:
      logprobs: [R, W] under the current policy. Gradients flow through these.
      reference_logprobs: [R, W] under the frozen reference.
      weights: [R, W] each token's share. Tokens of weight 0 are not read.

    Returns:
      A scalar.
    """
    chex.assert_equal_shape([logprobs, reference_logprobs, weights])
    gap = jax.lax.stop_gradient(reference_logprobs) - logprobs
    gap = jnp.where(weights != 0, gap, 0)
    gap = jnp.minimum(gap, _MAX_EXPONENT)
    return jnp.sum(weights * jnp.minimum(jnp.expm1(gap) - gap, _MAX_KL))


def trained_tokens(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
) -> _Tokens:
    chex.assert_rank(logprobs, 2)
    chex.assert_equal_shape([logprobs, old_logprobs, advantages, turn_ids, weights])
    chex.assert_type([logprobs, old_logprobs, turn_ids], [float, float, int])
    is_trained = jnp.asarray(turn_ids) != UNTRAINED

    def constant(x: jax.Array) -> jax.Array:
        return jnp.where(is_trained, jax.lax.stop_gradient(x), 0)

    return _Tokens(
        log_ratio=jnp.where(is_trained, logprobs, 0) - constant(old_logprobs),
        advantages=constant(advantages),
        weights=constant(weights),
        is_trained=is_trained,
    )


def turn_means(values: jax.Array, turn_ids: jax.Array) -> jax.Array:
    """[W] for each token of one row, the mean of `values` over its turn."""
    totals = jax.ops.segment_sum(values, turn_ids, len(turn_ids))
    lengths = jax.ops.segment_sum(jnp.ones_like(values), turn_ids, len(turn_ids))
    return (totals / jnp.maximum(lengths, 1))[turn_ids]


def _clipped_surrogate(
    ratio: jax.Array,
    advantages: jax.Array,
    clip_low: jax.Array | float,
    clip_high: jax.Array | float,
) -> tuple[jax.Array, jax.Array]:
    """Each token's loss, and whether the clipped term is the larger one."""
    plain = -advantages * ratio
    clipped = -advantages * jnp.clip(ratio, 1 - clip_low, 1 + clip_high)
    is_clipped = clipped > plain
    return jnp.where(is_clipped, clipped, plain), is_clipped


def summed(losses: jax.Array, is_clipped: jax.Array, tokens: _Tokens) -> LossOutput:
    count = jnp.maximum(tokens.is_trained.sum(), 1)
    return LossOutput(
        loss=jnp.sum(tokens.weights * losses),
        clip_fraction=is_clipped.sum() / count,
        approx_kl=-tokens.log_ratio.sum() / count,
    )
