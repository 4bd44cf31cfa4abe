"""Growing one list of trees with all the hosts of a run."""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from agentrl_jax.agents.program import Mode
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.progress import activity
from agentrl_jax.data.tasks import Task
from agentrl_jax.models.decoder import Params
from agentrl_jax.parallel import hosts, preemption
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.engine import Engine
from agentrl_jax.rollout.scheduler import Grown


def grow_together(
    engine: Engine,
    weights: Params,
    tasks: Sequence[Task],
    key: np.ndarray,
    mode: Mode,
    *,
    version: int = 0,
    cut_after: int | None = None,
    on_tree: Callable[[], None] = lambda: None,
) -> tuple[list[Rollout], collections.Counter[str]]:
    """Each host grows its share of the tasks at its own pace, and all return the trees of all.

    The arguments are those of the engine's `load`, `submit` and `collect`.

    Returns:
      A rollout for each task, in order, and the totals of their events and tokens.

    Raises:
      Preempted, UsageError, FloatingPointError: on every host, if one raised it.
    """
    share = {number: tasks[number] for number in hosts.own_share(len(tasks))}
    result: Grown | BaseException
    with activity("loading the sampler's weights"):
        engine.load(weights, version)
    try:
        with activity("growing trees"), preemption.interruptible():
            engine.submit(share, key, mode, cut_after)
            result = engine.collect(on_tree)
    except (preemption.Preempted, UsageError, FloatingPointError) as fault:
        result = fault
    finally:
        engine.unload()
    with activity("waiting for the other hosts' trees"):
        results = hosts.exchange(result)

    rollouts: dict[int, Rollout] = {}
    counts = collections.Counter[str]()
    for result in results:
        if isinstance(result, BaseException):
            raise result
        rollouts.update(result.rollouts)
        counts.update(result.counts)
    return [rollouts[number] for number in range(len(tasks))], counts
