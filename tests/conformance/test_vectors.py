"""The shipped functions against outputs of the authors' code."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from agentrl_jax import estimators
from agentrl_jax.envs.reward import format_flaw, score_response
from agentrl_jax.estimators import groups
from agentrl_jax.estimators.branching import expansion_scores
from agentrl_jax.learner import update
from agentrl_jax.learner.activations import Lengths
from agentrl_jax.learner.forward import Outputs
from agentrl_jax.learner.minibatch import make_minibatch
from agentrl_jax.methods.presets import preset
from agentrl_jax.parallel.replicas import unstack
from agentrl_jax.text.answer_formats import paper_answer
from agentrl_jax.training.examples import batch_of
from agentrl_jax.tree.packing import pack
from agentrl_jax.tree.tree import Node, Tree, fork_point

as_rows = jax.jit(update._as_rows, static_argnums=2)


def turns_of(given):
    reward = [value or 0 for value in given.get("reward", given["entropy"])]
    floats = (np.array(values, float) for values in (given["entropy"], reward))
    return estimators.Turns(np.array(given["parent"]), *floats)


def tree_of(given):
    """In the vectors an observation opens a node. In our trees it closes the node's parent."""
    nodes = {i: Node(parent) for i, parent in enumerate(given["parent"])}
    for i, node in nodes.items():
        node.add_sampled([0] * given["gen_tokens"][i], [0.0] * given["gen_tokens"][i])
        observations = {
            n for n, p in zip(given["obs_tokens"], given["parent"], strict=True) if p == i
        }
        (count,) = observations or {0}
        node.add_given([0] * count)
    return Tree.build(nodes, len(nodes))


def trained_rows(tree, credit, width):
    """The mask and the advantages that a loss receives, in the order of the tree's leaves."""
    batch = batch_of([tree], width).with_column("per_turn", "advantage", [credit.turn_advantage])
    batch = batch.with_column("per_row", "advantage", [credit.row_advantage])
    objective = dataclasses.replace(preset("at2po").objective, needs_advantage=False)
    budget = 4 * max(width, len(tree.tokens), 8 * len(tree.leaves))  # One sequence holds it all.
    (stacked,) = make_minibatch(batch, objective, Lengths(budget, 0, 0), replicas=1).micro_batches
    (micro,) = unstack(stacked)
    rows = as_rows(micro, Outputs(None, None, None), objective.aggregation)
    leaves = pack([tree], budget=budget).origins[0].leaf[0].tolist()
    order = [leaves.index(leaf) for leaf in tree.leaves]
    mask = np.asarray(rows["turn_ids"]) >= 0
    assert mask.sum() == mask[order].sum()
    # The authors cut a row at the limit. Our sampler stops there, so packing never has to.
    return mask[order, :width], np.asarray(rows["advantage"])[order, :width]


def test_tree_credit(case, close):
    given, expected = case["input"], case["expected"]
    modes = [(v, a) for v, table in expected["advantage"].items() for a in [*table, "vanilla"]]
    credit = functools.partial(estimators.tree_credit, normalize_leaves=given["leaf_value_norm"])
    credits = jax.jit(
        lambda turns: {(v, a): credit(turns, value_mode=v, advantage_mode=a) for v, a in modes}
    )(turns_of(given))
    credits = jax.device_get(credits)
    tree = tree_of(given)
    assert tree.leaves == expected["leaf_order"]
    for (value_mode, advantage_mode), got in credits.items():
        close(got.value, expected["value"][value_mode])
        if advantage_mode == "vanilla":
            close(got.row_advantage[tree.leaves], expected["vanilla_advantage"])
        else:
            close(got.turn_advantage, expected["advantage"][value_mode][advantage_mode])
    chosen = credits[given["token_value_mode"], given["token_adv_mode"]]
    mask, advantages = trained_rows(tree, chosen, given["max_response_tokens"])
    assert mask.tolist() == expected["loss_mask"]
    close(advantages, expected["token_advantage"])


def test_expansion(case, close):
    given, expected = case["input"], case["expected"]
    turns, tree, penalty = turns_of(given), tree_of(given), given["branch_penalty"]
    scores = jax.jit(functools.partial(expansion_scores, penalty=penalty))(turns)
    close(scores, [-np.inf if score is None else score for score in expected["score"]])
    choose = functools.partial(estimators.entropy_branching, count=given["k"], penalty=penalty)
    chosen = jax.jit(choose)(turns).tolist()
    assert chosen == expected["chosen"]
    forks = [fork_point(tree.parent[pick]) for pick in chosen]
    assert forks == expected["branch_parent"]
    assert [tree.path_length(fork) for fork in forks] == expected["branch_prefix_tokens"]
    assert [len(tree.paths[fork]) - 1 for fork in forks] == expected["branch_calls_used"]


def check_loss(loss, case, close, *settings, factors=1):
    given, expected = case["input"], case["expected"]
    names = "new_logprobs", "old_logprobs", "advantages", "mask"

    def total(new, old, advantages, mask):
        weights = estimators.token_weights(mask, given.get("aggregation", "seq-mean-token-mean"))
        options = {name: given[name] for name in ("clip_low", "clip_high", *settings)}
        out = loss(
            new, old, advantages * factors, estimators.turn_ids_from_mask(mask), weights, **options
        )
        return out.loss, out

    grad, out = jax.jit(jax.grad(total, has_aux=True))(*(np.array(given[n], float) for n in names))
    close(out.loss, expected["loss"])
    close(grad, expected["grad"])
    close(out.clip_fraction, expected["clip_fraction"], atol=1e-6)
    close(out.approx_kl, expected["approx_kl"])


def test_turn_loss(case, close):
    check_loss(estimators.turn_loss, case, close)


def test_ppo_loss(case, close):
    check_loss(estimators.ppo_loss, case, close, "dual_clip")


def test_gspo_loss(case, close):
    check_loss(estimators.sequence_loss, case, close)


def test_aepo_loss(case, close):
    given = case["input"]
    factors = groups.entropy_factors(
        np.array(given["token_entropy"]), np.array(given["mask"], bool)
    )
    loss = functools.partial(estimators.ppo_loss, keep_gradient=given["balanced_clip"])
    check_loss(loss, case, close, "dual_clip", factors=factors if given["entropy_advantage"] else 1)


def test_grpo_advantage(case, close):
    given = case["input"]
    advantage = functools.partial(estimators.grpo_advantage, divide_by_std=given["divide_by_std"])
    got = jax.jit(advantage)(np.array(given["reward"], float), np.array(given["group"]))
    close(got, case["expected"]["advantage"])


# Right answers to which the authors' scorer pays nothing. docs/concepts/answers.md has the reasons.
RIGHT_AFTER_ALL = {"nested_braces": "Lima", "gold_normalises_to_nothing": "The The"}


def test_reward(case):
    given, expected = case["input"], case["expected"]
    assert (format_flaw(given["response"]) is None) == expected["format_ok"]
    text = given["response"]
    for mode in ("train", "eval"):
        score = score_response(
            text, paper_answer(text), given["gold"], check_format=mode == "train"
        )
        got = dict(zip(("score", "em", "f1", "answer"), dataclasses.astuple(score), strict=False))
        if score.f1 > 0 and "</search>" in text and "</python>" in text:
            got["score"] = score.f1 + 0.1  # The authors' bonus for two tools, which we do not pay.
        if answer := RIGHT_AFTER_ALL.get(case.get("name")):
            assert expected[mode]["score"] == 0
            assert got == {"score": 1, "em": 1, "f1": 1, "answer": answer}
        else:
            assert got == pytest.approx(expected[mode], abs=1e-9)
