"""Stages that act inside a turn."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.estimators.weighted_losses import future_values
from agentrl_jax.methods.stages.named import NamedStage, need_repeatable, positive
from agentrl_jax.methods.stages.stage import Context, Situation
from agentrl_jax.rollout.batch import ADVANTAGE, Batch, Rollout
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.metrics import mean
from agentrl_jax.rollout.revising import Revising
from agentrl_jax.tree.tree import Tree


class Fork(NamedTuple):
    """A branch that keeps the sampled tokens of a chain up to the one at `place` in its buffer."""

    leaf: int
    place: int


@dataclasses.dataclass(frozen=True)
class TokenForks(NamedStage):
    """Branches at uncertain tokens, and credits each token with the branches that keep it (APPO).

    The branches are not trained. A token's score is z(entropy)·z(future value) within its chain.
    The future value compares the learner with the sampler, and is only rounding unless older
    weights sampled the chain. Otherwise we use z(entropy) alone.

    Attributes:
      branches: for each tree.
    """

    branches: int

    def adapt_growth(self, growth: Growth) -> Growth:
        growth = super().adapt_growth(growth)
        return dataclasses.replace(growth, budget=max(growth.chains, self.branches))

    def check(self, situation: Situation) -> None:
        need_repeatable(situation)

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        policy, version = context.train_state.policy, context.step - 1
        entropies = context.scorer.trees(policy, batch.trees, batch.temperature, "entropy")
        drifts: list[Any] = [None] * len(batch)
        if any(_is_stale(tree, version) for tree in batch.trees):
            scored = context.scorer.trees(policy, batch.trees, batch.temperature)
            for i, tree in enumerate(batch.trees):
                drifts[i] = scored[i] - tree.logprobs if _is_stale(tree, version) else None
        forks = list(map(self._forks, batch, entropies, drifts))

        forked = [i for i in range(len(batch)) if forks[i]]
        starts = [[_start(batch[i], fork) for fork in forks[i]] for i in forked]
        grown = context.grow([batch[i].task for i in forked], starts=starts) if forked else ()
        columns = [np.zeros(len(tree.tokens), np.float32) for tree in batch.trees]
        for i, branches in zip(forked, grown, strict=True):
            tree = branches.tree
            ended = [forks[i][tree.data["path"][leaf]] for leaf in tree.leaves]
            columns[i] = branch_advantages(batch[i].tree, ended, tree.reward[tree.leaves])
        at_forks = mean(float(entropies[i][fork.place]) for i in forked for fork in forks[i])
        batch = batch.with_column("per_token", ADVANTAGE, columns)
        return batch.with_metrics(fork_entropy=at_forks), state

    def _forks(self, rollout: Rollout, entropy: np.ndarray, drift: np.ndarray | None) -> list[Fork]:
        """The best tokens whose z-scores are all positive come first, and then the best others."""
        tree, ranked = rollout.tree, []
        assert rollout.decode
        for leaf in tree.leaves:
            places = _sampled_places(tree, leaf)
            scores = [_standardised(entropy[places])]
            if drift is not None:
                scores.append(_standardised(clipped_future(drift[places])))
            is_promising = np.min(scores, axis=0) > 0
            for place, score, first in zip(places, np.prod(scores, 0), is_promising, strict=True):
                ranked.append((not first, -score, Fork(leaf, int(place))))
        forks: list[Fork] = []
        for _, _, fork in sorted(ranked):
            if (
                len(forks) < self.branches
                and rollout.decode([int(tree.tokens[fork.place])]).strip()
            ):
                forks.append(fork)
        return forks


@dataclasses.dataclass(frozen=True)
class ReviseTurns(NamedStage):
    """Closes thinking that has stalled, and resamples a turn that repeats the last (after T²PO).

    The sampler does both, as `Revising` describes. The closing tag is not trained. The first three
    defaults are our choices.
    """

    least_tokens: int = positive(64)
    window: int = positive(20)
    flatness: float = 0.01
    most_tokens: int = positive(450)
    sameness: float = 0.3
    resamples: int = 2

    def adapt_growth(self, growth: Growth) -> Growth:
        revising = Revising(**dataclasses.asdict(self))
        return dataclasses.replace(growth, head_entropy=True, revising=revising)

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        counts = {name: batch.counts[name] for name in ("closed_thoughts", "resampled_turns")}
        return batch.with_metrics(**counts), state


def branch_advantages(tree: Tree, forks: Sequence[Fork], rewards: np.ndarray) -> np.ndarray:
    """[T] for each token, the mean z-score of its chain's branches that keep it."""
    totals, counts = np.zeros((2, len(tree.tokens)), np.float32)
    for fork, score in zip(forks, _standardised(rewards), strict=True):
        places = _sampled_places(tree, fork.leaf)
        totals[places[places <= fork.place]] += score
        counts[places[places <= fork.place]] += 1
    return totals / np.maximum(counts, 1)


def clipped_future(log_ratios: np.ndarray, gamma: float = 1.0, clip: float = 0.2) -> np.ndarray:
    """The future value by which a chain's tokens are scored."""
    padded = np.pad(log_ratios, (0, -len(log_ratios) % 1024))[None]  # Few shapes are compiled.
    future = np.asarray(future_values(padded, np.ones(padded.shape, bool), gamma))  # type: ignore[arg-type]
    return np.clip(future[0, : len(log_ratios)], 1 - clip, 1 + clip)


def _start(rollout: Rollout, fork: Fork) -> Any:
    tree = rollout.tree
    node = next(x for x in tree.paths[fork.leaf] if fork.place < tree.span(x).stop)
    return rollout.start_at(node, int(tree.sampled[tree.start[node] : fork.place + 1].sum()))


def _sampled_places(tree: Tree, leaf: int) -> np.ndarray:
    return np.concatenate([tree.sampled_places(node) for node in tree.paths[leaf]])


def _standardised(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values, float)
    return (values - values.mean()) / (values.std() + 1e-6) if len(values) else values


def _is_stale(tree: Tree, version: int) -> bool:
    return bool((tree.data["version"][tree.sampled_counts > 0] < version).any())
