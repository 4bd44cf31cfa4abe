"""The paper's recipes, through the real TPU compiler. `make plan` runs this."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import pytest

from agentrl_jax.models.shapes import SHAPES

RECIPES = Path(__file__).parents[2] / "experiments/at2po"
SLICES = {
    "qwen3_4b": ["v6e:4x4", "v5e:4x8", "v5p:2x2x1"],
    "qwen3_8b": ["v6e:4x4", "v5e:8x8", "v5p:2x2x1"],
    "qwen2_5_7b": ["v6e:4x4", "v5e:8x8", "v5p:2x2x1"],
}


def settings(name):
    """The lines of a flag file that can change a program."""
    lines = (RECIPES / f"{name}.flags").read_text().splitlines()
    return [line for line in lines if not line.startswith(("#", "--train_data", "--eval_data"))]


def plan(model, topology, *flags):
    flags = f"--flagfile={RECIPES / model}_multihop.flags", f"--topology={topology}", *flags
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "agentrl_jax", "plan", *flags])
    )


@pytest.mark.parametrize(
    ("model", "topology"), [(model, name) for model, names in SLICES.items() for name in names]
)
def test_both_recipes_of_a_model_fit(model, topology):
    assert settings(f"{model}_multihop") == settings(f"{model}_singlehop")
    result = plan(model, topology)
    assert result["fits"] and result["method"] == "TPU compiler"
    assert result["trees_per_wave"] >= 1 and result["compiler_estimate_s"]["accumulate"] > 0


def test_a_program_that_the_compiler_refuses_is_sized_and_gets_advice(tmp_path):
    config = dataclasses.replace(SHAPES["Qwen/Qwen3-4B"], num_hidden_layers=4)
    (tmp_path / "config.json").write_text(json.dumps(config.to_hf("bfloat16")))
    flags = f"--model={tmp_path}", "--micro_batch_tokens=131072", "--rematerialize=false"
    result = plan("qwen3_4b", "v5e:4x4", *flags)
    assert not result["fits"] and "accumulate" not in result["compiler_estimate_s"]
    assert result["phases"]["rollout"] < result["limit_per_chip"] < result["parts"]["update_work"]
    assert "Set --rematerialize." in result["advice"]
