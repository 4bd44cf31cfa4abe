import platform
import subprocess
import sys

import pytest

# Each buffer is too large for the hole that the last one left.
PROGRAM = """
import sys, time
from agentrl_jax.base import allocator
allocator.keep_freed_memory(int(sys.argv[1]) << 20)
pins = []
for megabytes in range(50, 58):
    buffer = bytearray(b"x") * (megabytes << 20)
    pins.append(bytes(60 << 20))
    del buffer
time.sleep(1.5)
print(allocator.resident_bytes() >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It sets glibc's malloc.")
def test_freed_memory_is_kept_only_up_to_the_limit():
    kept, limited = (
        int(subprocess.check_output([sys.executable, "-c", PROGRAM, megabytes]))
        for megabytes in ("100000", "100")
    )
    assert limited < kept - 300
