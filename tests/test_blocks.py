"""The building blocks that have no vectors, on cases worked by hand."""

import dataclasses
import functools
import math
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest

from agentrl_jax import estimators, testing
from agentrl_jax.agents.demonstrations import begin
from agentrl_jax.cli import train
from agentrl_jax.envs.builtin.lookup import lookup
from agentrl_jax.estimators import expansion, groups, signal_credit, turn_credit
from agentrl_jax.learner.learner import Learner
from agentrl_jax.learner.scoring import Scorer
from agentrl_jax.learner.state import TrainState
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.methods.presets import PRESETS, method_of, preset, with_preset
from agentrl_jax.methods.stages import probes, schedules, signals
from agentrl_jax.methods.stages.stage import Context
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.rollout.sampling import Sampling, top_entropy
from agentrl_jax.training import settings
from agentrl_jax.training.examples import batch_of
from agentrl_jax.tree.rows import trained_turns
from agentrl_jax.tree.tree import Node, Tree
from experiments.presets import early_bird
from tests import reference, toys
from tests.commands import SMALL, agentrl, refusal

close = functools.partial(np.testing.assert_allclose, atol=1e-4)
HALF = math.sqrt(0.5)  # The z-score of either of two values, by the sample deviation.
# Turn 1 has the leaves 2 and 3, and turn 4 the leaf 5.
PARENT, REWARD = [-1, 0, 1, 1, 0, 4], [0, 0, 1, 0, 0, 0]


def turns(parent=PARENT, reward=REWARD, **fields):
    arrays = jax.tree.map(np.array, fields, is_leaf=lambda x: isinstance(x, list))
    return estimators.Turns(
        np.array(parent), np.zeros(len(parent)), np.array(reward, float), **arrays
    )


def advantage(function, *arguments, **fields):
    return jax.jit(function)(turns(*arguments, **fields)).turn_advantage[1:]


def test_a_shared_turn_gets_the_mean_return_of_its_rows():
    own = turns(reward=[0, 0, 3, 1, 0, 0], turn_reward=[0.0, 1, 0, 0, 0, 0])
    close(
        jax.jit(lambda t: estimators.discounted_sum(t, estimators.step_rewards(t), 0.5))(own),
        [0, 1.5, 2, 0, 0, 0],
    )


def test_gagpo_values_states_by_their_mean_return():
    # V is 1/3 at first and 1/2 after turn 1, so with λ = 0 the errors are those below.
    errors, visits = np.array([1 / 6, 1 / 2, -1 / 2, -1 / 3, 0]), [2, 1, 1, 1, 1]
    credit = functools.partial(turn_credit.state_value_credit, gamma=1.0, lam=0.0)
    close(
        advantage(credit, state=[0, 7, 8, 8, 7, 9]),
        errors / np.sqrt(np.average(errors**2, weights=visits)),
    )


def test_gtpo_charges_a_first_turn_without_a_call_and_pays_for_likeness():
    returns = np.array([0.9, 1, -0.1])
    got = advantage(
        turn_credit.return_credit, [-1, 0, 1, 0], [0, 0, 1, 0], called=[False, True, False, False]
    )
    close(got, (returns - returns.mean()) / returns.std(ddof=1))
    close(
        groups.likeness_rewards([1, 1, 0], ["a", "b", "a c"], groups.word_cosine, 0.5),
        [1, 1, 0.5 * HALF / 2],
    )
    assert groups.likeness_rewards([0], ["a"], groups.word_cosine, 0.5) == [0]


def test_tl_grpo_compares_siblings_by_their_own_scores():
    close(
        advantage(turn_credit.sibling_credit, annotations={"score": [0.0, 0, 1, 5, 1, 9]}),
        [-HALF, -HALF, HALF, HALF, 0],
    )


def test_murphy_credits_an_attempt_with_its_best_retry():
    # The attempt of turns 1 and 2 fails, and is retried by 3 and by 4. The attempt 5 fails too.
    got = advantage(
        turn_credit.attempt_credit,
        [-1, 0, 1, 2, 2, 0],
        [0, 0, 0, 1, 0, 0],
        ended=[False, False, *[True] * 4],
    )
    close(got, [HALF, HALF, HALF, -HALF, -HALF])


def test_infopo_gives_half_its_weight_when_outcomes_tie():
    # Per token the gains are 1, 1 and 3: z-scores of −1/√3 and 2/√3.
    fields = {"signal": [0.0, 2, 0, 3, 0], "tokens": [0, 2, 1, 1, 1]}
    got = advantage(signal_credit.information_credit, [-1, 0, 1, 0, 3], [0] * 5, **fields)
    close(got, 0.1 * 0.5 * np.array([-1, 0, 2, 0]) / math.sqrt(3))


