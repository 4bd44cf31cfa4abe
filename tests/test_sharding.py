"""Any mesh gives what one device gives."""

import dataclasses
import functools
import types

import chex
import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils

from agentrl_jax.base.errors import UsageError
from agentrl_jax.learner.state import TrainState
from agentrl_jax.models import lora, naming, tensors
from agentrl_jax.models.config import Sliding
from agentrl_jax.models.layers.rope import Rope
from agentrl_jax.parallel.mesh import arranged, make_mesh, mesh_shape
from agentrl_jax.parallel.sharding import PROJECTIONS
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.checkpoints import Checkpoints, Progress, restore
from agentrl_jax.training.saved_weights import SavedWeights
from tests import toys
from tests.commands import gathered
from tests.test_rollout import TREE, assert_same_trees
from tests.test_update import (
    PPO,
    assert_same_update,
    examples,
    learner_for,
    nudged,
    packed_update,
    totals_of,
)

MIX = "data=2,fsdp=2,tensor=2"
OBJECTIVE = PPO._replace(kl_weight=0.3)
WIDE = dataclasses.replace(toys.CONFIG, num_attention_heads=16, num_key_value_heads=8)
FAMILIES = {
    "qwen2": dataclasses.replace(WIDE, model_type="qwen2"),
    "qwen3": dataclasses.replace(WIDE, model_type="qwen3", tie_word_embeddings=True),
}


@functools.cache
def trees(mesh):
    params = toys.searcher(FAMILIES["qwen2"])
    options = {"config": FAMILIES["qwen2"], "devices": toys.replicas(mesh)}
    return toys.grow(params, trees=5, growth=TREE, **options)[0]


@functools.cache
def update(family, mesh):
    """A mini-batch's totals, and the gradient norm that the optimiser finds in them."""
    learner = learner_for(OBJECTIVE, mesh, config=FAMILIES[family], micro_batch_tokens=96)
    old = toys.random_params(0, FAMILIES[family])
    totals, _ = packed_update(learner, examples(0), nudged(old, 1), old, nudged(old, 2))
    _, metrics = learner.apply_on_mesh(learner.init(), totals.gradient, 0, {"learning_rate": 0.0})
    return totals, metrics["grad_norm"]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=8", "fsdp=8", "tensor=8", MIX])
def test_the_trees_are_those_of_one_device(mesh):
    assert_same_trees(trees(mesh), trees(1))
    assert max(len(rollout.tree.paths) for rollout in trees(1)) > 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh"),
    [("qwen3", "data=8"), ("qwen3", "fsdp=8"), ("qwen3", "tensor=8"), ("qwen2", MIX)],
)
def test_the_loss_and_gradient_are_those_of_one_device(family, mesh):
    (got, norm), (wanted, _) = update(family, mesh), update(family, 1)
    assert_same_update(got, wanted.loss, wanted.gradient)
    squares = sum(np.square(x).sum() for x in jax.tree.leaves(wanted.gradient))
    assert float(norm) == pytest.approx(np.sqrt(squares), rel=1e-5)


@pytest.mark.slow
def test_a_sharded_adapter_of_gemma_has_the_gradient_that_the_merged_weights_imply():
    sliding = Sliding((True, False), 5, Rope(100.0))
    config = dataclasses.replace(toys.CONFIG, model_type="gemma3_text", sliding=sliding)
    adapted, base = (
        dataclasses.replace(config, lora_rank=3, lora_alpha=1.5),
        toys.random_params(0, config),
    )
    adapter = nudged(lora.init_adapter(adapted, 0), 1)
    pairs = {
        name: [adapter["layers"][f"{name}_{x}"] for x in "ab"]
        for name in PROJECTIONS
        if name in base["layers"]
    }
    changed = {name: base["layers"][name] + 0.5 * b @ a for name, (a, b) in pairs.items()}

    def totals(config, mesh, trained):
        learner, share = learner_for(OBJECTIVE, mesh, config=config), toys.replicas(mesh).share
        state = TrainState(share(trained), None, share(base))
        (minibatch,) = learner.pack(examples(0), trees=3)
        return totals_of(learner, state, minibatch, on_policy=True)

    got, whole = (
        totals(adapted, MIX, adapter),
        totals(config, 1, lora.attach(base, {"layers": changed})),
    )
    wanted = {}
    for name, (a, b) in pairs.items():
        by_weight = 0.5 * whole.gradient["layers"][name]
        wanted |= {f"{name}_a": b.mT @ by_weight, f"{name}_b": by_weight @ a.mT}
    assert_same_update(got, whole.loss, {"layers": wanted})


