"""Weighted supervised training, DPO and KTO: their layouts, their tokens and their steps."""

import csv
import json
import math

import chex
import jax
import numpy as np
import optax
import pytest

import agentrl_jax as arl
from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.examples import Example, parse_labelled, parse_pair, parse_weighted
from agentrl_jax.training import offline
from agentrl_jax.training.options import ObjectiveOptions
from tests import reference, toys
from tests.commands import agentrl, refusal, weights
from tests.templates import END
from tests.test_conversations import ASKED, REPLY, record, said, shown

WORSE = said("assistant", "Paris.")
QUICK = {"mesh": "data=1", "dtype": "float32", "tensorboard": False, "micro_batch_tokens": 256}


def write(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "source",
    [
        {"prompt": "Name a port.", "chosen": "Orvik.", "rejected": "Paris."},
        {"Question": "Name a port.", "Chosen": "Orvik.", "REJECTED": "Paris."},
        {"prompt": [ASKED], "chosen": [REPLY], "rejected": [WORSE]},
        {"prompt": json.dumps([ASKED]), "chosen": json.dumps([REPLY]), "rejected": WORSE},
        {"chosen": [ASKED, REPLY], "rejected": [ASKED, WORSE]},
        {"prompt": "Name a port.", "messages": [ASKED, REPLY]}
        | {"chosen": [ASKED, REPLY], "rejected": [ASKED, WORSE]},
    ],
)
def test_each_layout_is_a_pair(source):
    asked = f"user: Name a port.{END}assistant: "
    assert shown(source) == f"{asked}⟦Orvik.{END}⟧\n\nRejected:\n\n{asked}⟦Paris.{END}⟧"


@pytest.mark.parametrize("text", ['{"role": "user"}', '[{"role": "admin"}]', "[1]", "[]"])
def test_a_reply_in_json_stays_text(text):
    assert f"⟦{text}{END}⟧" in shown({"prompt": "?", "chosen": text, "rejected": "No."})


def test_a_pair_is_trained_from_the_first_turn_that_differs():
    shared = [ASKED, REPLY, said("user", "Another.")]
    text = shown({"chosen": [*shared, REPLY, ASKED, REPLY], "rejected": [*shared, WORSE]})
    trained = [part.partition(END)[0] for part in text.split("⟦")[1:]]
    assert trained == ["Orvik.", "Orvik.", "Paris."]
    assert text.index("⟦") > text.index("Another.")


@pytest.mark.parametrize(
    ("label", "value"), [(True, 1), ("TRUE", 1), (" yes", 1), (1, 1), ("False", 0), (0.0, 0)]
)
def test_a_label_as_a_spreadsheet_spells_it(label, value):
    assert parse_labelled(record({"messages": [ASKED, REPLY], "Label": label})).value == value


@pytest.mark.parametrize(
    ("parse", "source", "message"),
    [
        (parse_pair, {"chosen": "Orvik.", "rejected": "Paris."}, "needs a column 'prompt'"),
        (parse_pair, {"prompt": "?", "chosen": "Orvik."}, "'chosen' and 'rejected'"),
        (parse_pair, {"prompt": [ASKED], "chosen": [REPLY], "rejected": []}, "line 1, rejected"),
        (parse_labelled, {"messages": [ASKED, REPLY]}, "needs a column 'label'"),
        (parse_labelled, {"messages": [ASKED, REPLY], "label": 2}, "true or false, not 2"),
        (parse_weighted, {"messages": [ASKED, REPLY], "weight": "nan"}, "at least 0"),
        (parse_weighted, {"messages": [ASKED, REPLY], "weight": -1}, "not -1"),
    ],
)
def test_a_faulty_record_is_named(parse, source, message):
    with pytest.raises(UsageError, match=message):
        parse(record(source))


def test_mismatched_rows_take_the_completion_before_them_and_fit_the_context():
    rows = [[Span([i] * i, False), Span([10 + i] * i, True)] for i in (1, 2, 3)]
    mixed = offline.mismatched_rows(rows, context=4)
    assert [[token for span in row for token in span.tokens] for row in mixed] == [
        [1, 13, 13, 13],
        [2, 2, 11],
    ]


def test_balanced_labels_weigh_the_same_in_total():
    examples = [Example((), value) for value in (1, 0, 0, 0, 0)]
    options = ObjectiveOptions(objective="kto", balance_labels=True)
    assert offline.loss_of(options, examples) == offline.Kto(0.1, 1.0, 0.25)


TALKS = [("What?", "It rains.", "No."), ("And now?", "Sun.", "It is a secret.")]


def flat_sum(params, chat, question, answer):
    """Σ log π of a reply in one plain sequence, and its number of tokens."""
    prompt = chat.prompt([said("user", question)])
    tokens = np.array([*prompt, *chat.encode(answer), chat.end_of_turn])
    logprobs = jax.nn.log_softmax(reference.logits(toys.CONFIG, params, tokens))
    places = np.arange(len(prompt), len(tokens))
    return logprobs[places - 1, tokens[places]].sum(), len(places)


