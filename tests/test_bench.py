"""`agentrl bench`, and the arithmetic behind its figures. No test here judges a time."""

import dataclasses
import subprocess
import sys

import jax
import pytest

from agentrl_jax.envs.reward import Score
from agentrl_jax.models.shapes import SHAPES, SMOLLM2_135M
from agentrl_jax.planning.bench import flops, slow_tools, workloads
from agentrl_jax.planning.bench.sft_task import SftTask
from agentrl_jax.planning.bench.tree_sizes import distinct_flops
from agentrl_jax.tree.tree import Node, Tree
from agentrl_jax.tree.turns import NO_PARENT, ROOT
from experiments.benchmarks import compare
from tests.commands import agentrl, refusal
from tests.toys import CONFIG

ONE_DEVICE = {"mesh": "data=1", "dtype": "float32"}


def test_w1_is_played_whole_and_traced_with_named_scopes(toy_folder, tmp_path):
    flags = {"steps": 3, "discard": 1, "profile": True, "run_dir": tmp_path}
    result = agentrl("bench", model=toy_folder, **flags, **ONE_DEVICE)
    assert result["sampled_tokens"] == 2 * 8 * 64
    assert result["packed_tokens"] == pytest.approx(1536 * (1 - result["merged_tokens"]), abs=0.1)
    assert result["skipped_trees"] == 0
    # A slot can be idle only while its path still shares that of an equal one.
    assert 1 - result["merged_samples"] - 1e-4 <= result["slot_use"] <= 1
    assert result["step_s"] == pytest.approx(sum(result["per_step"]["step_s"][1:]) / 2, rel=1e-3)
    assert result["per_step"]["compiles"][1:] == [0, 0]
    assert min(result["rollout_s"], result["update_s"], result["peak_rss_gib"]) > 0

    attended = 2 * (sum(range(1, 257)) + 8 * sum(range(257, 321)))
    forward = flops.forward_flops(CONFIG, tokens=1536, sampled=1024, attended=attended)
    assert result["tflop"] == pytest.approx(4 * forward / 1e12, rel=1e-4)
    rate = result["tflop"] / result["step_s"]
    assert result["flop_utilization"] == pytest.approx(rate / result["peak_tflop_per_s"], rel=1e-3)

    (trace,) = (path.read_bytes() for path in tmp_path.glob("profile/**/*.xplane.pb"))
    for name in (
        "Engine.collect",
        "Scheduler.decode",
        "Learner.update",
        "/mlp/",
        "sampling/",
        "optimizer/",
    ):
        assert name.encode() in trace, name


@pytest.mark.slow
def test_w2_has_its_rows_on_random_weights_that_start_sharded(monkeypatch):
    monkeypatch.setitem(SHAPES, "Qwen/Qwen3-4B", dataclasses.replace(CONFIG, model_type="qwen3"))
    flags = {"shape": "Qwen/Qwen3-4B", "layers": 1, "mesh": "tensor=2", "steps": 1, "discard": 0}
    result = agentrl("bench", workload="w2", dtype="float32", **flags)
    assert result["packed_tokens"] / (1 - result["tokens_saved"]) == pytest.approx(22 * 768, abs=1)
    turns = result["sampled_tokens"] / 32  # All but the last of a path get an observation.
    assert result["prefilled_tokens"] == 255 + (turns - 22) * 128  # Decoding reads the last token.
    assert result["layers"] == 1 and result["logprob_gap"] < 1e-5


def test_w3_trains_every_path_of_a_warm_starts_own_task(warm):
    flags = {"workload": "w3", "prompts_per_step": 2, "steps": 1, "discard": 0, "decode_slots": 16}
    result = agentrl("bench", model=warm, **flags, **ONE_DEVICE)
    flat_tokens = result["packed_tokens"] / (1 - result["tokens_saved"])
    assert flat_tokens == pytest.approx(2 * 22 * result["tokens_per_path"], rel=1e-3)
    assert 0 < result["sampled_per_path"] < result["tokens_per_path"]
    assert min(result[name] for name in ("calls_per_path", "merged_samples", "merged_tokens")) > 0
    assert result["per_step"]["packing_overhead"] == [result["packing_overhead"]]


def test_trees_with_equal_rewards_are_trained_too(toy_folder, monkeypatch):
    monkeypatch.setattr(workloads, "_score", lambda response: Score(0.0))
    result = agentrl("bench", model=toy_folder, steps=1, discard=0, **ONE_DEVICE)
    assert result["skipped_trees"] == 0
    assert result["packed_tokens"] == pytest.approx(1536 * (1 - result["merged_tokens"]), abs=0.1)


def test_w3_refuses_another_model_and_fixed_lengths(toy_folder, warm, capsys):
    w3 = capsys, "bench", "--workload=w3"
    assert "an sft run with an --env, and none is given" in refusal(*w3)
    assert f"{toy_folder} is none" in refusal(*w3, model=toy_folder)
    assert "fixes no lengths. Remove --turn_tokens" in refusal(*w3, model=warm, turn_tokens=8)


