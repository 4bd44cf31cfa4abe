"""The blocks of the presets that have a stage of their own, and of the baselines, by hand."""

import ast
import collections
import dataclasses
import itertools
import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax import envs, estimators, testing
from agentrl_jax.base.errors import UsageError
from agentrl_jax.estimators import allocation
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.methods.blocks import CREDITS, LOSSES
from agentrl_jax.methods.stages import distilling, probes
from agentrl_jax.methods.stages.stage import Context
from agentrl_jax.methods.table import RECIPES
from agentrl_jax.models import decoder
from agentrl_jax.rollout.batch import Batch, Rollout
from agentrl_jax.tree.tree import Node, Tree
from tests import toys
from tests.commands import agentrl, weights

SYSTEMS = Path(__file__).parents[1] / "experiments/systems"
close = lambda got, wanted: np.testing.assert_allclose(got, wanted, atol=1e-5)  # noqa: E731


def chains(rewards):
    parent = jnp.array([-1] + [0] * len(rewards))
    return estimators.Turns(parent, jnp.zeros(len(parent)), jnp.array([0.0, *rewards]))


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("rloo", [1, -1 / 3, -1 / 3, -1 / 3]),
        ("dr_grpo", [0.75, -0.25, -0.25, -0.25]),
        ("maxrl", [3, -1, -1, -1]),
    ],
)
def test_the_baselines_advantages(name, wanted):
    credit = arl.preset(name).credit
    np.testing.assert_allclose(credit(chains([1, 0, 0, 0])).row_advantage[1:], wanted, atol=1e-4)
    assert not credit(chains([0, 0])).row_advantage.any()


@pytest.mark.parametrize("name", ["leave_one_out", "over_mean", "chunk", "imitation"])
def test_the_credits_pass_the_public_check(name):
    testing.check_credit(CREDITS[name].function)


@pytest.mark.parametrize("name", ["plain", "cispo", "chunk", "future"])
def test_the_losses_pass_the_public_check(name):
    testing.check_loss(LOSSES[name].function)


def gradient(name, ratios, advantages, turn_ids, **more):
    (term,) = arl.preset(name).objective.terms
    old = jnp.full((1, len(ratios)), -3.0)
    rest = jnp.array([advantages], float), jnp.array([turn_ids]), jnp.ones_like(old)
    new = old + jnp.log(jnp.array([ratios]))
    return jax.grad(lambda x: term.loss(x, old, *rest, **more).loss)(new)[0]


def test_cispo_caps_the_weight_and_keeps_the_gradient():
    close(gradient("cispo", [0.5, 9, 9], [1, 1, -1], [0, 0, 0]), [-0.5, -4, 4])


def test_ipa_damps_only_bad_turns_that_became_rare_and_masks_a_mismatch():
    sampler = jnp.array([[-3.0] * 5 + [-4.0]])
    ratios, advantages = [0.25, 1, 0.25, 1, 4, 1], [2, 2, -1, -1, -1, 1]
    got = gradient("ipa", ratios, advantages, [0, 0, 1, 1, 2, 3], sampler_logprobs=sampler)
    close(got, [-2, -2, 0.5, 0.5, 1, 0])


def test_appo_drops_a_row_that_passes_the_cap_twice():
    assert gradient("appo", [1, 5, 1], [-1] * 3, [0] * 3).any()
    assert not gradient("appo", [1, 5, 5], [-1] * 3, [0] * 3).any()


def test_ipa_discounts_the_centred_outcome_and_imitates_given_turns():
    given = {"given": jnp.array([0.0, 1, 0, 0, 0])}
    reward = jnp.array([0.0, 0, 0, 1, 0])
    turns = estimators.Turns(jnp.array([-1, 0, 1, 2, 0]), jnp.zeros(5), reward, annotations=given)
    close(arl.preset("ipa", gamma=0.5).credit(turns).turn_advantage, [0, 0.1, 0.25, 0.5, -0.5])


