"""Credit for turns from rewards, states and the environment's scores.

R is an episode's reward, and G a turn's discounted return. zs and zp are z-scores with the sample
and the population deviation, among the items with the key after the semicolon. zs* passes a set of
one through. With an `axis_name`, some statistics run over all trees along that mapped axis.
"""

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
    step_rewards,
)
from agentrl_jax.tree.turns import NO_PARENT, Turns, checked, depths, is_leaf


def subtree_credit(turns: Turns) -> Credit:
    """Tree-GRPO: A = zs*(R; the chain that it grew from) + zs*(R; prompt), for the whole row."""
    turns = checked(turns)
    leaf, reward = is_leaf(turns.parent), turns.reward
    within, across = (zscore(reward, leaf, key, keep_single=True) for key in (turns.origin, 0))
    return credit_of(turns, row=within + across)


def state_group_credit(
    turns: Turns,
    *,
    gamma: float = 0.95,
    step_weight: float = 1.0,
    divide_by_std: bool = True,
    invalid_cost: float = 0.0,
) -> Credit:
    """GiGPO: A = zs*(R; prompt) + ω·zs(G; state). In the first term, R counts once per turn.

    An invalid turn loses `invalid_cost` from its own R and G.
    """
    turns, deviation = checked(turns), "sample" if divide_by_std else None
    visits, cost = rows(turns.parent).sum(axis=0), invalid_cost * turns.invalid
    outcome = row_mean(turns.parent, turns.reward[:, None]) - cost
    returns = discounted_sum(turns, step_rewards(turns), gamma) - cost
    overall = zscore(outcome, visits, deviation=deviation, keep_single=True)
    local = zscore(returns, visits, turns.state, deviation=deviation)
    return credit_of(turns, turn=overall + step_weight * local, value=returns)


def state_value_credit(turns: Turns, *, gamma: float = 0.95, lam: float = 0.8) -> Credit:
    """GAGPO: A = zp(GAE(r, V); prompt), where V(s) is the mean of G over the visits to s."""
    turns = checked(turns)
    visits, returns = (
        rows(turns.parent).sum(axis=0),
        discounted_sum(turns, step_rewards(turns), gamma),
    )
    value = returns - centre(returns, visits, turns.state, sample=False)[0]
    advantage = zscore(gae(turns, value, gamma, lam), visits, deviation="population")
    return credit_of(turns, turn=advantage, value=value)


def return_credit(turns: Turns, *, gamma: float = 0.9, invalid_cost: float = 0.1) -> Credit:
    """After GTPO: A = zs(G; prompt) over all turns. That set, and γ, are our choice.

    A turn loses `invalid_cost` if it is invalid, or is the first and calls no tool.
    """
    turns = checked(turns)
    fault = turns.invalid | ((depths(turns.parent) == 1) & ~turns.called)
    returns = discounted_sum(turns, step_rewards(turns) - invalid_cost * fault, gamma)
    return credit_of(turns, turn=zscore(returns, rows(turns.parent).sum(axis=0)), value=returns)


def turn_score_credit(turns: Turns, *, step_weight: float = 1.0) -> Credit:
    """MT-GRPO: A(t) = zs(R) + λ·Σ_{j≥t} zs(u(j); depth) over tool turns, with u the turns' scores.

    An episode without a call gets zs(R + u). The authors credit only the first turn's score; the
    sum over later ones is ours.
    """
    turns = checked(turns)
    leaf, depth, score = is_leaf(turns.parent), depths(turns.parent), turns.annotations["score"]
    visits, first = rows(turns.parent).sum(axis=0), depth == 1
    by_depth = zscore(score, visits * (first | turns.called), depth, epsilon=1e-4)
    opening = jnp.where(ancestry(turns.parent) & first, score, 0).sum(axis=1)
    outcome, both = (zscore(x, leaf, epsilon=1e-4) for x in (turns.reward, turns.reward + opening))
    turn = step_weight * discounted_sum(turns, by_depth * turns.called)
    return credit_of(turns, turn=turn, row=jnp.where(first & ~turns.called, both, outcome))


def sibling_credit(turns: Turns) -> Credit:
    """After TL-GRPO: A = zs(the turn's score; parent). Nothing is propagated."""
    turns = checked(turns)
    score = turns.annotations["score"]
    return credit_of(
        turns, turn=zscore(score, turns.parent != NO_PARENT, turns.parent), value=score
    )


def attempt_credit(turns: Turns) -> Credit:
    """Ours, after MURPHY: an attempt is worth the best reward of itself and its retries, Q.

    Each of its turns gets A = zs(Q; the attempt before it).
    """
    turns = checked(turns)
    above, ids = ancestry(turns.parent), jnp.arange(len(turns.parent))
    ended = (turns.ended & (turns.parent != NO_PARENT)) | is_leaf(turns.parent)
    best = jnp.where(above & ended[:, None], turns.reward[:, None], -jnp.inf).max(axis=0)
    best = jnp.where(jnp.isfinite(best), best, 0)
    before = jnp.where(above & ended & (ids != ids[:, None]), ids, 0).max(axis=1)
    own = above & ended[:, None] & (before[:, None] == before)  # [attempt's last turn, turn]
    advantage = jnp.where(own, zscore(best, ended, before)[:, None], 0).sum(axis=0)
    return credit_of(turns, turn=advantage / jnp.maximum(own.sum(axis=0), 1), value=best)


def batch_credit(turns: Turns, *, axis_name: str | None = None) -> Credit:
    """SeeUPO: R less its prompt's mean, standardised over the batch, and clipped to ±3."""
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    relative = zscore(turns.reward, leaf, deviation=None, keep_single=True)
    centred, deviation = over_batch(relative, leaf, axis_name)
    return credit_of(
        turns, row=jnp.clip(centred / jnp.where(deviation > 1e-6, deviation, 1), -3, 3)
    )


def no_credit(turns: Turns) -> Credit:
    """For a teacher's signal alone."""
    return credit_of(checked(turns))


def credit_of(
    turns: Turns,
    *,
    turn: jax.Array | float = 0.0,
    row: jax.Array | float = 0.0,
    value: jax.Array | None = None,
) -> Credit:
    """Zero outside the tree. Unless it is given, a turn's value is the mean reward under it."""
    used, zeros = turns.parent != NO_PARENT, jnp.zeros_like(turns.reward)
    value = row_mean(turns.parent, turns.reward[:, None]) if value is None else value
    return Credit(
        *(
            jnp.where(*pair, zeros)
            for pair in ((used, value), (used, turn), (is_leaf(turns.parent), row))
        )
    )
