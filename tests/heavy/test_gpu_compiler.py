"""The paper's recipes, through the real GPU compiler. `make test-gpu-compile` runs this."""

import dataclasses
import json
import subprocess
import sys

import pytest

from agentrl_jax.models.shapes import SHAPES
from tests.heavy.test_recipes import RECIPES, SLICES, plan, settings

NODE = f"--flagfile={RECIPES / 'h100_node.flags'}"
ONLY_READS = {"pool_copies": 0, "weight_traffic": 1}
# It appends rows to each weight before it multiplies.
WITH_A_FAULT = """
import sys
import jax.numpy as jnp
from agentrl_jax.cli.main import main
from agentrl_jax.models.parts import scope

def joining(x, weight, *rest, real=scope.linear):
    if weight.dtype == jnp.float32:  # The learner's.
        return real(x, weight, *rest)
    return real(x, jnp.concatenate([weight, x[:8].astype(weight.dtype)]), *rest)[:, : len(weight)]

scope.linear = joining
main(sys.argv[1:])
""".lstrip()


@pytest.fixture
def short_model(tmp_path, monkeypatch):
    """A real GPU's autotuner may choose cuBLAS, which cannot read a weight in pieces."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    config = dataclasses.replace(SHAPES["Qwen/Qwen3-4B"], num_hidden_layers=2)
    (tmp_path / "config.json").write_text(json.dumps(config.to_hf("bfloat16")))
    return f"--model={tmp_path}"


@pytest.mark.parametrize("model", SLICES)
def test_both_recipes_of_a_model_fit_a_node_and_decode_without_copies(model):
    assert settings(f"{model}_multihop") == settings(f"{model}_singlehop")
    result = plan(model, "h100:8", NODE)
    print(json.dumps(result))
    assert (result["fits"], result["method"]) == (True, "GPU compiler")
    assert result["decode_loop"] == ONLY_READS


def test_no_weight_is_joined_for_cublas(short_model):
    assert plan("qwen3_4b", "h100:8", NODE, short_model)["decode_loop"] == ONLY_READS


def test_a_weight_that_is_joined_in_the_loop_is_found(short_model):
    flags = f"--flagfile={RECIPES}/qwen3_4b_multihop.flags", NODE, short_model, "--topology=h100:8"
    command = [sys.executable, "-c", WITH_A_FAULT, "plan", *flags]
    result = json.loads(subprocess.check_output(command))
    assert result["decode_loop"]["weight_traffic"] > 1.5


# At the sizes that transformers has as defaults, and with few layers.
SIZES = {"vocab_size": 32768, "hidden_size": 2048, "intermediate_size": 6144}
SIZES |= {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 16384}
NEWER = {
    "granitemoe": {"num_hidden_layers": 1, "intermediate_size": 512},
    "olmo3": {"num_hidden_layers": 2, "sliding_window_pattern": 2},
    "smollm3": {"num_hidden_layers": 2, "no_rope_layer_interval": 2},
    "qwen3_5_moe_text": {"num_hidden_layers": 2, "full_attention_interval": 2},
    "gemma4_text": {
        **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
        **{"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 32768},
        "final_logit_softcapping": 30.0,
    },
}


@pytest.mark.parametrize("family", NEWER)
def test_each_newer_family_compiles_and_decodes_without_copies(family, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(SIZES | NEWER[family] | {"model_type": family})
    )
    result = plan("qwen3_4b", "h100:8", NODE, f"--model={tmp_path}", "--rematerialize")
    print(json.dumps(result))
    assert (result["fits"], result["method"]) == (True, "GPU compiler")
    assert result["decode_loop"]["pool_copies"] == 0
    assert result["decode_loop"]["weight_traffic"] < 1.02


def test_the_recipe_with_experts_fits_two_nodes():
    result = plan("qwen3_30b_a3b", "h100:16", f"--flagfile={RECIPES / 'h100_two_nodes.flags'}")
    print(json.dumps(result))
    assert (result["fits"], result["method"]) == (True, "GPU compiler")
    assert result["decode_loop"] == ONLY_READS
