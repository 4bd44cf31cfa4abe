"""BM25 on disk. bm25s splits words and scores queries; its matrix is built here, a shard at a time.

bm25s's own builder holds the whole corpus in memory, and cannot resume.
"""

import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from agentrl_jax.data.documents import Document
from agentrl_jax.tools import bm25

_ARRAYS = ("data", "indices", "indptr")  # A compressed sparse column per word.


def count_words(pages: Sequence[Document]) -> bytes:
    """One shard's vocabulary, and how often each word is in each page, sorted by word."""
    numbers = dict[str, int]()
    rows = [[numbers.setdefault(w, len(numbers)) for w in row] for row in bm25.page_words(pages)]
    lengths = np.array([len(row) for row in rows], np.int32)
    words = np.fromiter((word for row in rows for word in row), np.int64)
    pairs, counts = np.unique(
        words * len(pages) + np.repeat(np.arange(len(pages)), lengths), return_counts=True
    )
    np.savez(
        file := io.BytesIO(),
        vocabulary=np.frombuffer("\n".join(numbers).encode(), np.uint8),
        lengths=lengths,
        pages_per_word=np.bincount(pairs // len(pages), minlength=len(numbers)),
        pages=(pairs % len(pages)).astype(np.int32),
        counts=np.minimum(counts, 2**16 - 1).astype(np.uint16),
    )
    return file.getvalue()


def merge(shards: Sequence[Path], folder: Path, advance: Callable[[], None]) -> None:
    """Writes Lucene's weights, with f a word's count in a page of length l, and n its pages:

    ln(1 + (N − n + ½)/(n + ½)) · f/(f + k₁·(1 − b + b·l/mean l))
    """
    numbers, columns, sizes, lengths = dict[str, int](), [], [], []
    for path in shards:
        with np.load(path) as shard:
            words = shard["vocabulary"].tobytes().decode().split()
            columns.append(np.array([numbers.setdefault(w, len(numbers)) for w in words], np.int32))
            sizes.append(shard["pages_per_word"].astype(np.int32))
            lengths.append(shard["lengths"])
    if not numbers:
        raise bm25.no_words()
    pages_per_word, length = np.zeros(len(numbers), np.int64), np.concatenate(lengths)
    for column, size in zip(columns, sizes, strict=True):
        pages_per_word[column] += size
    rarity = np.log1p((len(length) - pages_per_word + 0.5) / (pages_per_word + 0.5))
    damping = bm25.K1 * (1 - bm25.B + bm25.B * length / length.mean())
    indptr = np.concatenate([[0], np.cumsum(pages_per_word)])
    data, indices = (
        _new_array(folder / f"{name}.npy", dtype, int(indptr[-1]))
        for name, dtype in (("data", np.float32), ("indices", np.int32))
    )
    filled, first = indptr[:-1].copy(), 0
    for path, column, size, own in zip(shards, columns, sizes, lengths, strict=True):
        with np.load(path) as shard:
            pages, counts = first + shard["pages"], shard["counts"]
        places = np.repeat(filled[column] - (np.cumsum(size) - size), size) + np.arange(len(pages))
        data[places] = np.repeat(rarity[column], size) * counts / (counts + damping[pages])
        indices[places] = pages
        filled[column] += size
        first += len(own)
        advance()
    data.flush()
    indices.flush()
    np.save(folder / "indptr.npy", indptr)
    (folder / "vocabulary.txt").write_text("\n".join(numbers), "utf-8")


class SparseIndex:
    """The matrix is mapped, and only the vocabulary is read into memory."""

    def __init__(self, folder: Path, passages: int):
        import bm25s

        arrays = {name: np.asarray(np.load(folder / f"{name}.npy", "r")) for name in _ARRAYS}
        words = (folder / "vocabulary.txt").read_text("utf-8").split("\n")
        if len(words) + 1 != len(arrays["indptr"]):
            raise ValueError("its vocabulary does not fit its matrix")
        self._index = bm25s.BM25()
        self._index.scores, self._index.nonoccurrence_array = arrays | {"num_docs": passages}, None
        self._index.vocab_dict = {word: number for number, word in enumerate(words)}

    def search(self, queries: Sequence[str], count: int) -> list[bm25.Hits]:
        return [bm25.best(self._index, query, count) for query in queries]


def _new_array(path: Path, dtype: type, size: int) -> np.memmap:
    array = np.lib.format.open_memmap(path, "w+", dtype, (size,))
    if hasattr(os, "posix_fallocate"):  # Otherwise a full disk would kill the process as it writes.
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return array
