"""A client for Search-R1's retrieval protocol."""

import asyncio
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import Halt, UsageError
from agentrl_jax.data.documents import Document, parse_documents
from agentrl_jax.data.records import as_record
from agentrl_jax.tools.batching import Batcher
from agentrl_jax.tools.endpoint import Endpoint, RequestFailed
from agentrl_jax.tools.waiting import in_line, resolve

_log = logging.getLogger(__name__)
_MOST_QUERIES = 256
_LONGEST_QUERY = 2000
_FIRST_PAUSE = 0.25  # In seconds.
_LONGEST_PAUSE = 15.0
Pages = list[Document]


class Retriever:
    """Its callers wait through an outage, and are halted by a lasting one. None is told of it.

    A trial query that is known to find pages tells a sick server from a query that finds nothing,
    or that the server cannot take.

    Args:
      url: the server, with or without its `/retrieve`.
      count: pages per query.
      trials: queries of which at least one must find a page now.
      timeout: seconds per request.
      patience: seconds of outage before `Halt`.
    """

    def __init__(
        self, url: str, count: int, trials: Sequence[str], timeout: float, patience: float
    ):
        url = url.rstrip("/").removesuffix("/retrieve") + "/retrieve"
        self._endpoint = Endpoint(url, "retriever_url", timeout=timeout, attempts=1)
        self._count = count
        self._patience = patience
        self._timeout = timeout
        self._request_size = _MOST_QUERIES
        self._batcher = Batcher[str, Pages](self._outlast, _MOST_QUERIES)
        try:
            found = resolve(self._ask(trials))
        except RequestFailed as error:
            raise UsageError(f"{self._endpoint.name} does not work: {error}.") from None
        if not any(found):
            raise UsageError(f"{self._endpoint.name} finds nothing, as for {trials[0]!r:.80}.")
        self._trial = next(query for query, pages in zip(trials, found, strict=True) if pages)

    def search(self, query: str, count: int) -> Pages:
        with in_line():
            return resolve(self._batcher(query))[:count]

    async def _outlast(self, queries: list[str]) -> Sequence[Pages | Exception]:
        """Requests shrink while they fail, so that a slow server is not buried, and then grow."""
        results: list[Pages | Exception] = []
        last_answer = time.monotonic()
        pause = _FIRST_PAUSE
        while len(results) < len(queries):
            part = queries[len(results) : len(results) + self._request_size]
            began = time.monotonic()
            try:
                results += await self._answer(part)
            except RequestFailed as error:
                self._request_size = max(len(part) // 2, 1)
                if len(part) == 1:
                    self._report_outage(error, seconds=time.monotonic() - last_answer)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                    await asyncio.sleep(pause)
                continue
            last_answer = time.monotonic()
            pause = _FIRST_PAUSE
            was_quick = last_answer - began < self._timeout / 4
            if was_quick and len(part) == self._request_size:
                self._request_size = min(2 * self._request_size, _MOST_QUERIES)
        return results

    def _report_outage(self, error: RequestFailed, *, seconds: float) -> None:
        name = self._endpoint.name
        if seconds >= self._patience:
            raise Halt(f"{name} has failed for {seconds:.0f} s: {error}.") from None
        _log.warning("Waiting for %s: %s.", name, error)

    async def _answer(self, queries: list[str]) -> list[Pages | Exception]:
        """A single query that the server cannot take, though it is well, gets the error."""
        try:
            found = await self._ask(queries)
        except RequestFailed:
            if len(queries) > 1:
                raise
            await self._ask([self._trial], must_find=True)
            try:  # The server may just have come back.
                found = await self._ask(queries)
            except RequestFailed as error:
                await self._ask([self._trial], must_find=True)
                return [error]
        if not any(found):  # Again, beside the trial, so that one state of the server answers both.
            with_trial = await self._ask([*queries, self._trial], must_find=True)
            found = with_trial[:-1]
        return list(found)

    async def _ask(self, queries: Sequence[str], must_find: bool = False) -> list[Pages]:
        texts = [query[:_LONGEST_QUERY].encode(errors="replace").decode() for query in queries]
        body = {"queries": texts, "topk": self._count, "return_scores": True}
        return await self._endpoint.post(body, functools.partial(_read, len(texts), must_find))


def _read(queries: int, must_find: bool, reply: Any) -> list[Pages]:
    """Each query's pages. With `must_find`, the last query must have some."""
    rows = reply["result"]
    if not isinstance(rows, list) or len(rows) != queries:
        raise ValueError(f"{rows!r:.60} is no list of {queries} results")
    if not all(isinstance(row, list) for row in rows):
        raise ValueError("a result is no list")
    if must_find and not rows[-1]:
        raise ValueError("no pages for a query that found some before")
    return [[_page(hit) for hit in row] for row in rows]


def _page(hit: Any) -> Document:
    record = as_record(hit.get("document", hit), source="", place="a hit")
    return parse_documents(record)[0]
