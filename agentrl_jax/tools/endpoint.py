"""JSON requests that outlast a server's bad moments."""

import asyncio
import json
import random
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from agentrl_jax.base.errors import Halt, UsageError
from agentrl_jax.tools.waiting import in_line

Value = TypeVar("Value")
_FIRST_PAUSE = 0.5  # In seconds.
_LONGEST_PAUSE = 30.0
_WORTH_RETRYING = (408, 409, 425, 429)  # And every 5xx.
_MISCONFIGURED = (401, 403, 404, 405)


class RequestFailed(Exception):
    """A request that was refused, or failed on every attempt."""


class _AttemptFailed(Exception):
    """Says why, and maybe how many seconds the server asks to be left alone."""

    def __init__(self, reason: str, *, is_final: bool = False, pause: float | None = None):
        super().__init__(reason)
        self.is_final = is_final
        self.pause = pause


class Endpoint:
    """One URL, for use on the loop of `waiting.resolve`.

    Args:
      url: where to post.
      setting: where the URL was given, for messages.
      key: sent as a bearer token.
      timeout: seconds per attempt.
      attempts: the pause between them doubles, or is the server's `Retry-After`.
      per_minute: the most attempts to start.
    """

    def __init__(
        self,
        url: str,
        setting: str,
        *,
        key: str | None = None,
        timeout: float = 30.0,
        attempts: int = 5,
        per_minute: float | None = None,
    ):
        import httpx

        try:
            address = httpx.URL(url)
            if address.scheme not in ("http", "https") or not address.host:
                raise httpx.InvalidURL("it must start with http:// or https://")
        except httpx.InvalidURL as error:
            raise UsageError(f"`{setting}={url}`: {error}.") from None
        headers = {"Content-Type": "application/json"}
        if key:
            if not re.fullmatch(r"[!-~]+", key.strip()):
                raise UsageError(
                    f"The key for `{setting}` holds a space or a character that no key has."
                )
            headers["Authorization"] = f"Bearer {key.strip()}"
        self.name = f"`{setting}` ({address.copy_with(userinfo=b'')})"
        self._url = url
        self._timeout = timeout
        self._attempts = attempts
        self._gap = 60 / per_minute if per_minute else 0.0
        self._next_start = 0.0
        self._client = httpx.AsyncClient(
            headers=headers, timeout=None, limits=httpx.Limits(max_connections=None)
        )

    async def post(self, body: Mapping[str, Any], read: Callable[[Any], Value]) -> Value:
        """`send`, for a `read` that takes the reply's JSON."""

        async def whole(reply: Any) -> Value:
            return read(json.loads(await reply.aread()))

        return await self.send(body, whole)

    async def send(self, body: Mapping[str, Any], read: Callable[[Any], Awaitable[Value]]) -> Value:
        """`read(response)`. If that raises, the reply is malformed, and is asked for again.

        The attempts have limits of their own, so the caller's deadline waits for them.

        Raises:
          RequestFailed: with the last reason.
          Halt: if the server refuses the key or does not know the path.
        """
        content = json.dumps(body)  # As ASCII, which also holds a model's lone surrogates.
        attempt = 0
        with in_line():
            while True:
                pause = _FIRST_PAUSE * 2**attempt * random.uniform(0.75, 1.25)
                attempt += 1
                await self._take_turn()
                try:
                    return await self._attempt(content, read)
                except _AttemptFailed as failure:
                    if failure.is_final or attempt >= self._attempts:
                        raise RequestFailed(str(failure)) from None
                    if failure.pause is not None:
                        pause = failure.pause
                await asyncio.sleep(min(pause, _LONGEST_PAUSE))

    async def _attempt(self, content: str, read: Callable[[Any], Awaitable[Value]]) -> Value:
        import httpx

        try:
            request = self._client.stream("POST", self._url, content=content)
            async with asyncio.timeout(self._timeout), request as reply:
                if reply.is_success:
                    return await read(reply)
                await reply.aread()
        except Halt:
            raise
        except TimeoutError:
            raise _AttemptFailed(f"no answer within {self._timeout:g} s") from None
        except httpx.HTTPError as error:
            raise _AttemptFailed(f"{type(error).__name__}: {error}") from None
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = f"a malformed reply ({type(error).__name__}: {error!s:.120})"
            raise _AttemptFailed(reason) from None
        reason = f"HTTP {reply.status_code}, {reply.text[:200]!r}"
        if reply.status_code in _MISCONFIGURED:
            raise Halt(f"{self.name} answered {reason}.")
        is_worth_retrying = reply.is_server_error or reply.status_code in _WORTH_RETRYING
        retry_after = reply.headers.get("Retry-After", "")
        pause = float(retry_after) if retry_after.isdecimal() else None
        raise _AttemptFailed(reason, is_final=not is_worth_retrying, pause=pause)

    async def _take_turn(self) -> None:
        now = asyncio.get_running_loop().time()
        start = max(now, self._next_start)
        self._next_start = start + self._gap
        await asyncio.sleep(start - now)
