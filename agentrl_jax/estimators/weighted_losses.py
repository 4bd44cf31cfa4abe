"""Policy losses that weigh a token's gradient by factors which have no gradient themselves."""

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.losses import LossOutput, ppo_loss, summed, trained_tokens, turn_means

_MAX_EXPONENT = 20.0
_FAR_RATIO = 4.0  # Past it, APPO does not raise a token's penalty.


def plain_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
) -> LossOutput:
    """REINFORCE, without a ratio: l = −A·ℓ. With A = 1 it is the cross-entropy.

    The arguments are those of `ppo_loss`.
    """
    tokens = trained_tokens(logprobs, old_logprobs, advantages, turn_ids, weights)
    losses = -tokens.advantages * jnp.where(tokens.is_trained, logprobs, 0)
    return summed(losses, jnp.zeros_like(tokens.is_trained), tokens)


def cispo_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_high: float = 3.0,
) -> LossOutput:
    """Clips a token's importance weight, and never its gradient (CISPO).

        l = −sg(min(ρ, 1 + clip_high))·A·ℓ        ρ = exp(ℓ − ℓ_old)

    The arguments are those of `ppo_loss`.
    """
    tokens = trained_tokens(logprobs, old_logprobs, advantages, turn_ids, weights)
    ratio = _ratio(tokens.log_ratio)
    factor = jnp.minimum(ratio, 1 + clip_high)
    losses = -factor * tokens.advantages * jnp.where(tokens.is_trained, logprobs, 0)
    return summed(losses, ratio > 1 + clip_high, tokens)


def chunk_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    sampler_logprobs: jax.Array,
    most_mismatch: float = 2.0,
) -> LossOutput:
    """REINFORCE, which is damped on bad turns that have become rare (IPA, arXiv 2512.24873).

        l = −A·ℓ if A > 0, or else −sg(min(ρ, 1))·A·ℓ

    ρ is the geometric mean of π/π_old over the token's turn. The first five arguments are those of
    `ppo_loss`.

    Args:
      sampler_logprobs: [R, W] as the sampler computed them.
      most_mismatch: a turn is left out if its geometric mean of π_old/π_sampler exceeds this. The
        default is our choice.
    """
    tokens = trained_tokens(logprobs, old_logprobs, advantages, turn_ids, weights)
    over_turns = jax.vmap(turn_means)
    ratio = _ratio(over_turns(tokens.log_ratio, turn_ids))
    gap = jnp.where(tokens.is_trained, old_logprobs - sampler_logprobs, 0)
    is_masked = tokens.is_trained & (_ratio(over_turns(gap, turn_ids)) > most_mismatch)
    factor = jnp.where(tokens.advantages > 0, 1, jnp.minimum(ratio, 1))
    losses = -factor * tokens.advantages * jnp.where(tokens.is_trained, logprobs, 0)
    return summed(jnp.where(is_masked, 0, losses), is_masked, tokens)


def future_loss(
    logprobs: jax.Array,
    old_logprobs: jax.Array,
    advantages: jax.Array,
    turn_ids: jax.Array,
    weights: jax.Array,
    *,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float = 3.0,
    half_life: float = 128.0,
    future_weight: float = 1.0,
    future_clip: float = 0.2,
) -> LossOutput:
    """PPO's loss, with more weight where the later tokens have become likelier (AMAP-ML/APPO).

        A′ = A·(1 + future_weight·sg(clip(F, 1, 1 + future_clip)))

    F is `future_values` of ℓ − ℓ_old, without the tokens whose ratio is over `dual_clip`. Where A
    is negative, a ratio over 4 keeps that clip at 1, and a row with two ratios over `dual_clip` is
    left out. The other arguments are those of `ppo_loss`.

    Args:
      half_life: in tokens, of the discount in F.
      future_weight, future_clip: as above.
    """
    tokens = trained_tokens(logprobs, old_logprobs, advantages, turn_ids, weights)
    ratio = _ratio(tokens.log_ratio)
    near = jnp.where(ratio > dual_clip, 0, jax.lax.stop_gradient(tokens.log_ratio))
    future = future_values(near, tokens.is_trained, 2 ** (-1 / half_life))
    is_negative = tokens.advantages < 0
    most = jnp.where(is_negative & (ratio > _FAR_RATIO), 1, 1 + future_clip)
    scaled = tokens.advantages * (1 + future_weight * jnp.clip(future, 1, most))
    is_kept = jnp.sum(is_negative & (ratio > dual_clip), axis=1, keepdims=True) <= 1
    return ppo_loss(
        logprobs,
        old_logprobs,
        scaled,
        turn_ids,
        weights * is_kept,
        clip_low=clip_low,
        clip_high=clip_high,
        dual_clip=dual_clip,
    )


def future_values(log_ratios: jax.Array, is_sampled: jax.Array, gamma: float) -> jax.Array:
    """[R, W] F(j) = exp Σ gamma^(m−j)·log_ratios(m), over a row's sampled tokens from j on."""

    def then(later: tuple, earlier: tuple) -> tuple:
        (later_discount, later_sum), (discount, own) = later, earlier
        return discount * later_discount, own + discount * later_sum

    steps = jnp.where(is_sampled, gamma, 1.0), jnp.where(is_sampled, log_ratios, 0.0)
    _, sums = jax.lax.associative_scan(then, steps, reverse=True, axis=1)
    return _ratio(sums)


def _ratio(log_ratio: jax.Array) -> jax.Array:
    return jnp.exp(jnp.minimum(jax.lax.stop_gradient(log_ratio), _MAX_EXPONENT))
