"""The offline losses, joint actions and the recipes with roles, against the vectors."""

import itertools
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.agents.demonstrations import Span
from agentrl_jax.estimators.call_credit import CALL_REWARD, HAS_CALL_REWARD
from agentrl_jax.methods.stages.joint import Joint
from agentrl_jax.training import offline
from agentrl_jax.training.conversations import from_first_difference
from tests.conformance.test_family import close
from tests.conformance.test_systems import of_recipe


def summed(side, mask):
    rows = zip(side["logprobs"], side["ref_logprobs"], mask, strict=True)
    return [np.subtract(now, first) @ np.array(trained) for now, first, trained in rows]


def check_pairs(case, masks):
    sums = [summed(case["inputs"][side], masks[side]) for side in masks]
    examples = mock.Mock(log_ratios=lambda state, batch: np.transpose(sums))
    verdict = offline.Dpo(case["params"]["beta"])(None, examples, batch=())
    close(verdict.metrics["loss"], case["expected"]["loss"])
    for side, slopes in zip(masks, verdict.slopes.reshape(-1, 2).T, strict=True):
        rows = zip(slopes, masks[side], case["expected"][f"grad_{side}"], strict=True)
        for slope, mask, wanted in rows:
            close(slope * np.array(mask), wanted)


def test_dpo_loss(case):
    check_pairs(case, {side: case["inputs"][side]["mask"] for side in ("chosen", "rejected")})


def test_segment_dpo(case):
    def spans(side, pair):
        tokens = zip(*(case["inputs"][side][x][pair] for x in ("tokens", "agent")), strict=True)
        runs = itertools.groupby(tokens, key=lambda token: token[1])
        return [Span([token for token, _ in run], bool(is_agent)) for is_agent, run in runs]

    masks = {"chosen": [], "rejected": []}
    for pair in range(len(case["inputs"]["chosen"]["tokens"])):
        rows = from_first_difference([spans(side, pair) for side in masks])
        for side, row in zip(masks, rows, strict=True):
            masks[side].append([int(span.trained) for span in row for _ in span.tokens])
    assert masks == {side: case["expected"][f"mask_{side}"] for side in masks}
    check_pairs(case, masks)


def test_kto_loss(case):
    given, expected = case["inputs"], case["expected"]
    own = summed(given, given["mask"])
    sums = {
        "policy": np.array([*own, *given["mismatched_logprob"]]),
        "reference": np.array([*np.zeros(len(own)), *given["mismatched_ref_logprob"]]),
    }
    state = mock.Mock(policy="policy", reference="reference")
    examples = mock.Mock(context=sys.maxsize, sums=lambda weights, rows: sums[weights])
    batch = [offline.Rendered(0, [[Span([0], True)]], float(x)) for x in given["desirable"]]
    verdict = offline.Kto(**case["params"])(state, examples, batch)
    close(verdict.metrics["loss"], expected["loss"])
    close(verdict.metrics["kl"], expected["z"])
    close(verdict.slopes[:, None] * np.array(given["mask"]), expected["grad"])


def chains(rewards, **fields):
    parent = jnp.array([-1] + [0] * len(rewards))
    return estimators.Turns(parent, jnp.zeros(len(parent)), jnp.array([0.0, *rewards]), **fields)


def test_matpo(case):
    given, expected = case["inputs"], case["expected"]
    team_reward = of_recipe("matpo.py:team_reward")
    planners = [i if planner < 0 else planner for i, planner in enumerate(given["planner"])]
    rewards, advantages = {}, {}
    for i in set(planners):
        workers = [x for x, y in zip(given["format"], given["planner"], strict=True) if y == i]
        rewards[i] = team_reward(given["correct"][i], given["format"][i], workers, **case["params"])
    for group in set(given["group"]):
        own = [i for i in rewards if given["group"][i] == group]
        credit = arl.preset("grpo").credit(chains([rewards[i] for i in own]))
        advantages |= dict(zip(own, credit.row_advantage[1:].tolist(), strict=True))
    close([rewards[i] for i in planners], expected["reward"])
    close([advantages[i] for i in planners], expected["advantage"])


