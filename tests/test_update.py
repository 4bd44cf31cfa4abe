import collections
import dataclasses
import functools
import logging
import re
from typing import Any, NamedTuple

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from agentrl_jax import estimators
from agentrl_jax.estimators.rows import AGGREGATIONS
from agentrl_jax.learner import update
from agentrl_jax.learner.forward import Forward, run_model
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.minibatch import make_minibatch
from agentrl_jax.learner.optimizers import OptimizerOptions
from agentrl_jax.learner.state import TrainState
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.methods.presets import method_of
from agentrl_jax.models import decoder
from agentrl_jax.models.cache import empty_cache
from agentrl_jax.models.layers.logprobs import token_logprobs
from agentrl_jax.rollout import programs
from agentrl_jax.training.examples import batch_of
from agentrl_jax.training.options import TrainOptions
from agentrl_jax.training.reinforce import Reinforce
from agentrl_jax.tree.packing import pack
from agentrl_jax.tree.tree import Node, Tree
from tests import flat, toys
from tests.toys import CONFIG

WIDTH = 96
TURN = flat.Loss()
PPO = flat.Loss("ppo", clip_low=0.2, clip_high=0.2, aggregation="token-mean")


class Totals(NamedTuple):
    """Over a mini-batch. `clipped` counts tokens."""

    loss: float
    gradient: Any
    clipped: float


def objective_of(settings):
    return method_of(settings._asdict()).objective


def learner_for(
    settings=TURN, devices=1, *, skips=False, dtype="float32", config=CONFIG, **options
):
    """Only if it `skips` does it leave out trees without advantages."""
    model = toys.model(toys.random_params(0, config), config, toys.replicas(devices))
    objective = objective_of(settings)
    if not skips:
        objective = dataclasses.replace(objective, needs_advantage=False)
    options = {"micro_batch_tokens": 512} | options
    optimizer = OptimizerOptions().build()
    return Learner(dataclasses.replace(model, dtype=dtype), objective, optimizer, **options)


def examples(seed, credit=estimators.tree_credit, make_tree=toys.random_tree, temperature=1.0):
    trees = [make_tree(np.random.default_rng([seed, i]), 12) for i in range(3)]
    return give_credit(batch_of(trees, WIDTH, temperature), credit)


def nudged(params, seed):
    rng = np.random.default_rng([seed, 1])
    return jax.tree.map(lambda w: w + rng.normal(0, 0.006, w.shape).astype(w.dtype), params)


def totals_of(learner, state, minibatch, on_policy=False):
    gradient, sums = jax.device_get(learner.total_gradient(state, minibatch, on_policy=on_policy))
    clipped = sum(part.over_tokens["clip_fraction"] for part in sums)
    return Totals(sum(part.loss for part in sums), gradient, clipped)


def packed_update(learner, batch, params, old_params, frozen=None):
    """The loss and gradient at `params`, for rows that `old_params` sampled."""
    (minibatch,) = learner.pack(batch, trees=len(batch))
    minibatch = learner.score(old_params, minibatch, "old")
    return totals_of(learner, TrainState(params, None, frozen), minibatch), minibatch


def train(learner, state, batches, rate):
    """The updates of one step, with a mini-batch for each of `batches`."""
    trainer = Reinforce(
        method=None,
        sampler=None,
        learner=learner,
        tasks=None,
        options=TrainOptions(mini_batch_prompts=len(batches[0])),
        optimizer_args=lambda step: {"learning_rate": rate},
    )
    together = batches[0].with_rollouts(rollout for batch in batches for rollout in batch)
    return trainer._update(1, state, together)


