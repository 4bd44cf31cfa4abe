import json

import pyarrow
import pyarrow.parquet
import pytest

from agentrl_jax.data.documents import Document, read_documents
from agentrl_jax.data.tasks import Task, read_tasks, shuffled, spread
from agentrl_jax.errors import UsageError


def saved(folder, *records, name="data.jsonl"):
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder / name)


def test_question_layouts(tmp_path):
    hotpot = {"question": " A? ", "answer": "x", "supporting_facts": [["T", 0], ["U", 1], ["T", 2]]}
    musique = {
        "question": "B?",
        "answer": "x",
        "answer_aliases": ["y"],
        "paragraphs": [{"idx": 0, "title": "T"}, {"idx": 1, "title": "U"}],
        "question_decomposition": [{"paragraph_support_idx": 1}, {"paragraph_support_idx": 0}],
    }
    verl = {
        "data_source": "nq",
        "prompt": [{"role": "user", "content": "C?"}],
        "reward_model": {"ground_truth": {"target": ["x", "y"]}},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl]), tmp_path / "verl.parquet")
    tasks = read_tasks(f"{saved(tmp_path, hotpot, musique)},{tmp_path / 'verl.parquet'}")
    assert [(t.question, t.answers, t.source, t.supporting_titles) for t in tasks] == [
        ("A?", ("x",), "data", ("T", "U")),
        ("B?", ("x", "y"), "data", ("U", "T")),
        ("C?", ("x", "y"), "nq", ()),
    ]


def test_corpus_layouts(tmp_path):
    records = {"title": "T", "text": "a"}, {"contents": '"T"\na'}, {"U": ["b.", " c."]}
    assert read_documents(saved(tmp_path, *records)) == [Document("T", "a"), Document("U", "b. c.")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no records"),
        (b'{"question": "a"}\n{"question"\n', "line 2: not JSON"),
        (
            b'{"question": "a"}\n{"query": "b"}\n',
            'line 2: no text in a "question" column; it has query',
        ),
        (b"[3]", "record 1: expected an object"),
        (b"\xff\xfe\x00", "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, content, message):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(UsageError, match=f"bad.json.*{message}"):
        read_tasks(str(tmp_path / "bad.json"))


def test_a_limit_spreads_over_the_sources():
    tasks = [Task(str(i), (), source) for i, source in enumerate("aaaabcc")]
    assert [task.question for task in spread(tasks, 5)] == list("04516")


def test_each_epoch_has_every_item_in_a_new_order_that_any_position_can_resume():
    stream = shuffled(range(20), seed=1)
    first, second = ([stream(20 * epoch + i) for i in range(20)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert shuffled(range(20), seed=1)(25) == second[5]
