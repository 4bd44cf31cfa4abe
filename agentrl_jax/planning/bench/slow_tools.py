"""How well a rollout hides the latency of its tools."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

from agentrl_jax.agents.program import TRAINING
from agentrl_jax.models.decoder import Params
from agentrl_jax.planning.bench.workloads import FixedRules, latency
from agentrl_jax.rollout.carrying import CarryingSampler, Seat
from agentrl_jax.rollout.engine import Engine, step_key
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.metrics import staleness
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.rollout.together import grow_together
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import ROOT

# For each round of a tree, and each path that it starts, the latency after each of its own turns.
Rounds = Sequence[Sequence[Sequence[float]]]


class _Timed(NamedTuple):
    seconds: float
    trees: list[Rounds]
    counts: collections.Counter[str]


def measure(
    engine: Engine, program: FixedRules, weights: Params, trees: int, step: int, scale: float
) -> dict[str, float]:
    """Grows trees with instant tools and then with slow ones, and compares the times.

    At a `scale` of 1, waiting for all calls after each turn would double the rollout.
    """

    def grow(count: int, median_wait: float) -> _Timed:
        program.median_wait = median_wait
        tasks = [program.task(step * trees + i) for i in range(count)]
        began = time.perf_counter()
        rollouts, counts = grow_together(engine, weights, tasks, step_key(0, step), TRAINING)
        seconds = time.perf_counter() - began
        return _Timed(seconds, [_rounds(r.tree, engine.growth) for r in rollouts], counts)

    alone = grow(1, median_wait=0)
    turn_s = alone.seconds / critical_path(alone.trees[0], turn_s=1, median_wait=0)
    instant = grow(trees, median_wait=0)
    median_wait = scale * instant.seconds / lockstep_wait(instant.trees)
    slow = grow(trees, median_wait)
    critical_s = max(critical_path(rounds, turn_s, median_wait) for rounds in slow.trees)
    total_wait = sum(sum(path) for rounds in slow.trees for paths in rounds for path in paths)
    return {
        "rollout_s": slow.seconds,
        "update_s": 0.0,
        "step_s": slow.seconds,
        "decoding_s": instant.seconds,
        "critical_path_s": critical_s,
        "over_bound": slow.seconds / max(instant.seconds, critical_s),
        "lockstep_wait_s": median_wait * lockstep_wait(slow.trees),
        "total_wait_s": median_wait * total_wait,
        "slot_use": slow.counts["decoded_tokens"] / slow.counts["slot_steps"],
    }


class Carrying:
    """Times the same rollouts with a staleness, at the latency that `measure` has just set."""

    def __init__(self, plain: Sampler, program: FixedRules, max_staleness: int):
        options = dataclasses.asdict(plain.options)
        self._sampler = CarryingSampler(
            plain.model,
            program,
            plain.growth,
            tasks=program.task,
            max_staleness=max_staleness,
            **options,
        )
        self._carried: Sequence[Seat] = ()
        self._positions = itertools.count()

    def measure(self, weights: Params, trees: int, step: int) -> dict[str, float]:
        """The first step also pays for the trees that it carries, so leave that one out."""
        if step == 1:
            self._sampler.reserve(trees)
        began = time.perf_counter()
        batch, self._carried = self._sampler.grow_on(
            weights,
            self._carried,
            lambda count: itertools.islice(self._positions, count),
            step_key(0, step),
            trees=trees,
            version=step,
        )
        seconds = time.perf_counter() - began
        return {"carrying_rollout_s": seconds, "staleness": staleness(batch.rollouts, step)}


def critical_path(rounds: Rounds, turn_s: float, median_wait: float) -> float:
    """A round lasts as long as its slowest path, and starts when the one before has ended."""
    seconds = 0.0
    for paths in rounds:
        seconds += max(len(path) * turn_s + sum(path) * median_wait for path in paths)
    return seconds


def lockstep_wait(trees: Sequence[Rounds]) -> float:
    """The wait, in medians, if all paths of all trees took each turn together."""
    slowest = collections.defaultdict[tuple[int, int], float](float)
    for rounds in trees:
        for number, paths in enumerate(rounds):
            for path in paths:
                for turn, wait in enumerate(path):
                    slowest[number, turn] = max(slowest[number, turn], wait)
    return sum(slowest.values())


def _rounds(tree: Tree, growth: Growth) -> Rounds:
    waits: list[list[float]] = [[] for _ in range(growth.paths)]
    for node in tree.paths:
        if node == ROOT:
            continue
        span = tree.span(node)
        sampled = tree.tokens[span][tree.sampled[span]]
        wait = 0 if node in tree.leaves else latency(sampled.tolist())
        waits[tree.data["path"][node]].append(wait)
    rounds = [waits[: growth.chains]]
    for first in range(growth.chains, growth.paths, growth.branches):
        rounds.append(waits[first : first + growth.branches])
    return rounds
