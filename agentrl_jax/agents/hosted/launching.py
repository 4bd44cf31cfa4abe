"""Starting a user's code for one episode, in a way that lets the session stop it."""

import asyncio
import contextlib
import ctypes
import dataclasses
import functools
import inspect
import json
import os
import shlex
import signal
import subprocess
import tempfile
import threading
from collections.abc import Awaitable, Callable
from typing import IO, Any

from agentrl_jax.agents.hosted.session import Ending, Session
from agentrl_jax.agents.hosted.team import EpisodeIsOver, Team
from agentrl_jax.base.copies import detached
from agentrl_jax.base.errors import described, terminal_safe
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.environment import Environment

_SECONDS_TO_LEAVE = 1.0  # For a function whose episode is over, before it is interrupted.
_TAIL_BYTES = 2**16  # Of a command's output, that is read.
_LONGEST_ERROR = 300  # In characters.


def launch(env: Environment, task: Task, session: Session) -> None:
    """It returns at once. The code tells the session when it ends."""
    task = detached(task)
    if env.program:
        session.add_running(1)
        _in_thread(session, functools.partial(Team(session, env.roles, task).play, env.program))
        return
    from agentrl_jax.agents.hosted import server  # It needs the extra `agents`.

    base_url, api_key = server.admit(session)
    if env.agent:
        _in_thread(session, functools.partial(env.agent, task, base_url, api_key))
    else:
        assert env.agent_command
        _as_process(session, env.agent_command, task, _variables(base_url, api_key))


def _in_thread(session: Session, function: Callable[[], Any]) -> None:
    def run() -> None:
        try:
            value = function()
            if inspect.isawaitable(value):  # On a loop of its own, so that it can block no other.
                value = asyncio.run(_until_closed(session, value))
            session.end(Ending(value))
        except BaseException as error:
            session.end(Ending(error=described(error)))

    def interrupt() -> None:
        if session.ending is None and thread.is_alive():
            exception = ctypes.py_object(EpisodeIsOver)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), exception)

    def interrupt_unless_it_leaves() -> None:
        if session.ending is None:
            timer = threading.Timer(_SECONDS_TO_LEAVE, interrupt)
            timer.daemon = True
            timer.start()

    thread = threading.Thread(target=run, name="agentrl-agent", daemon=True)
    thread.start()
    session.on_close(interrupt_unless_it_leaves)


async def _until_closed(session: Session, awaitable: Awaitable[Any]) -> Any:
    task = asyncio.ensure_future(awaitable)

    def cancel() -> None:
        with contextlib.suppress(RuntimeError):  # Its loop has ended.
            task.get_loop().call_soon_threadsafe(task.cancel)

    session.on_close(cancel)
    return await task


def _variables(base_url: str, api_key: str) -> dict[str, str]:
    """A command's environment."""
    no_proxy = ",".join(filter(None, [os.getenv("no_proxy") or os.getenv("NO_PROXY"), "127.0.0.1"]))
    return {
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # That SDK would send OpenAI the key and the texts.
        **os.environ,
        "JAX_PLATFORMS": "cpu",  # The accelerators belong to this process.
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_KEY": api_key,
    }


def _as_process(session: Session, command: str, task: Task, variables: dict[str, str]) -> None:
    """Its streams are files, since a pipe could be held open by a process that it has started."""
    record = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    record["columns"] = dict(task.columns)
    with contextlib.ExitStack() as files, tempfile.TemporaryFile() as stdin:
        stdin.write(json.dumps(record, default=str).encode() + b"\n")
        stdin.seek(0)
        stdout = files.enter_context(tempfile.TemporaryFile())
        stderr = files.enter_context(tempfile.TemporaryFile())
        process = subprocess.Popen(
            shlex.split(command),
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            env=variables,
            start_new_session=True,
        )
        held = files.pop_all()

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    def watch() -> None:
        with held:
            status = process.wait()
            kill()  # Whatever it has left behind.
            if status:
                reason = terminal_safe(_last_line(stderr)[:_LONGEST_ERROR])
                session.end(Ending(error=f"it exited with status {status}: {reason}"))
            else:
                session.end(Ending(_as_value(_last_line(stdout))))

    def kill_unless_ended() -> None:
        if session.ending is None:
            kill()
            process.wait()

    session.on_close(kill_unless_ended)
    threading.Thread(target=watch, name="agentrl-agent", daemon=True).start()


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    return file.read().decode(errors="replace").strip().rpartition("\n")[2].strip()


def _as_value(line: str) -> Any:
    """A number or a JSON object. Other text is kept, for the message that it is no reward."""
    for parse in (float, json.loads):
        with contextlib.suppress(ValueError):
            return parse(line)
    return {"True": True, "False": False, "": None}.get(line, line)
