"""llama.cpp serves an export, and the served agent acts as the trained one."""

import json
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from agentrl_jax.client import Agent
from experiments.custom_tool.letters import count
from tests.commands import agentrl
from tests.heavy import parity

CHECKOUT = Path(__file__).parents[2]
LLAMA = CHECKOUT / ".venv-llama"
FLAGS = {"dtype": "float32", "mesh": "data=1"}


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    flags = {"steps": 12, "prompts_per_step": 4, "learning_rate": 2e-4, "run_dir": tmp_path / "run"}
    task = "--flagfile=experiments/custom_tool/task.flags"
    agentrl("sft", task, model="HuggingFaceTB/SmolLM2-135M-Instruct", mesh="data=1", **flags)
    return agentrl("export", model=tmp_path / "run", output=tmp_path / "export", shard_mib=300)[
        "output"
    ]


@pytest.fixture
def url(export, tmp_path):
    converter, gguf = LLAMA / "source/convert_hf_to_gguf.py", tmp_path / "model.gguf"
    subprocess.run(
        [parity.PYTHONS[5], converter, export, "--outtype=f32", f"--outfile={gguf}"], check=True
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = (
        f"--host 127.0.0.1 --port {port} --ctx-size 2048 -ctk f32 -ctv f32 --threads 2".split()
    )
    with subprocess.Popen([LLAMA / "bin/llama-server", "--model", gguf, *options]) as server:
        try:
            while server.poll() is None and not is_ready(f"http://127.0.0.1:{port}"):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_ready(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def test_the_served_agent_writes_and_scores_as_the_trained_one(export, url, tmp_path):
    def transcripts(name, **flags):
        flags |= {"eval_data": "experiments/custom_tool/test.csv", "predictions": tmp_path / name}
        result = agentrl("eval", env="experiments/custom_tool/letters.py:letters", **flags)
        return result, [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]

    trained, wanted = transcripts("trained", model=tmp_path / "run", decode_slots=16, **FLAGS)
    served, got = transcripts("served", model=export, endpoint=url, decode_slots=2)
    print(f"em {trained['em']} trained and {served['em']} served, of {served['n']}")
    assert got == wanted and served["em"] == trained["em"] > 0 and served["tool_calls"] > 0
    assert served["retokenized_turns"] == 0
    episode = Agent(export, url, [count]).ask(wanted[0]["question"])
    assert list(episode.messages) == wanted[0]["messages"]
