"""Updating each of several policies on the turns of its own roles."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from agentrl_jax.envs.roles import POLICY
from agentrl_jax.learner.metrics import TOTALS, Metrics
from agentrl_jax.learner.state import TrainState
from agentrl_jax.methods.stages.stage import Context, Stage, Update
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.tree.tree import Tree

_REPORTED = {"loss", "value_loss", "grad_norm", "kl", "clip_fraction", "logprob_gap"}
_REPORTED |= {"updates", "packed_tokens"}


@dataclasses.dataclass(frozen=True)
class EachPolicy(Stage):
    """It must be the last stage. A policy without any token in a step takes no update.

    Attributes:
      policies: by role, its policy, unless that is the main one.
    """

    policies: Mapping[str, str]

    def around_updates(self, update: Update, context: Context) -> Update:
        def update_each(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            states, by_policy = {}, {}
            for name in (POLICY, *state.others):
                own = batch.with_trees([only_of(name, x, self.policies) for x in batch])
                states[name], by_policy[name] = update(state.of(name), own)
            main = states.pop(POLICY)
            others = {name: other._replace(reference=None) for name, other in states.items()}
            return main._replace(others=others), _together(by_policy)

        return update_each


def only_of(policy: str, rollout: Rollout, policies: Mapping[str, str]) -> Tree:
    """The tree in which the tokens of all other policies count as given."""
    tree = rollout.tree
    sampled = np.zeros_like(tree.sampled)
    for role in rollout.roles:
        if policies.get(role, POLICY) == policy:
            for node in rollout.turns_of(role):
                sampled[tree.span(node)] = tree.sampled[tree.span(node)]
    return dataclasses.replace(tree, sampled=sampled)


def _together(by_policy: Mapping[str, Metrics]) -> Metrics:
    """Counts are summed. The other plain names are the main policy's."""
    metrics = dict(by_policy[POLICY])
    for name in TOTALS:
        metrics[name] = sum(each[name] for each in by_policy.values())
    for policy, each in by_policy.items():
        if policy != POLICY:
            metrics |= {
                f"policy_{policy}_{name}": x for name, x in each.items() if name in _REPORTED
            }
    return metrics