def test_turn_means_rows_of_first_sight_and_schedules():
    close(
        estimators.token_weights(np.array([[1, 1, 0, 1], [1, 0, 0, 0]]), "turn-mean") * 6,
        [[1, 1, 0, 2], [2, 0, 0, 0]],
    )
    tree = Tree.build({i: Node(parent) for i, parent in enumerate(PARENT)}, 6)
    assert trained_turns(tree, turns_once=True) == {2: (1, 2), 3: (3,), 5: (4, 5)}
    assert [groups.turn_cap([5, 8], 2, step) for step in range(1, 6)] == [5, 5, 8, 8, 8]
    assert [groups.length_penalty(n, 100, 20) for n in (10, 80, 90, 100)] == [0, 0, -0.5, -1]


def applied(stage, tree, scorer, rules, state=None):
    """The batch of one tree after a stage, and the stage's state."""
    batch = batch_of([tree], 128).with_rollouts([Rollout(toys.task(), tree, {}, {})])
    context = Context(
        step=1,
        rng=np.random.default_rng(0),
        train_state=TrainState(toys.random_params(), None),
        scorer=scorer,
        rules=rules,
        frozen={},
        store=None,
    )
    return stage.apply(batch, state, context)


def test_the_corridor_compares_each_depth_with_its_own_past():
    def corridor(history, max_turns):
        batch, history = applied(stage, tree, scorer, toys.rules(max_turns=max_turns), history)
        return batch.metrics["outside_corridor"], history

    tree, scorer = toys.random_tree(np.random.default_rng(1), 2), mock.Mock()
    scorer.trees.return_value = [np.full(len(tree.tokens), 3.0)]
    (stage,) = (x for x in preset("epo").stages if isinstance(x, schedules.Corridor))
    assert corridor([], max_turns=1) == (0, [[3, 1]])
    assert corridor([[2, 2]], max_turns=1) == (1, [[5, 3]])
    assert corridor([[2, 2]], max_turns=2)[0] == 0
    # The first turn is in the second half of the step's cap of 1, though not of `max_turns`.
    _, stage = preset("epo", turn_caps="1,6").stages
    assert corridor([[2, 2]], max_turns=6)[0] == 1


def picks(function, own, keys=1, **options):
    keys, count = jax.random.split(jax.random.key(0), keys), options.pop("count", 4)
    return np.asarray(
        jax.jit(jax.vmap(lambda key: function(own, key, count=count, **options)))(keys)
    )


def test_tree_grpo_tl_grpo_and_murphy_pick_their_turns():
    drawn = picks(expansion.subtree_branching, turns(origin=[0, 0, 0, 0, 1, 1]), 50, chains=2)
    assert (set(drawn[:, ::2].flat), set(drawn[:, 1::2].flat)) == ({1, 2}, {4, 5})
    assert picks(
        expansion.every_turn_branching, turns([-1, 0, 1], [0] * 3), count=6, each=2
    ).tolist() == [[1, 1, 2, 2, -1, -1]]
    assert picks(expansion.failure_branching, turns(ended=[True] * 6), each=2).tolist() == [
        [3, 3, 5, 5]
    ]


def test_arpo_copies_a_live_path_by_its_rise_in_entropy():
    def chain(h):
        return turns([-1, 0, 1, 2], [0] * 4, head_entropy=[0.0, 1, h, 1])

    def first_pick(own, round, budget=9, **options):
        return picks(
            expansion.adaptive_branching, own, 2000, round=round, budget=budget, **options
        )[:, 0]

    assert np.mean(first_pick(chain(2), 1) == 2) == pytest.approx(0.5, abs=0.03)
    assert np.mean(first_pick(chain(2), 2) == 3) == pytest.approx(0.7, abs=0.03)
    assert set(first_pick(chain(2), 3)) == {0} and set(first_pick(chain(2), 1, budget=1)) == {-1}
    # A path was added in round 1, so the chance is that of (u + 0.2)·0.5 ≥ 0.5.
    added = turns(
        [-1, 0, 1, 2, 1],
        [0] * 5,
        head_entropy=[0.0, 1, 2, 1, 1],
        path=[0, 0, 0, 0, 1],
        round=[0, 0, 0, 0, 1],
    )
    assert np.mean(first_pick(added, 2, damping=0.5) == 3) == pytest.approx(0.2, abs=0.03)
    # ⌊8·σ((1 − 3)/2)⌋ + 1 = 3 chains.
    split = picks(expansion.adaptive_branching, chain(7), round=1, budget=8, split_budget=True)
    assert split.tolist() == [[0, 0, -1, -1]]


