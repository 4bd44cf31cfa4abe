"""The endpoint through which agents call the policy. A process has one, on loopback."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import resource
import secrets
import socket
import threading
from typing import Any

from aiohttp import web

from agentrl_jax.agents.hosted import chat_api, responses_api, wire
from agentrl_jax.agents.hosted.exchange import Message, Refusal, Reply, Request
from agentrl_jax.agents.hosted.session import Session, episode_is_over

LONGEST_BODY = 8 * 2**20  # In bytes.
_BACKLOG = 4096  # Connections. A step's agents all come at once.
_STARTING = threading.Lock()


@dataclasses.dataclass
class _Episode:
    """`stored` has the conversations that a `previous_response_id` can name."""

    session: Session
    stored: dict[str, list[Message]] = dataclasses.field(default_factory=dict)


_EPISODES: dict[str, _Episode] = {}  # By key.
_EPISODE = web.RequestKey("episode", _Episode)


def admit(session: Session) -> tuple[str, str]:
    """The base URL, and a key that reaches this session until it is closed."""
    with _STARTING:
        base_url = _start()
    key = f"sk-{secrets.token_hex(24)}"
    _EPISODES[key] = _Episode(session)
    session.on_close(lambda: _EPISODES.pop(key))
    return base_url, key


@functools.cache
def _start() -> str:
    _allow_many_files()
    app = web.Application(client_max_size=LONGEST_BODY, middlewares=[_as_openai])
    app.router.add_post("/v1/chat/completions", _chat_completions)
    app.router.add_post("/v1/responses", _responses)
    listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)

    async def serve() -> None:
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await asyncio.Event().wait()

    threading.Thread(target=asyncio.run, args=[serve()], name="agentrl-http", daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def _allow_many_files() -> None:
    """Each agent takes several descriptors, and the usual limit of 1,024 would fail a step's."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@web.middleware
async def _as_openai(request: web.Request, handler: Any) -> web.StreamResponse:
    """Checks the key before anything is read, and gives every error OpenAI's form."""
    try:
        _, _, key = request.headers.get("Authorization", "").partition(" ")
        episode = _EPISODES.get(key)
        if episode is None:
            raise episode_is_over()
        request[_EPISODE] = episode
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        return _error(Refusal(f"The body has over {LONGEST_BODY} bytes.", "request_too_large", 413))
    except web.HTTPException as error:
        routes = "POST /v1/chat/completions and POST /v1/responses"
        return _error(Refusal(f"This endpoint has only {routes}.", "unknown_url", error.status))
    except Refusal as refusal:
        return _error(refusal)


async def _chat_completions(request: web.Request) -> web.Response:
    body = wire.parsed(chat_api.Body, await request.read())
    return _response(body, await _reply_to(request, body.request()))


async def _responses(request: web.Request) -> web.Response:
    body = wire.parsed(responses_api.Body, await request.read())
    stored = request[_EPISODE].stored
    conversation = body.conversation_so_far(stored)
    reply = await _reply_to(request, body.request(conversation))
    stored[reply.id] = [*conversation, reply.message]
    return _response(body, reply)


async def _reply_to(request: web.Request, asked: Request) -> Reply:
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    future = request[_EPISODE].session.ask(asked, is_retry=is_retry)
    answer = await asyncio.shield(asyncio.wrap_future(future))  # A retry may wait for it too.
    if isinstance(answer, Refusal):
        raise Refusal(str(answer), answer.code, answer.status)
    return answer


def _response(body: chat_api.Body | responses_api.Body, reply: Reply) -> web.Response:
    if not body.stream:
        return web.json_response(body.whole(reply))
    text = ""
    for name, data in body.events(reply):
        text += f"event: {name}\n" if name else ""
        text += f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return web.Response(text=text, content_type="text/event-stream")


def _error(refusal: Refusal) -> web.Response:
    error = {
        "message": str(refusal),
        "type": "invalid_request_error",
        "param": None,
        "code": refusal.code,
    }
    return web.json_response({"error": error}, status=refusal.status)
