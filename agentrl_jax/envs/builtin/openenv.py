"""An OpenEnv server's environment as a world, over its WebSocket protocol."""

import contextlib
import json
import threading
import time
from collections.abc import Mapping
from typing import Any

from agentrl_jax.base.errors import Halt, ToolError, UsageError, import_extra
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.builtin.splits import seed_for
from agentrl_jax.envs.environment import Environment
from agentrl_jax.envs.worlds import ACTION, Step, described_action
from agentrl_jax.text.protocols import ToolSchema
from agentrl_jax.tools.waiting import DEADLINE, Deadline, in_line

_SECONDS_FOR_THE_SCHEMA = 30
_SECONDS_FOR_A_PLACE = 300
_SECONDS_BETWEEN_TRIES = 0.01
_LONGEST_WAIT = 3600  # In seconds, for a reply outside of any job.
Message = Mapping[str, Any]


class _Full(Exception):
    """The server has as many sessions as it allows."""


class _Server:
    """Opens sessions. When the server is full, it closes one whose world is waiting for its policy.

    So any number of episodes can share a server that allows only one.
    """

    def __init__(self, url: str):
        self._client = import_extra("websockets.sync.client", "openenv", "`env=openenv`")
        self._url = f"ws{url.removeprefix('http')}/ws"
        self._idle: dict[object, Any] = {}
        self._idle_lock = threading.Lock()
        self._waiting = threading.Lock()

    def open(self, reset: Message) -> tuple[Any, Message]:
        """A new connection, and the reply to its reset."""
        with contextlib.suppress(_Full):
            return self._try_to_open(reset)
        with in_line(), self._waiting:
            give_up_at = time.monotonic() + _SECONDS_FOR_A_PLACE
            while time.monotonic() < give_up_at:
                self._close_the_oldest()
                time.sleep(_SECONDS_BETWEEN_TRIES)
                with contextlib.suppress(_Full):
                    return self._try_to_open(reset)
        raise Halt(f"The OpenEnv server at {self._url} has no room. Another client may hold it.")

    def park(self, world: object, connection: Any) -> None:
        with self._idle_lock:
            self._idle[world] = connection

    def take(self, world: object) -> Any:
        """The world's connection, or None if that had to make room."""
        with self._idle_lock:
            return self._idle.pop(world, None)

    def _close_the_oldest(self) -> None:
        with self._idle_lock:
            oldest = next(iter(self._idle), None)
        if connection := self.take(oldest):
            connection.close()

    def _try_to_open(self, reset: Message) -> tuple[Any, Message]:
        with contextlib.ExitStack() as on_error:
            connection = on_error.enter_context(self._client.connect(self._url, max_size=None))
            reply = _exchange(connection, "reset", reset)
            on_error.pop_all()
        return connection, reply


class RemoteWorld:
    """One episode on the server. After losing its session, it plays its actions again."""

    def __init__(self, server: _Server, schema: ToolSchema):
        self.action_tools = [described_action(schema)]
        self._server = server
        self._reset: Message = {}
        self._opening: Message = {}
        self._history: list[tuple[Message, Message]] = []

    def reset(self, task: Task, seed: int) -> str:
        self._reset = {"seed": seed}
        connection, self._opening = self._server.open(self._reset)
        self._server.park(self, connection)
        return _as_text(self._opening["observation"])

    def action(self, /, **fields: Any) -> Step:
        connection = self._server.take(self) or self._restored()
        try:
            reply = _exchange(connection, "step", fields)
        finally:
            self._server.park(self, connection)
        self._history.append((fields, reply))
        reward = float(reply.get("reward") or 0)
        done = bool(reply.get("done"))
        return Step(_as_text(reply["observation"]), reward, done=done, solved=done and reward > 0)

    def close(self) -> None:
        if connection := self._server.take(self):
            connection.close()

    def _restored(self) -> Any:
        connection, opening = self._server.open(self._reset)
        with contextlib.ExitStack() as on_error:
            on_error.callback(connection.close)
            _check_repeats(opening, self._opening)
            for fields, reply in self._history:
                _check_repeats(_exchange(connection, "step", fields), reply)
            on_error.pop_all()
        return connection


def openenv(url: str, idle_reward: float = -1.0) -> Environment:
    """The environment that is served at `url`, with a task for each seed."""
    url = url.rstrip("/")
    server = _Server(url)
    schema = _action_schema(url)

    def generate(name: str) -> Task:
        return Task("", source="openenv", columns={"seed": seed_for(name)})

    return Environment(
        world=lambda: RemoteWorld(server, schema),  # type: ignore[arg-type, return-value]
        fork="replay",
        idle_reward=idle_reward,
        generate=generate,
    )


def _action_schema(url: str) -> ToolSchema:
    import httpx

    try:
        response = httpx.get(f"{url}/schema", timeout=_SECONDS_FOR_THE_SCHEMA)
        parameters = dict(response.raise_for_status().json()["action"])
        properties = dict(parameters["properties"])
    except (httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{url}/schema is not that of an OpenEnv server: {error}") from None
    properties.pop("metadata", None)  # Every action has it, and no policy needs it.
    description = " ".join(parameters.pop("description", "Takes one action.").split())
    parameters.pop("title", None)
    return ToolSchema(ACTION, description, parameters | {"properties": properties})


def _exchange(connection: Any, kind: str, data: Message) -> Message:
    from websockets.exceptions import ConnectionClosed

    with contextlib.suppress(ConnectionClosed):  # A server that is full says so, and hangs up.
        connection.send(json.dumps({"type": kind, "data": data}))
    seconds = min(DEADLINE.get(Deadline()).seconds_left(), _LONGEST_WAIT)
    reply = json.loads(connection.recv(timeout=seconds))
    content = reply["data"]
    if reply["type"] != "error":
        return content
    if content.get("code") == "CAPACITY_REACHED":
        raise _Full
    if content.get("code") == "VALIDATION_ERROR" and kind == "step":
        faults = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in content.get("errors", ()))
        raise ToolError("; ".join(faults) or content.get("message"))
    raise RuntimeError(f"the server says {content.get('code')}: {content.get('message')}")


def _as_text(observation: Message) -> str:
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    match list(fields.values()):
        case [str(text)]:
            return text
    return json.dumps(fields, ensure_ascii=False)


def _check_repeats(reply: Message, earlier: Message) -> None:
    now, before = (_as_text(each["observation"]) for each in (reply, earlier))
    if now != before:
        raise Halt(
            f"The OpenEnv server did not repeat an episode: {now!r:.150} was {before!r:.150}. "
            "It must draw all its randomness from the seed of its reset."
        )
