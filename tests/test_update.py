import dataclasses
import functools
import logging
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from agentrl_jax import estimators
from agentrl_jax.estimators.rows import AGGREGATIONS
from agentrl_jax.learner import update
from agentrl_jax.learner.updater import Example, UpdateOptions, Updater
from agentrl_jax.methods.method import Objective
from agentrl_jax.models.layers.logprobs import token_logprobs
from agentrl_jax.tree.tree import Node, Tree
from tests import reference, toys
from tests.toys import CONFIG

WIDTH, ROWS = 96, 32
TURN = Objective(
    functools.partial(estimators.turn_loss, clip_low=0.03, clip_high=0.04), "seq-mean-token-mean"
)


def updater_for(
    objective=TURN, devices=1, dtype="float32", temperature=1.0, config=CONFIG, **options
):
    options = UpdateOptions(**{"micro_batch_tokens": 512} | options)
    shape = {"temperature": temperature, "most_rows": ROWS, "width": WIDTH}
    return Updater(config, dtype, toys.replicas(devices), objective, options, **shape)


def examples(seed, credit=estimators.tree_credit):
    trees = [toys.random_tree(np.random.default_rng([seed, i]), 12) for i in range(3)]
    return [Example(tree, jax.device_get(jax.jit(credit)(tree.turns))) for tree in trees]


def nudged(params, seed):
    rng = np.random.default_rng([seed, 1])
    return jax.tree.map(lambda w: w + rng.normal(0, 0.006, w.shape).astype(w.dtype), params)


def packed_update(updater, batch, params, old_params, frozen=None):
    """The loss and gradient at `params`, for rows that `old_params` sampled."""
    prepared = updater.prepare(batch)
    old = updater.score(updater.start(old_params).params, prepared)
    state = updater.start(params)._replace(reference=frozen and updater.start(frozen).params)
    return jax.device_get(updater.totals(state, prepared, old)), prepared


def flat_update(objective, batch, params, old_params, frozen=None, temperature=1.0):
    """The same from one whole sequence per leaf, through the reference model."""
    tokens, mask, advantages = np.zeros((3, ROWS, 128))
    leaves = [(tree, credit, leaf) for tree, credit, _ in batch for leaf in tree.leaves]
    for row, (tree, credit, leaf) in enumerate(leaves):
        owner = np.repeat(tree.paths[leaf], tree.length[list(tree.paths[leaf])])
        tokens[row, : len(owner)] = toys.path(tree, leaf)
        mask[row, : len(owner)] = toys.path(tree, leaf, "sampled")
        advantages[row, : len(owner)] = credit.turn_advantage[owner] + credit.row_advantage[leaf]
    weights = estimators.token_weights(mask, objective.aggregation)
    if objective.aggregation.endswith("norm"):
        weights *= 128 / WIDTH
    arrays = tokens.astype(int), advantages, estimators.turn_ids_from_mask(mask), weights
    return _flat(
        objective.loss,
        params,
        old_params,
        frozen or params,
        objective.kl_weight,
        temperature,
        *arrays,
    )


@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.value_and_grad, argnums=1)
def _flat(loss, params, old_params, frozen, kl_weight, temperature, tokens, *rows):
    score = jax.vmap(reference.padded_logprobs, (None, None, 0, None))
    new, old, base = (score(CONFIG, p, tokens, temperature) for p in (params, old_params, frozen))
    return loss(new, old, *rows).loss + kl_weight * estimators.kl_penalty(new, base, rows[-1])


