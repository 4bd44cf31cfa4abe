"""A replica's pool for a model with recurrent layers, whose turns also hold a state."""

from collections.abc import Callable, Collection, Iterable, Sequence

from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.growing import GrowingTree
from agentrl_jax.rollout.pool import Pool
from agentrl_jax.rollout.slots import Slot
from agentrl_jax.rollout.turn import Turn


class StatePool(Pool):
    """Each turn holds the state at its position `cached`. A fork shares that, until one moves on.

    A state cannot be cut back as pages can. So a turn that needs one from the middle of a decode
    call, since it parted from its leader or met a stop string, returns to the state before the call
    and is prefilled from there.

    There is always room for the open turns. When the states run out, the closed turn that was used
    longest ago is forgotten. A branch from it is then prefilled from its nearest ancestor.
    """

    def __init__(self, size: PoolSize, on_eviction: Callable[[GrowingTree], None]):
        super().__init__(size, on_eviction)
        self._free_states = list(reversed(range(size.states)))
        self._state_holders = [0] * size.states
        self._state_copies: dict[int, int] = {}
        self._before_call: dict[Turn, int] = {}
        self._by_last_use: dict[Turn, GrowingTree] = {}

    def has_room(self) -> bool:
        needed = (len(self.trees) + 1) * self._size.states_per_tree
        return needed <= self._size.states and super().has_room()

    def reserve(self, slots: list[Slot]) -> list[Slot]:
        slots = super().reserve(slots)
        running = {slot.turn for slot in slots}
        for slot in slots:
            turn, held = slot.turn, slot.turn.place
            may_return = slot.followers or turn.stop_strings
            if held is None or may_return or self._state_holders[held] > 1:
                turn.place = self._new_state(running)
                if held is not None:
                    self._state_copies[turn.place] = held
                    self._before_call[turn] = held
            self._note_use(slot.tree, turn)
        return slots

    def take_state_copies(self) -> dict[int, int]:
        copies, self._state_copies = self._state_copies, {}
        return copies

    def commit(self, slot: Slot, end: int) -> None:
        super().commit(slot, end)
        self._let_go_of_state(self._before_call.pop(slot.turn, None))

    def advance(self, slot: Slot, counts: Sequence[int], steps: int) -> None:
        before = self._before_call.pop(slot.turn, None)
        self.commit(slot, slot.start + counts[0])
        turns = (slot.turn, *slot.followers)
        for turn, count in reversed(list(zip(turns, counts, strict=True))):  # The leader is last.
            if count < steps:
                super().share(slot.tree, slot.turn, turn, slot.start)
                self._hold(slot.tree, turn, before)
            elif turn is not slot.turn:
                self.share(slot.tree, slot.turn, turn, slot.turn.cached)
        self._let_go_of_state(before)

    def share(self, tree: GrowingTree, giver: Turn, taker: Turn, cached: int) -> None:
        assert cached == giver.cached
        super().share(tree, giver, taker, cached)
        self._hold(tree, taker, giver.place)
        self._note_use(tree, giver)

    def _release(self, tree: GrowingTree, turns: Iterable[Turn]) -> None:
        turns = list(turns)
        super()._release(tree, turns)
        for turn in turns:
            self._hold(tree, turn, None)

    def _hold(self, tree: GrowingTree, turn: Turn, place: int | None) -> None:
        if place is not None:
            self._state_holders[place] += 1
        self._let_go_of_state(turn.place)
        turn.place = place
        self._note_use(tree, turn)

    def _note_use(self, tree: GrowingTree, turn: Turn) -> None:
        self._by_last_use.pop(turn, None)
        if turn.place is not None:
            self._by_last_use[turn] = tree

    def _new_state(self, running: Collection[Turn]) -> int:
        while not self._free_states:
            turn, tree = next(
                (turn, tree)
                for turn, tree in self._by_last_use.items()
                if turn.id not in tree.open and turn not in running
            )
            self._release(tree, [turn])
        place = self._free_states.pop()
        self._state_holders[place] = 1
        return place

    def _let_go_of_state(self, place: int | None) -> None:
        if place is not None:
            self._state_holders[place] -= 1
            if not self._state_holders[place]:
                self._free_states.append(place)