def assert_same_update(totals, loss, gradient, tolerance=1e-5):
    # The loss adds up terms of size 1, which can nearly cancel.
    assert totals.loss == pytest.approx(float(loss), rel=tolerance, abs=1e-6)
    for got, wanted in zip(*map(jax.tree.leaves, (totals.gradient, gradient)), strict=True):
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("budget", "devices", "rematerialize"), [(512, 1, False), (64, 1, True), (64, 4, False)]
)
def test_packed_trees_train_like_flat_rows(budget, devices, rematerialize):
    learner = learner_for(devices=devices, micro_batch_tokens=budget, rematerialize=rematerialize)
    for seed in range(3):
        batch, old = examples(seed), toys.random_params(seed)
        totals, minibatch = packed_update(learner, batch, nudged(old, 9), old)
        assert_same_update(totals, *flat.update(TURN, batch, nudged(old, 9), old))
        assert 0 < totals.clipped < minibatch.trained_tokens
        was_cut = minibatch.packed_tokens > toys.distinct_tokens(batch.trees)
        assert was_cut == (budget == 64)


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_splitting_changes_no_gradient_with_ppo_kl_and_a_temperature(aggregation):
    settings = PPO._replace(aggregation=aggregation, kl_weight=0.3)
    batch, old = examples(0, estimators.grpo_credit, temperature=0.5), toys.random_params()
    weights = nudged(old, 1), old, nudged(old, 2)
    wanted, splits = flat.update(settings, batch, *weights), []
    for budget, devices in ((512, 1), (192, 1), (96, 1), (192, 4)):
        learner = learner_for(settings, devices, micro_batch_tokens=budget)
        totals, minibatch = packed_update(learner, batch, *weights)
        assert_same_update(totals, *wanted)
        splits.append(len(minibatch.micro_batches))
    assert splits[0] == 1 < splits[1] < splits[2]


def credit_on_both_levels(turns):
    by_row = estimators.grpo_credit(turns).row_advantage
    credit = estimators.tree_credit(turns)
    return dataclasses.replace(credit, row_advantage=by_row, value_target=turns.entropy)


def sequences_per_row(minibatch):
    """The most sequences that one row lies in. Here, its advantage identifies a row."""
    by_sequence = [
        set(advantages[advantages != 0].tolist())
        for micro in minibatch.micro_batches
        for advantages in micro.per_row["advantage"]
    ]
    return max(sum(x in rows for rows in by_sequence) for x in set.union(*by_sequence))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "aggregation"),
    [
        *((loss, aggregation) for loss in ("turn", "ppo") for aggregation in AGGREGATIONS),
        ("sequence", "seq-mean-token-mean"),
    ],
)
def test_turns_with_other_contexts_than_their_parents_train_like_flat_rows(loss, aggregation):
    settings, old = TURN._replace(loss=loss, aggregation=aggregation), toys.random_params()
    batch = examples(0, credit_on_both_levels, toys.tree_with_contexts)
    learner = learner_for(settings, devices=4, micro_batch_tokens=64)
    totals, minibatch = packed_update(learner, batch, nudged(old, 1), old)
    assert_same_update(totals, *flat.update(settings, batch, nudged(old, 1), old))
    assert 0 < totals.clipped < minibatch.trained_tokens
    assert (sequences_per_row(minibatch) == 1) == (loss == "sequence")


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"turns_once": True},
        {"credit": "critic"},
        {"entropy_weight": 0.3},
        {"entropy_scaling": True},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_each_further_part_of_an_objective_agrees_with_flat_rows(changes):
    settings, old = TURN._replace(**changes), toys.random_params()
    params = nudged(old, 1)
    if settings.credit == "critic":
        params["value_head"] = np.linspace(-0.2, 0.3, CONFIG.hidden_size + 1, dtype=np.float32)
    batch = examples(0, credit_on_both_levels, toys.tree_with_contexts)
    model = toys.model(params, devices=toys.replicas(4))
    # After one step of this, the momentum is the gradient.
    optimizer = optax.sgd(0.0, momentum=0.5)
    learner = Learner(model, objective_of(settings), optimizer, micro_batch_tokens=64)
    (minibatch,) = learner.pack(batch, trees=len(batch))
    state = learner.init()._replace(params=model.replicas.share(params))
    state, metrics = learner.update(state, learner.score(old, minibatch, "old"))
    totals = Totals(metrics["loss"], jax.device_get(state.optimizer[0].trace), clipped=None)
    assert_same_update(totals, *flat.update(settings, batch, params, old))


