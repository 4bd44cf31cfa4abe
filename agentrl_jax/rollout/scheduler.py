"""The host loop: it admits trees, fills the devices' slots, and takes in what jobs return."""

import heapq
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.forest import Forest, Grown, Harvest
from agentrl_jax.rollout.growing import GrowingTree
from agentrl_jax.rollout.options import PREFILL_SIZES
from agentrl_jax.rollout.picking import Picker
from agentrl_jax.rollout.programs import DECODE_STEPS, path_capacity
from agentrl_jax.rollout.runner import Runner
from agentrl_jax.rollout.slots import Slot, first_chunks
from agentrl_jax.rollout.station import Station
from agentrl_jax.rollout.stopping import StopAutomaton

_STEPS_WHILE_WAITING = 8  # Per decode call, while a tool's answer could fill an empty slot.
_PREFILL_PADDING = 1.5  # The most rows that a prefill call has for each one with work.
_NAP_SECONDS = 0.001


class Machinery(NamedTuple):
    """What an engine keeps from one harvest to the next. `weights` are as in `Turn.weights`."""

    runner: Runner
    picker: Picker
    pool: PoolSize
    local_replicas: int
    stops: StopAutomaton
    weights: Sequence[str | None]
    decode_sizes: Sequence[int]
    deterministic: bool


