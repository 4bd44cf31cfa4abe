"""Cutting a packed tree into the chunks that a recurrent layer scans."""

from typing import Any, NamedTuple

import numpy as np

SIZE = 64  # The most tokens in a chunk.


class Chunks(NamedTuple):
    """N stretches of one path each. A token with several children ends its chunk.

    Attributes:
      tokens: [N, SIZE] their places in the sequence. Padding has a place past its end.
      parents: [N] the chunk that ends with the token before each, or −1.
    """

    tokens: Any
    parents: Any


def chunks_of(previous: np.ndarray, positions: np.ndarray, is_real: np.ndarray) -> Chunks:
    """From [replicas, L] fields of `Packed`. N has few values, so that few are compiled."""
    replicas, length = previous.shape
    starts = [_starts(*fields) for fields in zip(previous, positions, is_real, strict=True)]
    count = 3 * -(-length // (2 * SIZE))
    while count < max(map(len, starts)):
        count *= 2
    chunks = Chunks(
        tokens=np.full((replicas, count, SIZE), length, np.int32),
        parents=np.full((replicas, count), -1, np.int32),
    )
    for replica, first in enumerate(starts):
        tokens = np.flatnonzero(is_real[replica])
        chunk = np.searchsorted(first, tokens, side="right") - 1
        chunks.tokens[replica, chunk, tokens - first[chunk]] = tokens
        parents = chunk[previous[replica, first]]
        chunks.parents[replica, : len(first)] = np.where(positions[replica, first], parents, -1)
    return chunks


def _starts(previous: np.ndarray, positions: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """The first token of each chunk of one sequence."""
    index = np.flatnonzero(is_real)
    previous, has_parent = previous[index], positions[index] > 0
    children = np.bincount(previous[has_parent], minlength=len(index))
    begins_stretch = ~has_parent | (children[previous] > 1)
    stretch_start = np.maximum.accumulate(np.where(begins_stretch, index, 0))
    return np.flatnonzero((index - stretch_start) % SIZE == 0)
