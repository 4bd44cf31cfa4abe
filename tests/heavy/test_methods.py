"""Each preset's own mechanism changes its step, on any mesh, and survives a resume."""

import itertools
import json
import shutil

import chex
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from agentrl_jax.methods.presets import PRESETS
from agentrl_jax.runs.folder import RunFolder
from tests.commands import agentrl, weights
from tests.heavy import letters, shapes

SMALL = {"env": "tests.heavy.letters:ENV", "mesh": "data=1", "dtype": "float32", "steps": 1}
SMALL |= {"prompts_per_step": 8, "mini_batch_prompts": 4, "chains": 4, "log_trees": 8}
SMALL |= {"max_turns": 3, "max_turn_tokens": 16, "max_response_tokens": 160, "kv_tokens": 16384}
SMALL |= {"max_prompt_tokens": 256, "decode_slots": 16, "micro_batch_tokens": 1024}
SMALL |= {"deterministic": True, "kl_weight": 0, "tensorboard": False}
# Far below its epsilon, Adam follows the gradient's direction, and does not amplify rounding.
SMALL |= {"max_grad_norm": 1e-9, "learning_rate": 0.3, "weight_decay": 0}
CRITIC = {"critic_learning_rate": 3, "steps": 2}, {"critic_learning_rate": 0}
TURNS = {}, {"step_weight": 0}
TAUGHT = {"teacher": "teacher"}
TEAM = {"env": "tests.heavy.letters:TEAM", "chains": 2, "prompts_per_step": 4}
NO_STAGE = {"stage": "none"}


def labels(fade_steps):
    arguments = {"expert": "tests.heavy.letters:expert", "fade_steps": fade_steps}
    return {"stage_args": json.dumps(arguments)}


# For each: what changes, the flags that let it show at this size, and those that switch it off. If
# the trees change, the first is a rule that they follow with it, and break without it.
MECHANISMS = {
    "at2po": (shapes.branches_at_the_highest_entropy, {"branches": 2}, {"branching": "random"}),
    "atpo": ("gradient", {}, {"loss": "ppo"}),
    "grpo": ("gradient", {}, {"divide_by_std": False}),
    "dapo": (shapes.has_unequal_rewards, {"chains": 2, "length_buffer": 8}, {"refill_after": 1}),
    "gspo": ("gradient", {}, {"loss": "turn"}),
    "arpo": (shapes.shares_turns_among_eight_paths, {"branches": 4}, {"rounds": 0, "chains": 8}),
    "aepo": ("gradient", {"chains": 1, "branches": 5}, {"entropy_scaling": False}),
    "tree_grpo": ("gradient", {"chains": 2}, {"credit": "grpo"}),
    "igpo": ("gradient", {}, {"credit": "grpo"}),
    "a2tgpo": ("clipping", {"clip_beta": 1, "clip_low": 0.2, "clip_high": 0.2}, {"clip_beta": 0}),
    "infopo": ("gradient", {"gate_temperature": 1}, {"step_weight": 0}),
    "agentopsd": ("gradient", *TURNS),
    "gigpo": ("gradient", *TURNS),
    "gagpo": ("gradient", {}, {"lam": 1}),
    "gtpo": ("gradient", {}, {"likeness_weight": 0}),
    "mt_grpo": ("gradient", *TURNS),
    "sampo": ("gradient", {}, {"aggregation": "token-mean"}),
    "flow_grpo": ("gradient", {}, {"rebuild_context": False}),
    "turn_ppo": ("gradient", *CRITIC),
    "steppo": ("gradient", *CRITIC),
    "starpo_s": ("gradient", {}, {"keep_fraction": 1}),
    "scaling_inter": (
        shapes.calls_at_most_once,
        {"turn_caps": "3,1", "cap_steps": 1, "steps": 2},
        {"cap_steps": 2},
    ),
    "epo": (
        "loss",
        {"steps": 2, "entropy_weight": 0.1, "corridor_high": 1},
        {"corridor_penalty": 0},
    ),
    "bapo": ("gradient", {"abstention_cap": 1, "chains": 2}, {"abstention_cap": 0}),
    "replay_arpo": ("gradient", {"steps": 4, "chains": 2}, {"replay": 0}),
    "open_agentrl": ("gradient", {"length_buffer": 150}, {"length_buffer": 0}),
    "tl_grpo": (shapes.gives_each_turn_three_siblings, {"chains": 2}, {"rounds": 0}),
    "murphy": (shapes.retries_each_failure_twice, {"branches": 2}, {"rounds": 0}),
    "seeupo": ("gradient", {}, {"last_turn_first": False}),
    "opd": ("gradient", TAUGHT, {"teacher": "other teacher"}),
    "tcod": (shapes.stops_after_one_turn, TAUGHT, {"steps_per_turn": 0}),
    "rloo": ("gradient", {}, {"credit": "grpo"}),
    "dr_grpo": ("gradient", {}, {"divide_by_std": True}),
    "cispo": ("gradient", {"clip_high": 0.2}, {"loss": "ppo"}),
    "maxrl": ("gradient", {}, {"credit": "grpo"}),
    "appo": ("gradient", {"branches": 4}, NO_STAGE),
    "t2po": ("gradient", {}, NO_STAGE),
    "ipa": ("gradient", {}, NO_STAGE),
    "turn_opd": ("gradient", TAUGHT | {"stage_args": '{"even_until": 1}'}, {"stage_args": "{}"}),
    "dgpo": ("gradient", TAUGHT | {"stage_args": '{"guidance": 1}'}, {"stage_args": "{}"}),
    "dagger": ("gradient", labels(1) | {"steps": 2}, labels(10**9)),
    "trace": ("gradient", {"steps": 2}, {"stage_args": '{"predictor_rate": 0}'}),
    "magrpo": ("gradient", TEAM, {"stage_args": '{"cross": true}'}),
    "unitymas": ("gradient", TEAM | CRITIC[0], CRITIC[1]),
    "pooled": ("gradient", {"branches": 2}, {"credit": "tree"}),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["student", "teacher", "other teacher"]):
        letters.write_model(folder / name, seed)
    letters.write_model(folder / "answerer", urge_to_search=-0.5)
    return folder