class Scheduler:
    """Grows a forest's trees, with the random numbers of `key`, until it has the `harvest`."""

    def __init__(
        self,
        machinery: Machinery,
        forest: Forest,
        harvest: Harvest,
        key: np.ndarray,
        on_tree: Callable[[], None],
    ):
        self._machinery = machinery
        self._forest = forest
        self._key = key
        self._on_tree = on_tree
        self._due = set(harvest.due)
        self._others = harvest.others
        self._harvested: dict[int, Rollout] = {}
        self._stations = [
            Station(machinery.pool, machinery.weights, self._on_eviction)
            for _ in range(machinery.local_replicas)
        ]
        self._homes: dict[GrowingTree, Station] = {}
        self._homeless = sorted((tree.planted, tree.number) for tree in forest.trees.values())

    def run(self) -> Grown:
        while self._due or self._others:
            self.admit()
            had_work = [self.work(weights) for weights in self._machinery.weights]
            self.take_outcomes(wait=not any(had_work))
            self.branch_or_harvest()
        self.take_outcomes(wait=False)  # A deterministic engine leaves no job running.
        for tree, station in self._homes.items():
            station.pool.remove(tree)
        return Grown(self._harvested, self._forest.take_counts())

    def admit(self) -> None:
        """Gives the oldest trees without a home to the emptiest replicas with room."""
        while self._homeless:
            roomy = [station for station in self._stations if station.pool.has_room()]
            if not roomy:
                break
            _, number = heapq.heappop(self._homeless)
            tree = self._forest.trees[number]
            tree.start()
            self._homes[tree] = min(roomy, key=lambda station: len(station.pool.trees))
            self._homes[tree].admit(tree)
        self.take_outcomes(wait=False)

    def work(self, weights: str | None) -> bool:
        """Makes one device call with the named weights, and returns whether there was any to make.

        Prefill waits, and piles up, for as long as decoding can fill every slot.
        """
        queues = [station.queues[weights] for station in self._stations]
        prefills = [queue.prefills(PREFILL_SIZES[-1]) for queue in queues]
        has_empty_slots = [queue.ready < self._machinery.pool.slots for queue in queues]
        if any(
            slots and is_empty for slots, is_empty in zip(prefills, has_empty_slots, strict=True)
        ):
            self.prefill(prefills, weights)
        elif any(queue.ready for queue in queues):
            expects_more = self._forest.executor.pending and any(has_empty_slots)
            self.decode(_STEPS_WHILE_WAITING if expects_more else DECODE_STEPS, weights)
        else:
            return False
        return True

    @jax.profiler.annotate_function
    def prefill(self, work: Sequence[list[Slot]], weights: str | None) -> None:
        """Queues a call on the devices, and does not wait for it."""
        chunks = max(sum(slot.chunks for slot in slots) for slots in work)
        size = max(size for size in PREFILL_SIZES if size <= _PREFILL_PADDING * chunks)
        work = self._reserve([first_chunks(slots, size) for slots in work])
        routes = self._machinery.runner.prefill(work, size, weights)
        for station, slots in zip(self._stations, work, strict=True):
            for slot in slots:
                station.take_prefilled(slot, routes.get(slot.turn))
                self._forest.counts["prefilled_tokens"] += slot.end - slot.start
        if chunks <= size:
            self._gather_while_busy()

    @jax.profiler.annotate_function
    def decode(self, steps: int, weights: str | None) -> None:
        """Samples up to `steps` tokens for the most urgent turns of each replica."""
        queues = [station.queues[weights] for station in self._stations]
        most = self._machinery.pool.slots
        work = self._reserve(
            [queue.take_decodes(most, path_capacity(most), steps) for queue in queues]
        )
        size = self._decode_size(work)
        results, routes = self._machinery.runner.decode(work, size, self._key, weights)
        counts = self._forest.counts
        decoded = [0]
        for station, slots, result in zip(self._stations, work, results, strict=True):
            for slot, untrimmed in zip(slots, result, strict=True):
                turns = (slot.turn, *slot.followers)
                by_path = list(map(self._machinery.stops.trimmed, turns, untrimmed))
                station.take_drawn(slot, by_path, len(untrimmed[0].tokens), routes.get(slot.turn))
                decoded.append(len(by_path[0].tokens))
                kind = "sampled_tokens" if slot.turn.is_trained else "frozen_tokens"
                counts[kind] += sum(len(path.tokens) for path in by_path)
        counts["decoded_tokens"] += sum(decoded)
        counts["slot_steps"] += len(work) * size * max(decoded)

    @jax.profiler.annotate_function
    def take_outcomes(self, *, wait: bool) -> None:
        """Resumes the turns whose jobs are done. A deterministic engine waits for all jobs."""
        executor = self._forest.executor
        if not self._machinery.deterministic:
            self._resume(executor.collect(wait=wait))
        while self._machinery.deterministic and executor.pending:
            done = []
            while executor.pending:
                done += executor.collect(wait=True)
            self._resume(sorted(done, key=_by_tree_and_turn))

    def branch_or_harvest(self) -> None:
        """Moves on the trees with no open path. If a round starts none, the next follows it."""
        while idle := [tree for tree in self._homes if not tree.open]:
            branching = [tree for tree in idle if tree.rounds_left]
            for tree in idle:
                if not tree.rounds_left:
                    self._harvest(tree)
            picks = self._machinery.picker(branching, self._key)
            for tree, tree_picks in zip(branching, picks, strict=True):
                tree.branch(tree_picks)
                self._homes[tree].follow(tree)

    def _decode_size(self, work: Sequence[list[Slot]]) -> int:
        most_slots = max(len(slots) for slots in work)
        most_paths = max(sum(1 + len(slot.followers) for slot in slots) for slots in work)
        return min(
            size
            for size in self._machinery.decode_sizes
            if size >= most_slots and path_capacity(size) >= most_paths
        )

    def _reserve(self, work: Sequence[list[Slot]]) -> list[list[Slot]]:
        pools = [station.pool for station in self._stations]
        work = [pool.reserve(slots) for pool, slots in zip(pools, work, strict=True)]
        self._machinery.runner.copy_pages([pool.take_copies() for pool in pools])
        self._machinery.runner.copy_states([pool.take_state_copies() for pool in pools])
        return work

    def _gather_while_busy(self) -> None:
        """While the devices have work, tools' answers may as well pile up for the next call."""
        while self._forest.executor.pending and self._machinery.runner.is_busy:
            time.sleep(_NAP_SECONDS)
            self.take_outcomes(wait=False)

    def _resume(self, done: Sequence[tuple]) -> None:
        for (tree, turn), outcomes in done:
            tree.add_outcomes(turn, outcomes)
            if tree in self._homes:
                self._homes[tree].follow(tree, turn)

    def _harvest(self, tree: GrowingTree) -> None:
        """A tree that this harvest has no need of stays in the forest for the next."""
        self._homes.pop(tree).pool.remove(tree)
        if tree.number in self._due:
            self._due.remove(tree.number)
        elif self._others:
            self._others -= 1
        else:
            return
        self._harvested[tree.number] = self._forest.trees.pop(tree.number).freeze()
        self._on_tree()

    def _on_eviction(self, tree: GrowingTree) -> None:
        self._forest.counts["evictions"] += 1
        del self._homes[tree]
        heapq.heappush(self._homeless, (tree.planted, tree.number))


def _by_tree_and_turn(done: tuple) -> tuple[int, int]:
    (tree, turn), _ = done
    return tree.number, turn.id
