import dataclasses
import json

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy

from agentrl_jax.errors import UsageError
from agentrl_jax.models import huggingface
from agentrl_jax.models.config import ModelConfig
from agentrl_jax.models.tree_attention import tree_attention
from agentrl_jax.tree.packing import pack
from tests import toys
from tests.toys import CONFIG


def test_blocked_tree_attention_equals_a_dense_mask_with_its_gradients():
    rng = np.random.default_rng(0)
    ((packed,),), _ = pack([toys.random_tree(rng, 14)], budget=250, width=8)
    ends, index = packed.subtree_end, np.arange(len(packed.tokens))
    shapes = (2, 3, 4), (2, 4), (2, 4), (2, 3, 4)
    *inputs, scale = (rng.normal(size=(len(ends), *shape)).astype("float32") for shape in shapes)

    def dense(q, k, v):
        visible = (index <= index[:, None]) & (index[:, None] < ends)
        odds = jax.nn.softmax(jax.numpy.einsum("ikge,jke->kgij", q, k), where=visible)
        return (scale * jax.numpy.einsum("kgij,jke->ikge", odds, v)).sum()

    def blocked(q, k, v):
        return (scale * tree_attention(q, k, v, ends, dtype="float32", block=16)).sum()

    with jax.default_matmul_precision("highest"):
        got, wanted = (jax.jit(jax.value_and_grad(f, (0, 1, 2)))(*inputs) for f in (blocked, dense))
    chex.assert_trees_all_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_both_config_dialects_are_read_and_written():
    written = dataclasses.replace(CONFIG, rope_theta=5e5).to_hf("float32")
    for dropped in ("rope_theta", "rope_parameters"):
        assert (
            ModelConfig.from_hf({k: v for k, v in written.items() if k != dropped}).rope_theta
            == 5e5
        )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_size": None}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(UsageError, match=named):
        ModelConfig.from_hf(CONFIG.to_hf("float32") | change)


def test_sharded_bfloat16_weights_are_read(tmp_path):
    params = toys.random_params()
    huggingface.write_weights(tmp_path, params, "bfloat16")
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    shard_of = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        own = {name: x for name, x in tensors.items() if shard_of[name] == shard}
        safetensors.numpy.save_file(own, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    rounded = jax.tree.map(lambda x: x.astype("bfloat16").astype("float32"), params)
    chex.assert_trees_all_equal(huggingface.read_weights(tmp_path, CONFIG), rounded)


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
        huggingface.read_weights(toy_folder, dataclasses.replace(CONFIG, **change))
