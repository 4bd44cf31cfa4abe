import platform
import subprocess
import sys

import pytest

# Each buffer is too large for the hole that the last one left. The limit is lowered only once the
# heap stands still, since a look at a growing heap may take some of its holes for needed.
PROGRAM = """
import time
from agentrl_jax.base import allocator
allocator.keep_freed_memory(spare=100_000 << 20)
pins = []
for megabytes in range(50, 58):
    buffer = bytearray(b"x") * (megabytes << 20)
    pins.append(bytes(60 << 20))
    del buffer
time.sleep(0.2)
kept = allocator.resident_bytes()
allocator.keep_freed_memory(spare=10 << 20)
for _ in range(300):
    given_back = (kept - allocator.resident_bytes()) >> 20
    if given_back > 400:
        break
    time.sleep(0.1)
print(given_back)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It sets glibc's malloc.")
def test_freed_memory_is_kept_only_up_to_the_spare_bytes():
    megabytes = int(subprocess.check_output([sys.executable, "-c", PROGRAM]))
    assert megabytes > 400  # The holes have 50 + 51 + ... + 57 = 428.