def test_head_entropy_counts_ten_tokens_and_the_sampled_one():
    terms = top_entropy(np.zeros((1, 20)), np.array([0, 0]), np.array([0, 19]), Sampling())
    close(terms, [10 / 20, 11 / 20])


@pytest.fixture(scope="module")
def scoring():
    """A tree, its signal by stage, the plain mean log-probability of tokens, the sizes scored."""
    params, tree = toys.random_params(), toys.random_tree(np.random.default_rng(4), 7)
    scorer = mock.Mock(wraps=Scorer(toys.model(), micro_batch_tokens=1024))

    def score(stage, rules):
        batch, _ = applied(stage, tree, scorer, rules)
        sizes.append(sum(len(probe.tokens) for probe in scorer.trees.call_args.args[1]))
        return batch[0].per_turn["signal"]

    def mean(context, tokens):
        return reference.logprobs(toys.CONFIG, params, np.array([*context, *tokens]))[
            len(context) :
        ].mean()

    sizes = []
    return tree, score, mean, sizes


def test_the_gold_answer_after_every_turn_costs_only_its_own_tokens(scoring):
    (tree, score, mean, sizes), encode = scoring, toys.chat().tokenizer.encode
    gains = score(signals.AnswerGain(of_logs=True), toys.rules())
    lead, inner = encode("<think></think><answer>\\boxed{"), set(tree.paths) - set(tree.leaves)
    after = {node: mean([*toys.path(tree, node), *lead], encode("gold")) for node in inner}
    close(gains, [after[n] - after[tree.parent[n]] if n in inner - {0} else 0 for n in range(7)])
    assert len(inner) > 2 and sizes[-1] == sum(tree.length[n] + len(lead) + 4 for n in inner)


def test_an_observations_gain_and_a_hints_evidence(scoring):
    (tree, score, mean, _), rules = scoring, toys.rules(toys.toy_env(hint=lambda task: "psst"))
    said = {n: tree.tokens[tree.span(n)][tree.sampled[tree.span(n)]] for n in tree.paths}
    gains, evidence = score(signals.ObservationGain(), rules), score(signals.HintEvidence(), rules)
    prompt = toys.chat().prompt([{"role": "user", "content": "psst\n\nq"}])
    for node in list(tree.paths)[1:]:
        seen, hidden = toys.path(tree, node), tree.length[node] - len(said[node])
        blind = [
            *seen[: len(seen) - hidden],
            *toys.chat().tokenizer.encode("No information")[:hidden],
        ]
        later = [
            mean(seen, said[n]) - mean(blind, said[n]) for n in np.flatnonzero(tree.parent == node)
        ]
        close(gains[node], np.mean(later or [0]))
        hinted = mean([*prompt, *toys.path(tree, tree.parent[node])[tree.length[0] :]], said[node])
        close(
            evidence[node],
            hinted * len(said[node]) - tree.logprobs[tree.span(node)].sum(),
            atol=1e-3,
        )


def test_lookup_scores_the_move_that_is_due():
    task = (env := lookup()).generate("eval/1")
    chain, rules, scores = task.columns["chain"], toys.roomy(env), []
    state, right = begin(rules, task).state, f"<answer>\\boxed{{{chain[-1]}}}</answer>{toys.END}"
    assert rules.notes(state, toys.play(rules, right, state=state).state).annotations == {
        "score": 0
    }
    for turn in (*(f"<search>{name}</search>" for name in ("nobody", *chain[:-1])), right):
        before, state = state, toys.play(rules, turn, state=state).state
        scores.append(rules.notes(before, state).annotations["score"])
    assert scores == [0, *[1] * len(chain)]


@pytest.mark.slow
def test_a_method_of_ones_own_is_checked_recorded_and_resumed(warm, tmp_path):
    testing.check_credit(early_bird.credit)
    method = f"{early_bird.__file__}:METHOD"
    first = agentrl("train", model=warm, run_dir=tmp_path, method=method, steps=1, **SMALL)
    recorded = (tmp_path / "config.flags").read_text().split("\n")
    assert {
        f"--credit={early_bird.__file__}:credit",
        '--credit_args={"decay": 0.9}',
        "--loss=ppo",
    } < {*recorded}
    assert first["advantage_size"] > 0 and agentrl("train", run_dir=tmp_path, steps=2)["step"] == 2


