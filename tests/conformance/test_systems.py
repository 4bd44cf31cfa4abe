"""APPO's blocks, and the functions with which the recipes train, against the vectors."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.base.imports import load
from agentrl_jax.methods import predictors
from agentrl_jax.methods.stages import forks
from agentrl_jax.tree.tree import Node, Tree
from tests.conformance.test_family import close

SYSTEMS = Path(__file__).parents[2] / "experiments/systems"


def of_recipe(name):
    return load(f"{SYSTEMS}/{name}", "recipe")


def test_appo(case):
    params, given, expected = case["params"], case["inputs"], case["expected"]
    method = arl.preset("appo", clip_low=params["eps_low"], clip_high=params["eps_high"])
    ratios = given["log_ratio"]
    advantages = {}
    for group in set(given["group"]):
        own = [i for i, x in enumerate(given["group"]) if x == group]
        nodes = {0: Node(-1)}
        for i in own:
            nodes[1 + i] = Node(0, reward=given["outcome"][i])
            nodes[1 + i].add_sampled([0] * len(ratios[i]), [0.0] * len(ratios[i]))
        tree = Tree.build(nodes, 32)
        branches = [x for x in given["branches"] if x["parent"] in own]
        places = [(1 + x["parent"], tree.start[1 + x["parent"]] + x["token"]) for x in branches]
        rewards = [x["outcome"] for x in branches]
        by_token = forks.branch_advantages(tree, [forks.Fork(*x) for x in places], rewards)
        by_turn = np.asarray(jax.jit(method.credit)(tree.turns).turn_advantage)
        advantages |= {i: by_turn[1 + i] + by_token[tree.span(1 + i)] for i in own}
    advantages = [advantages[i] for i in range(len(ratios))]
    close(np.concatenate(advantages), np.concatenate(expected["advantage"]))
    for row, wanted in zip(ratios, expected["future_value"], strict=True):
        got = forks.clipped_future(np.array(row), params["future_gamma"], params["future_clip"])
        close(got, wanted)

    def padded(rows):
        return jnp.array([np.pad(row, (0, 16 - len(row))) for row in rows])

    mask = padded([np.ones(len(row)) for row in ratios])
    rest = estimators.turn_ids_from_mask(mask), estimators.token_weights(mask, "token-mean")
    settings = {name: params[name] for name in ("half_life", "future_weight", "future_clip")}
    (term,) = method.objective.terms

    def loss(logprobs):
        return term.loss(logprobs, 0 * logprobs, padded(advantages), *rest, **settings).loss

    value, gradient = jax.jit(jax.value_and_grad(loss))(padded(ratios))
    close(value, expected["loss"])
    close(gradient, padded(expected["grad"]))


def test_archer(case):
    params, given, expected = case["params"], case["inputs"], case["expected"]
    heads = arl.Predictor(heads=2, learning_rate=0.0, slow_rate=params["tau"])
    count = len(given["reward"])
    q_targets = of_recipe("archer.py:q_targets")
    targets = q_targets(given["reward"], given["done"], given["slow_v_next"], params["gamma"])

    def critic_loss(q, v):
        slow_q = jnp.array(given["slow_q_fresh"])
        return heads._loss(q, targets, 1 / count) + heads._loss(v, slow_q, 1 / count)

    tables = jnp.array(given["q"]), jnp.array(given["v"])
    value, (grad_q, grad_v) = jax.value_and_grad(critic_loss, (0, 1))(*tables)
    close(value, expected["critic_loss"])
    close([grad_q, grad_v], [expected["grad_q"], expected["grad_v"]])

    advantages = of_recipe("archer.py:advantages")(given["q_fresh"], given["v"])[:, None]
    (term,) = arl.preset("dagger").objective.terms  # The loss `plain`.
    mask = np.ones((count, 1))
    rest = estimators.turn_ids_from_mask(mask), estimators.token_weights(mask, "seq-mean-token-sum")
    actor_loss = jax.value_and_grad(lambda x: term.loss(x, x, advantages, *rest).loss)
    value, gradient = actor_loss(jnp.array(given["logprob"])[:, None])
    close(value, expected["actor_loss"])
    close(gradient[:, 0], expected["grad_logprob"])

    def layers(weights):
        weight = np.tile(np.float32(weights)[:, None], (2, 1, 1))
        return [{"weight": weight, "bias": np.zeros((2, 1, 1), np.float32)}]

    features = np.eye(len(given["weights"]))
    arrays = heads._read(None, len(features))
    arrays = arrays._replace(layers=layers(given["weights"]), slow=layers(given["slow_weights"]))
    state, _ = heads.fit(predictors._written(arrays), features, np.zeros(len(features)))
    close(heads.predict(state, features, slow=True)[0], expected["new_slow_weights"])


def test_actguide(case):
    table = case["inputs"]["reward"]
    probed = [[] for _ in table]

    def probe(middles):
        for task, count in middles.items():
            probed[task].append(count)
        return [table[task][count] for task, count in middles.items()]

    counts = [len(rewards) - 1 for rewards in table]
    found = of_recipe("actguide.py:fewest_actions")(counts, probe, case["params"]["rounds"])
    assert {"k": found, "probed": probed} == case["expected"]


def test_slim(case):
    given, expected = case["inputs"], case["expected"]
    lifecycle = of_recipe("slim.py:Lifecycle")(**case["params"])
    skill = {"score": 0.0, **of_recipe("slim.py:NEW")}
    for audit, utility in enumerate(expected["utility"]):
        tasks, without = given["tasks"][audit], given["success_without"][audit]
        failures = ["failed"] * (tasks - given["solved"][audit])
        skill, retires, wanted = lifecycle.audited(skill, tasks, failures, without, 0.0)
        close(skill["score"], utility)
        got = retires, bool(wanted), len(skill["failures"])
        assert got == tuple(expected[name][audit] for name in ("retired", "expanded", "failures"))
