"""The turns that wait for one replica to sample for them, with one set of weights."""

import dataclasses
import operator
from collections.abc import Hashable

from agentrl_jax.rollout.growing import GrowingTree
from agentrl_jax.rollout.pool import Pool
from agentrl_jax.rollout.slots import Slot
from agentrl_jax.rollout.turn import Turn

_BY_RANK = operator.attrgetter("rank")


@dataclasses.dataclass(eq=False, slots=True)
class _Group:
    """Turns that are equal so far, and share a slot. The first leads.

    Attributes:
      rank: the lowest is served first.
      key: by which an equal turn finds the group, or None.
    """

    tree: GrowingTree
    turns: list[Turn]
    rank: tuple[int, ...]
    key: Hashable


class Queue:
    """A turn waits first for its context to be prefilled, and then for a decode slot.

    The trees of the oldest weights come first. Then come the turns with the most still ahead of
    them, so that their tools run while other turns are left to decode.
    """

    def __init__(self, pool: Pool):
        self._pool = pool
        self._uncached: list[_Group] = []
        self._ready: list[_Group] = []
        self._by_key: dict[Hashable, _Group] = {}

    @property
    def ready(self) -> int:
        """How many decode slots it could fill."""
        return len(self._ready)

    def add(self, tree: GrowingTree, turn: Turn, *, may_have_equals: bool = True) -> None:
        """Queues a turn that has tokens to sample."""
        limits = (turn.stop_state, turn.stop_strings, turn.budget)
        key = (tree, turn.text(), limits) if may_have_equals else None
        if key in self._by_key:
            self._by_key[key].turns.append(turn)
            return
        rank = (tree.planted, -tree.rounds_left, turn.level, tree.number, turn.id)
        group = _Group(tree, [turn], rank, key)
        if may_have_equals:
            self._by_key[key] = group
        if self._pool.next_to_prefill(tree, turn):
            self._uncached.append(group)
        else:
            self._ready.append(group)

    def drop(self, tree: GrowingTree) -> None:
        """Forgets the turns of a tree that was evicted."""
        self._uncached = [group for group in self._uncached if group.tree is not tree]
        self._ready = [group for group in self._ready if group.tree is not tree]
        self._by_key = {key: group for key, group in self._by_key.items() if group.tree is not tree}

    def prefills(self, chunks: int) -> list[Slot]:
        """The most urgent prefills, until they have so many chunks.

        The groups on its way whose contexts are cached by now become ready.
        """
        self._uncached.sort(key=_BY_RANK)
        slots: dict[Turn, Slot] = {}
        index = 0
        while chunks > 0 and index < len(self._uncached):
            group = self._uncached[index]
            turn = self._pool.next_to_prefill(group.tree, group.turns[0])
            if turn is None:
                self._ready.append(self._uncached.pop(index))
                continue
            if turn not in slots:
                slots[turn] = Slot(group.tree, turn, turn.cached, turn.last_position)
                chunks -= slots[turn].chunks
            index += 1
        return list(slots.values())

    def take_decodes(self, count: int, paths: int, steps: int) -> list[Slot]:
        """Takes out up to `count` slots, with up to `paths` turns, for up to `steps` tokens."""
        self._ready.sort(key=_BY_RANK)
        slots = []
        left_over: list[tuple[GrowingTree, Turn]] = []
        for group in self._ready[:count]:
            if not paths:
                break
            self._by_key.pop(group.key, None)
            leader, *followers = group.turns[:paths]
            left_over += [(group.tree, turn) for turn in group.turns[paths:]]
            end = leader.cached + min(leader.budget, steps)
            slots.append(Slot(group.tree, leader, leader.cached, end, followers))
            paths -= 1 + len(followers)
        del self._ready[: len(slots)]
        for tree, turn in left_over:
            self.add(tree, turn)
        return slots
