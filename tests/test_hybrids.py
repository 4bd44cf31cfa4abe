"""Recurrent layers on trees: in the update, and in the sampler's pool of states."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.models.layers import delta_rule
from agentrl_jax.models.scanning import repeats
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.rollout import capacity, stopping
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.queues import Queue
from agentrl_jax.rollout.states import StatePool
from agentrl_jax.tree.packing import pack
from agentrl_jax.tree.tree import Tree
from tests import families, toys

CONFIG = families.config(
    "qwen3_5_text",
    num_hidden_layers=2,
    layer_types=[families.LINEAR, families.FULL],
    max_position_embeddings=256,
)


def token_by_token(inputs, previous, positions):
    """The rule as it is defined. Each token starts from its parent's state and last inputs."""
    jnp = jax.numpy

    def step(carry, token):
        states, windows = carry
        is_first = positions[token] == 0
        window = jnp.where(is_first, 0, windows[previous[token]])
        window = jnp.concatenate([window[..., 1:], inputs.mixed[token][..., None]], axis=-1)
        q, k, v = jnp.split(jax.nn.silu((window * inputs.kernel).sum(-1))[0], [4, 8])
        q, k = (x / jnp.sqrt(x @ x + 1e-6) for x in (q, k))
        state = jnp.where(is_first, 0, states[previous[token]])
        state *= jnp.exp(inputs.log_decay[token])[:, None, None]
        written = inputs.strength[token][:, None] * (v.reshape(2, 3) - k @ state)
        state += k[:, None] * written[:, None]
        return (states.at[token].set(state), windows.at[token].set(window)), q @ state / 2

    length = len(previous)
    start = jnp.zeros((length, 2, 4, 3)), jnp.zeros((length, 1, 14, 4))
    return jax.lax.scan(step, start, jnp.arange(length))[1]


def test_chunks_of_a_forest_give_the_outputs_and_gradients_of_the_rule_by_token():
    rng = np.random.default_rng(0)
    nodes = toys.tree_with_contexts(rng, 14).nodes()
    nodes[0].add_given(rng.integers(256, size=140).tolist())
    (packed,) = unstack(pack([Tree.build(nodes, 14)], budget=400, chunks=True).sequences[0])
    real, length = packed.is_real, len(packed.tokens)
    assert sorted(packed.chunks.tokens[packed.chunks.tokens < length]) == list(range(real.sum()))
    assert (packed.positions[real] == 0).sum() > 1
    arrays = [rng.normal(size=(length, 1, 14)), rng.normal(size=(1, 14, 4))]
    arrays += [rng.random((length, 2)), -0.2 * rng.random((length, 2))]
    scale = np.float32(rng.normal(size=(length, 2, 3)) * real[:, None, None])

    def with_gradients(function, *rest):
        def total(*arrays):
            links = jax.numpy.array(packed.previous), jax.numpy.array(packed.positions)
            return (function(delta_rule.Inputs(*arrays, 4), *links, *rest) * scale).sum()

        return jax.jit(jax.value_and_grad(total, range(4)))(*arrays)

    got = with_gradients(delta_rule.over_tree, jax.device_put(packed.chunks))
    chex.assert_trees_all_close(got, with_gradients(token_by_token), rtol=1e-4, atol=1e-4)


def grown(**options):
    """Trees in which every sampled token has the learner's log-probability, and their counts."""
    params = toys.rambler(CONFIG)
    using = toys.rules(context=256, max_response_tokens=60)
    options = {"growth": Growth(4, 2, 2), "decode_slots": 16, "kv_tokens": 2048} | options
    rollouts, counts = toys.grow(params, trees=6, config=CONFIG, using=using, **options)
    trees = [rollout.tree for rollout in rollouts]
    scores = Scorer(toys.model(params, CONFIG), 512).trees(params, trees, temperature=1.0)
    for tree, logprobs in zip(trees, scores, strict=True):
        np.testing.assert_allclose(tree.logprobs, logprobs, atol=2e-5)
    return trees, counts


def test_forks_and_parted_paths_go_on_from_the_right_state_also_after_evictions(monkeypatch):
    pools = []
    monkeypatch.setattr(StatePool, "__init__", recording(StatePool.__init__, pools))
    trees, counts = grown()
    assert counts["decoded_tokens"] < counts["sampled_tokens"]
    assert counts["prefilled_tokens"] + counts["decoded_tokens"] < sum(len(x.tokens) for x in trees)

    monkeypatch.setattr("agentrl_jax.rollout.engine.pool_size", resized(pages=40))
    evicted, counts = grown()
    assert counts["evictions"]
    assert [x.tokens.tolist() for x in evicted] == [x.tokens.tolist() for x in trees]
    assert [len(pool._free_states) for pool in pools] == [pool._size.states for pool in pools]


def test_a_branch_from_a_forgotten_state_is_prefilled_again(monkeypatch):
    _, roomy = grown()
    monkeypatch.setattr(
        "agentrl_jax.rollout.engine.pool_size", resized(states_per_tree=9, states=9)
    )
    _, tight = grown()
    assert tight["prefilled_tokens"] > roomy["prefilled_tokens"]
    assert tight["sampled_tokens"] == roomy["sampled_tokens"]


def test_tokens_that_the_host_takes_back_leave_no_trace_in_the_state(monkeypatch):
    def first_token_only(self, turn, drawn):
        if len(drawn.tokens) < 4:
            return drawn
        cut.append(turn)
        return drawn._replace(tokens=drawn.tokens[:1], logprobs=drawn.logprobs[:1], stop_state=0)

    def add(self, tree, turn, real=Queue.add, **options):
        turn.stop_strings = ("which only the host finds",)
        real(self, tree, turn, **options)

    cut = []
    monkeypatch.setattr(Queue, "add", add)
    monkeypatch.setattr(stopping.StopAutomaton, "trimmed", first_token_only)
    grown(growth=Growth(1))
    assert cut


def recording(method, instances):
    def recorded(self, *arguments):
        instances.append(self)
        method(self, *arguments)

    return recorded


def resized(**changes):
    return lambda *arguments: capacity.pool_size(*arguments)._replace(**changes)


@pytest.mark.parametrize(
    ("kinds", "wanted"),
    [
        ("aaaa", [("a", 4)]),
        ("aaab" * 3, [("aaab", 3)]),
        ("aaab", [("a", 3), ("b", 1)]),
        ("aab" * 2 + "ccd" * 3 + "c", [("aab", 2), ("ccd", 3), ("c", 1)]),
    ],
)
def test_layers_are_scanned_in_the_patterns_that_repeat(kinds, wanted):
    assert list(repeats(kinds)) == wanted


def test_a_cut_model_keeps_the_kinds_of_its_first_layers():
    config = dataclasses.replace(families.config("qwen3_5_text"), num_hidden_layers=4)
    assert config.stacks == {"layers": (0, 1, 3), "layers_2": (2,)}
