"""A right answer earns its reward, and a wrong one does not."""

import logging
import random
from pathlib import Path

import pytest

from agentrl_jax.data.documents import Document, read_documents
from agentrl_jax.envs import Task, matching
from agentrl_jax.envs.builtin import math, math_verifier
from agentrl_jax.envs.reward import format_flaw, score_response
from agentrl_jax.retrieval import sparse
from agentrl_jax.text.answer_formats import ANSWER_FORMATS
from agentrl_jax.tools import bm25
from agentrl_jax.tools.sandbox import SandboxOptions

CHINESE = read_documents(str(Path(__file__).parent / "faults/chinese_corpus.jsonl"))


@pytest.mark.parametrize(
    ("form", "text", "answer"),
    [
        ("boxed", r"\boxed{\text{Orvik}}", "Orvik"),
        ("boxed", r"\boxed{ \textbf{ Orvik } }", "Orvik"),
        ("boxed", r"\boxed{5\text{ cm}}", r"5\text{ cm}"),
        ("boxed", r"\boxed{\text{a} + \text{b}}", r"\text{a} + \text{b}"),
        ("boxed", r"I use \boxed for the result: \boxed{17}", "17"),
        ("boxed", r"It is \boxed{17}, in \boxed form", "17"),
        ("boxed", r"I use \boxed for the result.", None),
        ("boxed", r"\boxed {17}", "17"),
        ("boxed", r"So \boxed 17", "17"),
        ("boxed", r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        ("boxed", r"\boxed{1}, no: \boxed{2", None),
        ("paper", r"<answer>I use \boxed here: \boxed{\text{17}}</answer>", "17"),
        ("answer_tag", "It goes in <answer> tags: <answer>17</answer>", "17"),
    ],
)
def test_the_marked_answer_is_read(form, text, answer):
    assert ANSWER_FORMATS[form].read(text) == answer


@pytest.mark.parametrize(
    ("answer", "gold", "right", "f1"),
    [
        (r"\text{New}\ \text{York}", "New York", True, 1),
        (r"\textbf{\text{Orvik}}", "Orvik", True, 1),
        (r"1{,}000\,\text{km}", "1,000 km", True, 1),
        (r"AT\&T", "AT&T", True, 1),
        ("A", "A", True, 1),
        ("(a)", "A", True, 1),
        ("", "A", False, 0),
        ("the", "A", False, 0),
        ("", "!!!", False, 0),
        ("?", "!!!", False, 0),
        ("!!!", "!!!", True, 1),
        ("北港。", "北港", True, 1),
        ("“北港”", "北港", True, 1),
        ("１９２０ 年", "1920年", True, 1),
        ("南岛灯", "南岛灯塔", False, 6 / 7),
        ("B型", "A型", False, 0.5),
        ("とうきょう", "きょうと", False, 8 / 9),
        ("«Москва»", "москва", True, 1),
        ("दिल्ली।", "दिल्ली", True, 1),
    ],
)
def test_both_rules_of_exact_match_agree_on_these(answer, gold, right, f1):
    score = score_response("", answer, [gold], check_format=False)
    assert score.reward == score.em == right
    assert score.f1 == pytest.approx(f1)
    assert matching.same_answer(answer, gold) == right


@pytest.mark.parametrize(
    ("answer", "gold", "for_the_paper", "for_any_task"),
    [
        ("Vitamin", "Vitamin A", True, False),
        ("A, B", "B", True, False),
        ("35", "3.5", True, False),
        ("1990-91", "1990–91", False, False),
        ("X-Files", "The X-Files", True, True),
    ],
)
def test_benchmarks_keep_the_papers_rule(answer, gold, for_the_paper, for_any_task):
    assert score_response("", answer, [gold], check_format=False).em == for_the_paper
    assert matching.same_answer(answer, gold) == for_any_task


@pytest.mark.parametrize(
    ("answer", "gold", "same"),
    [
        (r"2.5\times10^{-19}", r"4.1\times10^{-19}", False),
        (r"6.626\times10^{-34}", r"6.627\times10^{-34}", False),
        (r"1.60218\times10^{-19}", r"1.60318\times10^{-19}", False),
        (r"25\times10^{-20}", r"2.5\times10^{-19}", True),
        ("0.0000004", "0.0000001", False),
        ("0.0000001", "10^{-7}", True),
        ("0.0", "10^{-19}", False),
        (r"\frac{1}{3^{50}}", r"\frac{1}{3^{51}}", False),
        (r"\frac{1}{3^{50}}", "3^{-50}", True),
        (r"(1, 2\times10^{-19})", r"(1, 3\times10^{-19})", False),
        (r"E = 2.5\times10^{-19}", r"4.1\times10^{-19}", False),
        ("2^{100}+1", "2^{100}", False),
        ("2^{10}", "1024", True),
        ("3 1/2", r"\frac{7}{2}", True),
        ("-3 1/2", "-3.5", True),
        ("3 1/2", r"\frac{31}{2}", False),
        ("6.02e23", r"6.02\times10^{23}", True),
        ("1.6 × 10⁻¹⁹", "1.6E-19", True),
        ("1.6*10^-19", "1.6e-19", True),
        ("1 000", "1000", True),
        (r"12\,345", "12345", True),
        ("0.333333", r"\frac{1}{3}", True),
        ("0.083333", r"\frac{1}{12}", True),
        ("0.33", r"\frac{1}{3}", False),
        ("1.414214", r"\sqrt{2}", True),
        (r"12.5\%", r"\frac{1}{8}", True),
        ("1011_2", "1011_3", False),
        ("1011", "1011_2", True),
        (r"x \equiv 3 \pmod{7}", r"x \equiv 3 \pmod{5}", False),
        (r"0.1\overline{6}", r"\frac{1}{6}", True),
        (r".\overline{27}", r"\frac{3}{11}", True),
        (r"5\text{ m}", "5 km", False),
        (r"5\text{ meters}", r"5\text{ m}", True),
        (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}", False),
        ("18 dollars", "18", True),
        ("0.1+0.2", "0.3", True),
        (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}", True),
    ],
)
def test_math_compares_values_at_any_scale(answer, gold, same):
    assert math_verifier.is_same(answer, gold) == same


def test_math_without_python_has_no_tool_and_reasons_by_hand():
    env = math.math(SandboxOptions(unsafe_code=True), python=False)
    task = Task("?", ("6",), columns={"answer": "Twice 3 is 2*3=<<2*3=6>>6.\n#### 6"})
    (move,) = env.demonstrate(task, None)
    assert (env.tools, move.tool) == ((), None)
    assert (move.thought, move.answer) == ("Twice 3 is 2*3=6.", "6")


@pytest.mark.parametrize(
    ("query", "title"),
    [
        ("蓝湾渡轮从哪里出发？", "渡轮"),
        ("塔", "灯塔"),
        ("スカイツリーの高さは", "tower"),
        ("서울의 인구", "seoul"),
        ("iPhone", "phone"),
        ("2007", "phone"),
        ("दिल्ली", "delhi"),
    ],
)
def test_search_finds_words_that_no_space_marks(query, title):
    pages = [
        Document("tower", "東京スカイツリーは墨田区にある。"),
        Document("seoul", "서울은 한국에서 가장 크다."),
        Document("phone", "苹果于2007年推出iPhone手机。"),
        Document("delhi", "दिल्ली भारत की राजधानी है।"),
    ]
    assert bm25.Bm25([*pages, *CHINESE]).search(query, 1)[0].title == title


def test_an_index_of_whole_phrases_still_finds_them_and_says_so(tmp_path, monkeypatch, caplog):
    def built(folder):
        folder.mkdir()
        (folder / "shard.npz").write_bytes(sparse.count_words(CHINESE))
        sparse.merge([folder / "shard.npz"], folder, lambda: None)
        return folder

    with monkeypatch.context() as release:
        release.setattr(bm25, "_other_words", lambda text: [])
        old = built(tmp_path / "old")
    with caplog.at_level(logging.WARNING):
        assert sparse.SparseIndex(built(tmp_path / "new"), 2).search(["南岛"], 1)[0][0][0] == 1
        assert not caplog.text
        assert sparse.SparseIndex(old, 2).search(["灯塔"], 1)[0][0][0] == 1
        assert "build it again" in caplog.text


def test_no_text_makes_reading_or_matching_an_answer_fail():
    pieces = [r"\boxed", r"\text", *"{}\\$ \n.,-e1９²北。a", "<answer>", "</answer>", "<think>"]
    pieces += ["</think>", "<search>", "<result>", "\ud800", "\0", "1e999", "{,}"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(1500)]
    # A rule whose time grew with the square of the length would not end on these.
    pairs = [(r"\boxed", "{"), (r"\boxed", " "), (r"\text", "{"), ("1", ","), ("<answer>", " ")]
    texts += [(first + second) * 10_000 for first, second in pairs]
    texts += [first + second * 100_000 for first, second in pairs]
    for text in texts:
        assert format_flaw(text) != ""
        for form in ANSWER_FORMATS.values():
            answer = form.read(text)
            assert answer is None or answer in text
        assert matching.same_answer(text, text)
        assert score_response(text, text, [text], check_format=False).em == bool(
            matching.normalize(text)
        )


@pytest.mark.parametrize(
    ("response", "flaw"),
    [
        ("<think></think>", "no answer"),
        (r"<answer>\boxed{a}</answer>", "<think>"),
        (r"<think></think><answer>\boxed{a}</answer><answer>", "one pair"),
        (r"<think></think><answer>$\boxed a$</answer>", "not in a box"),
        (r"<think></think><search>b</search><answer>\boxed{a}</answer>", "no result"),
    ],
)
def test_a_penalty_says_why(response, flaw):
    score = score_response(response, ANSWER_FORMATS["paper"].read(response), ["a"])
    assert score.reward == -1
    assert flaw in score.flaw
