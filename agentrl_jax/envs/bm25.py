"""Keyword search over a corpus held in memory."""

import logging
from collections.abc import Sequence

import numpy as np

from agentrl_jax.data.documents import Document
from agentrl_jax.errors import UsageError


class Bm25:
    """An index of titles and texts. `search` may be called from many threads."""

    def __init__(self, documents: Sequence[Document]):
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)
        self._documents, self._index = documents, bm25s.BM25()
        self._words = lambda texts: bm25s.tokenize(texts, return_ids=False, show_progress=False)
        # The title counts twice, so that a search for it finds its own page before any mention.
        words = self._words([f"{page.title}\n{page.title}\n{page.text}" for page in documents])
        if not any(words):
            raise UsageError("--corpus holds no words to search for.")
        self._index.index(words, show_progress=False)

    def search(self, query: str, count: int) -> list[Document]:
        """Up to `count` pages that share a word with `query`, best first, ties in corpus order."""
        words = [word for word in self._words([query])[0] if word in self._index.vocab_dict]
        if not words:
            return []
        scores = self._index.get_scores(words)
        hits = np.flatnonzero(scores > 0)
        return [self._documents[i] for i in hits[np.argsort(-scores[hits], kind="stable")[:count]]]
