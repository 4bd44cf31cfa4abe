"""Cutting and packing trees into sequences in which the model sees each token once."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from agentrl_jax.tree.tree import Tree

NO_ROW = -1
_MOST_REPEATED = 0.25  # Of a tree's tokens, before its pieces may pass the budget.


class Packed(NamedTuple):
    """Pieces of trees, laid out depth-first in one sequence of L tokens.

    Attributes:
      tokens: [L] ids.
      positions: [L] counted along each token's own path.
      subtree_end: [L] token j is visible to token i when j <= i < subtree_end[j].
      targets: [L] the sampled tokens, then padding.
      sources: [L] the index whose hidden state predicts each target. A turn's first token is
        predicted from the end of its parent, so this is no simple shift.
      places: [L] each target's index in the buffers of all the packed trees, laid end to end.
      num_targets: [] how many targets are real.
      rows: [R] each row's number among all rows of the packed trees, or `NO_ROW`.
      row_targets: [R, W] where in `targets` each of the row's sampled tokens is; 0 elsewhere.
    """

    tokens: np.ndarray
    positions: np.ndarray
    subtree_end: np.ndarray
    targets: np.ndarray
    sources: np.ndarray
    places: np.ndarray
    num_targets: np.ndarray
    rows: np.ndarray
    row_targets: np.ndarray


@dataclasses.dataclass
class _Piece:
    """Some leaves of one tree, and every node on their paths in depth-first order."""

    tree: Tree
    rows: dict[int, int] = dataclasses.field(default_factory=dict)  # Leaf to row number.
    nodes: list[int] = dataclasses.field(default_factory=list)
    size: int = 0
    offset: int = 0  # Of the tree's buffer among all.


def pack(
    trees: Sequence[Tree], *, budget: int, width: int, replicas: int = 1, longest: int = 0
) -> tuple[list[list[Packed]], int]:
    """Packs `trees` into micro-batches of one sequence per replica.

    A tree over the budget is cut between leaves, and each piece repeats the prefix it needs.
    Lengths come from a fixed set of buckets, and all other shapes follow from the length.

    Args:
      trees: rows are numbered through them, in the order of `Tree.rows`.
      budget: most tokens in a sequence. A single longer path gets a longer sequence.
      width: W, the most response tokens in a row.
      replicas: sequences per micro-batch.
      longest: a tree whose pieces would repeat much of it may have sequences up to this long.

    Returns:
      The micro-batches, and the number of real tokens in them.
    """
    first_rows = itertools.accumulate((len(tree.leaves) for tree in trees), initial=0)
    offsets = itertools.accumulate((len(tree.tokens) for tree in trees), initial=0)
    longest = min(longest, sum(map(_size, trees)) // replicas)  # More would leave replicas idle.
    pieces = [
        dataclasses.replace(piece, offset=offset)
        for tree, row, offset in zip(trees, first_rows, offsets, strict=False)
        for piece in _shortest_cut(tree, row, budget, longest)
    ]
    sequences = _assign(pieces, budget, replicas)
    batches = []
    for i in range(0, len(sequences), replicas):
        group = sequences[i : i + replicas]
        length = max(_length(sequence, budget) for sequence in group)
        batches.append([_lay_out(sequence, length, min(width, length)) for sequence in group])
    return batches, sum(piece.size for piece in pieces)


def sequence_lengths(budget: int, longest_path: int) -> list[int]:
    """Every length that `pack` can produce."""
    longest = next(n for n in _lengths(budget) if n >= max(budget, longest_path))
    return list(itertools.takewhile(lambda n: n <= longest, _lengths(budget)))


def _row_capacity(length: int) -> int:
    return min(max(length // 8, 8), 256)


def _lengths(budget: int) -> Iterator[int]:
    """One to four quarters of the budget; past it, 1.5, 2, 3, 4, 6, … times the budget."""
    longer = (factor << doubling for doubling in itertools.count() for factor in (6, 8))
    return (budget * quarters // 4 for quarters in itertools.chain((1, 2, 3, 4), longer))


def _length(sequence: Sequence[_Piece], budget: int) -> int:
    size, rows = sum(p.size for p in sequence), sum(len(p.rows) for p in sequence)
    lengths = _lengths(budget)
    return next(n for n in lengths if size <= n and (rows <= _row_capacity(n) or n > budget))


def _size(tree: Tree) -> int:
    return int(tree.length[list(tree.paths)].sum())


def _shortest_cut(tree: Tree, first_row: int, budget: int, longest: int) -> list[_Piece]:
    """The cut into the shortest pieces that repeat little, or else into the longest allowed."""
    for limit in sequence_lengths(budget, max([longest, *map(tree.path_length, tree.leaves)])):
        if limit >= budget:
            pieces = list(_cut(tree, first_row, limit, _row_capacity(budget)))
            if sum(piece.size for piece in pieces) <= (1 + _MOST_REPEATED) * _size(tree):
                break
    return pieces


def _cut(tree: Tree, first_row: int, limit: int, most_rows: int) -> Iterator[_Piece]:
    lengths = tree.length.tolist()
    row_of = {leaf: first_row + i for i, leaf in enumerate(tree.leaves)}
    piece, previous = _Piece(tree), set[int]()
    for path in sorted(tree.paths[leaf] for leaf in tree.leaves):  # Depth-first.
        new = [node for node in path if node not in previous]
        too_long = piece.size + sum(lengths[node] for node in new) > limit
        if piece.rows and (too_long or len(piece.rows) == most_rows):
            yield piece
            piece, new = _Piece(tree), list(path)
        piece.rows[path[-1]] = row_of[path[-1]]
        piece.nodes += new
        piece.size += sum(lengths[node] for node in new)
        previous = set(path)
    if piece.rows:
        yield piece


def _assign(pieces: Sequence[_Piece], budget: int, replicas: int) -> list[list[_Piece]]:
    """Spreads the pieces evenly over the fewest micro-batches that hold them, longest first."""
    pieces = sorted(pieces, key=lambda piece: -piece.size)
    count = -(-sum(min(piece.size, budget) for piece in pieces) // (budget * replicas)) * replicas
    while True:
        sequences: list[list[_Piece]] = [[] for _ in range(count)]
        sizes = [0] * count
        for piece in pieces:
            i = sizes.index(min(sizes))
            sequences[i].append(piece)
            sizes[i] += piece.size
        if all(len(s) <= 1 or _length(s, budget) <= budget for s in sequences):
            return sorted(sequences, key=lambda sequence: -sum(p.size for p in sequence))
        count += replicas


def _lay_out(pieces: Sequence[_Piece], length: int, width: int) -> Packed:
    tokens, positions, stored = np.zeros((3, length), np.int32)
    sampled = np.zeros(length, bool)
    index = np.arange(length, dtype=np.int32)
    subtree_end, previous = index + 1, index - 1  # Padding sees only itself.
    rows = np.full(_row_capacity(length), NO_ROW, np.int32)
    row_tokens = np.zeros((len(rows), width), np.int32)
    at = row = 0
    for piece in pieces:
        tree = piece.tree
        parents, starts, lengths = tree.parent.tolist(), tree.start.tolist(), tree.length.tolist()
        spans: dict[int, slice] = {}
        path_end, last_token, end = dict[int, int](), dict[int, int](), dict[int, int]()
        for node in sorted(piece.nodes, key=tree.contexts.__getitem__):
            parent, start, count = parents[node], starts[node], lengths[node]
            span = spans[node] = slice(at, at + count)
            continues = len(tree.contexts[node]) > 1
            first = path_end[parent] if continues else 0
            tokens[span] = tree.tokens[start : start + count]
            sampled[span] = tree.sampled[start : start + count]
            stored[span] = piece.offset + start + index[:count]
            positions[span] = index[first : first + count]
            if count and continues:
                previous[at] = last_token[parent]
            at += count
            path_end[node] = first + count
            last_token[node] = at - 1 if count else last_token[parent]
            end.update(dict.fromkeys(tree.contexts[node], at))
        for node, span in spans.items():
            subtree_end[span] = end[node]
        for leaf, number in piece.rows.items():
            response = np.concatenate([index[spans[node]] for node in tree.paths[leaf][1:]])[:width]
            rows[row], row_tokens[row, : len(response)] = number, response
            row += 1
    trained = np.flatnonzero(sampled)
    targets, sources, places, target_at = np.zeros((4, length), np.int32)
    targets[: len(trained)], sources[: len(trained)] = tokens[trained], previous[trained]
    places[: len(trained)], target_at[trained] = stored[trained], index[: len(trained)]
    count = np.array(len(trained), np.int32)
    row_targets = target_at[row_tokens]
    return Packed(
        tokens, positions, subtree_end, targets, sources, places, count, rows, row_targets
    )
