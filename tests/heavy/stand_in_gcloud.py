"""Plays `gcloud` for a pod of two workers, whose homes are folders under $POD."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

POD = Path(os.environ["POD"])
HOMES = [POD / "worker-0", POD / "worker-1"]
words = [word for word in sys.argv[1:] if not word.startswith("--")]
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:] if word.startswith("--"))


def create():
    """The workers come with the tests' own environment, and a `pip` that only takes notes."""
    for home in HOMES:
        (tools := home / "agentrl/venv/bin").mkdir(parents=True)
        (tools / "agentrl").symlink_to(Path(sys.executable).with_name("agentrl"))
        for program in (tools / "pip", home / "agentrl/uv/bin/uv"):
            program.parent.mkdir(parents=True, exist_ok=True)
            program.write_text(f'#!/bin/sh\necho "$@" >> {home}/installed\n')
            program.chmod(0o755)
    (POD / "state").write_text("ACTIVE")


def end_workers():
    for home in HOMES:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if not (home / "agentrl/status").exists():
                os.kill(int((home / "agentrl/pid").read_text()), signal.SIGKILL)
            (home / "agentrl/pid").unlink()


def ssh(homes):
    started = [subprocess.Popen(["sh", "-c", flags["command"]], cwd=home) for home in homes]
    sys.exit(max([process.wait() for process in started]))


print("WARNING: the real gcloud also warns.", file=sys.stderr)
match words[1:]:
    case ["tpus", "queued-resources", "create", _]:
        create()
    case ["tpus", "queued-resources", "describe", _]:
        print((POD / "state").read_text() if (POD / "state").exists() else sys.exit("NOT_FOUND"))
    case ["tpus", "queued-resources", "delete", _]:
        end_workers()
        shutil.rmtree(POD, ignore_errors=True)
    case ["tpus", "tpu-vm", "ssh", _]:
        ssh(HOMES if flags["worker"] == "all" else [HOMES[int(flags["worker"])]])
    case ["tpus", "tpu-vm", "scp", file, _]:
        for home in HOMES:
            shutil.copy(file, home)
    case ["instance-groups", "managed", "list-instances", _]:
        print(*(home.name for home in HOMES), sep="\n")
    case ["ssh", worker]:
        ssh([POD / worker])
    case ["scp", file, worker]:
        shutil.copy(file, POD / worker.rstrip(":"))
    case ["preempt"]:
        (POD / "state").write_text("SUSPENDED")
        end_workers()
    case _:
        sys.exit(f"The stand-in does not know {words}.")
