"""Trees that a user's code plays: branching by replay, roles, and several policies."""

import dataclasses
import itertools
import json
import random
import time

import chex
import jax
import numpy as np
import openai
import optax
import pytest

import agentrl_jax as arl
from agentrl_jax import estimators
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Environment, Role
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.policies import Policies
from agentrl_jax.runs.drawing import draw_tree, tree_html
from agentrl_jax.training.policy import open_policy
from tests import reference, toys
from tests.commands import agentrl, host_params, weights
from tests.hosting import play, prompt, turn

WEIGHTS = toys.random_params(0)
OTHER_WEIGHTS = toys.random_params(1)
LIMITS = {"max_turns": 3, "max_prompt_tokens": 64, "max_response_tokens": 200, "max_turn_tokens": 4}
# Two chains. Then the first gets a sibling for its second turn, and the second for its third.
TREE = Growth(2, 1, 2, lambda turns, key, count: np.array([2, 7]))


def grow(env, growth=TREE, params=WEIGHTS, limits=LIMITS, **options):
    sampler = arl.Sampler(toys.model(), env, growth, limits=limits, decode_slots=4, **options)
    return sampler.grow(params, [toys.task()], jax.random.key(0))


def seen_by(tree, node):
    return np.concatenate([tree.tokens[tree.span(each)] for each in tree.contexts[node]])


def assert_sampled_by(params, tree, node):
    """The recorded log-probabilities are those of a plain pass over the turn's context."""
    own = reference.logprobs(toys.CONFIG, params, seen_by(tree, node))[-tree.length[node] :]
    span = tree.span(node)
    assert tree.sampled[span].any()
    np.testing.assert_allclose(tree.logprobs[span], own * tree.sampled[span], atol=2e-5)


def talker(runs, noise=lambda: ""):
    """Goes on once, and then starts again from a summary. Each run logs its replies."""

    def agent(task, base_url, api_key):
        replies = []
        runs.append(replies)
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:

            def ask(*texts):
                roles = itertools.cycle(["user", "assistant"])
                messages = [{"role": next(roles), "content": text} for text in texts]
                reply = client.chat.completions.create(model="m", messages=messages)
                replies.append(reply.choices[0].message.content)
                return replies[-1]

            question = task.question + noise()
            ask(ask(question, ask(question), "more"))
        return len("".join(replies))

    return agent


def test_a_branch_replays_its_past_and_samples_from_there():
    runs = []
    batch = grow(Environment(agent=talker(runs)))
    (tree,) = batch.trees
    paths = sorted(tree.paths[leaf] for leaf in tree.leaves)
    assert paths == [(0, 1, 2, 3), (0, 1, 10, 11), (0, 5, 6, 7), (0, 5, 6, 15)]

    def reply(node):
        return toys.chat().decode(tree.at_sampled(node, tree.tokens).tolist()).strip()

    assert sorted(runs) == sorted([reply(node) for node in path[1:]] for path in paths)
    for path in paths:
        assert tree.context[list(path[1:])].tolist() == [0, path[1], -1]
        assert tree.reward[path[3]] == len("".join(map(reply, path[1:])))
        assert toys.text(seen_by(tree, path[3])).startswith(prompt(turn("user", reply(path[2]))))
        for node in path[1:]:
            assert_sampled_by(WEIGHTS, tree, node)
    assert (batch.metrics["replays"], batch.metrics["diverged_replays"]) == (2, 0)

    learner = arl.Learner(toys.model(WEIGHTS), arl.preset("at2po").objective, optax.sgd(0))
    (part,) = learner.pack(arl.give_credit(batch, estimators.tree_credit), trees=1)
    assert learner.update(learner.init(), part, on_policy=True)[1]["logprob_gap"] < 1e-5


def test_an_agent_that_does_not_repeat_itself_stays_a_chain():
    numbers = itertools.count()
    batch = grow(Environment(agent=talker([], noise=lambda: str(next(numbers)))))
    (tree,) = batch.trees
    assert sorted(tree.paths) == [0, 1, 2, 3, 5, 6, 7]
    asked = sorted(
        toys.text(seen_by(tree, node)).partition("<|im_end|>")[0][-2:] for node in (1, 5)
    )
    assert asked == ["q0", "q1"]
    for node in (1, 5):
        assert_sampled_by(WEIGHTS, tree, node)
    assert (batch.metrics["diverged_replays"], batch.metrics["failed_episodes"]) == (2, 0)


