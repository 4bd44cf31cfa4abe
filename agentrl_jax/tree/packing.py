"""Packing trees into sequences in which the model sees each token once."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agentrl_jax.tree import cutting
from agentrl_jax.tree.cutting import Piece
from agentrl_jax.tree.rows import strands_of
from agentrl_jax.tree.tree import Tree
from agentrl_jax.tree.turns import NO_CONTEXT, ROOT

PADDING = -1


class Packed(NamedTuple):
    """Pieces of trees, laid out depth-first by context in one sequence of L tokens.

    Each strand is one of the loss's R rows. The rows that share a token are neighbours, so three
    integers per token describe them all, and `row_table` makes the table on the device.

    Attributes:
      tokens: [L] ids.
      positions: [L] counted along each token's own context.
      subtree_end: [L] token j is visible to token i when j <= i < subtree_end[j].
      previous: [L] the token whose hidden state predicts each token. That of a turn's first token
        is the end of its context, so this is no simple shift.
      sampled: [L] True where the policy chose the token.
      first_row, end_row: [L] a token is trained in the rows from the first up to the end.
      column: [L] its place in those rows.
    """

    tokens: Any
    positions: Any
    subtree_end: Any
    previous: Any
    sampled: Any
    first_row: Any
    end_row: Any
    column: Any


class Origins(NamedTuple):
    """Where a sequence's contents come from, with the arrays of all trees laid end to end.

    Attributes:
      token: [L] each token's index among the trees' tokens, or `PADDING`.
      node: [L] its node's index among the trees' node slots, or `PADDING`.
      leaf: [R] the index of each row's leaf among the node slots, or `PADDING`.
    """

    token: np.ndarray
    node: np.ndarray
    leaf: np.ndarray


class Packing(NamedTuple):
    """Per micro-batch, arrays with a leading replica axis. `size` counts all real tokens."""

    sequences: list[Packed]
    origins: list[Origins]
    size: int


def pack(
    trees: Sequence[Tree],
    *,
    budget: int,
    replicas: int = 1,
    longest: int = 0,
    whole_rows: bool = False,
    turns_once: bool = False,
) -> Packing:
    """Packs `trees` into micro-batches of one sequence per replica.

    A tree over the budget is cut between strands, and each piece repeats the context it needs.
    Lengths come from a fixed set of buckets, and all other shapes follow from the length.

    Args:
      trees: to pack.
      budget: most tokens in a sequence. A single longer strand gets a longer sequence.
      replicas: sequences per micro-batch.
      longest: a tree whose pieces would repeat much of it may have sequences up to this long.
      whole_rows: keep each row in one sequence, even if it has several contexts.
      turns_once: train each turn in only the first row that has it.
    """
    all_tokens = sum(int(tree.length[list(tree.paths)].sum()) for tree in trees)
    longest = min(longest, all_tokens // replicas)  # More would leave replicas idle.
    pieces = []
    for number, tree in enumerate(trees):
        strands = strands_of(tree, whole_rows=whole_rows, turns_once=turns_once)
        pieces += cutting.cut(tree, number, strands, budget=budget, longest=longest)
    sequences = cutting.spread(pieces, budget, replicas)

    packing = Packing([], [], sum(piece.size for piece in pieces))
    for i in range(0, len(sequences), replicas):
        group = sequences[i : i + replicas]
        length = max(cutting.padded_length(sequence, budget) for sequence in group)
        layouts = [_Layout(trees, sequence, length) for sequence in group]
        packing.sequences.append(_stacked([layout.packed for layout in layouts]))
        packing.origins.append(_stacked([layout.origins for layout in layouts]))
    return packing


def row_table(packed: Packed, width: int) -> jax.Array:
    """[R, width] the index in the sequence of each trained token, and `PADDING` elsewhere."""
    length = len(packed.tokens)
    numbers = jnp.where(packed.sampled, jnp.arange(length) + 1, 0)
    # Summed down its column, a token's number appears at its first row and ends after its last.
    changes = jnp.zeros((cutting.row_capacity(length) + 1, width), numbers.dtype)
    changes = changes.at[packed.first_row, packed.column].add(numbers)
    changes = changes.at[packed.end_row, packed.column].add(-numbers)
    return jnp.cumsum(changes, axis=0)[:-1] - 1


def gather(by_tree: Sequence[np.ndarray], origins: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The trees' float values at each of `origins`, and 0 in padding."""
    values = np.concatenate([*by_tree, [0]], dtype=np.float32)
    return [values[origin] for origin in origins]


