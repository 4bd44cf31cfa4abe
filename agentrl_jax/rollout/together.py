"""Growing one list of trees with all the hosts of a run."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from agentrl_jax.agents.program import Mode
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.progress import activity
from agentrl_jax.data.tasks import Task
from agentrl_jax.parallel import hosts, preemption
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.engine import Engine
from agentrl_jax.rollout.forest import Grown
from agentrl_jax.rollout.policies import Weights
from agentrl_jax.rollout.starts import Start

Result = TypeVar("Result")


def grow_together(
    engine: Engine,
    weights: Weights,
    tasks: Sequence[Task],
    key: np.ndarray,
    mode: Mode,
    *,
    version: int = 0,
    cut_after: int | None = None,
    starts: Sequence[Sequence[Start]] = (),
    on_tree: Callable[[], None] = lambda: None,
) -> tuple[list[Rollout], collections.Counter[str]]:
    """Each host grows its share of the tasks at its own pace, and all return the trees of all.

    The arguments are those of the engine's `load`, `submit` and `collect`.

    Returns:
      A rollout for each task, in order, and the totals of their events and tokens.
    """

    def grow_own_share() -> Grown:
        share = {number: tasks[number] for number in hosts.own_share(len(tasks))}
        engine.submit(share, key, mode, cut_after, starts)
        return engine.collect(on_tree)

    rollouts, counts = merged(on_all_hosts(engine, weights, version, grow_own_share))
    return [rollouts[number] for number in range(len(tasks))], counts


def on_all_hosts(
    engine: Engine, weights: Weights, version: int, grow: Callable[[], Result]
) -> list[Result]:
    """Calls `grow` while the engine has the weights loaded, and returns every host's result.

    Raises:
      Preempted, UsageError, FloatingPointError: on every host, if one raised it.
    """
    own: Result | BaseException
    with activity("loading the sampler's weights"):
        engine.load(weights, version)
    try:
        with activity("growing trees"), preemption.interruptible():
            own = grow()
    except (preemption.Preempted, UsageError, FloatingPointError) as fault:
        own = fault
    finally:
        engine.unload()
    results = []
    with activity("waiting for the other hosts' trees"):
        for result in hosts.exchange(own):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results


def merged(by_host: Iterable[Grown]) -> Grown:
    total = Grown({}, collections.Counter())
    for grown in by_host:
        total.rollouts.update(grown.rollouts)
        total.counts.update(grown.counts)
    return total
