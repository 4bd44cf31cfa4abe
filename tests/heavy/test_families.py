"""Experts, hybrids and the other newer families, beside transformers and PEFT, and on meshes."""

import dataclasses
import json

import chex
import jax
import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax.learner.forward import Forward, run_model
from agentrl_jax.models import tensors
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.training.policy import open_policy
from agentrl_jax.tree.packing import pack
from tests import families, toys
from tests.commands import agentrl, gathered, host_params
from tests.heavy import parity
from tests.test_rollout import TREE
from tests.test_update import PPO, assert_same_update, examples, learner_for, totals_of

TOKENS = list(range(5, 250, 3))
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}


def assert_close(logits, wanted):
    """In the deepest of these models, transformers' own float32 is off by 1e-3 in a few logits."""
    errors = np.abs(logits - wanted["logits"])
    assert errors.mean() < 2e-5 and errors.max() < 3e-3


def assert_same_logits(model, wanted):
    policy = open_policy(str(model))
    got = parity.our_logits(policy, host_params(policy), TOKENS)
    assert_close(got, wanted)


@pytest.mark.parametrize("family", families.NEWER)
def test_logits_and_a_trees_gradient_are_those_of_its_flat_rows_in_transformers(family, tmp_path):
    start = parity.their_random_model(family, tmp_path, 5)
    assert parity.assert_tree_matches(start, start, tmp_path)["errors"].mean() < 2e-5

    policy = open_policy(str(start))
    config, rng = policy.config, np.random.default_rng(0)
    nodes = toys.random_tree(rng, 12).nodes()
    nodes[0].add_given(rng.integers(256, size=150).tolist())
    tree = toys.Tree.build(nodes, 12)
    (packed,) = unstack(pack([tree], budget=512, chunks=True).sequences[0])

    def total(params):
        outputs = run_model(Forward(config, "float32", 512), params, packed, temperature=1.0)
        return (outputs.logprobs * (packed.end_row - packed.first_row)).sum()

    rows = {x: [toys.path(tree, i, x).tolist() for i in tree.leaves] for x in ("tokens", "sampled")}
    parity.theirs(start, tmp_path, gradient=rows | {"output": tmp_path / "gradient"})
    wanted = gathered(tensors.read(tmp_path / "gradient", config), config)
    got = jax.jit(jax.grad(total))(host_params(policy))
    for (path, ours), theirs in zip(
        jax.tree.leaves_with_path(got), jax.tree.leaves(wanted), strict=True
    ):
        assert np.linalg.norm(ours - theirs) <= 5e-4 * np.linalg.norm(theirs), path


@pytest.mark.parametrize("family", families.NEWER)
def test_transformers_and_peft_read_the_exports_of_a_lora_run(family, tmp_path):
    start = parity.their_random_model(family, tmp_path, 5)
    run = parity.train_a_little(start, tmp_path, 3e-2, lora_rank=2)
    merged = agentrl("export", model=run, output=tmp_path / "merged")["output"]
    adapter = agentrl("export", model=run, output=tmp_path / "adapter", adapter=True)["output"]
    wanted = parity.theirs(adapter, tmp_path, paths=[TOKENS], base=start)
    got = parity.theirs(merged, tmp_path, paths=[TOKENS])
    assert_close(got["logits"], wanted)
    assert_same_logits(adapter, wanted)
    with pytest.raises(AssertionError):
        assert_same_logits(start, wanted)


