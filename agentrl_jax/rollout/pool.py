"""One replica's pool of KV pages: which trees live in it, and which turns get its slots."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from agentrl_jax.models.layers.paged_attention import PAGE
from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.growing import GrowingTree, Turn
from agentrl_jax.rollout.programs import PREFILL_CHUNK


class Slot(NamedTuple):
    """Work on a turn's tokens from `start` up to `end`: to prefill them, or to sample them."""

    tree: GrowingTree
    turn: Turn
    start: int
    end: int


Waiting = list[tuple[GrowingTree, Turn]]  # Turns that have tokens to sample, most urgent first.


class Pool:
    """Every turn has pages of its own, and reads those of the turns that it sees.

    When the pages run out, the youngest tree is evicted: it keeps its tokens, and is prefilled
    again once it is admitted again.

    Attributes:
      trees: the residents, oldest first.
    """

    def __init__(self, size: PoolSize, on_eviction: Callable[[GrowingTree], None]):
        self.trees: list[GrowingTree] = []
        self._size = size
        self._on_eviction = on_eviction
        self._free = list(reversed(range(size.pages)))
        self._held = collections.Counter[GrowingTree]()
        self._most_held = 0  # The most pages that any tree has asked for.

    def has_room(self, slots: int) -> bool:
        """Whether one more tree is sure to fit or, while decode slots stand empty, likely to."""
        trees = len(self.trees) + 1
        if trees <= slots and trees * self._size.per_tree <= self._size.pages:
            return True
        wanted_slots = sum(tree.wanted_slots for tree in self.trees)
        return wanted_slots < slots and trees * self._most_held <= self._size.pages

    def waiting(self, frozen_role: str | None) -> Waiting:
        """The turns that sample with one set of weights.

        Those with the most still ahead of them come first, so that their tools run while other
        turns are left to decode.
        """
        turns = [
            (tree, turn)
            for tree in self.trees
            for turn in tree.open.values()
            if turn.budget and turn.frozen_role == frozen_role
        ]
        return sorted(turns, key=_progress)

    def reserve(self, slots: list[Slot]) -> list[Slot]:
        """Gives the slots their pages, and returns those whose trees were not evicted for it."""
        for slot in slots:
            missing = _pages_for(slot.end) - len(slot.turn.pages)
            if missing > 0 and slot.tree in self.trees:
                self._give_pages(slot.tree, slot.turn, missing)
        return [slot for slot in slots if slot.tree in self.trees]

    def trim(self, tree: GrowingTree, turn: Turn) -> None:
        """Takes back the pages that were reserved for tokens that the turn did not sample."""
        while len(turn.pages) > _pages_for(turn.cached):
            self._free.append(turn.pages.pop())
            self._held[tree] -= 1

    def release_path(self, tree: GrowingTree, leaf: Turn) -> None:
        """Frees those pages of a finished path that no open turn reads, and no branch could."""
        if tree.rounds_left:
            self._release(tree, [leaf])
            return
        still_read = {seen for turn in tree.open.values() for seen in turn.lineage()}
        self._release(tree, [turn for turn in leaf.lineage() if turn not in still_read])

    def remove(self, tree: GrowingTree) -> None:
        self._release(tree, tree.turns.values())
        self.trees.remove(tree)
        del self._held[tree]

    def _give_pages(self, tree: GrowingTree, turn: Turn, count: int) -> None:
        self._most_held = max(self._most_held, self._held[tree] + count)
        while len(self._free) < count:
            youngest = self.trees[-1]
            self.remove(youngest)
            self._on_eviction(youngest)
            if youngest is tree:
                return
        turn.pages.extend(self._free.pop() for _ in range(count))
        self._held[tree] += count

    def _release(self, tree: GrowingTree, turns: Iterable[Turn]) -> None:
        for turn in turns:
            turn.cached = 0
            turn.hidden = None
            self.trim(tree, turn)


def prefill_work(waiting: Waiting) -> Iterator[Slot]:
    """Chunks of the tokens that the turns see and that are not cached. Earlier ones come first."""
    needed = {seen: tree for tree, turn in waiting for seen in turn.lineage()}
    for turn, tree in needed.items():
        length = len(turn.node.tokens)
        for start in range(turn.cached, length, PREFILL_CHUNK):
            yield Slot(tree, turn, start, min(start + PREFILL_CHUNK, length))


def decode_work(waiting: Waiting, steps: int) -> Iterator[Slot]:
    """Up to `steps` new tokens for each turn whose whole context is cached."""
    for tree, turn in waiting:
        if all(seen.cached == len(seen.node.tokens) for seen in turn.lineage()):
            yield Slot(tree, turn, turn.cached, turn.cached + min(turn.budget, steps))


def _progress(waiting: tuple[GrowingTree, Turn]) -> tuple[int, ...]:
    tree, turn = waiting
    return -tree.rounds_left, turn.level, tree.number, turn.id


def _pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE)
