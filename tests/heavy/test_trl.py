"""DPO and KTO take TRL's steps on SmolLM2."""

import json
import math
import subprocess
from pathlib import Path

import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import agentrl_jax as arl
from agentrl_jax.training.policy import open_policy

CHECKOUT = Path(__file__).parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = 2e-4
EMBEDDING, PADDING = "model.embed_tokens.weight", 2


def said(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant"]
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]


def reply(text):
    return said(text, first="assistant")


PROMPTS = [said("Name a port.", "Orvik.", "When is high tide there?"), said("What is 2 + 3?")]
RECORDS = {
    "dpo": [
        {
            "prompt": PROMPTS[0],
            "chosen": reply("At 06:40."),
            "rejected": reply("At no time at all"),
        },
        {"prompt": PROMPTS[1], "chosen": reply("It is 5."), "rejected": reply("Six")},
    ],
    # Two rows are each other's neighbours, in whatever order they come.
    "kto": [
        {"prompt": PROMPTS[0], "completion": reply("At 06:40, and again later."), "label": True},
        {"prompt": PROMPTS[1], "completion": reply("Six"), "label": False},
    ],
}


@pytest.mark.parametrize(("objective", "at_first"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_two_steps_of_sgd_match(objective, at_first, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in RECORDS[objective]))
    own = {"desirable_weight": 1.25, "undesirable_weight": 0.75} if objective == "kto" else {}
    settings = {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 1e9, "beta": 0.2} | own
    script = CHECKOUT / "experiments/benchmarks/trl_preferences.py"
    command = [CHECKOUT / ".venv-trl/bin/python", script, objective, data, "--steps=2", "--batch=2"]
    command += [f"--settings={json.dumps(settings)}", f"--output={tmp_path / 'theirs'}"]
    theirs = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    options = {"optimizer": optax.sgd(RATE), "prompts_per_step": 2, "beta": 0.2} | own
    options |= {"mesh": "data=1", "dtype": "float32", "tensorboard": False}
    run = tmp_path / "run"
    arl.supervise(SMOLLM2, None, data, run_dir=run, steps=2, objective=objective, **options)
    ours = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    start, trained = dict(open_policy(SMOLLM2).tensors()), dict(open_policy(str(run)).tensors())
    wanted = load_file(tmp_path / "theirs/model.safetensors")
    # torch gives the input embedding of the padding token no gradient. Here that token ends turns.
    trained[EMBEDDING] = trained[EMBEDDING].copy()
    trained[EMBEDDING][PADDING] = wanted[EMBEDDING][PADDING]
    moved = math.hypot(*(np.linalg.norm(wanted[x] - start[x].astype(np.float32)) for x in start))
    apart = math.hypot(*(np.linalg.norm(wanted[x] - trained[x]) for x in start))
    print(objective, theirs, [(x["loss"], x["grad_norm"]) for x in ours], apart / moved)
    assert ours[0]["loss"] == pytest.approx(at_first, abs=1e-5)
    assert abs(theirs["loss"][1] - at_first) > 0.01
    np.testing.assert_allclose([x["loss"] for x in ours], theirs["loss"], atol=2e-4)
    np.testing.assert_allclose([x["grad_norm"] for x in ours], theirs["grad_norm"], rtol=1e-3)
    assert apart < 2e-3 * moved
