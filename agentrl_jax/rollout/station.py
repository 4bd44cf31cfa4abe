"""The host's account of one replica: its trees, their pages, and the turns that wait for it."""

from collections.abc import Callable, Iterable, Sequence

from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.growing import GrowingTree
from agentrl_jax.rollout.pool import Pool
from agentrl_jax.rollout.queues import Queue
from agentrl_jax.rollout.routes import Fetch, Span
from agentrl_jax.rollout.slots import Slot
from agentrl_jax.rollout.states import StatePool
from agentrl_jax.rollout.turn import Drawn, Turn


class Station:
    """Keeps the pool and the queues in step with its trees.

    Attributes:
      pool: has the trees.
      queues: by the name of the weights, as in `Turn.weights`.
    """

    def __init__(
        self,
        size: PoolSize,
        weights: Iterable[str | None],
        on_eviction: Callable[[GrowingTree], None],
    ):
        self.pool = (StatePool if size.states else Pool)(size, self._evicted)
        self.queues = {name: Queue(self.pool) for name in weights}
        self._on_eviction = on_eviction

    def admit(self, tree: GrowingTree) -> None:
        """Takes in a tree, which may have grown elsewhere before."""
        self.pool.add(tree)
        tree.take_requests()
        self._enqueue(tree, [turn for _, turn in sorted(tree.open.items()) if turn.budget])

    def follow(self, tree: GrowingTree, turn: Turn | None = None) -> None:
        """Catches up with a tree that has branched, or whose `turn` has been resumed."""
        if turn and turn.id not in tree.open:
            self.pool.release_unread(tree, turn)
        self._enqueue(tree, tree.take_requests())

    def take_prefilled(self, slot: Slot, routes: Fetch | None) -> None:
        """Records that a slot's inputs are cached."""
        _add_routes(slot, slot.end, routes)
        self.pool.commit(slot, slot.end)

    def take_drawn(
        self, slot: Slot, by_path: Sequence[Drawn], steps: int, routes: Fetch | None
    ) -> None:
        """Gives the turns of a slot that ran for `steps` their tokens, and queues them again."""
        tree = slot.tree
        counts = [len(drawn.tokens) for drawn in by_path]
        _add_routes(slot, slot.start + counts[0], routes)
        self.pool.advance(slot, counts, steps)
        for turn, drawn in zip((slot.turn, *slot.followers), by_path, strict=True):
            rewinds = turn.rewinds
            has_ended_segment = tree.add_drawn(turn, drawn)
            if turn.rewinds > rewinds:
                self.pool.forget(tree, turn)
            if has_ended_segment:
                self.follow(tree, turn)
            else:
                queue = self.queues[turn.weights]
                queue.add(tree, turn, may_have_equals=bool(slot.followers))

    def _enqueue(self, tree: GrowingTree, turns: Iterable[Turn]) -> None:
        for turn in turns:
            self.queues[turn.weights].add(tree, turn)

    def _evicted(self, tree: GrowingTree) -> None:
        for queue in self.queues.values():
            queue.drop(tree)
        self._on_eviction(tree)


def _add_routes(slot: Slot, end: int, routes: Fetch | None) -> None:
    if routes:
        slot.turn.routes += (Span(slot.start, end, routes),)
