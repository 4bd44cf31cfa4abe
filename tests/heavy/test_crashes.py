"""Runs that are killed, stopped or starved of disk lose nothing."""

import contextlib
import random
import signal
import subprocess
import time

import chex
import pytest

from agentrl_jax.runs.folder import RunFolder
from tests.commands import weights
from tests.heavy.processes import Processes, steps_done, wait_until

RUN = {"steps": 90, "save_every": 2, "keep_checkpoints": 1, "warmup_steps": 50, "log_trees": 4}
RUN |= {"micro_batch_tokens": 4096}  # One packed length, so that each restart is quick.


@pytest.fixture(scope="module")
def straight(warm, tmp_path_factory):
    processes = Processes(folder := tmp_path_factory.mktemp("straight"))
    processes.finish(processes.start(model=warm, run_dir=folder / "run", **RUN))
    return folder / "run"


def assert_same_run(folder, straight):
    def lasting(run):
        records = RunFolder(run).read_metrics()
        return [{k: v for k, v in r.items() if not k.endswith(("_s", "compiles"))} for r in records]

    assert lasting(folder) == lasting(straight)
    for path in (straight / "trees").iterdir():
        assert (folder / "trees" / path.name).read_bytes() == path.read_bytes()
    chex.assert_trees_all_equal(weights(folder), weights(straight))


def test_24_sigkills_change_nothing(straight, warm, processes, tmp_path):
    rng, run, cut_saves = random.Random(0), RunFolder(tmp_path), 0

    def unfinished():
        paths = tmp_path.glob("checkpoints/*-tmp*")
        with contextlib.suppress(FileNotFoundError):
            return {(path, path.stat().st_ctime_ns) for path in paths}
        return set()

    def kill_after(moment):
        """Whether that cut a save short."""
        saved, stale = run.saved_steps()[-1:], unfinished()
        process = processes.start(model=warm, run_dir=tmp_path, **RUN)
        has_come, most_delay = {
            "start": (lambda: True, 8),
            "saving": (lambda: unfinished() - stale, 0.2),
            "saved": (lambda: run.saved_steps()[-1:] != saved, 0.5),
        }[moment]
        wait_until(lambda: has_come() or process.poll() is not None)
        time.sleep(rng.uniform(0, most_delay))
        process.kill()
        processes.finish(process, status=-9)
        return bool(unfinished() - stale)

    for moment in ["start", "saving", "saved", "saving", "saved", "saved"] * 4:
        cut_saves += kill_after(moment)
    assert cut_saves >= 4 and run.saved_steps()[-1] >= 24
    processes.finish(processes.start(model=warm, run_dir=tmp_path, **RUN))
    assert_same_run(tmp_path, straight)


def test_sigterm_a_second_process_and_a_failed_write(straight, warm, processes, tmp_path):
    run, flags = RunFolder(tmp_path), RUN | {"model": warm, "run_dir": tmp_path}
    first = processes.start(**flags | {"save_every": 1000})
    wait_until(lambda: steps_done(tmp_path) >= 3)
    first.send_signal(signal.SIGSTOP)  # Holds it, and its lock, while the second one starts.
    assert "Another process is using" in processes.finish(processes.start(**flags), status=2)
    first.terminate()
    first.send_signal(signal.SIGCONT)
    assert "stopped by SIGTERM" in processes.finish(first, status=143)
    (saved,) = run.saved_steps()
    assert saved == steps_done(tmp_path)

    # No file may pass 100 kB, so the next save fails as it would on a full disk.
    starved = processes.start(prefix=["prlimit", "--fsize=100000"], **flags)
    message = processes.finish(starved, status=2).splitlines()[-1]
    assert "Cannot write to --run_dir" in message and f"resumes after step {saved}." in message
    processes.finish(processes.start(**flags))
    assert_same_run(tmp_path, straight)


@pytest.mark.parametrize("size", ["600k", "4k"], ids=["checkpoint", "flags"])
def test_a_full_disk_gets_one_clear_message(size, warm, processes, tmp_path):
    mount = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if subprocess.run([*on_small_disk, "true"], check=False).returncode:
        pytest.skip("This system allows no private mount.")
    process = processes.start(prefix=on_small_disk, model=warm, run_dir=tmp_path, steps=1)
    printed = processes.finish(process, status=2)
    assert printed.endswith(f"Cannot write to --run_dir={tmp_path}: No space left on device.\n")
    assert "Traceback" not in printed