def assert_same_update(totals, loss, gradient, tolerance=1e-5):
    # The loss adds up terms of size 1, which can nearly cancel.
    assert totals.loss == pytest.approx(float(loss), rel=tolerance, abs=1e-6)
    for got, wanted in zip(*map(jax.tree.leaves, (totals.gradient, gradient)), strict=True):
        assert np.linalg.norm(got - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("budget", "devices", "rematerialize"), [(512, 1, False), (64, 1, True), (64, 4, False)]
)
def test_packed_trees_train_like_flat_rows(budget, devices, rematerialize):
    updater = updater_for(devices=devices, micro_batch_tokens=budget, rematerialize=rematerialize)
    for seed in range(3):
        batch, old = examples(seed), toys.random_params(seed)
        totals, prepared = packed_update(updater, batch, nudged(old, 9), old)
        assert_same_update(totals, *flat_update(TURN, batch, nudged(old, 9), old))
        assert 0 < totals.clipped < prepared.trained_tokens
        was_cut = prepared.packed_tokens > sum(len(tree.tokens) for tree, *_ in batch)
        assert was_cut == (budget == 64)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_splitting_changes_no_gradient_with_ppo_kl_and_a_temperature(aggregation):
    objective = Objective(estimators.ppo_loss, aggregation, kl_weight=0.3)
    batch, old = examples(0, estimators.grpo_credit), toys.random_params()
    weights = nudged(old, 1), old, nudged(old, 2)
    flat, splits = flat_update(objective, batch, *weights, temperature=0.5), []
    for budget, devices in ((512, 1), (192, 1), (96, 1), (192, 4)):
        updater = updater_for(objective, devices, temperature=0.5, micro_batch_tokens=budget)
        totals, prepared = packed_update(updater, batch, *weights)
        assert_same_update(totals, *flat)
        splits.append(len(prepared.micro_batches))
    assert splits[0] == 1 < splits[1] < splits[2]


def test_bfloat16_comes_close_and_keeps_float32_gradients():
    objective = Objective(estimators.ppo_loss, "token-mean")
    batch, params = examples(0), toys.random_params()
    totals, _ = packed_update(updater_for(objective, 2, "bfloat16"), batch, params, params)
    got, wanted = (
        ravel_pytree(g)[0]
        for g in (totals.gradient, flat_update(objective, batch, params, params)[1])
    )
    assert got.dtype == np.float32
    assert 1e-4 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 0.05


def test_an_observation_changes_what_follows_it():
    def last_logprob(observed):
        nodes = {0: Node(-1, [1, 2], [False] * 2, [0.0] * 2), 1: Node(0), 2: Node(1)}
        nodes[1].add_sampled([3, 4], [0.0, 0.0])
        nodes[1].add_given([5, observed, 7])
        nodes[2].add_sampled([8], [0.0])
        prepared = updater.prepare([Example(Tree.build(nodes, 3))])
        return np.asarray(updater.score(state.params, prepared)[0])[0, :3]

    state = (updater := updater_for()).start(toys.random_params())
    before, after = last_logprob(6), last_logprob(9)
    assert before[:2].tolist() == after[:2].tolist() and abs(before[2] - after[2]) > 1e-3


def test_a_batch_without_sampled_tokens_has_zero_loss_and_gradient():
    tree = Tree.build({0: Node(-1, [1, 2], [False] * 2, [0.0] * 2), 1: Node(0)}, 2)
    totals, _ = packed_update(updater_for(), [Example(tree)], *[toys.random_params()] * 2)
    assert not np.any(ravel_pytree(totals)[0])


def test_later_mini_batches_are_compared_with_the_weights_that_sampled_them():
    batches, params = [examples(0), examples(1)], toys.random_params()
    updater = updater_for(learning_rate=3e-3)
    prepared = [updater.prepare(batch) for batch in batches]
    moved, first = updater.train(updater.start(params), prepared[:1], 1)
    _, both = updater.train(updater.start(params), prepared, 1)
    second, _ = flat_update(TURN, batches[1], jax.device_get(moved.params), params)
    assert first["clip_fraction"] == 0 < both["clip_fraction"]
    assert 2 * both["loss"] - first["loss"] == pytest.approx(float(second), abs=1e-6)


def applied(params, gradients, rate, weight_decay=0.0):
    step = jax.jit(functools.partial(update.apply, weight_decay=weight_decay, max_grad_norm=1.0))
    optimizer = update.init_optimizer(params)
    for gradient in gradients:
        params, optimizer, _ = step(params, optimizer, update.Totals(gradient, *[0.0] * 6), rate)
    return params


