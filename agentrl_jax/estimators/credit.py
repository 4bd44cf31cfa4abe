"""From rewards at the leaves to advantages for turns and rows."""

import dataclasses

import chex
import jax
import jax.numpy as jnp

from agentrl_jax.estimators.normalization import zscore
from agentrl_jax.tree.turns import NO_PARENT, ROOT, Turns, checked, depths, is_leaf

VALUE_MODES = ("child_softmax", "child_entropy", "child_mean", "leaf_mean")
ADVANTAGE_MODES = ("node_value", "diff_parent", "diff_global", "diff_localglobal", "vanilla")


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
    """Carries rewards up the tree, and credits each turn by its value (AT²PO, arXiv 2601.04767).

    A leaf's value V is its reward. An inner node's is a mean over its children c, with weights w
    that may depend on their entropy H:

        child_softmax  w ∝ exp H(c)             the authors' code
        child_entropy  w ∝ H(c)                 the paper; uniform if all are 0
        child_mean     w ∝ 1
        leaf_mean      w ∝ leaves under c

    The advantage A of a node n with parent p is one of:

        node_value        A = V(n)
        diff_parent       A = V(n) − V(p)
        diff_global       A = V(n) − V(root)
        diff_localglobal  A = 2V(n) − V(p) − V(root)
        vanilla           the row advantages of `grpo_credit`, from raw rewards

    Args:
      turns: one tree.
      value_mode: a name from the first table.
      advantage_mode: a name from the second.
      normalize_leaves: whether the leaves' values are (reward − mean) / (deviation + 1e-6), with
        the population deviation. Equal rewards then give exactly 0.

    Returns:
      V as the value of each node, and A as the advantage of each turn.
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
    advantage = _advantage(turns.parent, value, advantage_mode)
    advantage = jnp.where(turns.parent == NO_PARENT, value, advantage)
    return Credit(value=value, turn_advantage=advantage, row_advantage=jnp.zeros_like(value))


def grpo_advantage(reward: jax.Array, group: jax.Array, *, divide_by_std: bool = True) -> jax.Array:
    """Compares each episode's reward with the others of its group (GRPO, arXiv 2402.03300).

        A = (reward − mean) / (deviation + 1e-6)

    The mean and the sample deviation are those of the row's group. Equal rewards give exactly 0.
    A group of one has mean 0 and deviation 1.

    Args:
      reward: [R] one per row.
      group: [R] any integer ids, in any order.
      divide_by_std: False subtracts the mean only.

    Returns:
      [R] advantages.
    """
    reward = jnp.asarray(reward)
    group = jnp.asarray(group)
    chex.assert_rank(reward, 1)
    chex.assert_equal_shape([reward, group])
    chex.assert_type([reward, group], [float, int])
    deviation = "sample" if divide_by_std else None
    return zscore(reward, jnp.ones_like(group), group, deviation=deviation, keep_single=True)


def grpo_credit(turns: Turns, *, divide_by_std: bool = True) -> Credit:
    """Compares each episode's reward with the others of its tree (GRPO, arXiv 2402.03300).

        A = (reward − mean) / (deviation + 1e-6)

    The mean and the sample deviation are those of the leaves. Equal rewards give exactly 0. A
    single leaf has mean 0 and deviation 1.

    Args:
      turns: one tree.
      divide_by_std: False subtracts the mean only.

    Returns:
      A as the advantage of each row. A node's value is the mean reward of the leaves under it.
    """
    turns = checked(turns)
    leaf = is_leaf(turns.parent)
    reward = jnp.where(leaf, turns.reward, 0)
    advantage = grpo_advantage(reward, leaf.astype(int), divide_by_std=divide_by_std)
    value = _back_up(turns, reward, "leaf_mean")
    return Credit(
        value=value,
        turn_advantage=jnp.zeros_like(value),
        row_advantage=jnp.where(leaf, advantage, 0),
    )


def _advantage(parent: jax.Array, value: jax.Array, mode: str) -> jax.Array:
    if mode == "node_value":
        return value
    over_parent = value - value[parent]
    over_root = value - value[ROOT]
    if mode == "diff_parent":
        return over_parent
    if mode == "diff_global":
        return over_root
    return over_parent + over_root


def _back_up(turns: Turns, leaf_value: jax.Array, mode: str) -> jax.Array:
    """Fills in the values of inner nodes, a level at a time from the deepest."""
    size = len(turns.parent)
    depth = depths(turns.parent)

    def level_up(i: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        value, leaves_under = state
        # Only this level's nodes keep their parents, so only they enter the sums.
        parent = jnp.where(depth == depth.max() - i, turns.parent, NO_PARENT)

        def sum_of_children(x: jax.Array) -> jax.Array:
            return jax.ops.segment_sum(x, parent, size)

        weight = _child_weights(mode, parent, turns.entropy, leaves_under).astype(value.dtype)
        # Averaging offsets from one child makes the mean of equal children exact.
        anchor = jax.ops.segment_max(value, parent, size)
        offset = value - anchor[parent]
        mean = anchor + sum_of_children(weight * offset) / sum_of_children(weight)
        new_leaves = sum_of_children(leaves_under)
        return jnp.where(new_leaves > 0, mean, value), leaves_under + new_leaves

    start = (leaf_value, is_leaf(turns.parent).astype(leaf_value.dtype))
    value, _ = jax.lax.fori_loop(0, depth.max(), level_up, start)
    return value


def _child_weights(
    mode: str, parent: jax.Array, entropy: jax.Array, leaves_under: jax.Array
) -> jax.Array:
    """[N] each node's weight in its parent's value, up to a factor that siblings share."""
    if mode == "child_softmax":
        highest = jax.ops.segment_max(entropy, parent, len(parent))[parent]
        return jnp.exp(entropy - highest)
    if mode == "child_entropy":
        total = jax.ops.segment_sum(entropy, parent, len(parent))[parent]
        return jnp.where(total > 0, entropy, 1)
    if mode == "child_mean":
        return jnp.ones_like(entropy)
    return leaves_under


def _check_mode(name: str, mode: str, modes: tuple[str, ...]) -> None:
    if mode not in modes:
        raise ValueError(f"{name} is {mode!r}; choose one of {', '.join(modes)}.")
