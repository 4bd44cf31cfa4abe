"""Packing trees into sequences in which the model sees each distinct token once."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.tree import cutting
from agentrl_jax.tree.chunks import chunks_of
from agentrl_jax.tree.merging import Runs
from agentrl_jax.tree.rows import Strand, strands_of
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import ROOT

PADDING = -1


class Packed(NamedTuple):
    """Pieces of trees, as L tokens for the model and M entries for the loss.

    The tokens lie depth-first, and texts that begin alike share their beginning. An entry is a
    token that one turn sampled, so equal turns keep their own credit.

    Each strand is one of the loss's R rows. The rows that share a turn are neighbours, so three
    integers per entry describe them all, and `row_table` makes the table on the device.

    Attributes:
      tokens: [L] ids.
      positions: [L] counted along each token's own context.
      subtree_end: [L] token j is visible to token i when j <= i < subtree_end[j].
      previous: [L] the token whose hidden state predicts each token. That of a turn's first token
        is the end of its context, so this is no simple shift.
      source: [M] each entry's place among the tokens.
      first_row, end_row: [M] an entry is trained in the rows from the first up to the end.
      column: [M] its place in those rows.
      routes: [L, layers, active experts] as in `Tree.routes`, or None.
      chunks: for recurrent layers, or None.
    """

    tokens: Any
    positions: Any
    subtree_end: Any
    previous: Any
    source: Any
    first_row: Any
    end_row: Any
    column: Any
    routes: Any = None
    chunks: Any = None

    @property
    def is_real(self) -> Any:
        """[L] False in the padding, where each token begins a context that nothing continues."""
        is_seen_later = self.subtree_end > np.arange(self.tokens.shape[-1]) + 1
        return (self.positions > 0) | is_seen_later

    @property
    def is_entry(self) -> Any:
        """[M] False in the padding."""
        return self.end_row > self.first_row


class Origins(NamedTuple):
    """Where a sequence's contents come from, with the arrays of all trees laid end to end.

    Attributes:
      token: [M] each entry's index among the trees' tokens, or `PADDING`.
      node: [M] its node's index among the trees' node slots, or `PADDING`.
      leaf: [R] the index of each row's leaf among the node slots, or `PADDING`.
    """

    token: np.ndarray
    node: np.ndarray
    leaf: np.ndarray


class Packing(NamedTuple):
    """Per micro-batch, arrays with a leading replica axis, and counts of tokens.

    Attributes:
      size: the tokens in the sequences, without padding.
      distinct: those that the trees need, before cuts repeat any.
    """

    sequences: list[Packed]
    origins: list[Origins]
    size: int
    distinct: int


class _Source(NamedTuple):
    """A tree, its place among those that are packed, and where its arrays begin among theirs."""

    tree: Tree
    number: int
    first_token: int
    first_node: int


class _Item(NamedTuple):
    """A strand of a tree.

    Attributes:
      tokens: the size of each run that it sees, in their order.
      entries: the sampled tokens of each turn that it trains, by the turn's place in `Origins`.
    """

    source: _Source
    strand: Strand
    tokens: dict[int, int]
    entries: dict[int, int]


def pack(
    trees: Sequence[Tree],
    *,
    budget: int,
    replicas: int = 1,
    longest: int = 0,
    kept: float = math.inf,
    whole_rows: bool = False,
    turns_once: bool = False,
    routes: bool = False,
    chunks: bool = False,
) -> Packing:
    """Packs `trees` into micro-batches of one sequence per replica.

    A tree may be cut between strands, and each piece then repeats the context that it needs.
    Lengths come from a fixed set, and all other shapes follow from the length.

    Args:
      trees: to pack.
      budget: the usual length of a sequence.
      replicas: sequences per micro-batch.
      longest: sequences may be this long where that saves work, or as long as the longest strand.
      kept: a longer sequence costs more, because its backward pass computes each layer again.
      whole_rows: keep each row in one sequence, even if it has several contexts.
      turns_once: train each turn in only the first row that has it.
      routes: pack those that the trees have.
      chunks: cut the sequences for recurrent layers.
    """
    runs = Runs(trees)
    items = [
        _item(source, strand, runs)
        for source in _sources(trees)
        for strand in strands_of(source.tree, whole_rows=whole_rows, turns_once=turns_once)
    ]
    items = [item for item in items if any(item.entries.values())]
    items.sort(key=lambda item: list(item.tokens))  # Depth-first, so neighbours share the most.
    limits: dict[str, Any] = {"budget": budget, "longest": longest, "kept": kept}
    snug = cutting.snug_order(_demand(item.tokens for item in items), **limits)
    orders = [items] if snug == sorted(snug) else [items, [items[i] for i in snug]]
    plans = [(order, _cut(order, replicas, **limits)) for order in orders]
    items, cuts = min(plans, key=_price)

    recorded = next((tree.routes for tree in trees if routes and tree.routes is not None), None)
    sequences, origins, size = [], [], 0
    for cut in sorted(cuts, key=lambda cut: -cut.length):
        layouts = [_Layout(items[share], runs, cut.length) for share in cut.shares]
        packed = _stacked([layout.packed for layout in layouts])
        if recorded is not None:
            packed = packed._replace(routes=np.stack([x.routes(like=recorded) for x in layouts]))
        if chunks:
            packed = packed._replace(
                chunks=chunks_of(packed.previous, packed.positions, packed.is_real)
            )
        sequences.append(packed)
        origins.append(_stacked([layout.origins for layout in layouts]))
        size += sum(layout.size for layout in layouts)
    distinct = {run: count for item in items for run, count in item.tokens.items()}
    return Packing(sequences, origins, size, sum(distinct.values()))


def row_table(packed: Packed, width: int) -> jax.Array:
    """[R, width] the entry at each trained place of the rows, and `PADDING` elsewhere."""
    numbers = jnp.arange(len(packed.source)) + 1
    # Summed down its column, an entry's number appears at its first row and ends after its last.
    changes = jnp.zeros((cutting.row_capacity(len(packed.tokens)) + 1, width), numbers.dtype)
    changes = changes.at[packed.first_row, packed.column].add(numbers)
    changes = changes.at[packed.end_row, packed.column].add(-numbers)
    return jnp.cumsum(changes, axis=0)[:-1] - 1


def gather(by_tree: Sequence[np.ndarray], origins: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The trees' float values at each of `origins`, and 0 in padding."""
    values = np.concatenate([*by_tree, [0]], dtype=np.float32)
    return [values[origin] for origin in origins]


