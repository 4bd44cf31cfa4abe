"""A sampler whose slowest trees carry over an update, so that they hold up no step."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agentrl_jax.data.tasks import Task
from agentrl_jax.parallel import hosts
from agentrl_jax.rollout.batch import Batch
from agentrl_jax.rollout.forest import Forest, Grown, Harvest
from agentrl_jax.rollout.policies import Weights
from agentrl_jax.rollout.replaying import Record, record_of, replay
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.rollout.together import merged, on_all_hosts

_log = logging.getLogger(__name__)
_SPARE_SEATS = 1 / 4  # For each tree of a batch.


class Seat(NamedTuple):
    """A tree that has not been trained on yet. It is JSON.

    Attributes:
      number: the tree's, which decides its host.
      position: of its task in the stream.
      planted: the version of the weights when it got the seat.
      limits: those of `Sampler.grow` at that time.
      record: what it has grown, once it has been carried.
    """

    number: int
    position: int
    planted: int
    limits: Mapping[str, int]
    record: Record | None = None


class CarryingSampler(Sampler):
    """Grows a quarter more trees than a batch has, and returns the first that finish.

    The others go on under the next weights, and their tools keep running meanwhile. No tree is
    dropped: one that was planted `max_staleness` versions ago is waited for.

    Args:
      tasks: the task at each position of the stream.
      max_staleness: in versions of the weights.
      *arguments, **options: those of `Sampler`.
    """

    def __init__(
        self, *arguments: Any, tasks: Callable[[int], Task], max_staleness: int, **options: Any
    ):
        super().__init__(*arguments, **options)
        self._tasks = tasks
        self._max_staleness = max_staleness
        self._forest: Forest | None = None
        self._in_forest: Sequence[Seat] | None = None

    def reserve(self, trees: int, other_bytes: int = 0) -> None:
        super().reserve(seats_for(trees), other_bytes)

    def close(self) -> None:
        if self._forest:
            self._forest.close()
        self._forest = None
        self._in_forest = None

    def grow_on(
        self,
        weights: Weights,
        carried: Sequence[Seat],
        next_positions: Callable[[int], Iterable[int]],
        key: np.ndarray,
        *,
        trees: int,
        version: int,
        **limits: int,
    ) -> tuple[Batch, Sequence[Seat]]:
        """Returns a batch of `trees`, in the stream's order, and the seats that are carried on.

        Args:
          weights, key, version, **limits: as for `grow`. A carried tree keeps its own limits.
          carried: from the last call, or from a checkpoint.
          next_positions: draws so many tasks from the stream, and gives their positions.
          trees: over all hosts.
        """
        taken = {seat.number for seat in carried}
        free = [number for number in range(seats_for(trees)) if number not in taken]
        pairs = zip(free, next_positions(len(free)), strict=True)
        new = [Seat(number, position, version, limits) for number, position in pairs]
        seats = {seat.number: seat for seat in (*carried, *new)}
        own = set(hosts.own_share(seats_for(trees)))
        due = {n for n in own if version - seats[n].planted >= self._max_staleness}
        harvest = Harvest(frozenset(due), max(len(hosts.own_share(trees)) - len(due), 0))

        def grow_own_share() -> tuple[Grown, dict[int, Record]]:
            forest = self._forest_of(carried, own)
            for seat in new:
                if seat.number in own:
                    self._plant(forest, seat)
            grown = self.engine.grow(forest, harvest, key)
            return grown, {number: record_of(tree) for number, tree in forest.trees.items()}

        results = on_all_hosts(
            self.engine, self.model.replicas.share(weights), version, grow_own_share
        )
        rollouts, counts = merged([grown for grown, _ in results])
        records = {number: record for _, of_host in results for number, record in of_host.items()}
        left = [seat._replace(record=records[n]) for n, seat in seats.items() if n in records]
        self._in_forest = left
        return self._as_batch([rollouts[n] for n in seats if n in rollouts], counts), left

    def _forest_of(self, carried: Sequence[Seat], own: set[int]) -> Forest:
        """The forest of the last call if that returned `carried`, and otherwise one grown anew."""
        if self._forest and carried is self._in_forest:
            self._in_forest = None  # It is about to change, and a fault may leave it anywhere.
            return self._forest
        self.close()
        forest = self._forest = Forest(self.options)
        seats = [seat for seat in carried if seat.number in own]
        for seat in seats:
            self._plant(forest, seat)
        records = {forest.trees[seat.number]: seat.record for seat in seats if seat.record}
        changed = {tree.number for tree in replay(records, forest.executor)}
        for seat in seats:
            if seat.number in changed:
                self._plant(forest, seat)
        if changed:
            message = "%d carried trees start again, since their tools now answer otherwise."
            _log.warning(message, len(changed))
        forest.take_counts()  # The steps that first grew them have counted these.
        forest.counts["restarted_trees"] = len(changed)
        return forest

    def _plant(self, forest: Forest, seat: Seat) -> None:
        mode, cut_after = self._checked_limits(**seat.limits)
        recipe = self.engine.recipe(mode, seat.planted, cut_after)
        forest.plant(seat.number, self._tasks(seat.position), recipe)


def seats_for(trees: int) -> int:
    """How many trees grow for a batch of so many."""
    return trees + math.ceil(_SPARE_SEATS * trees)


@contextlib.contextmanager
def training_sampler(
    *arguments: Any, tasks: Callable[[int], Task], max_staleness: int, **options: Any
) -> Iterator[Sampler]:
    """A `CarryingSampler`, which is closed afterwards. With no staleness, a plain `Sampler`."""
    if not max_staleness:
        yield Sampler(*arguments, **options)
        return
    sampler = CarryingSampler(*arguments, tasks=tasks, max_staleness=max_staleness, **options)
    with contextlib.closing(sampler):
        yield sampler
