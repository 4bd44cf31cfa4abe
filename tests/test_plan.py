"""`agentrl plan` by arithmetic. `make plan` runs the TPU compiler."""

import math
import os
from pathlib import Path

import jax
import pytest

from agentrl_jax.base.errors import UsageError
from agentrl_jax.cli import process
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.models.decoder import param_shapes
from agentrl_jax.models.shapes import SHAPES
from agentrl_jax.planning.audit import audit_decode
from agentrl_jax.planning.topologies import parse_topology
from tests.commands import agentrl

RECIPES = Path(__file__).parents[1] / "experiments/at2po"
QWEN3_4B = f"--flagfile={RECIPES / 'qwen3_4b_multihop.flags'}"


@pytest.fixture(autouse=True)
def without_a_compiler(monkeypatch):
    monkeypatch.setattr("agentrl_jax.planning.plan.compile_only_devices", lambda topology: None)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("Qwen3-0.6B", 0.6), ("Qwen3-4B", 4.02), ("Qwen3-8B", 8.19), ("Qwen2.5-7B", 7.62)],
)
def test_the_shapes_have_the_published_numbers_of_parameters(name, billions):
    shapes = jax.tree.leaves(param_shapes(SHAPES[f"Qwen/{name}"]))
    assert round(sum(math.prod(x.shape) for x in shapes) / 1e9, 2) == billions


@pytest.mark.parametrize(
    "recipe", sorted(RECIPES.glob("qwen*[478]b_*")), ids=lambda path: path.stem
)
def test_each_recipe_fits_a_node_of_h100s_beside_a_retriever(recipe):
    files = (f"--flagfile={path}" for path in (recipe, RECIPES / "h100_node.flags"))
    result = agentrl("plan", *files, topology="h100:8")
    assert (result["fits"], result["method"], result["advice"]) == (True, "arithmetic estimate", [])
    assert result["limit_per_chip"] == pytest.approx(0.9 * 0.7 * 79 * 2**30)


def test_the_recipe_with_experts_fits_two_nodes_and_not_one():
    files = ("qwen3_30b_a3b_multihop.flags", "h100_two_nodes.flags")
    flags = [f"--flagfile={RECIPES / name}" for name in files]
    two, one = (agentrl("plan", *flags, topology=name) for name in ("h100:16", "h100:8"))
    assert two["fits"] and not one["fits"]
    experts = 48 * 128 * 3 * 2048 * 768
    assert two["parts"]["weights"] == pytest.approx(4 * (experts / 16 + 1.54e9 / 8), rel=0.01)


def test_the_parts_agree_with_hand_arithmetic():
    result = agentrl("plan", QWEN3_4B, topology="h100:8", kv_tokens=384_000)
    parts = result["parts"]
    assert parts["optimizer"] == 2 * parts["weights"] == pytest.approx(2 * 4 * 4.02e9 / 8, rel=1e-3)
    # Keys and values of 36 layers, 8 heads of 128 split four ways, in two bytes.
    assert parts["kv_pool"] == 384_000 * 2 * 36 * 2 * 128 * 2
    # The largest tree has 16 + 22 × (48 + 2 × 7) pages of 128. Each of two replicas holds two.
    assert result["trees_per_wave"] == 4


def test_a_recipe_that_does_not_fit_is_told_what_to_change():
    result = agentrl("plan", QWEN3_4B, topology="h100:8", mesh="data=8")
    assert not result["fits"] and result["bytes_per_chip"] > result["limit_per_chip"]
    assert "Move data to fsdp in --mesh" in " ".join(result["advice"])
    assert agentrl("plan", QWEN3_4B, topology="h100:8", mesh="fsdp=8")["fits"]
    assert not agentrl("plan", QWEN3_4B, topology="h100:8", mesh="fsdp=-1", devices="0")["fits"]
    assert agentrl("plan", QWEN3_4B, topology="h100:16", devices="0,1,2,3")["mesh"]["fsdp"] == 2


@pytest.mark.parametrize("name", ["v6e-12", "v5p-9", "v5p:4x4", "v6e:0x4", "h100:0", "t4:1"])
def test_an_unknown_topology_is_refused(name):
    with pytest.raises(UsageError, match=f"`topology={name}`"):
        parse_topology(name, None)


def test_gpu_flags_reach_jax_and_are_refused_without_a_gpu(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(jax.config, "update", (settings := {}).__setitem__)
    monkeypatch.setattr(process, "has_cuda", lambda: True)
    with pytest.raises(UsageError, match="JAX found a CPU"):
        DeviceOptions(devices="0,2", memory_fraction=0.5, one_cuda_graph=True).connect(
            deterministic=True
        )
    assert os.environ["XLA_FLAGS"].split()[-2:] == [
        "--xla_gpu_deterministic_ops=true",
        "--xla_gpu_enable_command_buffer=+COLLECTIVES,+WHILE",
    ]
    assert settings == {"jax_cuda_visible_devices": "0,2"}
    assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.5"


LOOP = """
%fused (a: bf16[8,4]) -> bf16[16,4] {
  %a = bf16[8,4]{1,0} parameter(0)
  ROOT %twice = bf16[16,4]{1,0} concatenate(%a, %a), dimensions={0}
}

%body (state: (bf16[8,4], bf16[3,5])) -> (bf16[8,4], bf16[3,5]) {
  %state = (bf16[8,4]{1,0}, bf16[3,5]{1,0}) parameter(0)
  %weight = bf16[8,4]{1,0} get-tuple-element(%state), index=0
  %pool = bf16[3,5]{1,0} get-tuple-element(%state), index=1
  %product = f32[64,8]{1,0} dot(%x, %weight), lhs_contracting_dims={1}
  STEP
  ROOT %next = (bf16[8,4]{1,0}, bf16[3,5]{1,0}) tuple(%weight, %pool)
}

ENTRY %main (w: bf16[8,4]) -> bf16[8,4] {
  %w = bf16[8,4]{1,0} parameter(0)
  %once = bf16[8,4]{1,0} copy(%w)
  ROOT %loop = (bf16[8,4]{1,0}, bf16[3,5]{1,0}) while(%start), body=%body
}
"""


@pytest.mark.parametrize(
    ("step", "copies", "traffic"),
    [
        ("", 0, 1),
        ("%c = bf16[3,5]{1,0} copy(%pool)", 1, 1),
        ("%c = bf16[16,4]{1,0} fusion(%weight), kind=kLoop, calls=%fused", 0, 1 + 2 * 2),
        ("%c = (bf16[8,4]{1,0}, bf16[32,4]{1,0}) all-gather-start(%weight), dimensions={0}", 0, 9),
    ],
)
def test_the_audit_counts_what_a_decode_loop_rewrites(step, copies, traffic):
    weight, pool = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 4), (3, 5)])
    found = audit_decode(LOOP.replace("STEP", step), {"lm_head": weight}, [pool])
    assert found == {"pool_copies": copies, "weight_traffic": traffic}
