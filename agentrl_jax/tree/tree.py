"""A tree with its tokens, as the host builds and reads it."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from agentrl_jax.runs.drawing import tree_html
from agentrl_jax.tree.turns import NO_CONTEXT, NO_PARENT, NODE_DATA, ROOT, Turns

Decode = Callable[[Sequence[int]], str]
_DTYPES = {float: np.float32, int: np.int32, bool: np.bool_}
_PER_NODE = ("parent", "context", "entropy", "reward", "data", "annotations", "start", "length")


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Tree:
    """N node slots and a flat buffer of T tokens, in NumPy.

    A node's id exceeds those of its parent and its context.

    Attributes:
      parent, entropy, reward, data, annotations: [N] arrays, as in `Turns`.
      context: [N] the node whose tokens each node continues, or `NO_CONTEXT`.
      start, length: [N] each node's span of the buffer.
      tokens: [T] ids, exactly as sampled or appended.
      sampled: [T] True where the policy chose the token.
      logprobs: [T] the sampler's log-probabilities; 0 elsewhere.
      routes: for a model with experts, [T, layers, active experts] those that the sampler chose,
        each as its number plus 1. A token that the sampler never read has zeros.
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
    routes: np.ndarray | None = None

    @classmethod
    def build(cls, nodes: Mapping[int, Node], slots: int) -> "Tree":
        """Freezes `nodes`, keyed by id, into a tree of `slots` node slots."""
        context = np.full(slots, NO_CONTEXT, np.int32)
        start, length = np.zeros((2, slots), np.int32)
        buffer = Node(NO_PARENT)
        for i, node in sorted(nodes.items()):
            context[i] = node.parent if node.context is None else node.context
            start[i] = len(buffer.tokens)
            length[i] = len(node.tokens)
            buffer.tokens += node.tokens
            buffer.sampled += node.sampled
            buffer.logprobs += node.logprobs
        turns: Any = turns_of(nodes, slots)
        size = len(buffer.tokens)
        return cls(
            parent=turns.parent,
            entropy=turns.entropy,
            reward=turns.reward,
            data={name: getattr(turns, name) for name in NODE_DATA},
            annotations=turns.annotations,
            context=context,
            start=start,
            length=length,
            tokens=np.fromiter(buffer.tokens, np.int32, size),
            sampled=np.fromiter(buffer.sampled, bool, size),
            logprobs=np.fromiter(buffer.logprobs, np.float32, size),
        )

    @property
    def turns(self) -> Turns:
        """The tree as branching and credit functions see it."""
        fields: Any = {"parent": self.parent, "entropy": self.entropy, "reward": self.reward}
        return Turns(**fields | self.data, annotations=self.annotations)

    @property
    def sampled_counts(self) -> np.ndarray:
        """[N] how many tokens each node has sampled."""
        return self.data["tokens"]

    def nodes(self) -> dict[int, Node]:
        """What `build` would make this tree of."""
        return {i: self._node(i) for i in self.paths}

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
        """For each node, the nodes whose tokens it sees, ending with itself."""
        contexts: dict[int, tuple[int, ...]] = {}
        for node, context in enumerate(self.context.tolist()):
            contexts[node] = (node,) if context == NO_CONTEXT else (*contexts[context], node)
        return contexts

    @functools.cached_property
    def leaves(self) -> list[int]:
        """The leaves in breadth-first order."""
        leaves = self.paths.keys() - {ROOT, *self.parent.tolist()}
        return sorted(leaves, key=lambda leaf: (len(self.paths[leaf]), self.paths[leaf]))

    def span(self, node: int) -> slice:
        """Where a node's tokens lie in the buffer, and in any column per token."""
        return slice(self.start[node], self.start[node] + self.length[node])

    def at_sampled(self, node: int, values: np.ndarray) -> np.ndarray:
        """Those of [T] `values` that belong to the tokens that `node` sampled."""
        return values[self.span(node)][self.sampled[self.span(node)]]

    def sampled_places(self, node: int) -> np.ndarray:
        """Where the tokens that `node` sampled lie in the buffer."""
        return self.start[node] + np.flatnonzero(self.sampled[self.span(node)])

    def runs(self, node: int) -> list[tuple[bool, list[int]]]:
        """A node's tokens in runs, each with whether it was sampled."""
        tokens, sampled = self.tokens[self.span(node)], self.sampled[self.span(node)]
        cuts = np.flatnonzero(np.diff(sampled)) + 1
        parts = zip(np.split(sampled, cuts), np.split(tokens, cuts), strict=True)
        return [(bool(flags[0]), ids.tolist()) for flags, ids in parts if len(ids)]

    def path_length(self, node: int) -> int:
        """Tokens from the start of the prompt to the end of `node`."""
        return int(self.length[list(self.paths[node])].sum())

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
        copied = np.full(count, ROOT)  # A copy of the root has no parent, so its slot is unused.
        if tree.leaves:
            copied[: count - len(tree.leaves)] = tree.leaves[-1]
        index = np.concatenate([np.arange(len(tree.parent)), copied])
        arrays = {name: getattr(tree, name) for name in _PER_NODE}
        return dataclasses.replace(tree, **jax.tree.map(lambda x: x[index], arrays))

    def thin(self, count: int, rng: np.random.Generator) -> "Tree":
        """Keeps up to `count` random leaves of each origin."""
        by_origin = collections.defaultdict(list)
        for leaf in rng.permutation(self.leaves).tolist():
            by_origin[self.data["origin"][leaf]].append(leaf)
        return self.keep([leaf for leaves in by_origin.values() for leaf in leaves[:count]])

    def described(self, decode: Decode | None = None) -> dict[str, Any]:
        """The tree as JSON, with each node's text split into sampled and given parts.

        Without `decode`, a part's text is its number of tokens.
        """
        nodes = [
            {
                "id": node,
                "parent": None if node == ROOT else int(self.parent[node]),
                "parts": self._parts(node, decode or _counted),
                "entropy": float(self.entropy[node]),
                "value": None,
                "advantage": None,
                "reward": float(self.reward[node]) if node in self.leaves else None,
                "turn_reward": float(self.data["turn_reward"][node]),
                "fresh": node != ROOT and bool(self.context[node] == NO_CONTEXT),
                "end": None,
            }
            for node in self.paths
        ]
        return {"question": "", "answers": [], "nodes": nodes}

    def __repr__(self) -> str:
        tokens = self.length[list(self.paths)].sum()
        return f"Tree({len(self.leaves)} paths, {len(self.paths) - 1} turns, {tokens} tokens)"

    def _repr_html_(self) -> str:
        return tree_html(self.described())

    def _node(self, i: int) -> Node:
        span = self.span(i)
        continues_parent = self.context[i] == self.parent[i]
        return Node(
            parent=int(self.parent[i]),
            tokens=self.tokens[span].tolist(),
            sampled=self.sampled[span].tolist(),
            logprobs=self.logprobs[span].tolist(),
            reward=float(self.reward[i]),
            context=None if continues_parent else int(self.context[i]),
            role=int(self.data["role"][i]),
            version=int(self.data["version"][i]),
            data={name: values[i].item() for name, values in self.data.items()},
            annotations={name: values[i].item() for name, values in self.annotations.items()},
        )

    def _parts(self, node: int, decode: Decode) -> list[dict[str, Any]]:
        return [{"sampled": sampled, "text": decode(ids)} for sampled, ids in self.runs(node)]