def test_without_replay_each_chain_runs_once_and_trees_are_refused():
    runs = []
    env = arl.make_env(agent=talker(runs), agent_replay=False)
    assert len(grow(env, Growth(chains=3))[0].scores) == len(runs) == 3
    with pytest.raises(UsageError, match="would run the agent again"):
        grow(env)


def test_a_crash_loses_only_its_episode():
    numbers = itertools.count()
    env = Environment(agent=talker([], noise=lambda: "x" * (1 // next(numbers))))
    (rollout,) = grow(env, Growth(chains=3))
    assert len(rollout.tree.leaves) == 2
    assert ["ZeroDivisionError" in x.error for x in rollout.failures.values()] == [True]


def test_a_stop_string_ends_the_turn_at_the_token_that_completes_it():
    def agent(task, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        for _ in range(2):
            messages = [{"role": "user", "content": "?"}]
            reply = client.chat.completions.create(model="m", messages=messages, stop="xy")
        return len(reply.choices[0].message.content)

    letters = toys.scripted({toys.ANY: ["x", "y", "z"]}, noise=0.01)
    (tree,) = grow(Environment(agent=agent), Growth(chains=6), letters, limits={}).trees
    for node in tree.paths.keys() - {0}:
        text = toys.text(tree.at_sampled(node, tree.tokens))
        assert text.index("xy") == len(text) - 2
        assert node not in tree.leaves or tree.reward[node] == len(text) - 2
        assert_sampled_by(letters, tree, node)


def delegate(task, team):
    plan = team.ask("planner", task.question)

    def work(number):
        time.sleep(random.random() / 50)  # Timing must not change the order of the turns.
        return team.ask("worker", f"{number}")

    notes = team.together(work, range(2))
    team.reward(notes[0], len(notes[0].text))
    return len(team.ask("planner", notes[1].text, after=plan).text)


def test_roles_sample_with_their_policies_in_their_own_contexts():
    roles = {"planner": Role(), "worker": Role(instruction="W", policy="own")}
    both = Policies(WEIGHTS, {"own": OTHER_WEIGHTS})
    batch = grow(Environment(program=delegate, roles=roles), params=both)
    (rollout,) = arl.give_credit(batch, estimators.grpo_credit)
    tree = rollout.tree
    assert len(tree.leaves) == 4 and batch.metrics["diverged_replays"] == 0
    for leaf in tree.leaves:
        _, plan, first, second, answer = tree.paths[leaf]
        assert tree.context[[plan, first, second, answer]].tolist() == [0, -1, -1, plan]
        for number, node in enumerate([first, second]):
            wanted = prompt(turn("system", "W"), turn("user", number))
            assert toys.text(seen_by(tree, node)).startswith(wanted)
            assert_sampled_by(OTHER_WEIGHTS, tree, node)
        assert_sampled_by(WEIGHTS, tree, answer)

    rewards = rollout.call_rewards()
    assert sorted(rewards) == [2, 6, 10]
    values = np.array(list(rewards.values()))
    wanted = np.zeros(len(tree.parent))
    wanted[list(rewards)] = (values - values.mean()) / values.std(ddof=1)
    np.testing.assert_allclose(rollout.per_turn["advantage"], wanted, atol=1e-4)
    assert (batch.metrics["role_planner_calls"], batch.metrics["role_worker_calls"]) == (6, 7)
    assert "worker: " in draw_tree(rollout.described())
    assert "<b>worker</b>" in tree_html(rollout.described())


def test_a_frozen_role_is_not_trained_and_needs_the_same_shape():
    roles = {"planner": Role(), "worker": Role(model=toys.model(OTHER_WEIGHTS))}
    batch = grow(Environment(program=delegate, roles=roles))
    assert batch.metrics["role_worker_tokens"] == 0 < batch.metrics["role_planner_tokens"]
    other = toys.model(config=dataclasses.replace(toys.CONFIG, num_hidden_layers=1))
    with pytest.raises(UsageError, match="another shape"):
        grow(Environment(program=delegate, roles=roles | {"worker": Role(model=other)}))


def test_a_tool_nests_an_episode_and_a_script_takes_no_turn():
    def solve(task, team):
        def hand_over(job: str) -> str:
            """Asks a worker."""
            return team.ask("checker", team.ask("worker", job).text).text

        return team.ask("planner", task.question, tools=[hand_over]).text == "Paris"

    checker = Role(script=lambda messages: messages[-1]["content"].upper())
    env = Environment(
        program=solve, roles={"planner": Role(), "worker": Role(), "checker": checker}
    )
    played = play(env, toys.json_call("hand_over", job="Look"), "a page", "Paris")
    assert [sample.role for sample in played.samples] == ["planner", "worker", "planner"]
    assert toys.text(played.prompts[1]) == prompt(turn("user", "Look"))
    assert "<tool_response>\nA PAGE\n" in toys.text(played.prompts[2])
    assert played.samples[2].context.turn == 1 and played.finish.score.reward == 1


def test_an_agents_model_names_the_role():
    def agent(task, base_url, api_key):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        client.responses.create(model="worker", input="Go")
        client.responses.create(model="gpt", input="Go")

    played = play(arl.make_env(agent=agent, roles='{"worker": {"instruction": "W"}}'), "x")
    assert played.samples[0].role == "worker"
    assert toys.text(played.prompts[0]) == prompt(turn("system", "W"), turn("user", "Go"))
    assert "NotFoundError" in played.finish.error and "Use one of worker" in played.finish.error


def two_policies():
    roles = {"planner": Role(), "worker": Role(policy="worker"), "idle": Role(policy="idle")}
    return Environment(program=delegate, roles=roles)


@pytest.mark.parametrize("lora_rank", [2, pytest.param(0, marks=pytest.mark.slow)])
def test_each_policy_has_its_own_updates_export_and_exact_resume(lora_rank, tmp_path):
    model = toys.write_folder(tmp_path / "model", params=WEIGHTS)
    tasks = tmp_path / "tasks.jsonl"
    tasks.write_text('{"question": "a"}\n{"question": "b"}\n')
    flags = {"env": f"{__name__}:two_policies", "train_data": tasks, "mesh": "data=1", **LIMITS}
    flags |= {"model": model, "method": "grpo", "chains": 3, "prompts_per_step": 2, "kl_weight": 0}
    flags |= {"lora_rank": lora_rank, "learning_rate": 0.01, "deterministic": True}
    flags |= {"decode_slots": 4, "dtype": "float32"}
    last = agentrl("train", run_dir=tmp_path / "straight", steps=2, **flags)
    agentrl("train", run_dir=tmp_path / "resumed", steps=1, **flags)
    agentrl("train", run_dir=tmp_path / "resumed", steps=2)
    assert (last["updates"], last["policy_worker_updates"], last["policy_idle_updates"]) == (
        2,
        1,
        0,
    )
    assert max(last["logprob_gap"], last["policy_worker_logprob_gap"]) < 1e-5

    trained = {}
    for name in ("policy", "worker", "idle"):
        agentrl("export", model=tmp_path / "straight", policy=name, output=tmp_path / name)
        trained[name] = weights(tmp_path / name)
        resumed = host_params(open_policy(str(tmp_path / "resumed"), policy=name))
        chex.assert_trees_all_equal(trained[name], resumed)
    chex.assert_trees_all_equal(trained["idle"], WEIGHTS)
    for one, other in itertools.combinations(trained.values(), 2):
        assert not np.array_equal(one["layers"]["q_proj"], other["layers"]["q_proj"])

    def worked(name, **given):
        given |= {"eval_data": tasks, "predictions": tmp_path / name, "mesh": "data=1"}
        agentrl("eval", decode_slots=4, dtype="float32", **given)
        messages = json.loads((tmp_path / name).read_text().splitlines()[0])["messages"]
        return [message["content"] for message in messages if message.get("name") == "worker"]

    by_export = {"env": flags["env"], **LIMITS}
    of_the_run = worked("run.jsonl", model=tmp_path / "straight")
    assert of_the_run == worked("worker.jsonl", model=tmp_path / "worker", **by_export)
    assert of_the_run != worked("main.jsonl", model=tmp_path / "policy", **by_export)
