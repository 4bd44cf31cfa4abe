"""Runs Python that a model wrote, in a process that bubblewrap cuts off from this machine."""

import asyncio
import contextlib
import dataclasses
import errno
import os
import platform
import shutil
import signal
import struct
import sys
import tempfile
from collections.abc import AsyncIterator

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option
from agentrl_jax.tools.waiting import in_line, resolve

LONGEST_OUTPUT = 2**16  # In bytes.
_SCRATCH_BYTES = 2**26
_SYSTEM = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/urandom")
# Per architecture, its audit number and the calls that make processes, threads, sockets, namespaces
# and memory outside the address space: clone, clone3, socket, socketpair, io_uring_setup, unshare,
# memfd_create, memfd_secret, shmget, semget, msgget, the three for keys, and maybe fork and vfork.
_DENIED = {
    "x86_64": (
        0xC000003E,
        (56, 435, 41, 53, 425, 272, 319, 447, 29, 64, 68, 248, 249, 250, 57, 58),
    ),
    "aarch64": (0xC00000B7, (220, 435, 198, 199, 425, 97, 279, 447, 194, 190, 186, 217, 218, 219)),
}
_PRELUDE = """\
import resource as r
for limit, most in (r.RLIMIT_AS, {memory}), (r.RLIMIT_FSIZE, {scratch}), (r.RLIMIT_NOFILE, 256), (
        r.RLIMIT_NPROC, 0), (r.RLIMIT_CORE, 0):
    try:
        r.setrlimit(limit, (most, most))
    except ValueError:
        if {isolated}:
            raise
"""
# Like a notebook, it shows the value of a last expression, and of an error only the message.
_NOTEBOOK = """\
import ast, sys, traceback
try:
    tree, names = ast.parse(sys.stdin.read(), "code"), {"__name__": "__main__"}
    last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
    exec(compile(tree, "code", "exec"), names)
    if last:
        exec(compile(ast.Interactive(last), "code", "single"), names)
except Exception as error:
    print(traceback.format_exception_only(error)[-1])
"""


@dataclasses.dataclass(frozen=True)
class SandboxOptions(Options):
    code_timeout: float = option(10.0, "Seconds that model-written code may run.", low=0.01)
    code_memory_mib: int = option(1024, "The address space that it may use.", low=256)
    unsafe_code: bool = option(False, "Run it without isolation, with your files and network.")


class Sandbox:
    """Making one proves that it works here. Use it on the loop of `waiting.resolve`."""

    def __init__(self, options: SandboxOptions):
        self.options, self._places = options, asyncio.Semaphore(os.cpu_count() or 1)
        self._libraries = [path for path in sys.path if path.endswith("-packages")]
        self._bwrap = None if options.unsafe_code else shutil.which("bwrap")
        if not (options.unsafe_code or (self._bwrap and platform.machine() in _DENIED)):
            problem = "bubblewrap is not installed, or this is not Linux on x86-64 or Arm"
        elif (output := resolve(self.run("6 * 7", timeout=60))) != "42":
            problem = f"a trial failed: {output:.200}"
        else:
            return
        raise UsageError(
            f"Cannot isolate model-written code: {problem}. Install bubblewrap 0.7 or later and "
            "allow user namespaces, or pass --unsafe_code to run it with your files and network."
        )

    async def run(self, code: str, timeout: float | None = None) -> str:
        """What the code printed, and then which limit stopped it, if one did."""
        timeout, output, note = timeout or self.options.code_timeout, b"", ""
        with in_line():
            async with self._places, self.started(_NOTEBOOK) as process:
                assert process.stdin and process.stdout
                try:
                    async with asyncio.timeout(timeout):
                        process.stdin.write(code.encode(errors="replace"))
                        process.stdin.close()
                        while len(output) <= LONGEST_OUTPUT and (
                            part := await process.stdout.read(LONGEST_OUTPUT)
                        ):
                            output += part
                        if len(output) > LONGEST_OUTPUT:
                            note = "Stopped: too much output."
                        elif status := await process.wait():
                            note = f"Exited with status {status}."
                except TimeoutError:
                    note = f"Stopped after {timeout:g} s."
        text = output[:LONGEST_OUTPUT].decode(errors="replace").strip()
        return "\n".join(filter(None, (note, text))) or "No output. Print what you need."

    @contextlib.asynccontextmanager
    async def started(self, program: str) -> AsyncIterator[asyncio.subprocess.Process]:
        """A process that runs `program` within the limits. Leaving the context kills it."""
        memory, isolated = self.options.code_memory_mib << 20, bool(self._bwrap)
        prelude = _PRELUDE.format(memory=memory, scratch=_SCRATCH_BYTES, isolated=isolated)
        command = [sys.executable, "-B", "-P", "-s", "-u", "-X", "utf8", "-c", prelude + program]
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as rules:
            if self._bwrap:
                rules.write(_seccomp_filter())
                rules.seek(0)
                command = [self._bwrap, *self._isolation(rules.fileno()), *command]
            process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                cwd=scratch,
                env={
                    "PYTHONPATH": os.pathsep.join(self._libraries),
                    "PYTHONHASHSEED": "0",
                    "OMP_NUM_THREADS": "1",
                },
                pass_fds=[rules.fileno()] if self._bwrap else [],
                start_new_session=True,
            )
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process._transport.close()  # type: ignore[attr-defined]  # Or `wait` needs the output read.
                await process.wait()

    def _isolation(self, seccomp_file: int) -> list[str]:
        visible = dict.fromkeys([*_SYSTEM, sys.base_prefix, sys.prefix, *self._libraries])
        return [
            *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
            *("--size", str(_SCRATCH_BYTES), "--tmpfs", "/scratch", "--chdir", "/scratch"),
            *(word for path in visible for word in ("--ro-bind-try", path, path)),
            *(word for path in _DEVICES for word in ("--dev-bind", path, path)),
            *("--remount-ro", "/", "--seccomp", str(seccomp_file)),
        ]


def _seccomp_filter() -> bytes:
    """Classic BPF that fails the calls of `_DENIED`, and all calls of another architecture."""
    architecture, calls = _DENIED[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    program = [
        (load, 0, 0, 4),
        (if_equal, 0, len(calls) + 3, architecture),
        (load, 0, 0, 0),
        (if_at_least, len(calls) + 1, 0, 1 << 30),  # The x32 calls.
        *((if_equal, len(calls) - i, 0, number) for i, number in enumerate(calls)),
        (answer, 0, 0, 0x7FFF0000),
        (answer, 0, 0, 0x00050000 | errno.EPERM),
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
