"""Mixtures of experts: sparse products, the sampler's routes, and the metrics of load."""

import dataclasses
import functools

import chex
import jax
import numpy as np
import pytest

from agentrl_jax import estimators
from agentrl_jax.base.errors import UsageError
from agentrl_jax.learner.forward import Forward, run_and_count
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.models.layers.experts import mix
from agentrl_jax.models.usage import Usage
from agentrl_jax.parallel.hardware import Chip
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.training.examples import batch_of
from agentrl_jax.tree.packing import pack
from tests import families, toys
from tests.test_update import learner_for

CONFIG = families.config("qwen3_moe", num_hidden_layers=2, max_position_embeddings=128)


@pytest.mark.parametrize(("kernels", "tokens"), [(None, 5), (None, 330), ("gpu", 70), ("tpu", 70)])
def test_a_mixture_equals_every_expert_run_on_every_token_however_crowded(kernels, tokens):
    rng = np.random.default_rng(0)
    # Every token goes to expert 1, none to expert 2, and the first to no second one.
    experts = np.stack([np.ones(tokens, int), rng.choice([0, 3], tokens)], axis=1)
    experts[0, 1] = 4
    shapes = (tokens, 32), (tokens, 2), (4, 32, 32), (4, 32, 16), (tokens, 32)
    *inputs, scale = (jax.numpy.array(rng.normal(0, 0.3, shape)) for shape in shapes)

    def dense(x, weights, gate_up, down):
        gate, up = jax.numpy.split(jax.numpy.einsum("td,eid->tei", x, gate_up), 2, axis=-1)
        shares = (jax.nn.one_hot(experts, 4) * weights[..., None]).sum(axis=1)
        return jax.numpy.einsum("te,tei,edi->td", shares, jax.nn.silu(gate) * up, down)

    def sparse(x, weights, gate_up, down):
        chip = Chip("cpu", 2**31, kernels, interpret=True)
        rest = {"activation": jax.nn.silu, "dtype": "float32", "chip": chip}
        return mix(x, jax.numpy.array(experts), weights, gate_up=gate_up, down=down, **rest)

    def with_gradients(function):
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(scale)

    got, wanted = (jax.jit(functools.partial(with_gradients, f))() for f in (sparse, dense))
    chex.assert_trees_all_close(got, wanted, atol=1e-5)


@pytest.fixture(scope="module")
def trees():
    """With equal turns, forks and evictions."""
    options = {"growth": Growth(3, 1, 2), "kv_tokens": 272, "decode_slots": 16, "config": CONFIG}
    using = toys.rules(max_response_tokens=40)
    rollouts, counts = toys.grow(rambler(), trees=6, using=using, **options)
    assert counts["evictions"] and counts["decoded_tokens"] < counts["sampled_tokens"]
    return [rollout.tree for rollout in rollouts]


def rambler():
    return toys.rambler(CONFIG)


@jax.jit
def scored(params, packed):
    return run_and_count(Forward(CONFIG, "float32", 0), params, packed, temperature=1.0)


def test_every_token_that_was_read_has_the_route_that_the_learner_would_choose(trees):
    for tree in trees:
        read = np.ones(len(tree.tokens), bool)
        read[[tree.span(leaf).stop - 1 for leaf in tree.leaves]] = False
        before_sampled = np.roll(tree.sampled, -1) & read
        assert tree.routes[before_sampled].all()
    (packed,) = unstack(pack(trees, budget=2048, routes=True).sequences[0])
    _, usage = scored(rambler(), packed)
    is_continued = packed.subtree_end > np.arange(len(packed.tokens)) + 1
    assert packed.routes[is_continued].all()
    assert usage.replayed >= 2 * is_continued.sum() and usage.changed == 0
    assert usage.loads.sum() == 2 * usage.visits == 4 * packed.is_real.sum()


def test_the_update_keeps_the_routes_when_the_router_has_moved(trees):
    (packed,) = unstack(pack(trees, budget=2048, routes=True).sequences[0])
    packed = packed._replace(routes=np.where(packed.routes, packed.routes, [1, 2]).astype("u1"))
    moved = rambler()
    moved["layers"]["router"] *= -1
    (_, before), (_, after) = scored(rambler(), packed), scored(moved, packed)
    np.testing.assert_array_equal(after.loads, before.loads)
    assert after.changed > 0.9 * after.visits
    _, free = scored(moved, packed._replace(routes=0 * packed.routes))
    assert free.replayed == 0 and not np.array_equal(free.loads, before.loads)


def test_an_update_reports_the_load_and_no_gap(trees):
    learner = learner_for(config=CONFIG, micro_batch_tokens=2048)
    state = learner.init()._replace(params=toys.replicas().share(rambler()))
    (minibatch,) = learner.pack(give_credit(batch_of(trees, 40), estimators.tree_credit), trees=6)
    _, metrics = learner.update(state, minibatch, on_policy=True, learning_rate=0.0)
    assert metrics["logprob_gap"] < 1e-5 and metrics["changed_routes"] == 0
    assert metrics["replayed_routes"] > 0.8 and 1 < metrics["expert_load"] <= 4


def test_the_metrics_by_hand():
    loads = np.array([[6, 2, 0, 0], [0, 0, 0, 0], [2, 2, 2, 2]])  # The second layer is dense.
    assert Usage(loads, visits=8, replayed=4, changed=1).metrics() == {
        "expert_load": (3 + 1) / 2,
        "idle_experts": 2 / 8,
        "replayed_routes": 1 / 2,
        "changed_routes": 1 / 4,
    }


@pytest.mark.parametrize(
    ("config", "mesh", "message"),
    [
        (toys.CONFIG, "expert=2", "needs a model with experts"),
        (dataclasses.replace(CONFIG, own=(("num_experts", 6),)), "expert=2,tensor=2", "6 experts"),
    ],
)
def test_a_mesh_that_does_not_fit_the_experts_is_refused(config, mesh, message):
    with pytest.raises(UsageError, match=message):
        config.check_mesh(toys.replicas(mesh).shape)
