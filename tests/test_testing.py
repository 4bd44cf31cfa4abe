"""The checks that users get: ours pass them, and each planted fault fails."""

import itertools

import jax.numpy as jnp
import pytest

from agentrl_jax import estimators, testing
from agentrl_jax.envs import Environment, Move, Step, Task


def test_our_estimators_pass():
    testing.check_credit(estimators.grpo_credit)
    testing.check_branching(estimators.entropy_branching)
    testing.check_loss(estimators.turn_loss)
    testing.check_loss(estimators.ppo_loss)


def credit_of(function):
    return lambda turns: estimators.Credit(*[function(turns.reward)] * 3)


def loss_of(function):
    def loss(logprobs, old, advantages, turn_ids, weights):
        terms = jnp.where(turn_ids >= 0, advantages, 0) * jnp.where(turn_ids >= 0, logprobs, 0)
        return estimators.LossOutput(function(terms, weights, logprobs), 0, 0)

    return loss


@pytest.mark.parametrize(
    ("check", "faulty", "message"),
    [
        (testing.check_credit, credit_of(lambda r: r - r.mean()), "unused values"),
        (testing.check_credit, credit_of(lambda r: r / (r.max() - r.min())), "Equal rewards"),
        (testing.check_branching, lambda turns, key, count: jnp.arange(1, 4), "unused slot"),
        (testing.check_loss, loss_of(lambda t, w, raw: -(w * raw).sum()), "untrained"),
        (testing.check_loss, loss_of(lambda t, w, raw: -t.mean()), "Splitting"),
        (testing.check_loss, loss_of(lambda t, w, raw: (w * t).sum()), "must raise"),
    ],
)
def test_a_faulty_estimator_fails(check, faulty, message):
    with pytest.raises(AssertionError, match=message):
        check(faulty)


class Shared:
    """Its state is in the class, so copies share it."""

    count = itertools.count()

    def reset(self, task, seed):
        return ""

    def step(self, action):
        return Step(str(next(self.count)))


def double(x: int) -> int:
    """Doubles."""
    return 2 * x


@pytest.mark.parametrize(
    ("env", "move", "message"),
    [
        (Environment(world=Shared), Move("action", {"action": "a"}), "A branch at turn 1"),
        (Environment(world=Shared, fork="replay"), Move("action", {"action": "a"}), "A branch"),
        (Environment(tools=[double]), Move("double", {"x": "two"}), "valid integer"),
        (Environment(tools=[double]), Move("triple", {"x": 1}), "triple"),
        (Environment(reward=lambda task, episode: episode.answer and 1), Move(answer="a"), "None"),
    ],
)
def test_a_faulty_environment_fails(env, move, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_environment(env, [Task("?", ("a",))], [move])