def flat_loss(objective, params, first, chat):
    def ratio(question, answer):
        return (
            flat_sum(params, chat, question, answer)[0] - flat_sum(first, chat, question, answer)[0]
        )

    (a, good_a, bad_a), (b, good_b, bad_b) = TALKS
    if objective == "weighted":
        (sum_a, count_a), (sum_b, count_b) = (flat_sum(params, chat, *x[:2]) for x in TALKS)
        return -(3 * sum_a / count_a + 0.5 * sum_b / count_b) / 2
    if objective == "dpo":
        margins = [ratio(a, good_a) - ratio(a, bad_a), ratio(b, good_b) - ratio(b, bad_b)]
        return sum(jax.nn.softplus(-0.1 * margin) for margin in margins) / 2
    z = jax.lax.stop_gradient(jax.nn.relu((ratio(a, bad_b) + ratio(b, good_a)) / 2))
    gains = (
        jax.nn.sigmoid(0.1 * (ratio(a, good_a) - z)),
        jax.nn.sigmoid(0.1 * (z - ratio(b, bad_b))),
    )
    return 1 - sum(gains) / 2


def records_for(objective):
    (a, good_a, _), (b, good_b, bad_b) = TALKS
    return {
        "dpo": [dict(zip(("prompt", "chosen", "rejected"), x, strict=True)) for x in TALKS],
        "kto": [
            {"prompt": a, "completion": good_a, "label": True},
            {"prompt": b, "completion": bad_b, "label": False},
        ],
        "weighted": [
            {"prompt": a, "completion": good_a, "weight": 3},
            {"prompt": b, "completion": good_b, "weight": "0.5"},
        ],
    }[objective]


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["weighted", "dpo", "kto"])
def test_two_steps_are_those_of_flat_rows(objective, tmp_path):
    first = toys.random_params()
    model = toys.write_folder(tmp_path, params=first)
    data, run = write(tmp_path / "data.jsonl", records_for(objective)), tmp_path / "run"
    options = QUICK | {"optimizer": optax.sgd(0.02), "prompts_per_step": 2, "eval_every": 1}
    options["mesh"] = "data=2"
    arl.supervise(
        model, None, data, run_dir=run, steps=2, objective=objective, eval_data=data, **options
    )

    chat, params, losses = toys.chat(), first, []
    step = jax.jit(jax.value_and_grad(lambda params: flat_loss(objective, params, first, chat)))
    for _ in range(2):
        loss, gradient = step(params)
        params = jax.tree.map(lambda x, slope: x - 0.02 * slope, params, gradient)
        losses.append(loss)
    metrics = metrics_of(run)
    assert abs(losses[0] - losses[1]) > 0.01
    np.testing.assert_allclose([x["loss"] for x in metrics], losses, rtol=1e-4)
    np.testing.assert_allclose(metrics[0]["eval_loss"], losses[1], rtol=1e-4)
    chex.assert_trees_all_close(weights(run), params, atol=1e-5)


def test_a_run_of_dpo_from_a_table_resumes_exactly_and_scores_its_reference_once(
    toy_folder, tmp_path, monkeypatch, caplog
):
    data = tmp_path / "pairs.csv"
    with data.open("w") as file:
        rows = [*TALKS, ("Same?", "Yes.", "Yes."), ("Who?", "Me.", "You."), ("x" * 99, "a", "b")]
        csv.writer(file, delimiter=";").writerows([("Prompt", "Chosen", "Rejected"), *rows])
    flags = QUICK | {"model": toy_folder, "train_data": data, "objective": "dpo", "lora_rank": 2}
    flags |= {"prompts_per_step": 2, "learning_rate": 0.01, "max_prompt_tokens": 60}
    blocks, score = [], offline.Examples._score_block_of
    monkeypatch.setattr(offline.Examples, "_score_block_of", lambda *x: blocks.append(score(*x)))
    last = agentrl("sft", run_dir=tmp_path / "whole", steps=4, **flags)
    assert len(blocks) == 2 and "1 pairs have equal sides" in caplog.text
    metrics = metrics_of(tmp_path / "whole")
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert last["accuracy"] == 1 and sum(x["overlong_examples"] for x in metrics) >= 2

    agentrl("sft", run_dir=tmp_path / "parts", steps=2, **flags)
    agentrl("sft", run_dir=tmp_path / "parts", steps=4)
    chex.assert_trees_all_equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("layout", "flags", "message"),
    [
        ("dpo", {}, "is a pair. Train on pairs with --objective=dpo"),
        ("kto", {"objective": "dpo"}, "line 1: a pair needs"),
        ("kto", {"objective": "kto", "prompts_per_step": 1}, "at least 2"),
        ("kto", {"objective": "dpo", "train_data": None, "env": "lookup"}, "needs a file"),
    ],
)
def test_a_file_and_an_objective_that_do_not_go_together(
    layout, flags, message, toy_folder, tmp_path, capsys
):
    data = write(tmp_path / "data.jsonl", records_for(layout))
    given = QUICK | {"model": toy_folder, "train_data": data, "run_dir": tmp_path / "run"} | flags
    assert message in refusal(capsys, "sft", **given)
    assert not (tmp_path / "run").exists()