@pytest.mark.parametrize("family", families.NEWER)
def test_a_mesh_reads_samples_and_learns_as_one_device_does(family, tmp_path):
    config = families.config(family)
    mesh = "fsdp=2,expert=2,tensor=2" if config.experts else "data=2,fsdp=2,tensor=2"
    params = toys.random_params(0, config)
    model = arl.load_model(toys.write_folder(tmp_path, config, params), mesh=mesh)
    chex.assert_trees_all_equal(jax.device_get(model.weights()), params)

    def on(devices):
        using = toys.rules(max_turn_tokens=6)
        options = {"config": config, "growth": TREE, "using": using, "decode_slots": 4}
        trees, _ = toys.grow(params, trees=4, devices=toys.replicas(devices), **options)
        learner = learner_for(PPO, devices, config=config, micro_batch_tokens=128)
        (minibatch,) = learner.pack(examples(0), trees=3)
        return [x.tree for x in trees], totals_of(
            learner, learner.init(), minibatch, on_policy=True
        )

    (trees, totals), (wanted_trees, wanted) = on(mesh), on(1)
    chex.assert_trees_all_close(trees, wanted_trees, rtol=5e-5, atol=1e-4)
    assert_same_update(totals, wanted.loss, wanted.gradient, tolerance=2e-4)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_folder_with_a_vision_part_is_exported_whole_after_its_source_is_gone(family, tmp_path):
    text = families.settings(family) | {"eos_token_id": toys.chat().eos_ids}
    whole = {"model_type": family.removesuffix("_text"), "text_config": text}
    parity.theirs(start := tmp_path / "start", tmp_path, config=whole | {"vision_config": VISION})
    toys.write_text_files(start)
    (start / "preprocessor_config.json").write_text("{}")
    assert_same_logits(start, parity.theirs(start, tmp_path, paths=[TOKENS]))
    before = dict(tensors.read_files(start.glob("*.safetensors")))

    run = parity.train_a_little(start, tmp_path, 1e-2)
    start.rename(tmp_path / "gone")
    agentrl("export", model=run, output=(export := tmp_path / "export"))
    assert_same_logits(run, parity.theirs(export, tmp_path, paths=[TOKENS]))
    after = dict(tensors.read_files(export.glob("*.safetensors")))
    vision = [name for name in before if "visual" in name]
    assert len(vision) > 10 and all(np.array_equal(before[x], after[x]) for x in vision)
    assert (export / "preprocessor_config.json").exists()
    assert json.loads((export / "config.json").read_text())["vision_config"]["depth"] == 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_text", {"target_modules": "all-linear"}),
        ("qwen3", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True}),
    ],
)
def test_an_adapter_that_peft_wrote_is_merged_or_continued(family, settings, tmp_path):
    start, adapter = parity.their_random_model(family, tmp_path, 5), tmp_path / "adapter"
    parity.theirs(start, tmp_path, adapt={"output": adapter, "r": 3, "lora_alpha": 5, **settings})
    wanted = parity.theirs(adapter, tmp_path, paths=[TOKENS], base=start)
    assert_same_logits(adapter, wanted)
    for continues in (False, True):
        model = arl.load_model(adapter, mesh="fsdp=2,tensor=2", continue_adapter=continues)
        policy = dataclasses.replace(open_policy(str(start)), config=model.config)
        got = parity.our_logits(policy, jax.device_get(model.weights()), TOKENS)
        assert_close(got, wanted)


def test_granites_real_weights_and_template(tmp_path):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    policy = open_policy(name)
    tokens = policy.chat.prompt(parity.MESSAGES)
    wanted = parity.theirs(name, tmp_path, paths=[tokens], messages=parity.MESSAGES)
    assert tokens == wanted["tokens"].tolist()
    weights = arl.load_model(name, mesh="data=1").weights()
    errors = np.abs(parity.our_logits(policy, weights, tokens) - wanted["logits"])
    print(f"Logits differ by {errors.mean():.1e} on average, and {errors.max():.1e} at most.")
    assert errors.mean() < 5e-5 and errors.max() < 1e-3  # Both sides round in float32.


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_small"])
def test_a_run_with_several_stacks_of_layers_resumes_exactly(family, tmp_path):
    config = families.config(family)
    model = toys.write_folder(tmp_path / "model", config, toys.random_params(0, config))
    options = {"mesh": "data=1", "tensorboard": False, "prompts_per_step": 2, "deterministic": True}
    options |= {"chains": 4, "max_turns": 1, "max_turn_tokens": 6, "max_response_tokens": 32}
    options |= {"learning_rate": 1e-2, "micro_batch_tokens": 512, "decode_slots": 8}

    def weights_after(name, *stops):
        env, tasks = toys.toy_env(answer_format="plain"), [toys.task(1), toys.task(2)]
        for steps in stops:
            last = arl.train(
                model, env, tasks, "grpo", run_dir=tmp_path / name, steps=steps, **options
            )
        assert last["logprob_gap"] < 1e-4 and last["grad_norm"] > 0
        return host_params(open_policy(str(tmp_path / name)))

    chex.assert_trees_all_equal(weights_after("straight", 2), weights_after("resumed", 1, 2))