def share_of_first_device(values):
    leaves = jax.tree.leaves(values)
    return sum(x.addressable_shards[0].data.size for x in leaves) / sum(x.size for x in leaves)


def test_a_checkpoint_of_8_devices_restores_on_2_and_on_the_host_in_shards(tmp_path):
    run, params = RunFolder(tmp_path), toys.random_params()
    state = learner_for(devices="fsdp=4,tensor=2").init()
    assert share_of_first_device(state) < 0.14
    with Checkpoints(run, 1, toys.CONFIG) as checkpoints:
        checkpoints.save(state, Progress(3, 7))
    restored, progress = restore(run, 3, learner_for(devices="tensor=2").abstract_state())
    assert progress == Progress(3, 7) and share_of_first_device(restored) < 0.51
    chex.assert_trees_all_equal(*jax.device_get((restored, state)))
    chex.assert_trees_all_equal(
        gathered(SavedWeights(run, 3, toys.CONFIG).merged(), toys.CONFIG), params
    )


def test_the_sampler_splits_its_weights_and_cache_over_tensor():
    replicas = toys.replicas(MIX)
    sampler = toys.engine(devices=replicas).runner
    sampler.load(replicas.share(toys.random_params()))
    assert share_of_first_device(sampler._weights) < 0.51
    assert share_of_first_device(sampler._cache) == 1 / 8


@pytest.mark.parametrize(
    ("spec", "shape"),
    [(None, [8, 1, 1, 1]), ("tensor=2, fsdp=-1", [1, 4, 1, 2]), ("expert=2,data=3", [3, 1, 2, 1])],
)
def test_mesh_sizes(spec, shape):
    assert mesh_shape(spec, 8) == shape


@pytest.mark.parametrize(
    "spec",
    ["8", "model=2", "data=0", "data=2,data=2", "data=-1,fsdp=-1", "data=-1,fsdp=3", "fsdp=9"],
)
def test_a_bad_mesh_is_refused(spec):
    with pytest.raises(UsageError, match=f"`mesh={spec}`"):
        mesh_shape(spec, 8)


def test_tensor_stays_within_a_host_and_divides_the_heads():
    device = dataclasses.make_dataclass("Device", ["id", "process_index"])
    with pytest.raises(UsageError, match="the 2 devices of a host"):
        make_mesh("tensor=4", [device(i, i // 2) for i in range(4)])
    with pytest.raises(UsageError, match="tensor=4 must divide the model's num_key_value_heads, 2"):
        learner_for(devices="tensor=4")


def test_each_shard_is_read_once_and_as_it_is_stored(tmp_path, monkeypatch):
    params = jax.tree.map(lambda x: x.astype("bfloat16"), toys.random_params())
    tensors.write(tmp_path, naming.named(params, toys.CONFIG), "bfloat16")
    parts = []

    def read(stored, index, real=tensors._Stored.read):
        parts.append((stored.name, real(stored, index)))
        return parts[-1][1]

    monkeypatch.setattr(tensors._Stored, "read", read)
    got = tensors.read_onto(toys.replicas(MIX), tmp_path, toys.CONFIG)
    chex.assert_trees_all_equal(jax.device_get(got), jax.tree.map(np.float32, params))
    assert sum(part.nbytes for _, part in parts) == sum(x.nbytes for x in jax.tree.leaves(params))
    sizes = [part.size for name, part in parts if name == "lm_head.weight"]
    assert sizes == [params["lm_head"].size // 4] * 4


@pytest.mark.parametrize("sizes", [(1, 4, 4), (1, 8, 2), (2, 8, 1)])
def test_a_slice_is_ordered_by_its_links_and_a_replica_stays_on_one_host(sizes):
    """Sixteen chips in a square, of which each host has a corner."""
    chips = [
        types.SimpleNamespace(
            id=4 * y + x,
            coords=(x, y, 0),
            core_on_chip=0,
            process_index=2 * (y // 2) + x // 2,
            platform="tpu",
            device_kind="TPU v6 lite",
        )
        for y in range(4)
        for x in range(4)
    ]
    replicas = arranged(sizes, chips).reshape(-1, sizes[-1])
    assert sorted(chip.id for chip in replicas.flat) == list(range(16))
    assert all(len({chip.process_index for chip in replica}) == 1 for replica in replicas)
    linked = mesh_utils.create_device_mesh(
        sizes, sorted(chips, key=lambda x: x.process_index), allow_split_physical_axes=True
    )
    if sizes[-1] == 1:
        assert [chip.id for chip in replicas.flat] == [chip.id for chip in linked.flat]
