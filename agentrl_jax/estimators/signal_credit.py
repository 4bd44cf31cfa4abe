"""Credit from `Turns.signal`, which a scoring pass or the critic fills in.

The notation is that of `turn_credit`.
"""

import dataclasses

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.credit import Credit
from agentrl_jax.estimators.normalization import centre, over_batch, zscore
from agentrl_jax.estimators.propagation import (
    ancestry,
    discounted_sum,
    gae,
    row_mean,
    rows,
    sums_by_row,
)
from agentrl_jax.estimators.turn_credit import credit_of
from agentrl_jax.tree.turns import Turns, checked, depths, is_leaf


def gain_credit(turns: Turns, *, gamma: float = 1.0, joint: bool = True) -> Credit:
    """IGPO: a tool turn's reward is its gain g, and a leaf's R. A(t) = Σ_{j≥t} γ^(j−t)·zp(r(j)).

    With `joint`, gains and outcomes share one z-score. Otherwise each kind has its own.
    """
    turns = checked(turns)
    leaf, visits = is_leaf(turns.parent), rows(turns.parent).sum(axis=0)
    rewards = _zp(jnp.where(leaf, turns.reward, turns.signal), visits, 0 if joint else 1 * leaf)
    return credit_of(turns, turn=discounted_sum(turns, rewards, gamma))


def turn_group_credit(turns: Turns, *, gamma: float = 1.0, step_weight: float = 0.3) -> Credit:
    """A²TGPO: A(t) = zp(R) + α·Σ_{j=t..n} γ^(j−t)·zp(g(j); depth)/√(n − t + 1), over tool turns."""
    turns = checked(turns)
    depth, sums = depths(turns.parent), sums_by_row(turns.parent, _gains(turns), gamma)
    turn = row_mean(turns.parent, sums / jnp.sqrt(jnp.maximum(depth[:, None] - depth, 1)))
    return credit_of(turns, turn=step_weight * turn, row=_zp(turns.reward, is_leaf(turns.parent)))


def gain_clip_scale(turns: Turns, *, beta: float = 0.3) -> jax.Array:
    """A²TGPO: [N] factors on the clip widths, c = 1 + β·(2σ(zp(g; depth)) − 1)."""
    return 1 + beta * (2 * jax.nn.sigmoid(_gains(checked(turns))) - 1)


def information_credit(
    turns: Turns,
    *,
    step_weight: float = 0.1,
    temperature: float = 0.05,
    axis_name: str | None = None,
) -> Credit:
    """InfoPO: A = Â + β·σ(−s/τ)·m·I, where Â = zs*(R) and s is the prompt's deviation of R.

    I is zs(g/tokens) over the tokens of turns with a gain. m = min(1, max(std Â, 1)/std I), over
    the batch's sampled tokens.
    """
    turns = checked(turns)
    leaf, through = is_leaf(turns.parent), rows(turns.parent)
    tokens, outcome = (
        through.sum(axis=0) * turns.tokens,
        zscore(turns.reward, leaf, keep_single=True),
    )
    informed = zscore(turns.signal / jnp.maximum(turns.tokens, 1), tokens * (turns.signal != 0))
    spread = jnp.sqrt(centre(turns.reward, leaf, sample=True)[1].max())
    of_outcomes = over_batch(outcome, (through * turns.tokens).sum(axis=1), axis_name)[1]
    of_gains = over_batch(informed, tokens, axis_name)[1]
    scale = jnp.minimum(1, jnp.maximum(of_outcomes, 1) / jnp.maximum(of_gains, 1e-6))
    gate = jax.nn.sigmoid(-spread / temperature)
    return credit_of(turns, turn=step_weight * gate * scale * informed, row=outcome)


def belief_credit(
    turns: Turns, *, gamma: float = 1.0, step_weight: float = 0.5, band: float = 0.2
) -> Credit:
    """AgentOPSD: `reweigh_by_belief` on GRPO's advantage."""
    turns = checked(turns)
    outcome = zscore(turns.reward, is_leaf(turns.parent), keep_single=True)
    return credit_of(turns, turn=reweigh_by_belief(turns, outcome, gamma, step_weight, band))


def reweigh_by_belief(
    turns: Turns, advantage: jax.Array, gamma: float, mix: float, band: float
) -> jax.Array:
    """From the leaves' [N] advantages Â to the turns', with the signal e as evidence of success.

    B(t) = σ(logit B₀ + Σ_{j≤t} γ^(t−j)·e(j))      B₀ is the prompt's mean reward
    m(t) = clip(1 + b·sign Â·zp(B(t) − B(t−1); row), 1 − b, 1 + b)
    A(t) = Â·(1 − λ + λ·m(t))
    """
    leaf, depth = is_leaf(turns.parent), depths(turns.parent)
    prior = jnp.clip(
        jnp.where(leaf, turns.reward, 0).sum() / jnp.maximum(leaf.sum(), 1), 1e-4, 1 - 1e-4
    )
    decayed = gamma ** jnp.maximum(depth[:, None] - depth, 0) * turns.signal
    evidence = jnp.where(ancestry(turns.parent), decayed, 0).sum(axis=1)
    belief = jnp.clip(jax.nn.sigmoid(jax.scipy.special.logit(prior) + evidence), 1e-6, 1 - 1e-6)
    change = belief - belief[turns.parent]
    surprise = jax.vmap(lambda row: zscore(change, row, deviation="population"))(rows(turns.parent))
    factor = 1 + band * jnp.clip(jnp.sign(advantage)[:, None] * surprise, -1, 1)
    return row_mean(turns.parent, advantage[:, None] * (1 - mix + mix * factor))


def critic_credit(
    turns: Turns, *, gamma: float = 1.0, lam: float = 1.0, axis_name: str | None = None
) -> Credit:
    """StepPO: GAE over turns, with the signal as V, standardised over the batch's turns.

    The critic's target is the raw advantage plus V.
    """
    turns = checked(turns)
    advantage = gae(turns, turns.signal, gamma, lam)
    centred, deviation = over_batch(advantage, rows(turns.parent).sum(axis=0), axis_name)
    credit = credit_of(turns, turn=centred / (deviation + 1e-8), value=turns.signal)
    return dataclasses.replace(credit, value_target=advantage + turns.signal)


def _gains(turns: Turns) -> jax.Array:
    visits = rows(turns.parent).sum(axis=0) * ~is_leaf(turns.parent)
    return _zp(turns.signal, visits, depths(turns.parent))


def _zp(x: jax.Array, counts: jax.Array, key: jax.Array | int = 0) -> jax.Array:
    """As in the A²TGPO authors' code, with 1e-8 under the root."""
    centred, variance, _ = centre(x, counts, key, sample=False)
    return jnp.where(counts > 0, centred / (jnp.sqrt(variance + 1e-8) + 1e-6), 0)