def test_bfloat16_comes_close_and_keeps_float32_gradients():
    batch, params = examples(0), toys.random_params()
    totals, _ = packed_update(learner_for(PPO, 2, dtype="bfloat16"), batch, params, params)
    got, _ = ravel_pytree(totals.gradient)
    wanted, _ = ravel_pytree(flat.update(PPO, batch, params, params)[1])
    assert got.dtype == np.float32
    assert 1e-4 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 0.05


def test_an_observation_changes_what_follows_it():
    def logprobs(observed):
        nodes = {0: Node(-1, [1, 2], [False] * 2, [0.0] * 2), 1: Node(0), 2: Node(1)}
        nodes[1].add_sampled([3, 4], [0.0, 0.0])
        nodes[1].add_given([5, observed, 7])
        nodes[2].add_sampled([8], [0.0])
        tree = Tree.build(nodes, 3)
        return learner_for().scorer.trees(toys.random_params(), [tree], 1.0)[0][tree.sampled]

    before, after = logprobs(6), logprobs(9)
    assert before[:2].tolist() == after[:2].tolist() and abs(before[2] - after[2]) > 1e-3


def test_a_batch_without_sampled_tokens_has_zero_loss_and_gradient():
    tree = Tree.build({0: Node(-1, [1, 2], [False] * 2, [0.0] * 2), 1: Node(0)}, 2)
    batch, learner = give_credit(batch_of([tree], WIDTH), estimators.tree_credit), learner_for()
    assert learner.pack(batch, trees=1) == []
    # A replica can still be given a sequence that is all padding.
    other = Tree.build({0: Node(-1, [1], [False], [0.0]), 1: Node(0, [2], [True], [0.0])}, 2)
    batch = give_credit(batch_of([other], WIDTH), estimators.tree_credit)
    objective = dataclasses.replace(objective_of(TURN), needs_advantage=False)
    minibatch = make_minibatch(batch, objective, learner.scorer.lengths, replicas=2)
    idle = jax.tree.map(lambda x: x[1:], minibatch.micro_batches)
    minibatch = dataclasses.replace(minibatch, micro_batches=idle)
    totals = totals_of(learner, learner.init(), minibatch, on_policy=True)
    assert len(idle) == 1 and not np.any(ravel_pytree(totals)[0])


def test_later_mini_batches_are_compared_with_the_weights_that_sampled_them():
    batches, learner = [examples(0), examples(1)], learner_for()
    moved, first = train(learner, learner.init(), batches[:1], rate=3e-3)
    _, both = train(learner, learner.init(), batches, rate=3e-3)
    second, _ = flat.update(TURN, batches[1], jax.device_get(moved.params), toys.random_params())
    assert first["clip_fraction"] == 0 < both["clip_fraction"]
    assert 2 * both["loss"] - first["loss"] == pytest.approx(float(second), abs=1e-6)


def applied(params, gradients, rate, weight_decay=0.0):
    optimizer = OptimizerOptions(weight_decay=weight_decay).build()
    step, state = jax.jit(functools.partial(update.apply, optimizer)), optimizer.init(params)
    for gradient in gradients:
        params, state, _ = step(params, state, gradient, 0.0, {"learning_rate": rate})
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
    state = learner_for(dtype="bfloat16").init()
    assert {x.dtype.name for x in jax.tree.leaves(state)} == {"float32", "int32"}
    assert applied(jnp.ones(1), np.ones((100, 1)), 1e-6)[0] == pytest.approx(0.9999, abs=3e-6)


