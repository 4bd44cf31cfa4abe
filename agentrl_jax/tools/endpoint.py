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
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # In seconds.
_WORTH_RETRYING = (408, 409, 425, 429)  # And every 5xx.
_MISCONFIGURED = (401, 403, 404, 405)


class RequestFailed(Exception):
    """A request that was refused, or failed on every attempt."""


class Endpoint:
    """One URL, for use on the loop of `waiting.resolve`.

    Args:
      url: where to post.
      flag: names it in messages.
      key: sent as a bearer token.
      timeout: seconds per attempt.
      attempts: the pause between them doubles, or is the server's `Retry-After`.
      per_minute: the most attempts to start.
    """

    def __init__(
        self,
        url: str,
        flag: str,
        *,
        key: str | None = None,
        timeout: float = 30.0,
        attempts: int = 5,
        per_minute: float | None = None,
    ):
        import httpx

        try:
            if (address := httpx.URL(url)).scheme not in ("http", "https") or not address.host:
                raise httpx.InvalidURL("it must start with http:// or https://")
        except httpx.InvalidURL as error:
            raise UsageError(f"{flag}={url}: {error}.") from None
        if key and not re.fullmatch(r"[!-~]+", key := key.strip()):
            raise UsageError(f"The key for {flag} holds a space or a character that no key has.")
        self.name = f"{flag} ({address.copy_with(userinfo=b'')})"
        self._url, self._timeout, self._attempts = url, timeout, attempts
        self._gap, self._next_start = 60 / per_minute if per_minute else 0.0, 0.0
        self._client = httpx.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {key}"} if key else {}),
            timeout=None,
            limits=httpx.Limits(max_connections=None),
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
        import httpx

        content = json.dumps(body)  # As ASCII, which also holds a model's lone surrogates.
        with in_line():
            for attempt in range(self._attempts):
                pause = _FIRST_PAUSE * 2**attempt * random.uniform(0.75, 1.25)
                await self._take_turn()
                try:
                    request = self._client.stream("POST", self._url, content=content)
                    async with asyncio.timeout(self._timeout), request as reply:
                        if reply.is_success:
                            return await read(reply)
                        await reply.aread()
                    reason = f"HTTP {reply.status_code}, {reply.text[:200]!r}"
                    if reply.status_code in _MISCONFIGURED:
                        raise Halt(f"{self.name} answered {reason}.")
                    if not (reply.is_server_error or reply.status_code in _WORTH_RETRYING):
                        break
                    if (asked := reply.headers.get("Retry-After", "")).isdecimal():
                        pause = float(asked)
                except Halt:
                    raise
                except TimeoutError:
                    reason = f"no answer within {self._timeout:g} s"
                except httpx.HTTPError as error:
                    reason = f"{type(error).__name__}: {error}"
                except (AttributeError, LookupError, TypeError, ValueError) as error:
                    reason = f"a malformed reply ({type(error).__name__}: {error!s:.120})"
                if attempt + 1 < self._attempts:
                    await asyncio.sleep(min(pause, _LONGEST_PAUSE))
        raise RequestFailed(reason)

    async def _take_turn(self) -> None:
        now = asyncio.get_running_loop().time()
        start = max(now, self._next_start)
        self._next_start = start + self._gap
        await asyncio.sleep(start - now)
