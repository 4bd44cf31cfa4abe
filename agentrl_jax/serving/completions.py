"""Sampling a turn from an OpenAI-compatible server, as the trainer's sampler would end it."""

import json
import logging
import os
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.errors import Halt
from agentrl_jax.text.chat import Chat
from agentrl_jax.tools.endpoint import Endpoint, RequestFailed
from agentrl_jax.tools.waiting import resolve

_log = logging.getLogger(__name__)
KEY_VARIABLE = "ENDPOINT_API_KEY"
_SECONDS_PER_TURN = 600
# vLLM returns token ids for the first, and llama.cpp for the second. The rest undo their defaults.
_EXTRAS = {"return_token_ids": True, "logprobs": 1, "top_k": 0, "min_p": 0}
_EXTRAS |= {"repetition_penalty": 1, "repeat_penalty": 1}


class Segment(NamedTuple):
    """It is `exact` if the ids are the server's, and not made again from its text."""

    tokens: list[int]
    stopped: bool
    exact: bool


class Completions:
    """Streams from `/completions`, and hangs up after a stop string.

    A server's own `stop` would drop the string, and with it the rest of its last token.
    """

    def __init__(self, url: str, chat: Chat, model: str | None, temperature: float):
        base, key = url.rstrip("/").removesuffix("/completions"), os.environ.get(KEY_VARIABLE)
        base += "/v1" if base.count("/") == 2 else ""
        self._endpoint = Endpoint(
            f"{base}/completions", "endpoint", key=key, timeout=_SECONDS_PER_TURN
        )
        self._chat, self._takes_ids = chat, True
        self._body: dict[str, Any] = {"temperature": temperature, "top_p": 1, "stream": True}
        self._body |= {"model": model} if model else {}
        trial = chat.prompt([{"role": "user", "content": "?"}])
        try:
            self(trial, 1, ())
        except Halt as halt:
            if not re.search(r"HTTP (400|422|500)\b", str(halt)):  # It is not the request's form.
                raise
            self._takes_ids = False
            self(trial, 1, ())
            _log.warning("The server takes only text, so its tokens may differ from training's.")

    def __call__(self, context: Sequence[int], budget: int, stops: Sequence[str]) -> Segment:
        prompt: dict[str, Any] = {
            "prompt": context,
            "stop_token_ids": self._chat.eos_ids,
            **_EXTRAS,
        }
        if not self._takes_ids:
            prompt = {"prompt": self._chat.tokenizer.decode(context, special=True)}

        async def read(reply: Any) -> Segment:
            return await self._read(reply.aiter_lines(), budget, stops)

        try:
            return resolve(self._endpoint.send(self._body | prompt | {"max_tokens": budget}, read))
        except RequestFailed as error:
            raise Halt(f"{self._endpoint.name} failed: {error}.") from None

    async def _read(self, lines: AsyncIterator[str], budget: int, stops: Sequence[str]) -> Segment:
        text, ids, reason = "", list[int](), None
        async for line in lines:
            if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                continue
            if "error" in (event := json.loads(data)):
                raise ValueError(event["error"])
            for choice in event["choices"][:1]:
                listed = (choice.get("logprobs") or {}).get("content") or ()
                ids += choice.get("token_ids") or [entry["id"] for entry in listed if "id" in entry]
                text, reason = text + choice["text"], choice.get("finish_reason") or reason
            if ends := [at for at, token in enumerate(ids) if token in self._chat.eos_ids]:
                reason, ids = "stop", ids[: ends[0] + 1]  # A base model's server may not know it.
            if reason or any(stop in text for stop in stops):
                return self._segment(text, ids, reason, budget, stops)
        raise ValueError("the stream ended without a finish_reason")

    def _segment(
        self, text: str, ids: list[int], reason: str | None, budget: int, stops: Sequence[str]
    ) -> Segment:
        chat, decode = self._chat, self._chat.tokenizer.decode
        if not (exact := text in (decode(ids), decode(ids, special=True))):
            ids = chat.tokenizer.encode(text)
        if any(stop in text for stop in stops):  # A chunk may hold several tokens.
            while len(ids) > 1 and any(stop in decode(ids[:-1]) for stop in stops):
                ids = ids[:-1]
        elif reason == "length" and ids:
            return Segment(ids[:budget], False, exact)
        elif not ids or ids[-1] not in chat.eos_ids:
            ids = [*ids, chat.end_of_turn]
        return Segment(ids[:budget], len(ids) <= budget, exact)
