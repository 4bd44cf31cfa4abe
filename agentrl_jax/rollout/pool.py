"""One replica's pool of KV pages: which trees live in it, and which turns get its slots."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from agentrl_jax.models.paged_attention import PAGE
from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.growing import GrowingTree, Turn
from agentrl_jax.rollout.programs import PREFILL_CHUNK


class Slot(NamedTuple):
    """Work on a turn's tokens from `start` up to `end`: to prefill them, or to sample them."""

    tree: GrowingTree
    turn: Turn
    start: int
    end: int


class Pool:
    """Every turn has pages of its own, and reads those of its ancestors.

    The turns with the most still ahead of them come first, so that their tools run while other
    turns are left to decode. When the pages run out, the youngest tree is evicted: it keeps its
    tokens, and is prefilled again once it is admitted again.

    Attributes:
      trees: the residents, oldest first.
    """

    def __init__(self, size: PoolSize, evicted: Callable[[GrowingTree], None]):
        self.trees: list[GrowingTree] = []
        self._size, self._evicted = size, evicted
        self._free = list(reversed(range(size.pages)))
        self._held = collections.Counter[GrowingTree]()
        self._largest = 0  # The most pages that any tree has asked for.

    def has_room(self, slots: int) -> bool:
        """Whether one more tree is sure to fit or, while decode slots stand empty, likely to."""
        trees, pages = len(self.trees) + 1, self._size.pages
        if trees <= slots and trees * self._size.per_tree <= pages:
            return True
        wanted = sum(turn.budget > 0 for tree in self.trees for turn in tree.open.values())
        return wanted < slots and trees * self._largest <= pages

    def remove(self, tree: GrowingTree) -> None:
        self._release(tree, tree.turns.values())
        self.trees.remove(tree)
        del self._held[tree]

    def release_path(self, tree: GrowingTree, leaf: Turn) -> None:
        """Frees those pages of an ended path that no path, open or yet to come, can read."""
        if tree.rounds_left:
            self._release(tree, [leaf])
        else:
            needed = {turn for last in tree.open.values() for turn in last.lineage()}
            self._release(tree, set(leaf.lineage()) - needed)

    def prefill_work(self) -> Iterator[Slot]:
        """Chunks of the tokens that open turns are waiting for. Ancestors come first."""
        needed = {turn: tree for tree, last in self._sampling() for turn in last.lineage()}
        for turn, tree in needed.items():
            size = len(turn.node.tokens)
            for start in range(turn.cached, size, PREFILL_CHUNK):
                yield Slot(tree, turn, start, min(start + PREFILL_CHUNK, size))

    def decode_work(self, steps: int) -> Iterator[Slot]:
        """Up to `steps` tokens for each turn that wants some, and whose context is cached."""
        for tree, turn in self._sampling():
            if all(part.cached == len(part.node.tokens) for part in turn.lineage()):
                yield Slot(tree, turn, turn.cached, turn.cached + min(turn.budget, steps))

    def reserve(self, slots: list[Slot]) -> list[Slot]:
        """Gives the slots their pages, and returns those whose trees were not evicted for it."""
        for tree, turn, _, end in slots:
            needed = -(-end // PAGE) - len(turn.pages)
            if needed > 0 and tree in self.trees:
                self._largest = max(self._largest, self._held[tree] + needed)
                while needed > len(self._free) and tree in self.trees:
                    self.remove(youngest := self.trees[-1])
                    self._evicted(youngest)
                if tree in self.trees:
                    turn.pages += [self._free.pop() for _ in range(needed)]
                    self._held[tree] += needed
        return [slot for slot in slots if slot.tree in self.trees]

    def trim(self, tree: GrowingTree, turn: Turn) -> None:
        """Takes back the pages that were reserved for tokens that the turn did not sample."""
        while len(turn.pages) > -(-turn.cached // PAGE):
            self._free.append(turn.pages.pop())
            self._held[tree] -= 1

    def _release(self, tree: GrowingTree, turns: Iterable[Turn]) -> None:
        for turn in turns:
            turn.cached, turn.hidden = 0, None
            self.trim(tree, turn)

    def _sampling(self) -> list[tuple[GrowingTree, Turn]]:
        def progress(pair: tuple[GrowingTree, Turn]) -> tuple[int, ...]:
            tree, turn = pair
            return -tree.rounds_left, turn.state.episode.calls, tree.number, turn.id

        pairs = ((tree, turn) for tree in self.trees for turn in tree.open.values() if turn.budget)
        return sorted(pairs, key=progress)
