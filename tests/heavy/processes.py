"""`agentrl` in real processes, on loopback."""

import os
import socket
import subprocess
import sys
import time

from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.settings import as_arguments
from tests.commands import SMALL

PATIENCE = 300  # Seconds. It only keeps a broken test from hanging.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.003)


def steps_done(run_dir):
    return len(RunFolder(run_dir).read_metrics())


class Processes:
    """Starts processes, and ends those that are left."""

    def __init__(self, folder):
        self._folder, self._logs = folder, {}

    def start(self, command="train", *, per_host=1, prefix=(), **flags):
        flags = SMALL | flags if command == "train" else flags
        line = [*prefix, sys.executable, "-m", "agentrl_jax", command, *as_arguments(flags)]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(per_host), "JAX_PLATFORMS": "cpu"}
        with (log := self._folder / f"{len(self._logs)}.log").open("w") as file:
            process = subprocess.Popen(line, env=environment, stdout=file, stderr=file)
        self._logs[process] = log
        return process

    def start_hosts(self, count, command="train", own=lambda host: {}, **flags):
        flags |= {"coordinator": f"127.0.0.1:{free_port()}", "hosts": count}
        return [self.start(command, host_id=i, **flags | own(i)) for i in range(count)]

    def finish(self, *processes, status=0):
        """What they printed."""
        statuses = [process.wait(PATIENCE) for process in processes]
        text = "".join(self._logs[process].read_text() for process in processes)
        assert set(statuses) == {status}, text
        return text

    def close(self):
        for process in self._logs:
            process.kill()
            process.wait()
