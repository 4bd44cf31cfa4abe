"""The paper's recipes, through the real TPU compiler. `make plan` runs this."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RECIPES = Path(__file__).parents[2] / "experiments/at2po"
SLICES = {
    "qwen3_4b": ["v6e:4x4", "v5e:4x8", "v5p:2x2x1"],
    "qwen3_8b": ["v6e:4x4", "v5e:8x8", "v5p:2x2x1"],
    "qwen2_5_7b": ["v6e:4x4", "v5e:8x8", "v5p:2x2x1"],
}


def settings(name):
    """The lines of a flag file that can change a program."""
    lines = (RECIPES / f"{name}.flags").read_text().splitlines()
    return [line for line in lines if not line.startswith(("#", "--train_data"))]


@pytest.mark.parametrize(
    ("model", "topology"), [(model, name) for model, names in SLICES.items() for name in names]
)
def test_both_recipes_of_a_model_fit(model, topology):
    assert settings(f"{model}_multihop") == settings(f"{model}_singlehop")
    flags = f"--flagfile={RECIPES / model}_multihop.flags", f"--topology={topology}"
    result = json.loads(
        subprocess.check_output([sys.executable, "-m", "agentrl_jax", "plan", *flags])
    )
    assert result["fits"] and result["method"] == "TPU compiler"
    assert result["trees_per_wave"] >= 1 and result["compiler_estimate_s"]["accumulate"] > 0
