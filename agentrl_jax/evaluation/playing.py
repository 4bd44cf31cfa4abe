"""Playing tasks with independent paths, on the devices or against a server."""

import collections
import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.agents.program import OVERLONG, Mode, Program
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.episode import Episode
from agentrl_jax.envs.reward import Score
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.engine import Engine
from agentrl_jax.rollout.options import USUAL_SLOTS, EngineOptions
from agentrl_jax.rollout.policies import Weights
from agentrl_jax.rollout.together import grow_together
from agentrl_jax.serving.loop import Played, Server, play


class Path(NamedTuple):
    """An episode with its score, or else with the error that left it without one."""

    episode: Episode
    sampled_tokens: int
    score: Score | None
    error: str | None


class Plays(NamedTuple):
    """Each task's paths, and the counts of events. A task whose prompt grew too long has none."""

    paths: list[list[Path]]
    counts: collections.Counter[str]


def play_here(
    engine: Engine,
    weights: Weights,
    tasks: Sequence[Task],
    key: np.ndarray,
    mode: Mode,
    on_task: Callable[[], None],
) -> Plays:
    """All hosts must call it. Each calls `on_task` for the tasks of its share."""
    rollouts, counts = grow_together(engine, weights, tasks, key, mode, on_tree=on_task)
    return Plays([_paths_in(rollout) for rollout in rollouts], counts)


def play_served(
    program: Program,
    server: Server,
    tasks: Sequence[Task],
    options: EngineOptions,
    samples: int,
    mode: Mode,
    on_task: Callable[[], None],
) -> Plays:
    """The server is sent `decode_slots` episodes at once."""
    plays = Plays([], collections.Counter())
    threads = concurrent.futures.ThreadPoolExecutor(options.decode_slots or USUAL_SLOTS)

    def start(task: Task) -> concurrent.futures.Future[Played]:
        return threads.submit(play, program, server, task, options.tool_timeout, mode)

    try:
        started = [[start(task) for _ in range(samples)] for task in tasks]
        for futures in started:
            played = [future.result() for future in futures]
            plays.paths.append(_paths_of(played))
            for path in played:
                plays.counts.update(path.counts)
            on_task()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return plays


def _paths_in(rollout: Rollout) -> list[Path]:
    tree = rollout.tree
    paths = []
    for leaf, episode in sorted(rollout.episodes.items()):
        sampled_tokens = int(tree.sampled_counts[list(tree.paths[leaf])].sum())
        error = rollout.failures[leaf].error if leaf in rollout.failures else None
        paths.append(Path(episode, sampled_tokens, rollout.scores.get(leaf), error))
    return paths


def _paths_of(played: Sequence[Played]) -> list[Path]:
    paths = []
    for finish, counts in played:
        if finish.reason == OVERLONG:
            return []
        episode = dataclasses.replace(finish.episode, end=finish.reason)
        error = None if finish.score else finish.error
        paths.append(Path(episode, counts["sampled_tokens"], finish.score, error))
    return paths
