"""Runs that are killed, stopped or starved of disk lose nothing."""

import contextlib
import os
import random
import signal
import subprocess
import time

import chex
import pytest

from agentrl_jax.runs.folder import RunFolder
from tests.commands import weights
from tests.heavy.processes import steps_done, wait_until

# No machine is so fast that the run ends before its signal comes.
RUN = {"steps": 10**6, "save_every": 2, "keep_checkpoints": 1, "warmup_steps": 50, "log_trees": 4}
RUN |= {"micro_batch_tokens": 4096}  # One packed length, so that each restart is quick.


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def assert_ends_as_a_straight_run(folder, warm, processes):
    """Resumes it for a few last steps, and compares it with a run that nothing disturbed."""

    def lasting(run):
        records = RunFolder(run).read_metrics()
        return [{k: v for k, v in r.items() if not k.endswith(("_s", "compiles"))} for r in records]

    straight = folder.with_name("straight")
    flags = RUN | {"model": warm, "steps": steps_done(folder) + 2}
    for run_dir in (folder, straight):
        processes.finish(processes.start(run_dir=run_dir, **flags))
    assert lasting(folder) == lasting(straight)
    for path in (straight / "trees").iterdir():
        assert (folder / "trees" / path.name).read_bytes() == path.read_bytes()
    chex.assert_trees_all_equal(weights(folder), weights(straight))


def unfinished_saves(folder):
    with contextlib.suppress(FileNotFoundError):
        return {(path, path.stat().st_ctime_ns) for path in folder.glob("checkpoints/*-tmp*")}
    return set()


def freeze_during_a_save(process, folder, stale):
    """If the save has ended by the time that the process stands still, it waits for the next."""
    while True:
        wait_until(lambda: unfinished_saves(folder) - stale or process.poll() is not None)
        if process.poll() is not None:
            return
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        if unfinished_saves(folder) - stale:
            return
        process.send_signal(signal.SIGCONT)


def start_and_kill(moments, delay, folder, warm, processes):
    """Kills the run once each of `moments` has come, and `delay` seconds have passed."""
    run = RunFolder(folder)
    saved, stale = run.saved_steps()[-1:], unfinished_saves(folder)
    process = processes.start(model=warm, run_dir=folder, **RUN)
    if "saved" in moments:
        wait_until(lambda: run.saved_steps()[-1:] != saved or process.poll() is not None)
    if "saving" in moments:
        freeze_during_a_save(process, folder, stale)
    if delay:
        process.send_signal(signal.SIGCONT)
        time.sleep(delay)
    process.kill()
    processes.finish(process, status=-9)


def test_a_sigkill_during_a_save_changes_nothing(folder, warm, processes):
    start_and_kill(["saved", "saving"], 0, folder, warm, processes)
    assert unfinished_saves(folder) and RunFolder(folder).saved_steps()
    assert_ends_as_a_straight_run(folder, warm, processes)


def test_24_sigkills_change_nothing(folder, warm, processes):
    rng = random.Random(0)
    most_delays = [("start", 8), ("saving", 0), ("saved", 0.5), ("saving", 0.2)]
    most_delays += [("saved", 0.5)] * 2
    for moment, most_delay in most_delays * 4:
        start_and_kill([moment], rng.uniform(0, most_delay), folder, warm, processes)
    assert RunFolder(folder).saved_steps()[-1] >= 24
    assert_ends_as_a_straight_run(folder, warm, processes)


def test_sigterm_a_second_process_and_a_failed_write(folder, warm, processes):
    run, flags = RunFolder(folder), RUN | {"model": warm, "run_dir": folder}
    first = processes.start(**flags | {"save_every": 10**6})
    wait_until(lambda: steps_done(folder) >= 3)
    first.send_signal(signal.SIGSTOP)  # Holds it, and its lock, while the second one starts.
    assert "Another process is using" in processes.finish(processes.start(**flags), status=2)
    first.terminate()
    first.send_signal(signal.SIGCONT)
    assert "stopped by SIGTERM" in processes.finish(first, status=143)
    (saved,) = run.saved_steps()
    assert saved == steps_done(folder)

    # No file may pass 100 kB, so the next save fails as it would on a full disk.
    starved = processes.start(prefix=["prlimit", "--fsize=100000"], **flags)
    message = processes.finish(starved, status=2).splitlines()[-1]
    assert "Cannot write to --run_dir" in message and f"resumes after step {saved}." in message
    assert_ends_as_a_straight_run(folder, warm, processes)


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