def _sources(trees: Sequence[Tree]) -> list[_Source]:
    sources = []
    first_token = first_node = 0
    for number, tree in enumerate(trees):
        sources.append(_Source(tree, number, first_token, first_node))
        first_token += len(tree.tokens)
        first_node += len(tree.parent)
    return sources


def _item(source: _Source, strand: Strand, runs: Runs) -> _Item:
    tree = source.tree
    seen = [run for node in strand.nodes for run in runs.seen_by(source.number, node)]
    tokens = {run: len(runs.tokens[run]) for run in seen}
    entries = {
        source.first_node + node: int(np.count_nonzero(tree.sampled[tree.span(node)]))
        for node in strand.trained
    }
    return _Item(source, strand, tokens, entries)


def _cut(items: Sequence[_Item], replicas: int, **limits: Any) -> list[cutting.Cut]:
    tokens = _demand(item.tokens for item in items)
    entries = _demand(item.entries for item in items)
    # A row is as wide as its turns are long, even if some of them are equal.
    widths = [item.source.tree.length[list(item.strand.nodes)].sum() for item in items]
    least_lengths = np.maximum(tokens.alone, np.array(widths, int))
    return cutting.cut(tokens, entries, least_lengths, replicas=replicas, **limits)


def _price(plan: tuple[list[_Item], list[cutting.Cut]]) -> float:
    _, cuts = plan
    return math.fsum(cut.price for cut in cuts)


def _demand(needs: Iterable[Mapping[int, int]]) -> cutting.Demand:
    """From the sizes of the things that each strand needs."""
    alone, added = [], []
    before: Mapping[int, int] = {}
    for sizes in needs:
        alone.append(sum(sizes.values()))
        added.append(sum(size for thing, size in sizes.items() if thing not in before))
        before = sizes
    return cutting.Demand(np.array(alone, int), np.array(added, int))