def test_magrpo(case):
    params, given, expected = case["params"], case["inputs"], case["expected"]
    roles, samples = params["agents"], params["samples"]
    actions = [(i,) * roles for i in range(samples)]
    if params["joint_mode"] == "cross":
        actions = list(itertools.product(range(samples), repeat=roles))
    states = [Joint(actions, rewards) for rewards in given["reward"]]
    for state, parent, action in zip(states, given["parent"], given["parent_action"], strict=True):
        if parent >= 0:
            states[parent].children[action] = state
    credit = jax.jit(arl.preset("magrpo").credit)
    for i, state in enumerate(states):
        returns = np.array([state.reply_returns(role, samples) for role in range(roles)])
        close(returns, expected["return"][i])
        ones = np.ones(1 + returns.size, int)
        notes = {CALL_REWARD: np.append(0, returns), HAS_CALL_REWARD: ones}
        role = np.append(0, np.repeat(np.arange(roles), samples))
        turns = chains([0.0] * returns.size, role=role, tokens=ones, annotations=notes)
        close(credit(turns).turn_advantage[1:], np.ravel(expected["advantage"][i]))


def test_unitymas(case):
    given, call_reward = case["inputs"], of_recipe("unitymas.py:call_reward")
    calls = zip(given["role"], given["round"], given["well_formed"], strict=True)
    scores = given["score"], given.get("plan_score")
    rewards = [call_reward(case["params"]["workflow"], *call, *scores) for call in calls]
    close(rewards, case["expected"]["reward"])


def test_hila(case):
    params, given, expected = case["params"], case["inputs"], case["expected"]
    costs = params["defer_cost"], params["write_cost"]
    options = zip(given["action"], given["correct"], strict=True)
    rewards = [of_recipe("hila.py:option_reward")(*option, *costs) for option in options]
    close(rewards, expected["reward"])

    def padded(rows):
        return jnp.array([np.pad(row, (0, 8 - len(row))) for row in rows])

    mask = padded([np.ones(len(row)) for row in given["logprobs"]])
    arrays = padded(given["logprobs"]), padded(given["ref_logprobs"]), mask
    settings = params["clip"], params["kl_weight"], params["entropy_weight"]
    loss_and_gradient = jax.jit(jax.value_and_grad(of_recipe("hila.py:hila_loss")))
    groups = jnp.array(rewards), jnp.array(given["group"])
    loss, gradient = loss_and_gradient(*arrays, *groups, *settings)
    close(loss, expected["loss"])
    close(gradient, padded(expected["grad"]))


def test_epo_explicit(case):
    given, expected = case["inputs"], case["expected"]
    for i, (marked, outcome) in enumerate(zip(given["marked"], given["outcome"], strict=True)):
        weights = of_recipe("epo_explicit.py:hint_weights")(marked, outcome, **case["params"])
        close(weights, expected["weight"][i])
        records = of_recipe("epo_explicit.py:rows_of")([{}] * len(marked), weights)
        turns = list(zip(given["logprobs"][i], records, strict=True))
        batch = [offline.Rendered(0, [[Span(x, True)]], record["weight"]) for x, record in turns]
        slopes = offline.weighted(None, None, batch).slopes
        summed_over_rows = len(batch) * slopes @ [sum(logprobs) for logprobs, _ in turns]
        close(summed_over_rows, expected["episode_loss"][i])


def test_rise(case):
    given, rows_of = case["inputs"], of_recipe("rise.py:rows_of")
    for i, wanted in enumerate(case["expected"]["rows"]):
        rows = rows_of(given["attempts"][i], given["reward"][i], **case["params"])
        assert [row["turns"] for row in rows] == [row["turns"] for row in wanted]
        close([row["weight"] for row in rows], [row["weight"] for row in wanted])
