"""Giving a batch its credit."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import chex
import jax
import numpy as np

from agentrl_jax.base.arguments import expect
from agentrl_jax.base.errors import Halt, UsageError, blamed
from agentrl_jax.estimators import Credit, Turns, signal_credit
from agentrl_jax.estimators.call_credit import HAS_CALL_REWARD, with_call_rewards
from agentrl_jax.methods.hashing import hashable
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.rollout.batch import ADVANTAGE, Batch, Rollout
from agentrl_jax.tree.tree import stack_turns

SIGNAL = "signal"  # The column per turn that becomes `Turns.signal`.
_NEEDED = ("value", "turn_advantage", "row_advantage")
_TREES = "trees"  # The mapped axis along which a credit function may gather the whole batch.


@dataclasses.dataclass(frozen=True)
class CreditRule:
    """A preset's credit function, with what it needs. It is called as that function is.

    Attributes:
      function: from one tree's `Turns` to its `Credit`.
      reads_signal: whether a scoring pass must come first.
      needs_scores: whether the environment must score each turn.
      clip_beta: if not 0, how far each turn's gain scales its clip range.
      reads_call_rewards: whether the function does so itself. Otherwise they are added to it.
    """

    function: Callable[..., Credit]
    reads_signal: bool = False
    needs_scores: bool = False
    clip_beta: float = 0.0
    reads_call_rewards: bool = False

    def __call__(self, turns: Turns, axis_name: str | None = None) -> Credit:
        if "axis_name" in inspect.signature(self.function).parameters:
            credit = self.function(turns, axis_name=axis_name)
        else:
            credit = self.function(turns)
        if not isinstance(credit, Credit):
            raise TypeError(f"it must return an estimators.Credit, not {type(credit).__name__}")
        for name in _NEEDED:
            if getattr(credit, name) is None:
                raise TypeError(f"its Credit has no {name}. Give zeros if there is none")
        chex.assert_shape(jax.tree.leaves(credit), np.shape(turns.parent))
        if HAS_CALL_REWARD in turns.annotations and not self.reads_call_rewards:
            credit = with_call_rewards(turns, credit)
        if not self.clip_beta:
            return credit
        clip_scale = signal_credit.gain_clip_scale(turns, beta=self.clip_beta)
        return dataclasses.replace(credit, clip_scale=clip_scale)


@jax.profiler.annotate_function
def give_credit(batch: Batch, credit_fn: Callable[[Turns], Credit]) -> Batch:
    """Turns each tree's rewards into advantages, and returns the batch with them as columns.

    The columns are "value" and "advantage" per turn, and "advantage" per row. The metric
    "advantage_size" is added too.

    Args:
      batch: from `Sampler.grow`.
      credit_fn: such as `preset("at2po").credit` or `estimators.grpo_credit`. It takes one tree's
        `estimators.Turns`, returns its `estimators.Credit`, and runs under `jax.jit` and
        `jax.vmap`. If it has a parameter `axis_name`, `jax.lax` reaches all trees along that.
    """
    expect("batch", batch, Batch, "what Sampler.grow returns")
    if not callable(credit_fn):
        raise UsageError("`credit_fn` must be a function, such as method.credit.")
    if not batch.rollouts:
        return batch.with_metrics(advantage_size=float("nan"))
    rule = credit_fn if isinstance(credit_fn, CreditRule) else CreditRule(hashable(credit_fn))
    if rule.reads_signal and SIGNAL not in batch[0].per_turn:
        raise UsageError(
            "`credit_fn` reads a scoring pass, which is one of its method's stages, and this batch "
            "has had none. Use train(), which applies the stages."
        )
    if rule.needs_scores and not any("score" in tree.annotations for tree in batch.trees):
        raise Halt('This method needs the environment\'s `annotate` to give each turn a "score".')

    # Every host credits all trees, since each must know the whole mini-batch to pack it.
    turns = stack_turns([_turns(rollout) for rollout in batch], max(batch.capacity, len(batch)))
    with blamed("The credit function"):
        credits = unstack(_credit_of_all(rule, turns))[: len(batch)]
    batch = batch.with_rollouts(map(_with_credit, batch, credits))
    return batch.with_metrics(advantage_size=_advantage_size(batch))


@functools.partial(jax.jit, static_argnums=0)
def _credit_of_all(rule: CreditRule, turns: Turns) -> Credit:
    return jax.vmap(functools.partial(rule, axis_name=_TREES), axis_name=_TREES)(turns)


def _turns(rollout: Rollout) -> Turns:
    if SIGNAL not in rollout.per_turn:
        return rollout.tree.turns
    return dataclasses.replace(rollout.tree.turns, signal=np.float32(rollout.per_turn[SIGNAL]))


def _with_credit(rollout: Rollout, credit: Credit) -> Rollout:
    given = {
        "value": credit.value,
        ADVANTAGE: credit.turn_advantage,
        "clip_scale": credit.clip_scale,
        "value_target": credit.value_target,
    }
    # What an earlier credit function left must not stay beside the new columns.
    columns = {**rollout.per_turn, **given}
    per_turn = {name: np.asarray(x) for name, x in columns.items() if x is not None}
    per_row = {**rollout.per_row, ADVANTAGE: np.asarray(credit.row_advantage)}
    return dataclasses.replace(rollout, per_turn=per_turn, per_row=per_row)


def _advantage_size(batch: Batch) -> float:
    """The mean absolute advantage over the turns of all rows."""
    sizes = []
    for rollout in batch:
        for leaf in rollout.tree.leaves:
            turns = list(rollout.tree.paths[leaf][1:])
            advantages = rollout.per_turn[ADVANTAGE][turns] + rollout.per_row[ADVANTAGE][leaf]
            sizes += np.abs(advantages).tolist()
    return float(np.mean(sizes)) if sizes else float("nan")