@pytest.mark.parametrize("seed", range(8))
def test_both_solvers_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    chances, budget = rng.uniform(0.02, 0.98, 4), int(rng.integers(2, 14))

    def mixed(counts):
        return sum(m and 1 - v**m - (1 - v) ** m for v, m in zip(chances, counts, strict=True))

    allowed = [x for x in itertools.product([0, 2, 3, 4, 5], repeat=4) if sum(x) <= budget]
    counts = allocation.root_counts(chances, budget, most=5)
    assert tuple(counts) in allowed and mixed(counts) == pytest.approx(max(map(mixed, allowed)))

    def flipped(counts):
        return (1 - chances ** np.array(counts)).sum()

    allowed = [x for x in itertools.product(range(5), repeat=4) if sum(x) <= budget]
    allowed = [x for x in allowed if sum(x[:2]) <= 4 and sum(x[2:]) <= 4]
    counts = allocation.prefix_counts(chances.tolist(), "aabb", budget, most=4)
    assert tuple(counts) in allowed and flipped(counts) == pytest.approx(max(map(flipped, allowed)))


def taught(turns, reward):
    """A chain whose tokens have these values of log π_teacher − log π_old, turn by turn."""
    nodes = {0: Node(-1, [1], [False], [0.0])}
    for i, turn in enumerate(turns, 1):
        nodes[i] = Node(i - 1, [1] * len(turn), [True] * len(turn), [0.0] * len(turn), reward)
    gaps = np.float32([0, *itertools.chain(*turns)])
    return Rollout(toys.task(), Tree.build(nodes, 9), {}, {}, {"teacher": gaps, "advantage": gaps})


def test_turn_opd_cuts_at_the_centroid_until_successes_go_deeper_and_evens_out_turns():
    stage = distilling.TurnBudget("teacher", warm_up=1, probe_every=4, even_until=4)

    def at(step, state, *rollouts):
        context = Context(step, None, None, None, None, {}, None)
        limits = stage.around_growing(lambda **limits: limits, state, context)()
        batch = Batch(rollouts, {}, collections.Counter(), 1.0, 99)
        return limits, *stage.apply(batch, state, context)

    limits, _, state = at(1, stage.init(), taught([[-1], [5], [-1], [-1], [-1]], 0))
    assert (limits, state["depth"]) == ({}, 2)  # (0 + 2 + 3 + 4) / 4, and nothing for turn 1.
    limits, batch, same = at(2, state, taught([[1], [1, 1, 1]], 1))
    assert (limits, same) == ({"cut_after": 3}, state)
    close(batch[0].per_token["advantage"][1:], [1.5, 5 / 6, 5 / 6, 5 / 6])
    limits, _, state = at(4, state, *[taught([[0]] * 8, 1)] * 8)
    assert limits == {} and state["depth"] == pytest.approx(0.7 * 2 + 0.3 * 7)


def test_dgpo_pulls_only_failures_to_the_teacher():
    stage = distilling.GuidedCritic("teacher", 0.5, 0.0, guidance=0.5, trace_decay=0.5)
    values = np.float32([0, 0.25, 0.5])
    close(stage._advantages(taught([[2], [4]], 1), values), [0, 0.25 + 0.25, 0.5])
    close(stage._advantages(taught([[2], [4]], 0), values), [0, 1.25 + 0.75, 1.5])


def test_a_nodes_state_is_what_the_head_reads_before_its_childs_first_token():
    params, tree = toys.random_params(), toys.random_tree(np.random.default_rng(0))
    scorer = Scorer(toys.model(params), 512)
    (states,) = probes.states_after_nodes(scorer, params, [tree])
    (logprobs,) = scorer.trees(params, [tree], 1.0)
    predicted = jax.nn.log_softmax(states @ decoder.output_weights(params).T)
    firsts = tree.start[1:]
    np.testing.assert_allclose(
        predicted[tree.parent[1:], tree.tokens[firsts]], logprobs[firsts], atol=1e-4
    )


STEP = {"max_turns": 3, "max_prompt_tokens": 64, "max_turn_tokens": 8, "prompts_per_step": 2}
STEP |= {"micro_batch_tokens": 256, "decode_slots": 16, "deterministic": True, "mesh": "data=1"}
STEP |= {"tensorboard": False, "learning_rate": 1e-3}
STORE = arl.TextStore(capacity=2)


def train(model, folder, method, steps, env=None):
    tasks = [toys.task(i) for i in range(8)]
    return arl.train(
        model, env or toys.toy_env(), tasks, method, run_dir=folder, steps=steps, **STEP
    )