@pytest.fixture
def run(models, tmp_path):
    """Trains a preset. Returns the weights' change, and the last step's metrics and trees."""
    numbers = itertools.count()

    def train(name, flags):
        folder = tmp_path / str(next(numbers))
        flags = SMALL | flags
        if "teacher" in flags:
            flags["teacher"] = models / flags["teacher"]
        metrics = agentrl("train", model=models / "student", run_dir=folder, method=name, **flags)
        if name not in ("replay_arpo", "seeupo"):
            assert metrics["logprob_gap"] < 1e-4
        change = ravel_pytree(weights(folder))[0] - ravel_pytree(weights(models / "student"))[0]
        trees = json.loads((folder / f"trees/{metrics['step']}.json").read_text())
        return change, metrics, [shapes.Tree(tree["nodes"]) for tree in trees]

    return train


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(a)


@pytest.mark.parametrize("name", PRESETS)
def test_the_mechanism_changes_the_step(name, run):
    what, sizes, off = MECHANISMS[name]
    change, metrics, trees = run(name, sizes)
    plain_change, plain_metrics, plain_trees = run(name, sizes | off)
    assert change.any()
    if callable(what):
        assert trees and what(trees)
        assert plain_trees and not what(plain_trees)
    elif what == "loss":
        assert distance(change, plain_change) < 1e-3
        assert metrics["loss"] > plain_metrics["loss"]
    elif what == "clipping":
        # Any clipped turn pays its scaled bound. The gradient differs only if a ratio happens to
        # lie between the two bounds, so the conformance test checks that.
        assert metrics["clip_fraction"] > 0
        assert abs(metrics["loss"] - plain_metrics["loss"]) > 1e-4
    else:
        assert distance(change, plain_change) > 5e-3


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("steppo", {"lora_rank": 2, "critic_learning_rate": 3, "steps": 2}),
        (
            "at2po",
            {"branches": 2, "branching": "random", "clip_beta": 0.3}  # Entropies can tie.
            | {"entropy_weight": 0.1, "entropy_scaling": True},
        ),
        ("opd", TAUGHT),
        ("dgpo", TAUGHT),
        ("ipa", {}),
    ],
)
def test_a_sharded_mesh_takes_the_same_step(name, flags, run):
    flags = flags | {"mini_batch_prompts": 8}
    one, _, _ = run(name, flags)
    many, _, _ = run(name, flags | {"mesh": "data=2,fsdp=2,tensor=2"})
    assert distance(one, many) < 1e-3


@pytest.mark.parametrize(
    ("flags", "counted"),
    [
        ({"method": "steppo", "critic_learning_rate": 3}, "value_loss"),
        ({"method": "epo", "replay": 2, "chains": 2, "corridor_high": 1}, "replayed_paths"),
        ({"method": "trace"}, "predictor_loss"),
        ({"method": "ipa"}, "policy_turns"),
        (  # Its greedy score falls on the hard set, and it learns too slowly to win every tree.
            {"method": "bapo", "eval_every": 1, "limit": 2, "abstention_patience": 1, "chains": 2}
            | {"model": "answerer", "learning_rate": 0.01},
            "dropped_trees",
        ),
    ],
)
def test_a_methods_state_resumes_bit_for_bit(flags, counted, models, tmp_path):
    whole, cut = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "cut")
    flags = SMALL | flags | {"eval_set": "easy"}
    flags["model"] = models / flags.get("model", "student")
    agentrl("train", run_dir=whole.path, **flags)
    agentrl("train", run_dir=whole.path, steps=8, save_every=5, eval_set="hard")
    shutil.copytree(whole.path, cut.path)
    shutil.rmtree(cut.checkpoints / "8")
    agentrl("train", run_dir=cut.path)
    chex.assert_trees_all_equal(weights(cut.path), weights(whole.path))
    assert [r["loss"] for r in cut.read_metrics()] == [r["loss"] for r in whole.read_metrics()]
    assert any(record[counted] for record in cut.read_metrics()[5:])
