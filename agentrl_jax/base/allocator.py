"""The host's memory, and settings of glibc's malloc that suit XLA's CPU back end. No JAX."""

import ctypes
import mmap
import os
import threading
import time
from pathlib import Path

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SECONDS_BETWEEN_LOOKS = 0.25


def host_memory() -> int:
    """Bytes in the machine, or the container's limit if that is less."""
    limits = [path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def keep_freed_memory(up_to: int) -> None:
    """Makes malloc reuse one heap of huge pages, while the process holds under `up_to` bytes.

    XLA's CPU back end allocates its buffers anew on every call. By default each comes fresh from
    the kernel, and the page faults can cost as much as the arithmetic. But buffers of changing
    sizes fragment a heap that only grows, so past `up_to` its free pages are given back.
    """
    libc = ctypes.CDLL(None)
    for setting, value in ((_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1), (_ARENA_MAX, 1)):
        libc.mallopt(setting, value)
    # Grow the heap once, to mark it. Untouched, it takes no memory.
    size = host_memory() * 3 // 4
    libc.malloc.restype = ctypes.c_void_p
    if heap := libc.malloc(ctypes.c_size_t(size)):
        start = ctypes.c_void_p(heap - heap % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(heap))

    def watch() -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if resident_bytes() > up_to:
                libc.malloc_trim(ctypes.c_size_t(size))  # It keeps that much of the marked top.

    threading.Thread(target=watch, name="agentrl-heap", daemon=True).start()
