"""Each preset's own mechanism changes its step, on any mesh, and survives a resume."""

import dataclasses
import shutil

import chex
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from agentrl_jax.cli import train
from agentrl_jax.envs import factory
from agentrl_jax.envs.builtin.lookup import POOLS, lookup
from agentrl_jax.methods.presets import PRESETS
from agentrl_jax.rollout import engine
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training import shaping
from agentrl_jax.training.models import LoraOptions
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.reinforce import Reinforce, Teacher
from agentrl_jax.training.setup import Setup
from tests import toys
from tests.commands import LOOKUP, agentrl, weights
from tests.test_update import nudged

SMALL = LOOKUP | {"prompts_per_step": 4, "mini_batch_prompts": 2, "learning_rate": 1e-3, "limit": 4}
SMALL |= {"max_turns": 3, "max_turn_tokens": 16, "max_response_tokens": 160, "kv_tokens": 16384}
SMALL |= {"deterministic": True, "kl_weight": 0, "micro_batch_tokens": 1024, "chains": 4}
CRITIC = {"critic_learning_rate": 0.03, "steps": 2}, {"critic_learning_rate": 0}
TURNS = {}, {"step_weight": 0}
# For each: what changes, the flags that let it show at this size, and those that switch it off.
MECHANISMS = {
    "at2po": ("rollout", {"branches": 2}, {"branching": "random"}),
    "atpo": ("gradient", {}, {"loss": "ppo"}),
    "grpo": ("gradient", {}, {"divide_by_std": False}),
    "dapo": ("rollout", {"chains": 2, "length_buffer": 8}, {"refills": None}),
    "gspo": ("gradient", {}, {"loss": "turn"}),
    "arpo": ("rollout", {"branches": 4}, {"rounds": 0, "chains": 8}),
    "aepo": ("gradient", {"chains": 1, "branches": 5}, {"entropy_scaling": False}),
    "tree_grpo": ("gradient", {"chains": 2}, {"credit": "grpo"}),
    "igpo": ("gradient", {}, {"credit": "grpo"}),
    "a2tgpo": (
        "gradient",
        {"clip_beta": 1, "chains": 8, "learning_rate": 1e-4, "steps": 4},
        {"clip_beta": 0},
    ),
    "infopo": ("gradient", {"gate_temperature": 1}, {"step_weight": 0}),
    "agentopsd": ("gradient", *TURNS),
    "gigpo": ("gradient", *TURNS),
    "gagpo": ("gradient", {}, {"lam": 1}),
    "gtpo": ("gradient", {}, {"likeness_weight": 0}),
    "mt_grpo": ("gradient", *TURNS),
    "sampo": ("gradient", {}, {"aggregation": "token-mean"}),
    "flow_grpo": ("rollout", {}, {"rebuild_context": False}),
    "turn_ppo": ("gradient", *CRITIC),
    "steppo": ("gradient", *CRITIC),
    "starpo_s": ("gradient", {}, {"keep_fraction": 1}),
    "scaling_inter": (
        "rollout",
        {"turn_caps": "3,1", "cap_steps": 1, "steps": 2},
        {"cap_steps": 2},
    ),
    "epo": ("loss", {"steps": 2, "entropy_weight": 0.1}, {"corridor_penalty": 0}),
    "bapo": ("gradient", {"abstention_cap": 1, "chains": 2}, {"abstention_cap": 0}),
    "replay_arpo": ("gradient", {"steps": 4, "chains": 2}, {"replay": 0}),
    "open_agentrl": ("gradient", {"length_buffer": 150}, {"length_buffer": 0}),
    "tl_grpo": ("rollout", {"chains": 1}, {"rounds": 0}),
    "murphy": ("rollout", {"branches": 2}, {"rounds": 0}),
    "seeupo": ("gradient", {}, {"last_turn_first": False}),
    "opd": ("gradient", {}, {"teacher": 2}),
    "tcod": ("rollout", {}, {"steps_per_turn": 0}),
}


