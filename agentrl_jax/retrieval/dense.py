"""Exact search by inner product, in FAISS's flat indexes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from agentrl_jax.base.errors import UsageError, import_extra
from agentrl_jax.data.documents import Document
from agentrl_jax.retrieval.passages import contents
from agentrl_jax.tools.bm25 import Hits

DEFAULT_ENCODER = "intfloat/e5-base-v2"


class Encode(Protocol):
    """Turns texts into [texts, size] vectors, and calls `on_text` after each."""

    size: int

    def __call__(self, texts: Sequence[str], on_text: Callable[[], None] = ...) -> np.ndarray: ...


def import_faiss() -> Any:
    return import_extra("faiss", "retriever", "A dense index")


def load_encoder(name: str, dtype: str | None = None) -> Encode:
    """An E5 model from the hub or a folder. Without a `dtype`, it computes in the fastest."""
    import_faiss()
    # BM25 needs no JAX, so these are imported only now.
    from agentrl_jax.parallel.hardware import fastest_dtype
    from agentrl_jax.retrieval.encoder import Encoder

    return Encoder(name, dtype or fastest_dtype())


def embed_shard(encode: Encode, on_page: Callable[[], None], pages: Sequence[Document]) -> bytes:
    """The vectors of one shard's pages, as the content of a FAISS file."""
    faiss = import_faiss()
    index = faiss.IndexFlatIP(encode.size)
    index.add(encode([f"passage: {contents(page)}" for page in pages], on_page))
    return faiss.serialize_index(index).tobytes()


class DenseIndex:
    """The files are mapped. Every batch of queries reads all of them."""

    def __init__(self, files: Sequence[Path], encode: Encode, passages: int):
        faiss = import_faiss()
        self._encode = encode
        self._shards = [faiss.read_index(str(file), faiss.IO_FLAG_MMAP_IFC) for file in files]
        first = self._shards[0]
        vectors = sum(shard.ntotal for shard in self._shards)
        if first.metric_type != faiss.METRIC_INNER_PRODUCT:
            raise UsageError(f"{files[0]} does not rank by inner product, as E5 needs.")
        if first.d != encode.size:
            raise UsageError(
                f"{files[0]} has vectors of size {first.d}, and the encoder {encode.size}. "
                "Pass the `encoder` that it was built with."
            )
        if vectors != passages:
            raise UsageError(
                f"The index has {vectors} vectors, but its corpus {passages} passages."
            )

    def search(self, queries: Sequence[str], count: int) -> list[Hits]:
        vectors = self._encode([f"query: {query}" for query in queries])
        heap = import_faiss().ResultHeap(len(queries), count, keep_max=True)
        first_passage = 0
        for shard in self._shards:
            scores, numbers = shard.search(vectors, count)
            heap.add_result(scores, np.where(numbers < 0, -1, numbers + first_passage))
            first_passage += shard.ntotal
        heap.finalize()
        found = []
        for numbers, scores in zip(heap.I.tolist(), heap.D.tolist(), strict=True):
            hits = zip(numbers, scores, strict=True)
            found.append([(number, score) for number, score in hits if number >= 0])
        return found
