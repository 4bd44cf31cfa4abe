"""The host's account of one replica: its trees, their pages, and the turns that wait for it."""

from collections.abc import Callable, Iterable, Sequence

from agentrl_jax.rollout.capacity import PoolSize
from agentrl_jax.rollout.growing import GrowingTree
from agentrl_jax.rollout.pool import Pool
from agentrl_jax.rollout.queues import Queue
from agentrl_jax.rollout.slots import Slot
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
        self.pool = Pool(size, self._evicted)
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

    def take_drawn(self, slot: Slot, by_path: Sequence[Drawn]) -> None:
        """Gives a slot's turns their tokens, and queues those that want more."""
        tree = slot.tree
        self.pool.commit(slot, slot.start + len(by_path[0].tokens))
        for turn, drawn in zip(slot.followers, by_path[1:], strict=True):
            self.pool.share(tree, slot.turn, turn, slot.start + len(drawn.tokens))
        for turn, drawn in zip((slot.turn, *slot.followers), by_path, strict=True):
            has_ended_segment = tree.add_drawn(turn, drawn)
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
