import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

from agentrl_jax import estimators
from agentrl_jax.estimators.branching import expansion_scores
from agentrl_jax.estimators.credit import ADVANTAGE_MODES, VALUE_MODES
from agentrl_jax.estimators.rows import AGGREGATIONS

variants = chex.variants(without_jit=True, with_jit=True, with_pmap=True)
LOSSES = (("turn", estimators.turn_loss), ("ppo", estimators.ppo_loss))


def turns(parent, entropy=None, reward=None):
    floats = (jnp.array(x or [0] * len(parent), jnp.float32) for x in (entropy, reward))
    return estimators.Turns(jnp.array(parent), *floats)


def loss_and_grad(loss, new, old, advantages, mask, aggregation="token-mean"):
    def total(new):
        ids, weights = (
            estimators.turn_ids_from_mask(mask),
            estimators.token_weights(mask, aggregation),
        )
        out = loss(new, old, advantages, ids, weights)
        return out.loss + estimators.kl_penalty(new, old, weights), out

    return jax.value_and_grad(total, has_aux=True)(new)


class BranchingTest(chex.TestCase):
    @variants
    def test_the_uncertain_turn_is_picked(self):
        pick = self.variant(functools.partial(estimators.entropy_branching, count=1))
        parent = [-1, 0, 0, 1, 2]
        assert pick(turns(parent, [0, 3.0, 0.1, 9, 9])).tolist() == [1]
        assert pick(turns(parent, [0, 0.1, 3.0, 9, 9])).tolist() == [2]

    @variants
    def test_scores_count_siblings_and_skip_leaves_and_unused_slots(self):
        scores = self.variant(expansion_scores)(turns([-1, 0, 0, 1, -1], [0, 1, 1, 1, 1]))
        np.testing.assert_allclose(scores, [-0.05, 0.95, -np.inf, -np.inf, -np.inf], rtol=1e-6)

    @variants
    def test_random_picks_are_uniform_and_repeat_only_if_they_must(self):
        tree, keys = turns([-1, 0, 0, 1, 2]), jax.random.split(jax.random.PRNGKey(0), 900)

        def picks(count):
            one = functools.partial(estimators.random_branching, count=count)
            return np.asarray(self.variant(jax.vmap(one, (None, 0)))(tree, keys))

        pairs = picks(2)
        assert (pairs[:, 0] != pairs[:, 1]).all()
        np.testing.assert_allclose(np.bincount(pairs.ravel()), [600] * 3, atol=50)
        np.testing.assert_allclose(np.bincount(picks(4).ravel()), [1200] * 3, atol=100)


class CreditTest(chex.TestCase):
    @variants
    def test_child_entropy_weighs_children_by_their_share_of_it(self):
        credit = functools.partial(
            estimators.tree_credit, value_mode="child_entropy", normalize_leaves=False
        )
        # Node 1: (1·1 + 3·0)/4. The root's children have no entropy, so they weigh the same.
        tree = turns([-1, 0, 0, 1, 1], [0, 0, 0, 1, 3], [0, 0, 1, 1, 0])
        np.testing.assert_allclose(self.variant(credit)(tree).value, [0.625, 0.25, 1, 1, 0])

    @variants
    @parameterized.parameters(zip((*VALUE_MODES, "child_softmax"), ADVANTAGE_MODES, strict=True))
    def test_equal_rewards_give_exactly_zero(self, value_mode, advantage_mode):
        tree = turns([-1, 0, 0, 0, 0, 1, 1, 1, 1], list(np.linspace(0, 2, 9)), [0.7] * 9)
        modes = {"value_mode": value_mode, "advantage_mode": advantage_mode}
        credit = self.variant(functools.partial(estimators.tree_credit, **modes))(tree)
        assert not credit.turn_advantage.any() and not credit.row_advantage.any()

    @variants
    def test_equal_siblings_do_not_differ_from_their_parent(self):
        tree = turns([-1, 0, 0, 1, 1, 1], [0, 1, 1, 0.1, 0.5, 0.9], [0, 0, 0, 0.7, 0.7, 0.7])
        credit = functools.partial(estimators.tree_credit, advantage_mode="diff_parent")
        assert self.variant(credit)(tree).turn_advantage[3:].tolist() == [0, 0, 0]

    @variants
    def test_groups_of_equal_rewards_and_of_one(self):
        got = self.variant(estimators.grpo_advantage)(jnp.full(8, 0.7), jnp.array([5] * 7 + [2]))
        assert got[:7].tolist() == [0] * 7
        assert got[7] == pytest.approx(0.7, abs=1e-5)

    @variants
    def test_rows_are_grouped_by_prompt_in_any_order(self):
        centre = self.variant(functools.partial(estimators.grpo_advantage, divide_by_std=False))
        assert centre(jnp.array([1.0, 0, 1, 1]), jnp.array([9, 4, 4, 9])).tolist() == [
            0,
            -0.5,
            0.5,
            0,
        ]

    @variants
    def test_a_long_episode_counts_once_in_the_baseline(self):
        credit = self.variant(functools.partial(estimators.grpo_credit, divide_by_std=False))
        got = credit(turns([-1, 0, 0, 2, 3], reward=[0, 1, 0, 0, 0]))
        assert got.row_advantage.tolist() == [0, 0.5, 0, 0, -0.5]