def turns_of(nodes: Mapping[int, Node], slots: int) -> Turns:
    """What `Tree.build(nodes, slots).turns` would be, without gathering the tokens."""
    parent = np.full(slots, NO_PARENT, np.int32)
    entropy, reward = np.zeros((2, slots), np.float32)
    data: Any = {name: np.zeros(slots, _DTYPES[kind]) for name, kind in NODE_DATA.items()}
    annotations: Any = {}
    originals = _originals(nodes)
    for i, node in sorted(nodes.items()):
        parent[i] = node.parent
        reward[i] = node.reward
        sampled_count = sum(node.sampled)
        derived = {"tokens": sampled_count, "role": node.role, "version": node.version}
        derived["original"] = originals[i]
        for name, value in (node.data | derived).items():
            data[name][i] = value
        for name, value in node.annotations.items():
            annotations.setdefault(name, np.zeros(slots, np.float32))[i] = value
        if sampled_count:
            entropy[i] = -sum(node.logprobs) / data["tokens"][i]
        elif i != ROOT:
            entropy[i] = entropy[node.parent]
    entropy = np.nan_to_num(entropy)  # Of turns that no sampler has scored.
    data |= {"parent": parent, "entropy": entropy, "reward": reward}
    return Turns(**data, annotations=annotations)


def fork_point(parent: int) -> int:
    """Where a pick with this parent is continued: it gets a sibling, and the root a new chain."""
    return max(parent, ROOT)


def stack_turns(trees: Sequence[Turns], count: int) -> Turns:
    """[count, N] arrays with the annotations of all, padded with trees that have no turn."""
    names = {name for tree in trees for name in tree.annotations}
    blank = dict.fromkeys(names, np.zeros_like(trees[0].reward))
    filled = [dataclasses.replace(tree, annotations=blank | tree.annotations) for tree in trees]
    no_parents: Any = np.full_like(trees[0].parent, NO_PARENT)
    padding = [dataclasses.replace(filled[0], parent=no_parents)] * (count - len(trees))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *filled, *padding)


def _originals(nodes: Mapping[int, Node]) -> dict[int, int]:
    """For each node, the first that equals it in its tokens, its role and what came before."""
    originals = {NO_PARENT: NO_PARENT}
    first_with: dict[Hashable, int] = {}
    for i, node in sorted(nodes.items()):
        context = node.parent if node.context is None else node.context
        before = originals.get(node.parent, node.parent), originals.get(context, context)
        originals[i] = first_with.setdefault((before, node.role, tuple(node.tokens)), i)
    return originals


def _counted(tokens: Sequence[int]) -> str:
    return f"[{len(tokens)} tokens]"
