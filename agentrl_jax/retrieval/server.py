"""Search-R1's retrieval protocol over HTTP."""

import asyncio
import collections
import http.server
import json
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.retrieval.folder import Index
from agentrl_jax.retrieval.passages import Passages, contents
from agentrl_jax.tools.batching import Batcher
from agentrl_jax.tools.bm25 import Hits
from agentrl_jax.tools.waiting import resolve

_log = logging.getLogger(__name__)
_LARGEST_BODY = 2**23
_MOST_QUERIES = 4096
_MOST_RESULTS = 100
_DEFAULT_RESULTS = 3
_LONGEST_QUERY = 10_000
_BATCH = 512


class _Request(NamedTuple):
    queries: list[str]
    topk: int
    with_scores: bool


class Server(http.server.ThreadingHTTPServer):
    """Queries from all clients share batches. `counts` has the queries and failures so far."""

    request_queue_size = 256

    def __init__(self, host: str, port: int):
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UsageError(f"Cannot listen on `host={host}` `port={port}`: {error}.") from None
        self.counts = collections.Counter(queries=0, refused=0, failed=0)
        self._batcher = Batcher[tuple[str, int], Hits](self._search, _BATCH)

    def load(self, index: Index, passages: Passages) -> None:
        self._index = index
        self.passages = passages

    def answer(self, queries: Sequence[str], count: int, with_scores: bool) -> list[list[Any]]:
        """For each query, its `count` best passages in the protocol's form."""

        async def all_hits() -> list[Hits]:
            return await asyncio.gather(*(self._batcher((query, count)) for query in queries))

        def shown(number: int, score: float) -> dict[str, Any]:
            document = {"id": str(number), "contents": contents(self.passages[number])}
            return {"document": document, "score": score} if with_scores else document

        self.counts["queries"] += len(queries)
        return [[shown(number, score) for number, score in hits] for hits in resolve(all_hits())]

    async def _search(self, asked: list[tuple[str, int]]) -> list[Hits]:
        queries, counts = zip(*asked, strict=True)
        found = await asyncio.to_thread(self._index.search, queries, max(counts))
        return [hits[:count] for hits, count in zip(found, counts, strict=True)]


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_POST(self) -> None:
        if self.path != "/retrieve":
            return self._send(404, {"error": "Post to /retrieve."})
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 <= size <= _LARGEST_BODY:
                raise ValueError(f"A request may have {_LARGEST_BODY} bytes.")
            request = _checked(json.loads(self.rfile.read(size)))
        except (ValueError, RecursionError) as error:
            self.server.counts["refused"] += 1
            return self._send(400, {"error": str(error)})
        try:
            result = self.server.answer(request.queries, request.topk, request.with_scores)
        except Exception as error:
            self.server.counts["failed"] += 1
            _log.warning("A search failed: %r", error)
            return self._send(500, {"error": repr(error)})
        self._send(200, {"result": result})

    def _send(self, status: int, body: Any) -> None:
        content = json.dumps(body).encode()
        try:
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        except OSError:
            _log.warning("A client left before its answer was ready.")

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def _checked(request: Any) -> _Request:
    queries = request.get("queries") if isinstance(request, dict) else None
    if not isinstance(queries, list) or not all(isinstance(query, str) for query in queries):
        raise ValueError('"queries" must be a list of texts.')
    if len(queries) > _MOST_QUERIES or any(len(query) > _LONGEST_QUERY for query in queries):
        raise ValueError(f"Send up to {_MOST_QUERIES} queries of {_LONGEST_QUERY} characters.")
    count = _DEFAULT_RESULTS if request.get("topk") is None else request["topk"]
    if not isinstance(count, int) or not 1 <= count <= _MOST_RESULTS:
        raise ValueError(f'"topk" must be from 1 to {_MOST_RESULTS}.')
    return _Request(queries=queries, topk=count, with_scores=bool(request.get("return_scores")))