class LossTest(chex.TestCase):
    @variants
    def test_a_turn_is_clipped_as_a_whole(self):
        # Turn 1 has δ = 0, though its tokens moved. Turn 2 has δ = 0.1 and is clipped at 1.004.
        new, mask = jnp.array([[0.5, -0.5, 7, 0.1]]), jnp.array([[1, 1, 0, 1]])
        ids, weights = estimators.turn_ids_from_mask(mask), mask / 3

        def loss(new):
            return estimators.turn_loss(new, 0 * new, jnp.ones_like(new), ids, weights).loss

        value, grad = self.variant(jax.value_and_grad(loss))(new)
        assert value == pytest.approx(-3.004 / 3)
        np.testing.assert_allclose(grad, [[-1 / 3, -1 / 3, 0, 0]], rtol=1e-6)

    @variants
    def test_kl_penalty(self):
        new, reference = jnp.array([[-1.0, -30.0]]), jnp.array([[-2.0, -1.0]])
        got = self.variant(estimators.kl_penalty)(new, reference, jnp.array([[1, 0.5]]))
        assert got == pytest.approx(np.exp(-1) + 0.5 * 10)

    @variants
    @parameterized.named_parameters(*LOSSES)
    def test_untrained_places_are_never_read(self, loss):
        mask = jnp.array([[0, 0, 1, 1, 0, 0, 0, 1]])
        arrays = np.random.default_rng(0).normal(size=(3, 1, 8)).astype(np.float32)
        run = self.variant(functools.partial(loss_and_grad, loss))
        for junk in (-np.inf, np.nan, 50):
            chex.assert_trees_all_equal(
                run(*jnp.where(mask, arrays, junk), mask), run(*arrays, mask)
            )

    @variants
    @parameterized.named_parameters(*LOSSES)
    def test_an_empty_mask_gives_zeros(self, loss):
        junk, mask = jnp.full((2, 3), -jnp.inf), jnp.zeros((2, 3))

        def run(x):
            return [loss_and_grad(loss, x, x, x, mask, name) for name in AGGREGATIONS]

        assert not any(np.any(x) for x in jax.tree.leaves(self.variant(run)(junk)))

    @variants
    def test_weights_of_the_whole_batch_make_split_losses_add_up(self):
        mask, advantages = jnp.array([[1, 0, 0], [1, 1, 1]]), jnp.array([[-4.0] * 3, [0] * 3])
        weights = self.variant(lambda x: estimators.token_weights(x, "token-mean"))(mask)
        arrays = 0 * advantages, 0 * advantages, advantages, mask - 1, np.asarray(weights)
        assert sum(estimators.turn_loss(*(x[[i], :] for x in arrays)).loss for i in (0, 1)) == 1


def test_an_empty_row_is_not_counted():
    weights = estimators.token_weights(np.array([[1, 1], [0, 0]]), "seq-mean-token-mean")
    assert weights.tolist() == [[0.5, 0.5], [0, 0]]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="value_mode is 'best'"):
        estimators.tree_credit(turns([-1, 0]), value_mode="best")
    with pytest.raises(AssertionError, match="different shapes"):
        estimators.tree_credit(turns([-1, 0], reward=[1.0]))