def test_the_optimizer_is_clipped_adamw():
    gradients = np.float32([[3, -4], [0.1, 0.2], [0, 0]])
    params = expected = jnp.array([1.0, -2.0])
    adamw = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.01))
    state = adamw.init(params)
    for gradient in gradients:
        change, state = adamw.update(gradient, state, expected)
        expected += change
    np.testing.assert_allclose(applied(params, gradients, 0.1, 0.01), expected, rtol=1e-6)


def test_tiny_updates_add_up_even_when_computing_in_bfloat16():
    state = updater_for(dtype="bfloat16").start(toys.random_params())
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32", "int32"}
    assert applied(jnp.ones(1), np.ones((100, 1)), 1e-6)[0] == pytest.approx(0.9999, abs=3e-6)


def test_a_nan_gradient_changes_nothing_and_is_counted(caplog):
    updater, (good, *_) = updater_for(learning_rate=0.1), examples(0)
    state, _ = updater.train(updater.start(toys.random_params()), [updater.prepare([good])], 1)
    before = jax.tree.map(np.array, state)
    bad = dataclasses.replace(good.credit, turn_advantage=good.credit.turn_advantage * np.nan)
    with caplog.at_level(logging.WARNING):
        state, metrics = updater.train(state, [updater.prepare([Example(good.tree, bad)])], 2)
    chex.assert_trees_all_equal(jax.device_get(state), before)
    assert metrics["skipped_updates"] == 1 and "Step 2 skipped 1 update" in caplog.text


def test_chunked_logprobs_and_entropies_match_plain_ones_with_their_gradients():
    rng = np.random.default_rng(0)
    hidden, weights, scale = (rng.normal(size=s).astype("float32") for s in ((50, 8), (30, 8), 50))
    targets, real = rng.integers(30, size=50), np.arange(50) < 37

    def chunked(h, w):
        options = {"dtype": "float32", "temperature": 0.7, "chunk": 16, "entropy": True}
        logprobs, entropy = token_logprobs(h, w, targets, 37, **options)
        return scale @ (logprobs + 2 * entropy)

    def plain(h, w):
        table = jax.nn.log_softmax(jnp.dot(h, w.T, precision="highest") / 0.7)
        return (scale * real) @ (
            table[np.arange(50), targets] - 2 * (jnp.exp(table) * table).sum(1)
        )

    got, wanted = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, weights) for f in (chunked, plain)
    )
    chex.assert_trees_all_close(got, wanted, rtol=1e-4, atol=1e-4)  # The logits reach 15.


def largest_array(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return max(np.prod(list(map(int, s.split(",")))) for s in re.findall(r"f32\[([\d,]+)\]", text))


def test_no_program_holds_all_logits_or_all_attention_scores():
    from agentrl_jax.models import decoder
    from agentrl_jax.models.layers import paged_attention
    from agentrl_jax.rollout import programs
    from agentrl_jax.tree.packing import pack

    config, tokens = dataclasses.replace(CONFIG, vocab_size=151936), 8 * 4096
    shapes, forward = decoder.param_shapes(config), update.Forward(config, "float32", 1.0, 0)
    ((packed,),), _ = pack([examples(0)[0].tree], budget=4 * tokens, width=8)
    assert len(packed.tokens) == tokens
    gradient = jax.grad(lambda params, x: update.target_logprobs(forward, params, x).logprobs.sum())
    assert largest_array(gradient, shapes, packed) <= 256 * config.vocab_size < tokens**2

    grid, table = np.zeros((64, programs.PREFILL_CHUNK), int), np.zeros((64, 9), int)
    slots = programs.PrefillSlots(grid, grid, paged_attention.PageTables(table[:, 1:], table))
    weights = jax.eval_shape(functools.partial(decoder.sampling_weights, dtype="float32"), shapes)
    chip = toys.replicas().chip
    prefill = functools.partial(programs.prefill, config=config, dtype="float32", chip=chip)
    cache = paged_attention.empty_cache(config, 8, "float32", chip)
    assert largest_array(prefill, weights, cache, slots) == config.vocab_size * config.hidden_size