def test_a_nan_gradient_changes_nothing_and_is_counted(caplog):
    learner, good = learner_for(), examples(0)
    state, _ = train(learner, learner.init(), [good], rate=0.1)
    before = jax.tree.map(np.array, state)
    bad = good.with_column("per_turn", "advantage", np.full((3, 12), np.nan))
    with caplog.at_level(logging.WARNING):
        state, metrics = train(learner, state, [bad], rate=0.1)
    chex.assert_trees_all_equal(jax.device_get(state), before)
    assert metrics["skipped_updates"] == 1 and "update was skipped" in caplog.text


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
    config, tokens = dataclasses.replace(CONFIG, vocab_size=151936), 8 * 4096
    shapes, forward = decoder.param_shapes(config), Forward(config, "float32", keep_tokens=0)
    (stacked,) = pack([examples(0)[0].tree], budget=4 * tokens).sequences
    packed = jax.tree.map(lambda x: x[0], stacked)
    assert len(packed.tokens) == tokens
    gradient = jax.grad(lambda w, x: run_model(forward, w, x, temperature=1.0).logprobs.sum())
    assert largest_array(gradient, shapes, packed) <= 256 * config.vocab_size < tokens**2

    grid, table = np.zeros((64, programs.PREFILL_CHUNK), int), np.zeros((64, 8), int)
    slots = programs.PrefillSlots(grid, grid, table)
    weights = jax.eval_shape(
        functools.partial(decoder.sampling_weights, config=config, dtype="float32"), shapes
    )
    chip = toys.replicas().chip
    prefill = functools.partial(programs.prefill, config=config, dtype="float32", chip=chip)
    cache = empty_cache(config, 8, "float32", chip)
    assert largest_array(prefill, weights, cache, slots) == config.vocab_size * config.hidden_size


@pytest.mark.parametrize(("keep_tokens", "kernels", "products"), [(512, 3, 21), (0, 4, 27)])
def test_kept_activations_spare_every_product_and_kernel(keep_tokens, kernels, products):
    """A layer has 7 products, each with 2 gradients. Recomputing needs all but the last again."""
    (stacked,) = pack([examples(0)[0].tree], budget=512).sequences
    packed = jax.tree.map(lambda x: x[0], stacked)
    forward = Forward(CONFIG, "float32", keep_tokens, toys.replicas(kernels="gpu").chip)
    gradient = jax.grad(lambda w: run_model(forward, w, packed, temperature=1.0).logprobs.sum())
    program = jax.make_jaxpr(gradient)(decoder.param_shapes(CONFIG))
    counts = collections.Counter(operations(program.jaxpr))
    head = 4  # The logits twice, and their two gradients.
    assert (counts["pallas_call"], counts["dot_general"]) == (kernels, products + head)


def operations(jaxpr):
    """The names of all operations outside the kernels. XLA drops those that nothing reads."""
    read = {id(x) for equation in jaxpr.eqns for x in equation.invars} | set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        if read.intersection(map(id, equation.outvars)):
            yield equation.primitive.name
        if equation.primitive.name != "pallas_call":
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from operations(inner)


def test_a_loss_may_divide_by_the_clip_scale():
    def credit(turns):
        twos = jnp.full_like(turns.reward, 2)
        return dataclasses.replace(estimators.tree_credit(turns), clip_scale=twos)

    def loss(logprobs, old, advantages, turn_ids, weights, clip_scale):
        output = estimators.ppo_loss(logprobs, old, advantages, turn_ids, weights)
        return output._replace(loss=jnp.sum(weights / clip_scale))

    objective = method_of({"loss": loss}).objective
    learner = Learner(toys.model(), objective, optax.sgd(0.0), micro_batch_tokens=512)
    (minibatch,) = learner.pack(examples(0, credit), trees=3)
    _, metrics = learner.update(learner.init(), minibatch, on_policy=True)
    assert metrics["loss"] == pytest.approx(1 / 2)  # The weights add up to 1.
