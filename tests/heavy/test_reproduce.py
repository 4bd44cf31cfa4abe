"""Runs docs/how-to/reproduce.md, with small stand-ins for the model, data and index."""

import contextlib
import gzip
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

from agentrl_jax.runs.folder import RunFolder
from tests.commands import agentrl
from tests.servers import hub
from tests.test_benchmarks import FILES

CHECKOUT = Path(__file__).parents[2]
LIMITS = "--mesh=data=1 --max_turns=2 --max_turn_tokens=48 --max_response_tokens=192"
LIMITS += " --max_prompt_tokens=192 --search_results=1 --decode_slots=8"
SMALL = """
hf() {{ HF_ENDPOINT={hub} HF_HOME=$PWD/../cache command hf "$@"; }}
agentrl() {{
  case $1 in
    prepare) HF_ENDPOINT={hub} HF_HOME=$PWD/../cache command agentrl "$@" --validation=2 ;;
    retriever) exec agentrl "$@" --encoder=intfloat/e5-small-v2 --port={port} 2> ../log ;;
    eval) command agentrl "$@" {limits} --limit=4 ;;
    train) command agentrl "$@" {limits} --model={model} --steps=2 --eval_every=1 --chains=2 \\
      --rounds=1 --branches=1 --leaves=3 --prompts_per_step=1 --micro_batch_tokens=512 ;;
  esac
}}
"""


def write_data_sets(root, scratch):
    """Questions about invented towns, and a corpus and index in the form of Search-R1's."""
    towns = iter(f"{a}{b}ville" for a in ("Ar", "Bo", "Cu", "Di", "El", "Fa") for b in "klmnprstvz")
    with (scratch / "dump.jsonl").open("w") as corpus:
        for name, split in ((own, split) for own in FILES for split in FILES[own]):
            (folder := root / "RUC-NLPIR/FlashRAG_datasets" / name).mkdir(
                parents=True, exist_ok=True
            )
            with (folder / f"{split}.jsonl").open("w") as file:
                for year, town in zip(range(1900, 1906), towns, strict=False):
                    row = {"question": f"When was {town} founded", "golden_answers": [str(year)]}
                    print(json.dumps(row), file=file)
                    print(json.dumps({"contents": f'"{town}"\nFounded in {year}.'}), file=corpus)
    dense = {"kind": "dense", "encoder": "intfloat/e5-small-v2"}
    agentrl("index", corpus=scratch / "dump.jsonl", output=scratch / "index", **dense)
    with tarfile.open(scratch / "wiki.tar", "w") as archive:
        archive.add(scratch / "dump.jsonl", "wiki_dump.jsonl")
    flat = (scratch / "index/shards/00000.faiss").read_bytes()
    for name, content in {
        "wiki-18-corpus/wiki-18.jsonl.gz": gzip.compress((scratch / "wiki.tar").read_bytes()),
        "wiki-18-e5-index/part_aa": flat[:999],
        "wiki-18-e5-index/part_ab": flat[999:],
    }.items():
        (root / "PeterJinGo" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "PeterJinGo" / name).write_bytes(content)


def test_the_page_runs_from_an_empty_project_to_the_table(tmp_path):
    write_data_sets(tmp_path / "hub", tmp_path)
    (project := tmp_path / "project").mkdir()
    (project / "experiments").symlink_to(CHECKOUT / "experiments")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # Untaught, so small a model would never search.
    script = (
        "agentrl sft --model=HuggingFaceTB/SmolLM2-135M-Instruct --env=search --run_dir=../warm "
        f"--train_data=../hub/RUC-NLPIR/FlashRAG_datasets/nq/train.jsonl --corpus=../dump.jsonl "
        f"--steps=12 --prompts_per_step=2 --learning_rate=2e-4 {LIMITS}\n"
    )
    page = "".join(
        re.findall(r"```bash\n(.*?)```", (CHECKOUT / "docs/how-to/reproduce.md").read_text(), re.S)
    )
    page = page.replace("Qwen/Qwen3-4B", "../warm").replace(":8000", f":{port}")
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with hub(tmp_path / "hub") as url:
        script += SMALL.format(hub=url, port=port, limits=LIMITS, model="../warm") + page
        options = {"cwd": project, "env": os.environ | path, "stdout": subprocess.PIPE}
        with subprocess.Popen(["bash", "-ec", script], start_new_session=True, **options) as shell:
            output = shell.communicate()[0]
        with contextlib.suppress(ProcessLookupError):  # The retriever, if the script failed.
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0
    table = json.loads(output.splitlines()[-1])
    assert set(table["by_source"]) == {"hotpotqa", "2wikimultihopqa", "musique", "bamboogle"}
    assert table["overlap"] == 0 < table["tool_calls"]
    assert [record["eval_n"] for record in RunFolder(project / "out/at2po").read_metrics()] == [
        2,
        2,
    ]
    rows = map(json.loads, (project / "out/at2po.jsonl").read_text().splitlines())
    assert any("Founded in" in m["content"] for row in rows for m in row["messages"])
