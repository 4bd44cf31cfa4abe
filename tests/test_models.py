import dataclasses
import json

import chex
import jax
import numpy as np
import pytest

from agentrl_jax.base.errors import UsageError
from agentrl_jax.models import naming, tensors
from agentrl_jax.models.config import ModelConfig, Sliding
from agentrl_jax.models.layers.rope import Rope
from agentrl_jax.models.layers.tree_attention import tree_attention
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.tree.packing import pack
from tests import families, toys
from tests.commands import gathered
from tests.toys import CONFIG


@pytest.mark.parametrize("size", [None, 5])
def test_blocked_tree_attention_equals_a_dense_mask_with_its_gradients(size):
    rng = np.random.default_rng(0)
    (packed,) = unstack(pack([toys.random_tree(rng, 14)], budget=250).sequences[0])
    ends, index = packed.subtree_end, np.arange(len(packed.tokens))
    shapes = (2, 3, 4), (2, 4), (2, 4), (2, 3, 4)
    *inputs, scale = (rng.normal(size=(len(ends), *shape)).astype("float32") for shape in shapes)

    def dense(q, k, v):
        visible = (index <= index[:, None]) & (index[:, None] < ends)
        visible &= packed.positions[:, None] - packed.positions < (size or 999)
        odds = jax.nn.softmax(jax.numpy.einsum("ikge,jke->kgij", q, k), where=visible)
        return (scale * jax.numpy.einsum("kgij,jke->ikge", odds, v)).sum()

    def blocked(q, k, v):
        window = size and (packed.positions, size)
        return (
            scale * tree_attention(q, k, v, ends, window=window, dtype="float32", block=16)
        ).sum()

    with jax.default_matmul_precision("highest"):
        got, wanted = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs) for f in (blocked, dense))
    chex.assert_trees_all_close(got, wanted, rtol=1e-4, atol=1e-4)


LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 100}
SCALED = Rope(5e5, "llama3", tuple(sorted(LLAMA3.items())))
GEMMA = {"model_type": "gemma3_text", "query_pre_attn_scalar": 9}
GEMMA |= {"sliding": Sliding((True, False), 7, Rope(30.0))}


@pytest.mark.parametrize("family", [{}, GEMMA])
def test_both_config_dialects_are_read_and_written(family):
    config = dataclasses.replace(CONFIG, rope=SCALED, **family)
    written = json.loads(json.dumps(config.to_hf("float32")))
    assert (written["rope_theta"], written["rope_scaling"]) == (
        5e5,
        {"rope_type": "llama3", **LLAMA3},
    )
    for dropped in (["rope_theta", "rope_scaling", "rope_local_base_freq"], ["rope_parameters"]):
        assert ModelConfig.from_hf({k: v for k, v in written.items() if k not in dropped}) == config


def test_scaled_frequencies_by_hand():
    # Over 100 positions they make 15.9, 1.59 and 0.159 turns: fast, in between and slow.
    share = (4 - 10 / (2 * np.pi)) / 3
    got, _ = dataclasses.replace(SCALED, theta=1e3).frequencies(6)
    np.testing.assert_allclose(got, [1, 0.1 * (1 - share + share / 8), 0.01 / 8], rtol=1e-6)


def test_yarn_that_a_user_adds_lengthens_the_context():
    added = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 100}
    config = ModelConfig.from_hf(CONFIG.to_hf("float32") | {"rope_scaling": added})
    assert (config.context, config.rope.frequencies(8)[1]) == (400, 1 + 0.1 * np.log(4))


def test_the_text_part_of_a_multimodal_gemma_is_read(tmp_path):
    config = dataclasses.replace(CONFIG, **GEMMA)
    params, whole = toys.random_params(0, config), {"model_type": "gemma3"}
    stored = {f"language_model.{name}": x for name, x in naming.named(params, config)}
    tensors.write(tmp_path, [*stored.items(), ("vision_tower.weight", np.ones(1))], "float32")
    assert ModelConfig.from_hf(whole | {"text_config": config.to_hf("float32")}) == config
    chex.assert_trees_all_equal(gathered(tensors.read(tmp_path, config), config), params)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2, "mscale": 1}}, "mscale"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(UsageError, match=named):
        ModelConfig.from_hf(CONFIG.to_hf("float32") | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"intermediate_size": 8}, "has shape"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(toy_folder, change, message):
    with pytest.raises(UsageError, match=message):
        list(tensors.read(toy_folder, dataclasses.replace(CONFIG, **change)))


@pytest.mark.parametrize("family", families.NEWER)
def test_each_familys_settings_are_written_as_they_were_read(family):
    config = families.config(family)
    assert ModelConfig.from_hf(json.loads(json.dumps(config.to_hf("float32")))) == config


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("qwen3_moe", {"output_router_logits": True}),
        ("qwen3_moe", {"use_sliding_window": True}),
        ("granitemoe", {"attention_bias": True}),
        ("qwen3_5_text", {"attn_output_gate": False}),
        ("qwen3_5_text", {"layer_types": ["sliding_attention"] * 6}),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}),
        ("smollm3", {"partial_rotary_factor": 0.5}),
        ("gemma4_small", {"use_bidirectional_attention": "all"}),
        ("gemma4_small", {"vocab_size_per_layer_input": 100}),
        ("gemma4_small", {"per_layer_config": {"0": {"head_dim": 4}}}),
        ("gemma4_small", {"num_kv_shared_layers": 5}),
    ],
)
def test_what_a_newer_family_does_not_implement_is_refused_by_name(family, change):
    with pytest.raises(UsageError, match=next(iter(change))):
        families.config(family, **change)
