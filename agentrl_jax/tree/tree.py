"""A tree with its tokens, as the host builds and reads it."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from agentrl_jax.tree.turns import NO_CONTEXT, NO_PARENT, NODE_DATA, ROOT, Turns

_TYPES = {float: np.float32, int: np.int32, bool: np.bool_}


@dataclasses.dataclass
class Node:
    """A turn while it is being written.

    A turn owns its sampled tokens and the observation that answers them. So an observation is
    stored once, however many turns follow it. The root owns the prompt.

    Attributes:
      parent: the turn before it in its episode. Credit follows parents.
      context: the node whose tokens it continues. Attention follows contexts. None stands for the
        parent, and `NO_CONTEXT` for a turn that starts with a prompt of its own.
      role: the number of the role that sampled it, among those of the program.
      version: of the weights that sampled it, as the number of steps that they were trained for.
      data: other fields of `Turns`.
      annotations: the environment's numbers about the turn.
    """

    parent: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    sampled: list[bool] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    reward: float = 0.0
    context: int | None = None
    role: int = 0
    version: int = 0
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    annotations: dict[str, float] = dataclasses.field(default_factory=dict)

    def add_sampled(self, tokens: Sequence[int], logprobs: Sequence[float]) -> None:
        self.tokens += tokens
        self.sampled += [True] * len(tokens)
        self.logprobs += logprobs

    def add_given(self, tokens: Sequence[int]) -> None:
        """Appends tokens that the policy did not sample and is not trained on."""
        self.tokens += tokens
        self.sampled += [False] * len(tokens)
        self.logprobs += [0.0] * len(tokens)


class Rows(NamedTuple):
    """One row per leaf: the response along its path, cut or padded to W tokens.

    Attributes:
      leaf: [R] the row's leaf.
      node: [R, W] the node that owns each token; the root in padding.
      mask: [R, W] True on sampled tokens.
      place: [R, W] each token's index in the tree's buffer; 0 in padding.
    """

    leaf: np.ndarray
    node: np.ndarray
    mask: np.ndarray
    place: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tree:
    """N node slots and a flat buffer of T tokens, in NumPy. A child's id exceeds its parent's.

    Attributes:
      parent, entropy, reward, data, annotations: [N] arrays, as in `Turns`.
      context: [N] the node whose tokens each node continues, or `NO_CONTEXT`.
      start, length: [N] each node's span of the buffer.
      tokens: [T] ids, exactly as sampled or appended.
      sampled: [T] True where the policy chose the token.
      logprobs: [T] the sampler's log-probabilities; 0 elsewhere.
    """

    parent: np.ndarray
    entropy: np.ndarray
    reward: np.ndarray
    data: dict[str, np.ndarray]
    annotations: dict[str, np.ndarray]
    context: np.ndarray
    start: np.ndarray
    length: np.ndarray
    tokens: np.ndarray
    sampled: np.ndarray
    logprobs: np.ndarray

    @classmethod
    def build(cls, nodes: Mapping[int, Node], slots: int) -> "Tree":
        """Freezes `nodes`, keyed by id, into a tree of `slots` node slots."""
        parent = np.full(slots, NO_PARENT, np.int32)
        start, length = np.zeros((2, slots), np.int32)
        entropy, reward = np.zeros((2, slots), np.float32)
        data: Any = {name: np.zeros(slots, _TYPES[kind]) for name, kind in NODE_DATA.items()}
        annotations: dict[str, np.ndarray] = {}
        whole, context = Node(NO_PARENT), np.full(slots, NO_CONTEXT, np.int32)
        for i, node in sorted(nodes.items()):
            parent[i], reward[i] = node.parent, node.reward
            context[i] = node.parent if node.context is None else node.context
            for name, value in (
                node.data
                | {"tokens": sum(node.sampled), "role": node.role, "version": node.version}
            ).items():
                data[name][i] = value
            for name, value in node.annotations.items():
                annotations.setdefault(name, np.zeros(slots, np.float32))[i] = value
            start[i], length[i] = len(whole.tokens), len(node.tokens)
            if count := data["tokens"][i]:
                entropy[i] = -sum(node.logprobs) / count
            elif i != ROOT:
                entropy[i] = entropy[node.parent]
            whole.tokens += node.tokens
            whole.sampled += node.sampled
            whole.logprobs += node.logprobs
        buffer = (
            np.array(whole.tokens, np.int32),
            np.array(whole.sampled, bool),
            np.array(whole.logprobs, np.float32),
        )
        return cls(parent, entropy, reward, data, annotations, context, start, length, *buffer)

    @property
    def turns(self) -> Turns:
        own: Any = {"parent": self.parent, "entropy": self.entropy, "reward": self.reward}
        return Turns(**own | self.data, annotations=self.annotations)

    @property
    def sampled_counts(self) -> np.ndarray:
        return self.data["tokens"]

    def nodes(self) -> dict[int, Node]:
        """What `build` would make this tree of."""

        def node(i: int) -> Node:
            spans = (x[self.span(i)].tolist() for x in (self.tokens, self.sampled, self.logprobs))
            data, notes = (
                {k: x[i].item() for k, x in d.items()} for d in (self.data, self.annotations)
            )
            own = (
                float(self.reward[i]),
                None if self.context[i] == self.parent[i] else int(self.context[i]),
                data["role"],
                data["version"],
                data,
                notes,
            )
            return Node(int(self.parent[i]), *spans, *own)  # type: ignore[call-arg]

        return {i: node(i) for i in self.paths}

    @functools.cached_property
    def paths(self) -> dict[int, tuple[int, ...]]:
        """For each node in use, the nodes from the root down to it."""
        paths: dict[int, tuple[int, ...]] = {ROOT: (ROOT,)}
        for node, parent in enumerate(self.parent.tolist()):
            if parent != NO_PARENT:
                paths[node] = (*paths[parent], node)
        return paths

    @functools.cached_property
    def contexts(self) -> dict[int, tuple[int, ...]]:
        """For each node in use, the end of its path that it sees."""
        contexts: dict[int, tuple[int, ...]] = {}
        for node in self.paths:
            seen = contexts.get(int(self.context[node]), ())
            contexts[node] = (*seen, node)
        return contexts

    @functools.cached_property
    def leaves(self) -> list[int]:
        """The leaves in breadth-first order, which is the order of the rows."""
        leaves = self.paths.keys() - {ROOT, *self.parent.tolist()}
        return sorted(leaves, key=lambda leaf: (len(self.paths[leaf]), self.paths[leaf]))

    def span(self, node: int) -> slice:
        return slice(self.start[node], self.start[node] + self.length[node])

    def path_length(self, node: int) -> int:
        """Tokens from the start of the prompt to the end of `node`."""
        return int(sum(self.length[n] for n in self.paths[node]))

    def rows(self, width: int) -> Rows:
        shape = len(self.leaves), width
        rows = Rows(
            np.array(self.leaves, np.int32),
            np.full(shape, ROOT, np.int32),
            np.zeros(shape, bool),
            np.zeros(shape, np.int32),
        )
        for row, leaf in enumerate(self.leaves):
            at = 0
            for node in self.paths[leaf][1:]:
                start, count = int(self.start[node]), min(int(self.length[node]), width - at)
                rows.node[row, at : at + count] = node
                rows.mask[row, at : at + count] = self.sampled[start : start + count]
                rows.place[row, at : at + count] = np.arange(start, start + count)
                at += count
        return rows

    def keep(self, leaves: Collection[int]) -> "Tree":
        """The tree without the paths that lead to none of `leaves`."""
        kept = np.zeros(len(self.parent), bool)
        kept[[node for leaf in leaves for node in self.paths[leaf]]] = True
        return dataclasses.replace(self, parent=np.where(kept, self.parent, NO_PARENT))

    def resize(self, count: int, rng: np.random.Generator) -> "Tree":
        """A tree with `count` leaves: a uniform subset, or all plus copies of the last one.

        The result has `count` more node slots. Copies take those, and share the original's span.
        """
        tree = self
        if len(self.leaves) > count:
            tree = self.keep(rng.choice(self.leaves, count, replace=False).tolist())
        copies = count - len(tree.leaves) if tree.leaves else 0
        source = np.full(count, ROOT)
        source[:copies] = tree.leaves[-1:] * copies
        index = np.concatenate([np.arange(len(tree.parent)), source])
        per_node = (
            "parent",
            "entropy",
            "reward",
            "data",
            "annotations",
            "context",
            "start",
            "length",
        )
        arrays = {name: getattr(tree, name) for name in per_node}
        return dataclasses.replace(tree, **jax.tree.map(lambda x: x[index], arrays))

    def thin(self, count: int, rng: np.random.Generator) -> "Tree":
        """Keeps up to `count` random leaves of each origin."""
        by_origin = collections.defaultdict(list)
        for leaf in rng.permutation(self.leaves).tolist():
            by_origin[self.data["origin"][leaf]].append(leaf)
        return self.keep([leaf for leaves in by_origin.values() for leaf in leaves[:count]])


def fork_point(parent: int) -> int:
    """Where a pick with this parent is continued: it gets a sibling, and the root a new chain."""
    return max(parent, ROOT)


def stack_turns(trees: Sequence[Turns], count: int) -> Turns:
    """[count, N] arrays with the annotations of all, padded with trees that have no turn."""
    blank = dict.fromkeys(
        {name for tree in trees for name in tree.annotations}, np.zeros_like(trees[0].reward)
    )
    filled = [dataclasses.replace(tree, annotations=blank | tree.annotations) for tree in trees]
    empty = dataclasses.replace(filled[0], parent=0 * trees[0].parent + NO_PARENT)
    return jax.tree.map(lambda *x: np.stack(x), *filled, *[empty] * (count - len(trees)))
