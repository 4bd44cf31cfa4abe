"""One replica's pool of KV pages: which trees live in it, and which turns hold which pages."""

import collections
from collections.abc import Callable, Iterable, Sequence

from agentrl_jax.rollout import routes
from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.growing import GrowingTree
from agentrl_jax.rollout.slots import Slot
from agentrl_jax.rollout.turn import Turn

_CLOSED = -1


class Pool:
    """A turn holds the pages of all that it sees, together with every other turn that sees them.

    The first turn to go on from the end of a page's text writes into that page. Any other gets a
    copy, so a page is only copied at a fork.

    When the pages run out, the youngest tree is evicted: it keeps its tokens, and is prefilled
    again once it is admitted again.

    Attributes:
      trees: the residents, oldest first, and the pages that each holds.
    """

    def __init__(self, size: PoolSize, on_eviction: Callable[[GrowingTree], None]):
        self.trees = collections.Counter[GrowingTree]()
        self._size = size
        self._on_eviction = on_eviction
        self._free = list(reversed(range(size.pages)))
        self._holders = [0] * size.pages
        self._open_at = [_CLOSED] * size.pages  # The position with which each page may go on.
        self._copies: dict[int, int] = {}
        self._most_held = 0  # The most pages that any tree has asked for.

    def has_room(self) -> bool:
        """Whether one more tree is sure to fit or, while decode slots stand empty, likely to.

        Each counts as the largest so far. With less, an evicted tree could return again and again.
        """
        trees = len(self.trees) + 1
        size = self._size
        if trees <= size.slots and trees * size.per_tree <= size.pages:
            return True
        if trees * self._most_held > size.pages:
            return False
        return sum(tree.wanted_slots for tree in self.trees) < size.slots

    def add(self, tree: GrowingTree) -> None:
        self.trees[tree] = 0

    def remove(self, tree: GrowingTree) -> None:
        self._release(tree, tree.turns.values())
        del self.trees[tree]

    def next_to_prefill(self, tree: GrowingTree, turn: Turn) -> Turn | None:
        """The first turn with inputs that are not cached, of `turn` and those that it sees.

        A turn whose context turns out to be cached is given its pages.
        """
        if turn.cached < turn.position:
            earlier = turn.seen[-1]
            if behind := self.next_to_prefill(tree, earlier):
                return behind
            self.share(tree, earlier, turn, turn.position)
        return turn if turn.cached < turn.last_position else None

    def reserve(self, slots: list[Slot]) -> list[Slot]:
        """Gives the slots their pages, and returns those whose trees were not evicted for it."""
        for slot in slots:
            if slot.tree in self.trees:
                self._make_writable(slot)
        return [slot for slot in slots if slot.tree in self.trees]

    def take_copies(self) -> dict[int, int]:
        """By page, the one to copy into it before the reserved slots are run."""
        copies, self._copies = self._copies, {}
        return copies

    def take_state_copies(self) -> dict[int, int]:
        """The same for the states of recurrent layers, which only a `StatePool` has."""
        return {}

    def advance(self, slot: Slot, counts: Sequence[int], steps: int) -> None:
        """After a decode slot has run for so many `steps`, of which its turns keep `counts`."""
        self.commit(slot, slot.start + counts[0])
        for turn, count in zip(slot.followers, counts[1:], strict=True):
            self.share(slot.tree, slot.turn, turn, slot.start + count)

    def commit(self, slot: Slot, end: int) -> None:
        """Records that a reserved slot has written up to `end`, and frees its further pages."""
        turn = slot.turn
        count = self._size.pages_for(end)
        if count < len(turn.pages):
            self._let_go(slot.tree, turn.pages[count:])
            del turn.pages[count:]
        turn.cached = end
        self._open_at[turn.pages[-1]] = end

    def share(self, tree: GrowingTree, giver: Turn, taker: Turn, cached: int) -> None:
        """Makes `taker` hold the first `cached` positions of `giver`, and no more."""
        pages = giver.pages[: self._size.pages_for(cached)]
        for page in pages:
            self._holders[page] += 1
        self._let_go(tree, taker.pages)
        taker.pages = pages
        taker.cached = cached
        taker.routes = routes.between(giver.routes, taker.position, cached)

    def release_unread(self, tree: GrowingTree, turn: Turn) -> None:
        """For a turn that has just ended: frees what no open turn reads, and no branch could."""
        if turn.sequel:
            if turn.original and turn.original is not turn:
                self._merge(tree, turn, turn.original)
        elif tree.rounds_left:
            self._release(tree, [turn])
        else:
            still_read = {seen for other in tree.open.values() for seen in other.seen}
            self._release(tree, [seen for seen in turn.lineage() if seen not in still_read])

    def forget(self, tree: GrowingTree, turn: Turn) -> None:
        """For a turn whose tokens have changed. They will be prefilled again."""
        self._release(tree, [turn])
        turn.routes = ()

    def _merge(self, tree: GrowingTree, turn: Turn, original: Turn) -> None:
        if turn.cached > original.cached:
            self.share(tree, turn, original, turn.cached)
        self._release(tree, [turn])

    def _make_writable(self, slot: Slot) -> None:
        tree, pages = slot.tree, slot.turn.pages
        must_copy = False
        if slot.start % self._size.page:
            last = pages[-1]
            must_copy = self._holders[last] > 1 and self._open_at[last] != slot.start
            if not must_copy:
                self._open_at[last] = _CLOSED
        missing = self._size.pages_for(slot.end) - len(pages)
        if not (missing or must_copy):
            return
        if not self._make_room(tree, missing + 1 if must_copy else missing):
            return
        if must_copy:
            self._holders[last] -= 1
            pages[-1] = self._new_page(tree)
            self._copies[pages[-1]] = last
        pages.extend(self._new_page(tree) for _ in range(missing))

    def _make_room(self, tree: GrowingTree, count: int) -> bool:
        """Evicts trees until so many pages are free. Returns whether `tree` is still there."""
        self._most_held = max(self._most_held, self.trees[tree] + count)
        while len(self._free) < count:
            youngest = next(reversed(self.trees))
            self.remove(youngest)
            self._on_eviction(youngest)
            if youngest is tree:
                return False
        return True

    def _new_page(self, tree: GrowingTree) -> int:
        page = self._free.pop()
        self._holders[page] = 1
        self._open_at[page] = _CLOSED
        self.trees[tree] += 1
        return page

    def _release(self, tree: GrowingTree, turns: Iterable[Turn]) -> None:
        for turn in turns:
            self._let_go(tree, turn.pages)
            turn.pages = []
            turn.cached = 0

    def _let_go(self, tree: GrowingTree, pages: list[int]) -> None:
        free_before = len(self._free)
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
        self.trees[tree] -= len(self._free) - free_before