def test_dagger_trains_on_the_experts_reply_in_every_state_and_on_nothing_else(
    toy_folder, tmp_path
):
    def expert(messages):
        return f"<search>{'z' * len(messages)}</search>"

    method = arl.preset("dagger", chains=4, stage_args={"expert": expert, "fade_steps": 2})
    last = train(toy_folder, tmp_path, method, 2)
    assert last["expert_share"] == 0.5 and last["expert_labels"] > 0
    depths = set()
    for tree in json.loads((tmp_path / "trees/2.json").read_text()):
        depth_of = {None: -1}
        for node in tree["nodes"]:
            depth = depth_of[node["id"]] = depth_of[node["parent"]] + 1
            for text in (part["text"] for part in node["parts"] if part["sampled"]):
                assert text.startswith(f"<search>{'z' * (2 * depth - 1)}") and text[8:9] == "z"
                depths.add(depth)
    assert depths >= {1, 2, 3}


@dataclasses.dataclass(frozen=True)
class Remember(arl.Stage):
    """Keeps the last two steps as texts, and lets a predictor of the reward move the rewards."""

    prefix: str = ""

    def init(self):
        return {"texts": STORE.init(), "head": None}

    def apply(self, batch, state, context):
        features = np.stack([states[0] for states in context.states(batch)])
        np.testing.assert_allclose(
            features, context.prompt_states([x.task for x in batch]), 0, 1e-4
        )
        head, loss = arl.Predictor().fit(state["head"], features, [1, 0])
        trees = [dataclasses.replace(x, reward=x.reward * loss) for x in batch.trees]
        texts = STORE.add(state["texts"], f"{self.prefix}{context.step}", context.step)
        return batch.with_trees(trees), {"texts": texts, "head": head}


def test_a_users_stage_resumes_exactly_and_its_store_is_exported(toy_folder, tmp_path):
    settings = {"stage": f"{__name__}:Remember", "stage_args": '{"prefix": "s"}', "chains": 3}
    method = arl.preset("dr_grpo", **settings)
    train(toy_folder, tmp_path / "whole", method, 3)
    train(toy_folder, tmp_path / "cut", method, 2)
    train(toy_folder, tmp_path / "cut", None, 3)
    chex.assert_trees_all_equal(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    arl.export(tmp_path / "cut", tmp_path / "export")
    entries = [{"text": f"s{step}", "score": step, "key": f"s{step}"} for step in (3, 2)]
    wanted = {"format_version": 1, "stores": {"remember.texts": entries}}
    assert json.loads((tmp_path / "export/stores.json").read_text()) == wanted


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("grpo", {"stage": "forks"}, "use token_forks"),
        ("grpo", {"stage": "json:dumps"}, "subclass of Stage"),
        ("grpo", {"stage_args": {"a": 1}}, "needs a `stage`"),
        ("t2po", {"stage_args": {"windw": 1}}, "Did you mean `window`"),
        ("t2po", {"stage_args": {"window": 0}}, "window must be a whole number of at least 1"),
        ("ipa", {"stage_args": {"advance_at": "high"}}, "advance_at must be a number"),
        ("appo", {"rounds": 1}, "whole chains"),
    ],
)
def test_a_bad_stage_is_refused(name, settings, message):
    with pytest.raises(UsageError, match=message):
        arl.preset(name, **settings)


@pytest.mark.parametrize(
    ("name", "message"),
    [("ipa", "demonstrate"), ("dagger", "expert"), ("dgpo", "teacher"), ("turn_opd", "teacher")],
)
def test_what_a_preset_lacks_is_named_before_it_begins(name, message, toy_folder, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(toy_folder, tmp_path / "run", name, 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_is_listed_short_and_on_public_names(name):
    assert name in agentrl("methods")["recipes"]
    source = (SYSTEMS / f"{name}.py").read_text()
    assert len(source.splitlines()) <= 160
    public = {"agentrl_jax": [*arl.__all__, "estimators"], "agentrl_jax.envs": envs.__all__}
    by_alias = {"arl": [*arl.__all__, "testing"], "estimators": estimators.__all__}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("agentrl_jax"):
            assert {alias.name for alias in node.names} <= set(public[node.module])
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in by_alias:
            assert node.attr in by_alias[node.value.id]
