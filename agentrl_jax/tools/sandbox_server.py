"""A scorer that evaluates a model's text, and so answers from a process in the sandbox."""

import asyncio
import contextlib
import json
import logging
from typing import Any

from agentrl_jax.base.errors import Halt
from agentrl_jax.tools.sandbox import Sandbox
from agentrl_jax.tools.waiting import in_line

_log = logging.getLogger(__name__)
_SECONDS_TO_START = 120


class SandboxServer:
    """Starts `program` when it is first needed, and again after it has been killed.

    The program prints "ready", and then answers each line of JSON with another. Use it on the loop
    of `waiting.resolve`. `name` is for messages.
    """

    def __init__(self, sandbox: Sandbox, program: str, name: str):
        self._sandbox = sandbox
        self._program = program
        self._name = name
        self._lock = asyncio.Lock()
        self._held = contextlib.AsyncExitStack()
        self._process: Any = None

    async def ask(self, answer: str, about: Any, seconds: float) -> Any:
        """What the program says of the pair. None if it takes longer, or the answer ends it.

        Neither is an error, since such an answer would then be a way to dodge a low reward.
        """
        with in_line():
            async with self._lock:
                try:
                    return await self._ask(answer, about, seconds)
                except BaseException:
                    await self._stop()
                    raise

    async def _stop(self) -> None:
        self._process = None
        await self._held.aclose()

    async def _ask(self, answer: str, about: Any, seconds: float) -> Any:
        process = self._process or await self._start()
        process.stdin.write(json.dumps([answer, about]).encode() + b"\n")
        try:
            return json.loads(await asyncio.wait_for(process.stdout.readline(), seconds))
        except (TimeoutError, ValueError) as error:
            trouble = "took too long over" if isinstance(error, TimeoutError) else "failed on"
            _log.warning("%s %s %.60r, which counts as wrong.", self._name, trouble, answer)
            await self._stop()
            return None

    async def _start(self) -> Any:
        process = await self._held.enter_async_context(self._sandbox.started(self._program))
        assert process.stdout
        greeting = await asyncio.wait_for(process.stdout.readline(), _SECONDS_TO_START)
        if greeting != b"ready\n":
            reason = (await process.stdout.read()).decode(errors="replace").strip()[-200:]
            raise Halt(f"{self._name} did not start: {reason}. Try a higher `code_memory_mib`.")
        self._process = process
        return process
