"""Many callers, one batch at a time."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_SECONDS_TO_GATHER = 0.002


class Batcher(Generic[Item, Result]):
    """Items that arrive while a batch is out form the next one. Use it on one event loop.

    `process(items)` gives a result, or an exception to raise, for each.
    """

    def __init__(
        self, process: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]], most: int
    ):
        self._process = process
        self._most = most
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, item: Item) -> Result:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if not self._worker or self._worker.done():  # It works for all, under no one's deadline.
            self._worker = asyncio.create_task(self._work(), context=contextvars.Context())
        return await future

    async def _work(self) -> None:
        await asyncio.sleep(_SECONDS_TO_GATHER)
        while True:
            wanted = [(item, future) for item, future in self._waiting if not future.done()]
            if not wanted:
                return
            self._waiting = wanted[self._most :]
            await self._answer(wanted[: self._most])

    async def _answer(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        try:
            results = await self._process([item for item, _ in batch])
        except Exception as error:
            results = [error] * len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)
