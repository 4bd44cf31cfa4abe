"""Cutting trees into pieces that fit a budget, and spreading the pieces over sequences."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from agentrl_jax.tree.rows import Strand
from agentrl_jax.tree.tree import Tree

_MOST_REPEATED = 0.25  # Of a tree's tokens, before its pieces may pass the budget.


@dataclasses.dataclass
class Piece:
    """Some strands of the tree with this `number`, the `nodes` that they see, and their tokens."""

    number: int
    strands: list[Strand] = dataclasses.field(default_factory=list)
    nodes: set[int] = dataclasses.field(default_factory=set)
    size: int = 0


def cut(
    tree: Tree, number: int, strands: Sequence[Strand], *, budget: int, longest: int
) -> list[Piece]:
    """The cut into the shortest pieces that repeat little, or else into the longest allowed.

    Args:
      tree, number: the tree, and its place among those that are packed together.
      strands: all of the tree's, with neighbours sharing the most.
      budget: most tokens in a piece. A single longer strand gets a longer piece.
      longest: a tree whose pieces would repeat much of it may have pieces up to this long.
    """
    lengths = tree.length.tolist()
    distinct = _size(lengths, {node for strand in strands for node in strand.seen})
    longest_strand = max((_size(lengths, strand.seen) for strand in strands), default=0)
    limits = [n for n in sequence_lengths(budget, max(longest, longest_strand)) if n >= budget]
    for limit in limits:
        pieces = _cut_at(limit, row_capacity(budget), number, strands, lengths)
        if sum(piece.size for piece in pieces) <= (1 + _MOST_REPEATED) * distinct:
            break
    return pieces


def spread(pieces: Sequence[Piece], budget: int, replicas: int) -> list[list[Piece]]:
    """Spreads the pieces evenly over the fewest sequences that fill whole micro-batches.

    Returns:
      The pieces of each sequence, with the longest sequence first.
    """
    pieces = sorted(pieces, key=lambda piece: -piece.size)
    tokens = sum(min(piece.size, budget) for piece in pieces)
    count = math.ceil(tokens / (budget * replicas)) * replicas
    while True:
        sequences: list[list[Piece]] = [[] for _ in range(count)]
        sizes = [0] * count
        for piece in pieces:
            emptiest = sizes.index(min(sizes))
            sequences[emptiest].append(piece)
            sizes[emptiest] += piece.size
        shared = [sequence for sequence in sequences if len(sequence) > 1]
        if all(padded_length(sequence, budget) <= budget for sequence in shared):
            return sorted(sequences, key=lambda sequence: -sum(piece.size for piece in sequence))
        count += replicas


def padded_length(pieces: Sequence[Piece], budget: int) -> int:
    """The shortest sequence that holds the pieces' tokens and strands."""
    size = sum(piece.size for piece in pieces)
    strands = sum(len(piece.strands) for piece in pieces)
    roomy = (n for n in _lengths(budget) if size <= n)
    return next(n for n in roomy if strands <= row_capacity(n) or n > budget)


def sequence_lengths(budget: int, longest_path: int) -> list[int]:
    """Every length that a packed sequence can have."""
    longest = next(n for n in _lengths(budget) if n >= max(budget, longest_path))
    return list(itertools.takewhile(lambda n: n <= longest, _lengths(budget)))


def row_capacity(length: int) -> int:
    """The most strands in a sequence of this length."""
    return min(max(length // 8, 8), 256)


def _lengths(budget: int) -> Iterator[int]:
    """One to four quarters of the budget; past it, 1.5, 2, 3, 4, 6, … times the budget."""
    for quarters in (1, 2, 3, 4):
        yield budget * quarters // 4
    for doublings in itertools.count():
        for quarters in (6, 8):
            yield budget * quarters * 2**doublings // 4


def _cut_at(
    limit: int, most_strands: int, number: int, strands: Sequence[Strand], lengths: Sequence[int]
) -> list[Piece]:
    pieces: list[Piece] = []
    for strand in strands:
        last = pieces[-1] if pieces else None
        fits = last and last.size + _size(lengths, strand.seen - last.nodes) <= limit
        if not last or not fits or len(last.strands) == most_strands:
            last = Piece(number)
            pieces.append(last)
        last.size += _size(lengths, strand.seen - last.nodes)
        last.nodes |= strand.seen
        last.strands.append(strand)
    return pieces


def _size(lengths: Sequence[int], nodes: Collection[int]) -> int:
    return sum(lengths[node] for node in nodes)
