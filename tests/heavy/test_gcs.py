"""Runs under gs://, through the real clients, against a stand-in server on loopback."""

import json
import signal
import threading

import chex
import pytest

from tests.commands import weights
from tests.heavy.bucket import Bucket
from tests.heavy.processes import wait_until

RUN = "gs://bucket/run"


@pytest.fixture
def objects(monkeypatch):
    with Bucket() as bucket:
        for name, value in bucket.environment().items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        yield bucket.objects
        bucket.shutdown()


def test_a_killed_run_resumes_from_a_bucket_and_exports(objects, warm, processes, tmp_path):
    flags = {"model": warm, "save_every": 2, "micro_batch_tokens": 4096}
    first = processes.start(run_dir=RUN, **flags | {"steps": 10**6, "save_every": 3})
    wait_until(lambda: "run/checkpoints/3/commit_success.txt" in objects or first.poll())
    first.send_signal(signal.SIGKILL)
    processes.finish(first, status=-9)
    objects["run/checkpoints/99/params/_METADATA"] = 1, b"{}"  # A save that was never finished.

    # It waits out the dead process's lease, then holds its own against another.
    second = processes.start(run_dir=RUN, **flags | {"steps": 10**6, "save_every": 10**6})
    wait_until(lambda: "run/trees/9.json" in objects or second.poll())
    assert "Another process" in processes.finish(processes.start(run_dir=RUN, **flags), status=2)
    second.terminate()
    assert "Resuming" in processes.finish(second, status=143)

    steps = [json.loads(line)["step"] for line in objects["run/metrics.jsonl"][1].splitlines()]
    assert steps == list(range(1, len(steps) + 1)) and "run/.lock" not in objects
    processes.finish(processes.start("export", model=RUN, output=tmp_path / "export"))
    local = flags | {"run_dir": tmp_path / "local", "steps": len(steps), "save_every": 10**6}
    processes.finish(processes.start(**local))
    chex.assert_trees_all_equal(weights(tmp_path / "export"), weights(tmp_path / "local"))