def test_every_preset_builds_and_is_listed_and_documented():
    page = (Path(__file__).parents[1] / "docs/reference/presets.md").read_text()
    assert agentrl("methods")["methods"] == list(PRESETS) and len(PRESETS) == 45
    for name, flags in PRESETS.items():
        assert method_of(train.FLAGS.defaults | flags) and f"\n| `{name}` |" in page
        assert flags.keys() <= train.FLAGS.defaults.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method=igpo --signal=hint", "cannot read --signal=hint"),
        ("--signal=hint", "Nothing reads"),
        ("--method=infopo --clip_beta=0.3", "needs a gain"),
        ("--method=tl_grpo --credit=grpo", "earn no reward"),
        ("--method=murphy --credit=grpo", "Only --credit=attempt"),
        ("--replay=2", "whole chains"),
        ("--gamma=0.9", "no use for --gamma"),
        ("--method=scaling_inter --max_turns=4", "passes --max_turns"),
        ("--method=starpo_s --prompts_per_step=3", "keeps none"),
        ("--method=dapo --max_response_tokens=99", "--length_buffer below"),
        ("--method=opd", "--teacher=MODEL"),
        ("--method=igpo --env=sokoban", "tasks with answers"),
        ("--method=igpo --rebuild_context", "rebuilt each turn"),
        ("--method=agentopsd --env=sokoban", "`hint`"),
        ("--method=murphy --env=sokoban", "`feedback`"),
        ("--credit=tre", "--credit=tre: use tree"),
        ("--method=os:sep", "dictionary of flags"),
        ('--credit=experiments.presets.early_bird:credit --credit_args={"dcay":1}', "'dcay'"),
    ],
)
def test_what_makes_no_sense_is_refused_at_the_start(
    arguments, message, toy_folder, tmp_path, capsys
):
    flags = f"--model={toy_folder}", f"--run_dir={tmp_path / 'run'}", "--env=lookup"
    assert message in refusal(capsys, "train", *flags, *arguments.split())
    assert not (tmp_path / "run").exists()


def test_a_replaced_block_takes_none_of_the_presets_settings():
    assert with_preset({"method": "gigpo"})["invalid_cost"] == 0.1
    assert "invalid_cost" not in with_preset({"method": "gigpo", "credit": "state_value"})


def test_a_turn_that_is_trained_once_gets_the_mean_of_its_rows():
    tree = Tree.build({i: Node(parent) for i, parent in enumerate(PARENT)}, 6)
    by_turn, by_row = {"advantage": np.zeros(6)}, {"advantage": np.array([0, 0, 3, -1, 0, 5])}
    rollout = Rollout(toys.task(), tree, {}, {}, per_turn=by_turn, per_row=by_row)
    close(rollout.turn_advantages()[1:], [1, 3, -1, 5, 5])


def test_the_placeholder_keeps_the_observations_frame_and_length():
    rules = toys.roomy(toys.toy_env(lambda query: "y" * 25, "json"))
    (node := Node(0)).add_sampled(toys.ids(toys.END), [0.0])
    node.add_given(rules.dialogue.protocol.results(["y" * 25], closed=True))
    blind = toys.text(probes._blinded(node, rules))
    assert blind == toys.text(node.tokens).replace("y" * 25, "No information found.....")


@dataclasses.dataclass
class ConstantCredit:
    """Like any dataclass that is not frozen, it has no hash."""

    advantage: float

    def __call__(self, turns):
        zeros = 0 * turns.reward
        return estimators.Credit(zeros, zeros + self.advantage, zeros)


@dataclasses.dataclass
class ScaledLoss:
    scale: float

    def __call__(self, logprobs, old, advantages, turn_ids, weights):
        return estimators.ppo_loss(logprobs, old, self.scale * advantages, turn_ids, weights)


CREDIT, LOSS = ConstantCredit(2.0), ScaledLoss(3.0)


@pytest.mark.parametrize(
    ("credit", "loss"), [(CREDIT, LOSS), (f"{__name__}:CREDIT", f"{__name__}:LOSS")]
)
def test_a_credit_and_a_loss_may_be_objects_without_a_hash(credit, loss):
    method = preset("at2po", credit=credit, loss=loss)
    batch = batch_of([toys.random_tree(np.random.default_rng(0))], 96)
    assert give_credit(batch, CREDIT).metrics["advantage_size"] == 2
    learner = Learner(toys.model(), method.objective, optax.sgd(0.0), micro_batch_tokens=256)
    (minibatch,) = learner.pack(give_credit(batch, method.credit), trees=1)
    _, metrics = learner.update(learner.init(), minibatch, on_policy=True)
    close(metrics["loss"], -2 * 3)


SPELT_LOOSELY = {"turn_caps": 3, "divide_by_std": 0, "chains": np.int64(4), "corpus": Path("/wiki")}


def test_a_users_preset_is_read_as_its_flags_would_be():
    values = settings.with_preset({"method": f"{__name__}:SPELT_LOOSELY"})
    read = [repr(values[name]) for name in SPELT_LOOSELY]
    assert read == ["'3'", "False", "4", "'/wiki'"]
