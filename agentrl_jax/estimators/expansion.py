"""Other ways to grow a tree than AT²PO's. See `branching` for what a pick means."""

import jax
import jax.numpy as jnp

from agentrl_jax.estimators.propagation import ancestry
from agentrl_jax.tree.turns import NO_PARENT, NO_PICK, ROOT, Turns, checked, depths, is_leaf


def subtree_branching(turns: Turns, key: jax.Array, *, count: int, chains: int) -> jax.Array:
    """Tree-GRPO: each first chain is a tree of its own, and gets an equal share of the picks.

    A pick continues from that tree's root or an inner turn, uniformly and with replacement.
    """
    turns, ids = checked(turns), jnp.arange(len(turns.parent))
    twins = (turns.parent[:, None] == turns.parent) & (turns.origin[:, None] == turns.origin)
    eldest = (turns.parent != NO_PARENT) & (jnp.argmax(twins, axis=1) == ids)
    candidates = eldest & (turns.origin == jnp.arange(count)[:, None] % chains)
    return jax.random.categorical(key, jnp.where(candidates, 0.0, -jnp.inf))


def every_turn_branching(turns: Turns, key: jax.Array, *, count: int, each: int) -> jax.Array:
    """After TL-GRPO: `each` siblings for every turn so far."""
    return _each_of(checked(turns).parent != NO_PARENT, count, each)


def failure_branching(turns: Turns, key: jax.Array, *, count: int, each: int) -> jax.Array:
    """After MURPHY: `each` retries for every leaf whose reward is not positive."""
    turns = checked(turns)
    return _each_of(is_leaf(turns.parent) & turns.ended & (turns.reward <= 0), count, each)


def adaptive_branching(
    turns: Turns,
    key: jax.Array,
    *,
    count: int,
    round: jax.Array,
    budget: int,
    damping: float = 0.0,
    split_budget: bool = False,
) -> jax.Array:
    """ARPO and AEPO: after each observation, copy a path more readily if its entropy has risen.

    The authors advance all paths in lock-step, and copy between two steps. A copy needs nothing
    later, so here round r makes the copies of step r after the paths have ended.

    With h a turn's `head_entropy`, Δ its rise since the path's own first turn, u uniform, and k the
    rounds in a row that added a path, a path is copied if (u + 0.2·Δ)·max(0, 1 − damping·k) ≥ ½.
    If no path is alive, a new chain starts. Both stop at `budget` paths.

    With `split_budget`, round 1 instead brings the chains to ⌊budget·σ((h₁ − mean h)/2)⌋ + 1, from
    the turns of the first.
    """
    turns, ids = checked(turns), jnp.arange(len(turns.parent))
    used, depth, h = turns.parent != NO_PARENT, depths(turns.parent), turns.head_entropy
    begun, now = jnp.maximum(turns.round - split_budget, 0), round - split_budget
    step = depth + jnp.where(ancestry(turns.parent) & (depth == 1), begun, 0).sum(axis=1)
    same_path = (turns.path[:, None] == turns.path) & used
    first, follows = jnp.argmax(same_path, axis=1), same_path & (turns.parent == ids[:, None])
    alive = used & (step == now) & follows.any(axis=1)
    streak = jnp.cumprod(
        jnp.isin(now - 1 - ids, jnp.where(used & (begun > 0), begun, -1 - len(ids)))
    )
    chance = jax.random.uniform(key, ids.shape) + 0.2 * (h - h[first])
    copied = alive & (chance * jnp.maximum(0, 1 - damping * streak.sum()) >= 0.5)
    sources = _each_of(copied, count, 1)
    picks = jnp.where(sources == NO_PICK, NO_PICK, jnp.argmax(follows, axis=1)[sources])
    slot, paths = jnp.arange(count), jnp.where(used, turns.path, -1).max() + 1
    picks = jnp.where(alive.any() | (slot > 0), picks, ROOT)
    if split_budget:
        probe = used & (turns.path == 0)
        share = jax.nn.sigmoid(0.5 * (h[jnp.argmax(probe)] - jnp.mean(h, where=probe)))
        chains = jnp.where(paths + slot < jnp.floor(budget * share) + 1, ROOT, NO_PICK)
        picks = jnp.where(round == 1, chains, picks)
    return jnp.where(paths + slot < budget, picks, NO_PICK)


def _each_of(chosen: jax.Array, count: int, each: int) -> jax.Array:
    (nodes,) = jnp.nonzero(chosen, size=-(-count // each), fill_value=NO_PICK)
    return jnp.repeat(nodes, each)[:count]
