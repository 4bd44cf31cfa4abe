"""Joint actions, and a critic for each policy."""

import dataclasses
import statistics

import jax.numpy as jnp
import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.agents.hosted.transcript import _split_thinking
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Environment, Role, Task
from agentrl_jax.estimators.call_credit import CALL_REWARD, HAS_CALL_REWARD
from tests.test_preferences import QUICK, metrics_of

ROLES = {"left": Role(max_tokens=2), "right": Role(max_tokens=2, policy="other")}
SMALL = QUICK | {
    "prompts_per_step": 1,
    "max_turns": 3,
    "decode_slots": 16,
    "max_response_tokens": 64,
}


def earned(*replies):
    left, right = (_split_thinking(reply)[1].strip() for reply in replies)
    return sum(left.encode()) % 5 * (sum(right.encode()) % 3)


def two_rounds(task, team):
    for _ in range(2):
        left, right = team.ask("left", "L?"), team.ask("right", "R?")
        team.reward(right, earned(left.text, right.text))
    return 0.0


@dataclasses.dataclass(frozen=True)
class Keep(arl.Stage):
    """Keeps the batch of each policy's update, with its credit."""

    kept: list

    def around_updates(self, update, context):
        def keep_and_update(state, batch):
            self.kept.append(batch)
            return update(state, batch)

        return keep_and_update


def train(warm, folder, method, program=two_rounds, steps=1, **options):
    kept = []
    method = dataclasses.replace(method, stages=[*method.stages, Keep(kept)])
    env = Environment(program=program, roles=ROLES)
    arl.train(warm, env, [Task("?")], method, run_dir=folder, steps=steps, **SMALL | options)
    return kept


def replies(rollout, round):
    """By chain, the texts of both roles in a round."""
    leaves = sorted(rollout.episodes, key=lambda leaf: rollout.tree.turns.path[leaf])
    return [
        [x.strip() for x in rollout.episodes[leaf].texts("assistant")][2 * round :][:2]
        for leaf in leaves
    ]


@pytest.mark.parametrize(("cross", "states"), [(False, 1 + 3), (True, 1 + 9)])
def test_a_reply_earns_the_returns_of_its_joint_actions(cross, states, warm, tmp_path):
    method = arl.preset("magrpo", chains=3, stage_args={"cross": cross})
    batch, _ = train(warm, tmp_path, method, temperature=3.0, mini_batch_prompts=16)
    root, *children = batch
    assert len(batch) == states

    def pairs(rollout, round):
        said = replies(rollout, round)
        numbers = [(i, j) for i in range(3) for j in range(3) if cross or i == j]
        return {(i, j): (said[i][0], said[j][1]) for i, j in numbers}

    later = {
        tuple(replies(child, 0)[0]): statistics.fmean(earned(*x) for x in pairs(child, 1).values())
        for child in children
    }
    returns = {action: earned(*x) + later[x] for action, x in pairs(root, 0).items()}
    assert len(later) == states - 1 and len(set(returns.values())) > 1
    chains = sorted(root.tree.leaves, key=lambda leaf: root.tree.turns.path[leaf])
    for role in range(2):
        wanted = np.array([sum(returns[x] for x in returns if x[role] == i) for i in range(3)])
        turns = [root.tree.paths[leaf][1 + role] for leaf in chains]
        np.testing.assert_allclose(root.per_turn["value"][turns], wanted, rtol=1e-5)
        advantages = (wanted - wanted.mean()) / wanted.std()
        np.testing.assert_allclose(root.per_turn["advantage"][turns], advantages, atol=1e-4)
    assert all(len(root.tree.paths[leaf]) == 3 for leaf in chains)
    for child in children:
        first_round = list(child.tree.paths[child.tree.leaves[0]][1:3])
        assert not child.tree.sampled_counts[first_round].any()


def test_a_state_that_is_good_enough_has_no_children(warm, tmp_path):
    method = arl.preset("magrpo", chains=3, stage_args={"stop_above": -1})
    batch, _ = train(warm, tmp_path, method)
    assert len(batch) == 1


def test_a_role_that_speaks_twice_in_a_round_is_refused(warm, tmp_path):
    def twice(task, team):
        return len([team.ask("left", "L?"), team.ask("left", "L?")])

    with pytest.raises(UsageError, match="every role once"):
        train(warm, tmp_path, arl.preset("magrpo", chains=3), twice)


def test_a_call_is_its_own_sample_with_its_own_reward_or_else_the_episodes():
    notes = {CALL_REWARD: jnp.array([0, 2.0, 0]), HAS_CALL_REWARD: jnp.array([0, 1.0, 0])}
    fields = {"tokens": jnp.ones(3, int), "signal": jnp.array([0, 0.5, 4.5]), "annotations": notes}
    turns = estimators.Turns(jnp.array([-1, 0, 1]), jnp.zeros(3), jnp.array([0, 0, 5.0]), **fields)
    credit = arl.preset("unitymas").credit(turns)
    np.testing.assert_allclose(credit.value_target[1:], [2, 5])
    np.testing.assert_allclose(credit.turn_advantage, [0, 0.5**0.5, -(0.5**0.5)], atol=1e-6)


def test_each_policy_has_a_critic(warm, tmp_path):
    def opposed(task, team):
        team.reward(team.ask("left", "?"), 1.0)
        team.reward(right := team.ask("right", "?"), -1.0)
        return len(right.text)

    method = arl.preset("unitymas", chains=3, critic_learning_rate=1e-3)
    *_, batch = train(warm, tmp_path, method, opposed, steps=2, learning_rate=0)
    (rollout,) = batch
    left, right = (rollout.per_turn["value"][rollout.turns_of(role)] for role in ROLES)
    assert left.min() > 0.01  # Both see the same prompt, so one critic would give them one value.
    np.testing.assert_allclose(right, -left, rtol=1e-3)
    last = metrics_of(tmp_path)[-1]
    assert last["policy_other_value_loss"] == pytest.approx((1 - left[0]) ** 2, rel=1e-3)


def test_evaluate_plays_each_role_with_its_own_policy(warm, tmp_path):
    def only_the_right_learns(task, team):
        left, right = team.ask("left", "?"), team.ask("right", "?")
        team.reward(left, 0.0)
        team.reward(right, sum(right.text.encode()))
        return {"reward": 0, "agree": left.text == right.text}

    method = arl.preset("magrpo", chains=3, stage="none")
    train(warm, tmp_path, method, only_the_right_learns, learning_rate=1.0, temperature=3.0)
    env = Environment(program=only_the_right_learns, roles=ROLES)
    models = [arl.load_model(x, mesh="data=1", dtype="float32") for x in (warm, tmp_path)]
    scores = [arl.evaluate(x, env, [Task("?")], decode_slots=16, max_turns=3) for x in models]
    assert [x["reward_agree"] for x in scores] == [1, 0]
