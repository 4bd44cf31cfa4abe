"""Runs the commands of the how-tos for GSM8K and for SQL, on SmolLM2-135M."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet

from agentrl_jax.runs.folder import RunFolder
from tests.servers import hub

CHECKOUT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = """
agentrl() {{
  export HF_ENDPOINT={hub} HF_HOME=$PWD/cache
  case $1 in
    inspect) command agentrl "$@" ;;
    eval) command agentrl "$@" --max_response_tokens=48 ;;
    train) command agentrl "$@" --max_response_tokens=48 --steps=2 --prompts_per_step=2 ;;
  esac
}}
"""


def commands_of(page):
    text = (CHECKOUT / "docs/how-to" / page).read_text()
    return "".join(re.findall(r"```bash\n(.*?)```", text, re.S))


def results_of(script, folder):
    """The JSON line of each command."""
    if not (folder / "experiments").exists():
        (folder / "experiments").symlink_to(CHECKOUT / "experiments")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    options = {"cwd": folder, "env": os.environ | path, "stdout": subprocess.PIPE}
    output = subprocess.run(["bash", "-ec", script], check=True, **options).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]


def write_sums(file, numbers):
    """Invented problems in GSM8K's layout."""
    questions = [f"Ada has {n} pears and buys 2 more. How many has she now?" for n in numbers]
    answers = [f"She has {n} + 2 = <<{n}+2={n + 2}>>{n + 2}.\n#### {n + 2}" for n in numbers]
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"question": questions, "answer": answers}), file)


def test_gsm8k_trains_in_single_turns_that_math_verify_scores(tmp_path):
    data = tmp_path / "hub/openai/gsm8k/main"
    write_sums(data / "train-00000-of-00001.parquet", range(10, 60))
    write_sums(data / "test-00000-of-00001.parquet", range(1, 9))
    # Untaught, so small a model would never use the box.
    warm_start = (
        f"agentrl sft --flagfile=experiments/gsm8k/task.flags --model={MODEL} --run_dir=warm "
        f"--train_data={data}/train-00000-of-00001.parquet --steps=8 --prompts_per_step=2 "
        "--learning_rate=2e-4"
    )
    results_of(warm_start, tmp_path)

    page = commands_of("gsm8k.md").replace("Qwen/Qwen2.5-0.5B-Instruct", "warm")
    with hub(tmp_path / "hub") as url:
        *_, before, _, after = results_of(SMALL.format(hub=url) + page, tmp_path)

    assert before["n"] == after["n"] == 8
    assert after["em"] > 0
    steps = RunFolder(tmp_path / "out/gsm8k").read_metrics()
    assert [step["tool_calls"] for step in steps] == [0, 0]
    assert [step["failed_episodes"] for step in steps] == [0, 0]


def test_the_sql_agent_goes_from_conversations_to_an_export(tmp_path):
    *_, scores, _ = results_of(commands_of("sql.md"), tmp_path)

    assert scores["n"] == 16
    assert scores["failed_episodes"] == 0
    assert scores["tool_calls"] > 0
    assert scores["reward"] > 0
    agent = json.loads((tmp_path / "out/sql_export/agent.json").read_text())
    assert "{schema}" in json.dumps(agent)
