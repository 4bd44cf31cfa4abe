"""Stages that come after a teacher has scored the batch."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs.environment import leaves_of
from agentrl_jax.envs.roles import POLICY
from agentrl_jax.learner.objective import CriticError, Objective
from agentrl_jax.methods.stages.named import NamedStage, positive
from agentrl_jax.methods.stages.stage import Context, Grow, Situation, lacking
from agentrl_jax.rollout.batch import ADVANTAGE, Batch, Rollout
from agentrl_jax.tree.tree import Tree

_MEMORY = 0.7  # The share of the depth's estimate that a probe leaves as it was.
_COVERED = 0.8  # The share of the successes that the depth should let finish.
_LEAST_SUCCESSES = 8
_LEAST_TURNS, _MOST_TURNS = 2, 50


@dataclasses.dataclass(frozen=True)
class _AfterTeacher(NamedStage):
    teacher: Any

    def check(self, situation: Situation) -> None:
        if not self.teacher:
            raise UsageError(f"`stage={self.name}` needs `signal=teacher` and `teacher=MODEL`.")


@dataclasses.dataclass(frozen=True)
class TurnBudget(_AfterTeacher):
    """Cuts episodes where a teacher has little more to say, and evens out the turns (TurnOPD).

    Steps that run to full depth measure two depths: the centroid of the turns' KL from the teacher,
    each weighed by the episodes that reach it, and the one within which most successes end. Its
    state has the running mean of the larger, and the latest of the second.

    Attributes:
      warm_up: the first steps, which all run to full depth.
      probe_every: after those, so does each step that is a multiple of this.
      even_from, even_until: between these steps, a turn's share of its episode's loss moves from
        its share of the tokens to an equal one. The defaults are our choices.
    """

    warm_up: int = positive(3)
    probe_every: int = positive(8)
    even_from: int = 0
    even_until: int = positive(100)

    def init(self) -> Any:
        return {"depth": None, "covering": 0.0}

    def around_growing(self, grow: Grow, state: Any, context: Context) -> Grow:
        if self._is_probe(context.step) or state["depth"] is None:
            return grow
        return functools.partial(grow, cut_after=turn_limit(state["depth"]))

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        if self._is_probe(context.step) and batch.rollouts:
            state = _after_probe(state, batch)
        progress = (context.step - self.even_from) / max(self.even_until - self.even_from, 1)
        evenness = float(np.clip(progress, 0, 1))
        columns = [x.per_token[ADVANTAGE] * _turn_factors(x.tree, evenness) for x in batch]
        batch = batch.with_column("per_token", ADVANTAGE, columns)
        return batch.with_metrics(turn_limit=turn_limit(state["depth"] or 0)), state

    def _is_probe(self, step: int) -> bool:
        return step <= self.warm_up or step % self.probe_every == 0


@dataclasses.dataclass(frozen=True)
class GuidedCritic(_AfterTeacher):
    """PPO over tokens with a critic, where only failures are pulled to a teacher (DGPO).

    A token earns guidance·(log π_teacher − log π_old) if its episode's reward is under `failure`,
    and the last token earns that reward too. Advantages are standardised over the batch's tokens.

    Attributes:
      value_weight, critic_learning_rate: for the value head.
      guidance, failure: as above.
      discount, trace_decay: GAE's γ and λ, per token.
    """

    value_weight: float
    critic_learning_rate: float
    guidance: float = 0.001
    failure: float = 0.1
    discount: float = 1.0
    trace_decay: float = 1.0

    def adapt_objective(self, objective: Objective) -> Objective:
        terms = (*objective.terms, CriticError(self.value_weight, self.critic_learning_rate))
        return dataclasses.replace(objective, terms=terms, needs_advantage=False)

    def check(self, situation: Situation) -> None:
        super().check(situation)
        roles = [role for env in leaves_of(situation.env) for role in env.roles.values()]
        if any(role.policy != POLICY for role in roles):
            raise lacking("roles that share one policy")

    def apply(self, batch: Batch, state: Any, context: Context) -> tuple[Batch, Any]:
        weights = context.train_state.with_critic
        values = context.scorer.trees(weights, batch.trees, batch.temperature, "values")
        advantages = list(map(self._advantages, batch, values))
        targets = list(map(np.add, advantages, values))
        trained = [own[_is_trained(x.tree)] for own, x in zip(advantages, batch, strict=True)]
        pooled = np.concatenate([np.zeros(0), *trained])
        if len(pooled) > 1:
            deviation = np.sqrt(pooled.var(ddof=1) + 1e-8)
            advantages = [(own - pooled.mean()) / deviation for own in advantages]
        batch = batch.with_column("per_token", ADVANTAGE, advantages)
        return batch.with_column("per_token", "value_target", targets), state

    def _advantages(self, rollout: Rollout, values: np.ndarray) -> np.ndarray:
        """[T] before they are standardised."""
        import scipy.signal

        tree = rollout.tree
        advantages = np.zeros(len(tree.tokens), np.float32)
        for leaf in tree.leaves:
            places = np.concatenate(_places_by_turn(tree, leaf))
            rewards = np.zeros(len(places))
            if tree.reward[leaf] < self.failure:
                rewards += self.guidance * (rollout.per_token["teacher"] - tree.logprobs)[places]
            rewards[-1:] += tree.reward[leaf]
            errors = rewards + self.discount * np.append(values[places][1:], 0) - values[places]
            decay = self.discount * self.trace_decay
            advantages[places] = scipy.signal.lfilter([1], [1, -decay], errors[::-1])[::-1]
        return advantages


def turn_limit(depth: float) -> int:
    return int(np.clip(round(depth) + 1, _LEAST_TURNS, _MOST_TURNS))


def _after_probe(state: Any, batch: Batch) -> Any:
    divergences: dict[int, list[float]] = collections.defaultdict(list)  # Turns count from 0.
    last_turns = []
    for rollout in batch:
        tree = rollout.tree
        divergence = tree.logprobs - rollout.per_token["teacher"]
        for leaf in tree.leaves:
            for turn, places in enumerate(_places_by_turn(tree, leaf)):
                divergences[turn] += [divergence[places].mean()] if len(places) else []
            if tree.reward[leaf] > 0:
                last_turns.append(len(tree.paths[leaf]) - 2)
    masses = [max(sum(of_turn), 0) for of_turn in divergences.values()]
    centroid = round(np.average(list(divergences), weights=masses)) if sum(masses) else 0
    covering = state["covering"]
    if len(last_turns) >= _LEAST_SUCCESSES:
        covering = float(np.quantile(last_turns, _COVERED))
    latest = max(centroid, covering)
    depth = latest if state["depth"] is None else _MEMORY * state["depth"] + (1 - _MEMORY) * latest
    return {"depth": float(depth), "covering": covering}


def _turn_factors(tree: Tree, evenness: float) -> np.ndarray:
    """[T] on weights that are a mean over each row's tokens."""
    factors = np.ones(len(tree.tokens), np.float32)
    for leaf in tree.leaves:
        turns = [places for places in _places_by_turn(tree, leaf) if len(places)]
        tokens = sum(map(len, turns))
        for places in turns:
            factors[places] = 1 - evenness + evenness * tokens / (len(turns) * len(places))
    return factors


def _places_by_turn(tree: Tree, leaf: int) -> Sequence[np.ndarray]:
    return [tree.sampled_places(node) for node in tree.paths[leaf][1:]]


def _is_trained(tree: Tree) -> np.ndarray:
    """[T] False in the paths that have been taken out of the tree."""
    is_trained = np.zeros(len(tree.tokens), bool)
    for node in tree.paths:
        is_trained[tree.span(node)] = tree.sampled[tree.span(node)]
    return is_trained
