"""`agentrl prepare`, on files in FlashRAG's layout."""

import json
import os
import subprocess
import sys

import pytest

from agentrl_jax.data.tasks import read_tasks, supporting_titles
from tests.commands import agentrl, refusal
from tests.servers import hub

FILES = {
    "hotpotqa": ("train", "dev"),
    "2wikimultihopqa": ("dev",),
    "musique": ("dev",),
    "bamboogle": ("test",),
    "nq": ("train", "test"),
    "triviaqa": ("test",),
    "popqa": ("test",),
}


@pytest.fixture
def source(tmp_path):
    for name, splits in FILES.items():
        (folder := tmp_path / "RUC-NLPIR/FlashRAG_datasets" / name).mkdir(parents=True)
        for split in splits:
            questions = [f" {name} {split} {i}" for i in range(10)]
            questions += (
                ["MuSiQue dev 0?", *questions] if (name, split) == ("hotpotqa", "train") else []
            )
            metadata = {"supporting_facts": {"title": ["T"], "sent_id": [0]}}
            rows = [
                {"id": i, "question": text, "golden_answers": ["a", "b"], "metadata": metadata}
                for i, text in enumerate(questions)
            ]
            rows += [{"question": "blank", "golden_answers": []}] * (split == "train")
            (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "RUC-NLPIR/FlashRAG_datasets"


def test_the_three_splits_share_no_question(source, tmp_path, capsys):
    flags = {"source": source, "output": tmp_path / "data", "validation": 3}
    assert agentrl("prepare", **flags)["multihop"] == {
        **{"dropped_blank_answers": 1, "dropped_test_questions": 1, "dropped_repeats": 3},
        **{"train": {"hotpotqa": 14}, "validation": {"hotpotqa": 3}},
        "test": dict.fromkeys(["hotpotqa", "2wikimultihopqa", "musique", "bamboogle"], 10),
    }
    splits = [read_tasks(str(file)) for file in (tmp_path / "data").glob("*/*.jsonl")]
    assert sum(len({task.question for task in tasks}) for tasks in splits) == 90
    assert len({task.question for tasks in splits for task in tasks}) == 90
    task = read_tasks(str(tmp_path / "data/singlehop/test.jsonl"))[-1]
    assert (task.question, task.answers, task.source) == ("popqa test 9?", ("a", "b"), "popqa")
    assert supporting_titles(task) == ("T",)
    assert "holds other data" in refusal(capsys, "prepare", **flags | {"validation": 4})
    assert "leaves none" in refusal(capsys, "prepare", **flags | {"validation": 10})
    (source / "popqa/test.jsonl").unlink()
    assert "popqa/test.jsonl" in refusal(capsys, "prepare", **flags)


def test_the_hubs_client_downloads_from_a_stand_in(source, tmp_path):
    with hub(source.parents[1]) as url:
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}
        command = (
            sys.executable,
            "-m",
            "agentrl_jax",
            "prepare",
            "--suite=singlehop",
            "--validation=1",
        )
        done = subprocess.run([*command, f"--output={tmp_path}"], env=env, stdout=subprocess.PIPE)
    assert json.loads(done.stdout)["singlehop"]["test"] == {"nq": 10, "triviaqa": 10, "popqa": 10}
