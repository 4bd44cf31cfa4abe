"""What the release wrote to disk still works. `make.py` says how it was made."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.numpy

from agentrl_jax.client import Agent
from tests import toys
from tests.commands import agentrl, as_arguments
from tests.servers import serving

EXPECTED = Path(__file__).parent / "expected"
RUNS = json.loads((EXPECTED / "runs.json").read_text())


def exported(run, **flags):
    with tempfile.TemporaryDirectory() as folder:
        agentrl("export", model=run, output=folder, **flags)
        (file,) = Path(folder).glob("*.safetensors")
        return safetensors.numpy.load_file(file)


def released(name):
    with np.load(EXPECTED / f"{name}.npz") as tensors:
        return dict(tensors)


def distance(first, second):
    return np.sqrt(sum(np.sum((first[name] - second[name]) ** 2) for name in first))


def assert_resumed_as_in_the_release(files, name):
    lines = (files / name / "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]
    assert [record["step"] for record in records] == [1, 2, 3, 4]
    for record, wanted in zip(records[2:], RUNS[name]["resumed"], strict=True):
        found = {metric: record.get(metric) for metric in wanted}
        assert found == pytest.approx(wanted, rel=1e-3, abs=1e-5)
    wanted = released(f"{name}_resumed")
    moved = distance(wanted, released(name))
    assert distance(wanted, exported(files / name)) < 0.01 * moved


@pytest.mark.parametrize("name", RUNS)
def test_a_run_exports_the_same_weights(name, files):
    found, wanted = exported(files / name), released(name)
    assert found.keys() == wanted.keys()
    rounding = 1e-6 if name == "lora" else 0  # Merging an adapter multiplies matrices.
    for tensor in wanted:
        np.testing.assert_allclose(
            found[tensor], wanted[tensor], rtol=0, atol=rounding, strict=True
        )


def test_a_lora_run_exports_the_same_adapter(files):
    np.testing.assert_equal(exported(files / "lora", adapter=True), released("lora_adapter"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_the_state_of_its_optimiser_and_method(name, files):
    if name in ("lora", "replay"):  # Their methods' state must also last through a new checkpoint.
        agentrl("train", run_dir=files / name, steps=3)
    agentrl(RUNS[name]["command"], run_dir=files / name, steps=4)
    assert_resumed_as_in_the_release(files, name)


def test_a_finished_study_is_reported_and_not_run_again(files, monkeypatch):
    def records():
        return {path: path.stat().st_mtime_ns for path in files.glob("study/**/*.jsonl")}

    study = json.loads((EXPECTED / "study.json").read_text())
    before = records()
    monkeypatch.chdir(files)
    differences = agentrl("study", **study["flags"])["differences"]
    assert differences["arm"] == pytest.approx(study["differences"]["arm"])
    assert before and records() == before


def test_the_runs_are_reported(files):
    folders = [str(files / name) for name in RUNS]
    agentrl("report", *folders, output=files / "report.html")
    page = (files / "report.html").read_text()
    assert all(name in page for name in RUNS)


def test_an_export_is_played_by_the_client(files):
    def search(query: str) -> str:
        """Finds."""
        return f"found {query}"

    turns = [toys.ids("b"), toys.ids("<search>", "x", "</search>"), toys.ids("b", toys.END)]

    def complete(body):
        """The first request is only a trial."""
        tokens = turns.pop(0)
        choice = {"text": toys.text(tokens), "token_ids": tokens, "finish_reason": "stop"}
        return f"data: {json.dumps({'choices': [choice]})}\n\n".encode()

    with serving(complete) as (url, _):
        episode = Agent(files / "export", f"{url}/v1", [search]).ask("q")
    assert (episode.texts("tool"), episode.answer) == (["found x"], "b")


def test_the_index_is_served(files):
    arguments = as_arguments({"index": files / "index", "port": 0})
    command = [sys.executable, "-m", "agentrl_jax", "retriever", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"]
            body = {"queries": ["Italy", "river"], "topk": 1, "return_scores": True}
            result = httpx.post(f"{url}/retrieve", json=body, timeout=300).json()["result"]
        finally:
            server.kill()
    assert [hit["document"] for (hit,) in result] == [
        {"id": "1", "contents": '"Rome"\nThe capital of Italy.'},
        {"id": "2", "contents": '"Po"\nA river.'},
    ]