@pytest.fixture(autouse=True)
def lenient(monkeypatch, samplers={}):  # noqa: B006
    """So that a barely trained model sometimes succeeds or abstains. Equal samplers are shared."""

    def sampler(config, dtype, sampling, table, replicas, **sizes):
        key = config, sampling, replicas.mesh, *sizes.values()
        if key not in samplers:
            samplers[key] = original(config, dtype, sampling, table, replicas, **sizes)
        return samplers[key]

    original = engine.Sampler
    env = dataclasses.replace(lookup(), same_answer=lambda answer, gold: answer[:1] == gold[0])
    monkeypatch.setitem(factory._FACTORIES, "lookup", lambda: env)
    monkeypatch.setattr(
        shaping, "_ABSTENTIONS", [n.lower() for pool in POOLS.values() for n in pool[::3]]
    )
    monkeypatch.setattr(engine, "Sampler", sampler)


def run(warm, name, flags):
    """Adam's mean gradient for the policy, and the last step's metrics."""
    values = train.FLAGS.defaults | {"steps": 1} | PRESETS[name] | SMALL | flags
    policy, setup, replicas = open_policy(str(warm)), Setup(values), toys.replicas(values["mesh"])
    (env, tasks), params = setup.training(0), policy.read_params()
    teacher = Teacher(policy.config, replicas.share(nudged(params, values["teacher"] or 1)))
    config, settings = (
        LoraOptions(values["lora_rank"]).adapt(policy.config),
        train.read_settings(values),
    )
    trainer = Reinforce(
        config, "float32", replicas, setup.rules(env, policy), tasks, settings, teacher
    )
    state, position = trainer.updater.start(params), 0
    for step in range(1, values["steps"] + 1):
        state, position, metrics, _ = trainer.step(state, step, position)
    assert not metrics["logprob_gap"] > 1e-4 or name in ("replay_arpo", "seeupo")
    return ravel_pytree(jax.device_get(state.optimizer.mu["layers"]))[0], metrics


def distance(a, b):
    return np.linalg.norm(a - b) / np.linalg.norm(a)


def mechanism_shows(warm, name, seed):
    what, sizes, off = MECHANISMS[name]
    flags = sizes | {"seed": seed}
    (on, with_it), (plain, without) = run(warm, name, flags), run(warm, name, flags | off)
    assert np.isfinite(on).all() and (on.any() or name == "flow_grpo")  # Its prompts are new to it.
    if what == "rollout":
        return with_it["sampled_tokens"] != without["sampled_tokens"]
    if what == "loss":
        assert distance(on, plain) < 1e-5
        return with_it["loss"] > without["loss"]
    return distance(on, plain) > 2e-3


@pytest.mark.parametrize("name", PRESETS)
def test_the_mechanism_changes_the_step(name, warm):
    # These two show only if a sample reaches the clip, and samples vary with the CPU's rounding.
    seeds = range(12 if name in ("gspo", "a2tgpo") else 1)
    assert any(mechanism_shows(warm, name, seed) for seed in seeds)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("steppo", {"lora_rank": 2, "critic_learning_rate": 0.03, "steps": 2}),
        (
            "at2po",
            {"branches": 2, "clip_beta": 0.3, "entropy_weight": 0.1, "entropy_scaling": True},
        ),
        ("opd", {}),
    ],
)
def test_a_sharded_mesh_takes_the_same_step(name, flags, warm):
    flags = flags | {"mini_batch_prompts": 4}
    one, many = (run(warm, name, flags | {"mesh": m})[0] for m in (1, "data=2,fsdp=2,tensor=2"))
    assert distance(one, many) < 1e-3


@pytest.mark.parametrize(
    ("flags", "counted"),
    [
        ({"method": "steppo", "critic_learning_rate": 0.03}, "value_loss"),
        ({"method": "epo", "replay": 2, "chains": 2}, "replayed_paths"),
        (
            {
                "method": "bapo",
                "eval_every": 1,
                "abstention_patience": 1,
                "limit": 24,
                "learning_rate": 3e-3,
                "chains": 2,
            },
            "dropped_trees",
        ),
    ],
)
def test_a_methods_state_resumes_bit_for_bit(flags, counted, warm, tmp_path):
    whole, cut = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "cut")
    agentrl("train", model=warm, run_dir=whole.path, steps=8, save_every=5, **SMALL | flags)
    shutil.copytree(whole.path, cut.path)
    shutil.rmtree(cut.checkpoints / "8")
    agentrl("train", run_dir=cut.path)
    chex.assert_trees_all_equal(weights(cut.path), weights(whole.path))
    assert [r["loss"] for r in cut.read_metrics()] == [r["loss"] for r in whole.read_metrics()]
    assert any(record[counted] for record in cut.read_metrics()[5:])