class _Layout:
    """Fills in one sequence.

    Attributes:
      size: its tokens, without padding.
    """

    def __init__(self, items: Sequence[_Item], runs: Runs, length: int):
        index = np.arange(length, dtype=np.int32)
        entries = cutting.entry_capacity(length)
        self.packed = Packed(
            tokens=np.zeros(length, np.int32),
            positions=np.zeros(length, np.int32),
            subtree_end=index + 1,  # Padding sees only itself.
            previous=np.maximum(index - 1, 0),
            source=np.zeros(entries, np.int32),
            first_row=np.zeros(entries, np.int16),
            end_row=np.zeros(entries, np.int16),
            column=np.zeros(entries, np.int32),
        )
        self.origins = Origins(
            token=np.full(entries, PADDING, np.int32),
            node=np.full(entries, PADDING, np.int32),
            leaf=np.full(cutting.row_capacity(length), PADDING, np.int32),
        )
        self.size = 0
        self._entries = 0
        self._rows = 0
        self._items = items
        self._runs = runs
        self._spans: dict[int, range] = {}
        self._add_tokens(items)
        # Strands that share a turn become neighbours.
        in_order = sorted(items, key=lambda item: (item.source.number, item.strand))
        for _, group in itertools.groupby(in_order, key=lambda item: item.source.number):
            of_tree = list(group)
            self._add_rows(of_tree[0].source, [item.strand for item in of_tree])

    def routes(self, like: np.ndarray) -> np.ndarray:
        """Those of its tokens. One that several turns have takes any one's."""
        routes = np.zeros((len(self.packed.tokens), *like.shape[1:]), like.dtype)
        sources = {item.source.number: item.source for item in self._items}
        nodes = {(x.source.number, node) for x in self._items for node in x.strand.nodes}
        for number, node in sorted(nodes):
            tree = sources[number].tree
            if tree.routes is not None and tree.length[node]:
                own = tree.routes[tree.span(node)]
                is_recorded = own.any(axis=(1, 2))
                routes[self._places(sources[number], node)[is_recorded]] = own[is_recorded]
        return routes

    def _add_tokens(self, items: Sequence[_Item]) -> None:
        packed = self.packed
        texts = {
            tuple(self._runs.seen_by(item.source.number, node))
            for item in items
            for node in item.strand.nodes
        }
        subtree_end: dict[int, int] = {}
        for text in sorted(texts):
            position = last_token = 0
            for run in text:
                if run not in self._spans:
                    self._add_run(run, position, last_token)
                position += len(self._spans[run])
                last_token = self._spans[run][-1]
            subtree_end.update(dict.fromkeys(text, self.size))
        for run, span in self._spans.items():
            packed.subtree_end[span.start : span.stop] = subtree_end[run]

    def _add_run(self, run: int, position: int, previous: int) -> None:
        tokens = self._runs.tokens[run]
        span = slice(self.size, self.size + len(tokens))
        self.packed.tokens[span] = tokens
        self.packed.positions[span] = position + np.arange(len(tokens))
        self.packed.previous[span.start] = previous
        self._spans[run] = range(span.start, span.stop)
        self.size = span.stop

    def _places(self, source: _Source, node: int) -> np.ndarray:
        """Where each of a node's tokens lies in the sequence."""
        spans = [self._spans[run] for run in self._runs.seen_by(source.number, node)]
        places = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        return places[len(places) - source.tree.length[node] :]

    def _add_rows(self, source: _Source, strands: Sequence[Strand]) -> None:
        tree = source.tree
        first_row: dict[int, int] = {}
        end_row: dict[int, int] = {}
        first_column: dict[int, int] = {}
        for strand in strands:
            column = 0
            for node in strand.nodes:
                first_column[node] = column
                if node != ROOT:
                    column += int(tree.length[node])
            for node in strand.trained:
                first_row.setdefault(node, self._rows)
                end_row[node] = self._rows + 1
            self.origins.leaf[self._rows] = source.first_node + strand.leaf
            self._rows += 1
        for node in first_row:
            offsets = np.flatnonzero(tree.sampled[tree.span(node)])
            if not len(offsets):
                continue
            span = slice(self._entries, self._entries + len(offsets))
            self.packed.source[span] = self._places(source, node)[offsets]
            self.packed.first_row[span] = first_row[node]
            self.packed.end_row[span] = end_row[node]
            self.packed.column[span] = first_column[node] + offsets
            self.origins.token[span] = source.first_token + tree.start[node] + offsets
            self.origins.node[span] = source.first_node + node
            self._entries = span.stop


def _stacked(values: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *values)