class _Layout:
    """Fills in one sequence, a piece at a time."""

    def __init__(self, trees: Sequence[Tree], pieces: Sequence[Piece], length: int):
        index = np.arange(length, dtype=np.int32)
        self.packed = Packed(
            tokens=np.zeros(length, np.int32),
            positions=np.zeros(length, np.int32),
            subtree_end=index + 1,  # Padding sees only itself.
            previous=np.maximum(index - 1, 0),
            sampled=np.zeros(length, bool),
            first_row=np.zeros(length, np.int16),
            end_row=np.zeros(length, np.int16),
            column=np.zeros(length, np.int32),
        )
        self.origins = Origins(
            token=np.full(length, PADDING, np.int32),
            node=np.full(length, PADDING, np.int32),
            leaf=np.full(cutting.row_capacity(length), PADDING, np.int32),
        )
        self._next_token = self._next_row = 0
        first_tokens = [0, *itertools.accumulate(len(tree.tokens) for tree in trees)]
        first_nodes = [0, *itertools.accumulate(len(tree.parent) for tree in trees)]
        for piece in pieces:
            tree = trees[piece.number]
            spans = self._add_tokens(tree, piece)
            self._add_rows(tree, piece, spans, first_nodes[piece.number])
            for node, span in spans.items():
                first = first_tokens[piece.number] + tree.start[node]
                self.origins.token[span] = first + index[: tree.length[node]]
                self.origins.node[span] = first_nodes[piece.number] + node

    def _add_tokens(self, tree: Tree, piece: Piece) -> dict[int, slice]:
        """Returns where each of the piece's nodes now lies."""
        packed = self.packed
        spans: dict[int, slice] = {}
        subtree_end: dict[int, int] = {}
        next_position = {NO_CONTEXT: 0}
        last_token = {NO_CONTEXT: 0}
        for node in sorted(piece.nodes, key=tree.contexts.__getitem__):
            context, count = int(tree.context[node]), int(tree.length[node])
            span = slice(self._next_token, self._next_token + count)
            packed.tokens[span] = tree.tokens[tree.span(node)]
            packed.sampled[span] = tree.sampled[tree.span(node)]
            packed.positions[span] = next_position[context] + np.arange(count)
            if count:
                packed.previous[span.start] = last_token[context]
            spans[node] = span
            next_position[node] = next_position[context] + count
            last_token[node] = span.stop - 1 if count else last_token[context]
            subtree_end.update(dict.fromkeys(tree.contexts[node], span.stop))
            self._next_token = span.stop
        for node, span in spans.items():
            packed.subtree_end[span] = subtree_end[node]
        return spans

    def _add_rows(self, tree: Tree, piece: Piece, spans: dict[int, slice], first_node: int) -> None:
        first_row: dict[int, int] = {}
        end_row: dict[int, int] = {}
        first_column: dict[int, int] = {}
        for strand in sorted(piece.strands):  # Those that share a turn become neighbours.
            column = 0
            for node in strand.nodes:
                first_column[node] = column
                if node != ROOT:
                    column += int(tree.length[node])
            for node in strand.trained:
                first_row.setdefault(node, self._next_row)
                end_row[node] = self._next_row + 1
            self.origins.leaf[self._next_row] = first_node + strand.leaf
            self._next_row += 1
        for node in first_row:
            span = spans[node]
            self.packed.first_row[span] = first_row[node]
            self.packed.end_row[span] = end_row[node]
            self.packed.column[span] = first_column[node] + np.arange(tree.length[node])


def _stacked(values: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *values)
