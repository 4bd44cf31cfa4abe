"""How well a rollout hides the latency of its tools."""

import collections
import time
from collections.abc import Sequence

from agentrl_jax.models.decoder import Params
from agentrl_jax.planning.bench.workloads import FixedRules, latency
from agentrl_jax.rollout.engine import Engine, step_key
from agentrl_jax.tree.tree import Tree

# For each round of a tree, and each path that it starts, the latency after each of its own turns.
Rounds = Sequence[Sequence[Sequence[float]]]


def measure(
    engine: Engine, rules: FixedRules, params: Params, trees: int, step: int
) -> dict[str, float]:
    """Grows trees with instant tools and then with slow ones. `docs/performance.md` has the keys.

    Latency is scaled so that waiting for all calls after each turn would double the rollout.
    """

    def grow(count: int, median_wait: float) -> tuple[float, list[Rounds], dict[str, int]]:
        rules.median_wait, began = median_wait, time.perf_counter()
        tasks = [rules.task(step * trees + i) for i in range(count)]
        rollouts, counts = engine.grow(params, tasks, step_key(0, step), training=True)
        seconds = time.perf_counter() - began
        return seconds, [_rounds(rollout.tree, engine) for rollout in rollouts], counts

    alone_s, (alone,), _ = grow(1, 0)
    turn_s = alone_s / critical_path(alone, turn_s=1, median_wait=0)
    decoding_s, instant, _ = grow(trees, 0)
    median = decoding_s / lockstep_wait(instant)
    rollout_s, slow, counts = grow(trees, median)
    critical_s = max(critical_path(rounds, turn_s, median) for rounds in slow)
    return {
        "rollout_s": rollout_s,
        "update_s": 0.0,
        "step_s": rollout_s,
        "decoding_s": decoding_s,
        "critical_path_s": critical_s,
        "over_bound": rollout_s / max(decoding_s, critical_s),
        "lockstep_wait_s": median * lockstep_wait(slow),
        "total_wait_s": median * sum(sum(path) for t in slow for paths in t for path in paths),
        "slot_use": counts["sampled_tokens"] / counts["slot_steps"],
    }


def critical_path(rounds: Rounds, turn_s: float, median_wait: float) -> float:
    """A round lasts as long as its slowest path, and starts when the one before has ended."""
    return sum(
        max(len(path) * turn_s + sum(path) * median_wait for path in paths) for paths in rounds
    )


def lockstep_wait(trees: Sequence[Rounds]) -> float:
    """The wait, in medians, if all paths of all trees took each turn together."""
    slowest = collections.defaultdict[tuple[int, int], float](float)
    for rounds in trees:
        for number, paths in enumerate(rounds):
            for path in paths:
                for turn, wait in enumerate(path):
                    slowest[number, turn] = max(slowest[number, turn], wait)
    return sum(slowest.values())


def _rounds(tree: Tree, engine: Engine) -> Rounds:
    growth = engine.growth
    paths: list[list[float]] = [[] for _ in range(growth.paths)]
    for node in list(tree.paths)[1:]:  # In the order of `growing.Turn.id`.
        tokens = tree.tokens[tree.span(node)][tree.sampled[tree.span(node)]]
        wait = 0 if node in tree.leaves else latency(tokens.tolist())
        paths[(node - 1) // engine.rules.depth].append(wait)
    later = range(growth.chains, growth.paths, growth.branches)
    return [paths[: growth.chains], *(paths[i : i + growth.branches] for i in later)]
