"""From rewards at the leaves to advantages for turns and rows."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.estimators.normalization import zscore
from agentrl_jax.tree.turns import NO_PARENT, ROOT, Turns, checked, depths, is_leaf

VALUE_MODES = ("child_softmax", "child_entropy", "child_mean", "leaf_mean")
ADVANTAGE_MODES = ("node_value", "diff_parent", "diff_global", "diff_localglobal", "vanilla")
Indices = jax.Array | np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Credit:
    """A token's advantage is that of its turn plus that of its row.

    Attributes:
      value: [N] each node's value.
      turn_advantage: [N] for the node's own tokens, in every row through it.
      row_advantage: [N] at a leaf, for all tokens of its row.
      clip_scale: [N] factors on the clip widths of each turn. None stands for 1.
      value_target: [N] what the critic should have said before each turn, if there is one.
    """

    value: jax.Array
    turn_advantage: jax.Array
    row_advantage: jax.Array
    clip_scale: jax.Array | None = None
    value_target: jax.Array | None = None


def tree_credit(
    turns: Turns,
    *,
    value_mode: str = "child_softmax",
    advantage_mode: str = "node_value",
    normalize_leaves: bool = True,
) -> Credit:
    """Turn-wise credit (AT²PO, arXiv 2601.04767).

    A leaf is worth its reward, and an inner node a weighted mean of its children c:

        child_softmax  w ∝ exp H(c)             the authors' code
        child_entropy  w ∝ H(c)                 the paper; uniform if all are 0
        child_mean     w ∝ 1
        leaf_mean      w ∝ leaves under c

    With p the parent of n:

        node_value        A = V(n)
        diff_parent       A = V(n) − V(p)
        diff_global       A = V(n) − V(root)
        diff_localglobal  A = 2V(n) − V(p) − V(root)
        vanilla           the row advantages of `grpo_credit`, from raw rewards

    Args:
      turns: one tree.
      value_mode: a name from the first table.
      advantage_mode: a name from the second.
      normalize_leaves: use (r − μ)/(σ + 1e-6) over the leaves, σ the population deviation.
        Equal rewards give exactly 0.
    """
    _check_mode("value_mode", value_mode, VALUE_MODES)
    _check_mode("advantage_mode", advantage_mode, ADVANTAGE_MODES)
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    value = jnp.where(leaf, turns.reward, 0)
    if normalize_leaves:
        value = zscore(value, leaf, deviation="population")
    value = _back_up(turns, value, value_mode)
    if advantage_mode == "vanilla":
        return dataclasses.replace(grpo_credit(turns), value=value)
    local, overall = value - value[turns.parent], value - value[ROOT]
    advantage = {
        "node_value": value,
        "diff_parent": local,
        "diff_global": overall,
        "diff_localglobal": local + overall,
    }[advantage_mode]
    advantage = jnp.where(turns.parent == NO_PARENT, value, advantage)
    return Credit(value, advantage, jnp.zeros_like(value))


def grpo_advantage(reward: jax.Array, group: jax.Array, *, divide_by_std: bool = True) -> jax.Array:
    """Group-relative advantages (GRPO, arXiv 2402.03300).

        A = (r − μ)/(σ + 1e-6)

    μ and σ, the sample deviation, are those of the row's group. Equal rewards give exactly 0. A
    group of one uses μ = 0 and σ = 1.

    Args:
      reward: [R] one per row.
      group: [R] any integer ids, in any order.
      divide_by_std: False subtracts the mean only.

    Returns:
      [R] advantages.
    """
    reward, group = jnp.asarray(reward), jnp.asarray(group)
    chex.assert_rank(reward, 1)
    chex.assert_equal_shape([reward, group])
    chex.assert_type([reward, group], [float, int])
    deviation = "sample" if divide_by_std else None
    return zscore(reward, jnp.ones_like(group), group, deviation=deviation, keep_single=True)


def grpo_credit(turns: Turns, *, divide_by_std: bool = True) -> Credit:
    """`grpo_advantage` over one tree's leaves. A node's value is the mean reward under it."""
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    reward = jnp.where(leaf, turns.reward, 0)
    advantage = grpo_advantage(reward, leaf.astype(int), divide_by_std=divide_by_std)
    value = _back_up(turns, reward, "leaf_mean")
    return Credit(value, jnp.zeros_like(value), jnp.where(leaf, advantage, 0))


def token_advantages(credit: Credit, leaf: Indices, node: Indices, mask: Indices) -> jax.Array:
    """Spreads one tree's credit over its rows. NumPy inputs give a NumPy result.

    Args:
      credit: the tree's.
      leaf: [R] each row's leaf.
      node: [R, W] the node that owns each token.
      mask: [R, W] 1 on sampled tokens.

    Returns:
      [R, W] advantages; 0 where the mask is.
    """
    chex.assert_rank([leaf, node], [1, 2])
    chex.assert_equal_shape([node, mask])
    return (credit.turn_advantage[node] + credit.row_advantage[leaf][:, None]) * mask


def _back_up(turns: Turns, leaf_value: jax.Array, mode: str) -> jax.Array:
    """Fills in the values of inner nodes, a level at a time from the deepest."""
    size, depth = len(turns.parent), depths(turns.parent)

    def level_up(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, leaves = state
        parent = jnp.where(depth == depth.max() - i, turns.parent, NO_PARENT)

        def total(x: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(x, parent, size)

        entropy = turns.entropy
        weight = {
            "child_softmax": jnp.exp(entropy - jax.ops.segment_max(entropy, parent, size)[parent]),
            "child_entropy": jnp.where(total(entropy)[parent] > 0, entropy, 1),
            "child_mean": jnp.ones_like(value),
            "leaf_mean": leaves,
        }[mode].astype(value.dtype)
        # Averaging offsets from one child makes the mean of equal children exact.
        anchor = jax.ops.segment_max(value, parent, size)
        mean = anchor + total(weight * (value - anchor[parent])) / total(weight)
        return jnp.where(total(leaves) > 0, mean, value), leaves + total(leaves)

    start = leaf_value, is_leaf(turns.parent).astype(leaf_value.dtype)
    return jax.lax.fori_loop(0, depth.max(), level_up, start)[0]


def _check_mode(name: str, mode: str, modes: tuple[str, ...]) -> None:
    if mode not in modes:
        raise ValueError(f"{name} is {mode!r}; choose one of {', '.join(modes)}.")
