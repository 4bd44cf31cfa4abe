"""Settings of the whole process, which only a command may change."""

import functools
import logging
import os
import platform
import sys
import time
from importlib.util import find_spec
from typing import NoReturn

from agentrl_jax.base import allocator
from agentrl_jax.cli import naming

STARTED = time.perf_counter()  # Before the slow imports.


@functools.cache
def prepare() -> None:
    """Call it before JAX is imported."""
    handler, show = logging.StreamHandler(_Stderr()), sys.unraisablehook
    handler.addFilter(lambda record: not (record.exc_info and _is_echo(record.exc_info[1])))
    sys.unraisablehook = lambda event: None if _is_echo(event.exc_value) else show(event)
    handler.setFormatter(_WithFlags())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("agentrl_jax").setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax also raises what it logs.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", own_cache())
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
    if platform.libc_ver()[0] == "glibc" and not (has_cuda() or find_spec("libtpu")):
        allocator.keep_freed_memory(up_to=allocator.host_memory() // 2)


def own_cache() -> str:
    """Where compiled programs are kept, unless the user says otherwise."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "agentrl_jax")


def stay_on_cpu() -> None:
    """Leaves the accelerators to a trainer or server. Even bm25s starts JAX as it is imported."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_platforms", "cpu")


def has_cuda() -> bool:
    """Whether a GPU plug-in of JAX is installed. It starts no back end."""
    return find_spec("jax_plugins") is not None


def has_joined_hosts() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()


def fail(status: int) -> NoReturn:
    """Exits. Among other hosts, it skips JAX's shutdown, which would wait minutes for them."""
    if has_joined_hosts():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _is_echo(error: BaseException | None) -> bool:
    """A failed save is reported once. TensorStore's other writes would each add a traceback."""
    return "in OCDBT database" in str(error) or str(error) == "Event loop is closed"


class _WithFlags(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return naming.with_flags(super().format(record))


class _Stderr:
    """Whatever `sys.stderr` is now. A progress bar replaces it while it is shown."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)