def test_the_peer_of_w3_can_play_the_task_without_jax(warm):
    program = f"""
import sys
sys.modules["jax"] = None
import agentrl_jax.rollout.stopping
from agentrl_jax.planning.bench.sft_task import SftTask
print(SftTask({str(warm)!r}).tasks.at(5).question)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == SftTask(str(warm)).tasks.at(5).question + "\n", result.stderr


def test_equal_turns_count_once_in_the_flops():
    nodes = [Node(NO_PARENT), Node(ROOT), Node(ROOT), Node(ROOT)]
    nodes[ROOT].add_given([1, 2, 3])
    for node, tokens in zip(nodes[1:], ([4, 5], [4, 5], [6]), strict=True):
        node.add_sampled(tokens, [0.0] * len(tokens))
    tree = Tree.build(dict(enumerate(nodes)), slots=6)
    expected = flops.forward_flops(CONFIG, tokens=6, sampled=3, attended=(1 + 2 + 3) + (4 + 5) + 4)
    assert distinct_flops(CONFIG, [tree]) == expected


def test_slow_tools_really_wait(toy_folder):
    flags = {"workload": "slow_tools", "prompts_per_step": 2, "steps": 2, "discard": 1}
    result = agentrl(
        "bench", model=toy_folder, decode_slots=4, latency_scale=2, **flags, **ONE_DEVICE
    )
    assert result["lockstep_wait_s"] == pytest.approx(2 * result["decoding_s"], rel=1e-3)
    assert result["total_wait_s"] > result["lockstep_wait_s"]
    assert result["rollout_s"] > result["lockstep_wait_s"] / 2  # Two trees share those waits.


def test_the_critical_path_and_the_lockstep_wait():
    first, second = [[[1, 2, 0], [4, 0, 0]], [[3, 0]]], [[[2, 5, 0], [1, 1, 0]], [[1, 0]]]
    assert slow_tools.critical_path(first, turn_s=10, median_wait=2) == (30 + 8) + (20 + 6)
    assert slow_tools.lockstep_wait([first, second]) == 4 + 5 + 3


def test_flops_are_two_per_weight_and_token():
    config = SHAPES[SMOLLM2_135M]
    norms = 61 * 576  # Its 134,515,008 parameters include those.
    assert flops.forward_flops(config, tokens=1, sampled=1, attended=0) == 2 * (134_515_008 - norms)
    assert flops.forward_flops(config, tokens=0, sampled=0, attended=1) == 30 * 9 * 64 * 2 * 2


def test_a_known_accelerator_gets_its_published_peak(monkeypatch):
    chip = type("Chip", (), {"device_kind": "TPU v6 lite"})
    monkeypatch.setattr(jax, "local_devices", lambda: [chip])
    assert flops.peak_flops(4, "bfloat16") == (4 * 918e12, "data sheet")


def test_the_comparison_alternates_with_the_fastest_peer(monkeypatch):
    figures = {compare.OURS: (2, 6), "TRL bfloat16": (8, 3), "TRL mixed": (12, 5), "Tunix": (9, 9)}
    order = []

    def run(contender, cache):
        (step, peak), start = figures[contender.name], 10 if contender.name in order else 40
        order.append(contender.name)
        warm = dict.fromkeys(("step_s", "rollout_s", "update_s"), (step,))
        start *= 1 if contender.name == compare.OURS else 5
        return {"warm": warm, "first_step_end_s": start, "peak_rss_gib": peak}

    monkeypatch.setattr(compare, "run", run)
    results = compare.compare([compare.Contender(name, [], 0) for name in figures], rounds=2)
    assert order == [*figures, compare.OURS, "TRL bfloat16"]
    table = compare.table("w1", results)
    for claim in ("4.00 times as fast as in TRL bfloat16", "after 0.80", "after 0.20", "is 1.20"):
        assert claim in table


def test_the_comparison_installs_only_the_chosen_peers(monkeypatch):
    monkeypatch.setattr(compare, "install", (installed := []).append)
    args = compare.parse_arguments(["--workloads", "w1", "--peers", "trl"])
    names = [each.name for each in compare.w1_contenders(args, "float32")]
    assert names == [compare.OURS, "TRL float32", "TRL float32, static cache"]
    assert installed == ["trl"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--workloads w3", "w3 needs --questions"), ("--peers trl", "w2 needs transformers")],
)
def test_the_comparison_refuses_a_workload_that_it_cannot_run(arguments, message, capsys):
    with pytest.raises(SystemExit):
        compare.parse_arguments(arguments.split())
    assert message in capsys.readouterr().err


def test_host_only_counts_a_workload_without_running_a_model():
    result = agentrl("bench", workload="w1", host_only=True, topology="h100:1", steps=1, discard=0)
    assert result["device"] == "stand-ins for h100:1; no device program ran"
    assert (result["sampled_tokens"], result["prefilled_tokens"]) == (2 * 8 * 64, 2 * 255)
    # One step until the chains part, and two calls for their other 63 tokens.
    assert (result["decode_calls"], result["decode_steps"]) == (3, 64)
    assert result["update_padding"] == 0 and result["host_s"] > 0


@pytest.mark.slow
def test_the_papers_workload_keeps_its_counters():
    result = agentrl("bench", workload="paper", host_only=True, steps=1, discard=0)
    assert result["bytes_per_decode_call"] < 0.3e6 and result["slot_use"] > 0.55
    assert result["micro_batch_bytes"] < 0.2e9 and result["update_padding"] <= 0.1
    assert result["update_work"] <= 1.5
