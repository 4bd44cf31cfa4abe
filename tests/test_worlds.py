"""Stateful environments: forks, per-turn rewards, and contexts that are rebuilt."""

import dataclasses
import itertools
import random
import threading
import zlib

import numpy as np
import pytest

from agentrl_jax import estimators
from agentrl_jax.agents.demonstrations import begin, demonstrate
from agentrl_jax.agents.program import try_start
from agentrl_jax.base.errors import Halt, UsageError
from agentrl_jax.envs import Environment, Move, Step
from agentrl_jax.envs.environment import refuse_side_effects
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.memory import from_memory
from agentrl_jax.methods.credit import give_credit
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.training.examples import batch_of, chain
from tests import reference, toys
from tests.test_update import learner_for
from tests.toys import ANY, CONFIG, END, json_call, play, roomy


class Walk:
    """Shows the actions so far and a seeded digit. `x` pays 1, and `z` ends it."""

    open = 0

    def reset(self, task, seed):
        Walk.open += 1
        self.rng, self.trail = random.Random(seed), ""
        return "go"

    async def step(self, action):
        self.trail += action
        if action == "!":
            raise RuntimeError
        over = action == "z"
        return Step(f"{self.trail}{self.rng.randrange(10)}", action == "x", over, over)

    def close(self):
        Walk.open -= 1


def walk(**changes):
    return Environment(**{"world": Walk, "system_prompt": ""} | changes)


def act(*actions):
    return [f"<action>{action}</action>" for action in actions]


def walker():
    """Takes the actions x, y and z at random."""
    follows = {ANY: ["<action>"], "<action>": ["x", "y", "z"]} | dict.fromkeys(
        "xyz", ("</action>",)
    )
    return toys.scripted(follows, noise=0.01)


@pytest.mark.parametrize("fork", ["copy", "replay"])
def test_every_branch_continues_from_its_own_fork_point(fork):
    Walk.open, using = 0, toys.rules(walk(fork=fork))
    rollouts, _ = toys.grow(walker(), trees=3, growth=Growth(3, 2, 2), using=using)
    assert fork == "copy" or Walk.open == 0
    assert max(np.bincount(r.tree.parent[r.tree.parent > 0]).max() for r in rollouts) > 1
    ends = set()
    for rollout in rollouts:
        task, tree, scores = rollout.task, rollout.tree, rollout.scores
        for leaf, episode in rollout.episodes.items():
            actions = [text[len("<action>")] for text in episode.texts("assistant")]
            rng = random.Random(zlib.crc32(task.question.encode()))
            seen = ["".join(actions[: i + 1]) + str(rng.randrange(10)) for i in range(len(actions))]
            paid = [action == "x" for action in actions]
            assert episode.texts("tool") == seen
            assert tree.data["turn_reward"][list(tree.paths[leaf][1:])].tolist() == paid
            assert (tree.reward[leaf], scores[leaf].em) == (sum(paid), actions[-1] == "z")
            ends.add(episode.end)
    assert ends == {End.FINISHED, End.OUT_OF_TURNS}


def test_a_replay_that_diverges_stops_the_rollout():
    class Drifting(Walk):
        def reset(self, task, seed):
            return super().reset(task, next(seeds))

    seeds, using = itertools.count(), toys.rules(walk(world=Drifting, fork="replay"))
    with pytest.raises(Halt, match="diverged at action 1"):
        toys.grow(walker(), trees=3, growth=Growth(3, 2, 2), using=using)


def test_a_world_that_cannot_fork_is_never_replayed():
    class Counted(Walk):
        async def step(self, action):
            taken.append(action)
            return await super().step(action)

    taken, env = [], walk(world=Counted, fork=None)
    _, counts = toys.grow(walker(), growth=Growth(6), using=toys.rules(env))
    assert len(taken) == counts["tool_calls"] > 6
    with pytest.raises(UsageError, match="world has side effects"):
        refuse_side_effects(env)


def test_stopping_early_costs_each_turn_left_and_a_crash_is_not_scored():
    rules = roomy(walk())
    assert toys.score(rules, play(rules, *act("x", "x"), END)).reward == 2 - 1
    assert toys.score(rules, play(rules, END)).reward == -3
    crashed = play(rules, *act("x", "!"))
    assert crashed.state.episode.end == End.TOOL_FAILURE
    finish = rules.resume(crashed.state, toys.run_jobs(crashed.request.jobs)).request
    assert finish.score is None and finish.error.startswith("The world failed: RuntimeError")


def test_several_actions_in_a_turn_run_in_order_until_the_end():
    calls = "".join(json_call("action", action=action) for action in "xxzx")
    episode = play(roomy(walk(protocol="json")), calls + END).state.episode
    assert [text[:-1] for text in episode.texts("tool")] == ["x", "xx", "xxz"]
    assert (episode.turn_rewards, episode.end) == ((2,), End.FINISHED)


def test_a_world_that_cannot_be_copied_or_reset_is_named():
    class Locked(Walk):
        def reset(self, task, seed):
            self.lock = threading.Lock()
            return task.columns["opening"]

    rules = roomy(walk(world=Locked))
    with pytest.raises(Halt, match=r"reset failed: KeyError.*test_worlds.py, line"):
        try_start(rules, toys.task(), timeout=30)
    with pytest.raises(Halt, match='fork="replay"'):
        begin(rules, dataclasses.replace(toys.task(), columns={"opening": ""}))


def last_seen(task, episode):
    return episode.texts("tool")[-1] * 12


def test_a_rebuilt_context_hides_the_past_from_sampler_and_trainer_alike():
    using = toys.rules(walk(context=last_seen), max_response_tokens=256, max_turns=4)
    rollouts, _ = toys.grow(params := walker(), trees=3, growth=Growth(3, 2, 2), using=using)
    trees = [rollout.tree for rollout in rollouts]
    longest = max(tree.path_length(leaf) for tree in trees for leaf in tree.leaves)
    assert longest > CONFIG.max_position_embeddings
    for tree in trees:
        for node, path in list(tree.paths.items())[1:]:
            own, seen = tree.span(node), path if len(path) == 2 else [node]
            tokens = np.concatenate([tree.tokens[tree.span(n)] for n in seen])
            assert toys.text(tokens).startswith("<bos>") and toys.text(tokens).count("user") == 1
            fresh = reference.logprobs(CONFIG, params, tokens)[-tree.length[node] :]
            np.testing.assert_allclose(tree.logprobs[own], fresh * tree.sampled[own], atol=2e-5)

    learner, batch = learner_for(), give_credit(batch_of(trees, 256), estimators.tree_credit)
    (minibatch,) = learner.pack(batch, trees=3)
    state = learner.init()._replace(params=params)
    _, metrics = learner.update(state, minibatch, on_policy=True, learning_rate=0.0)
    assert minibatch.trained_tokens > 100 and metrics["logprob_gap"] < 1e-5


def test_a_demonstration_is_rebuilt_like_a_rollout():
    moves = [Move("action", {"action": action}) for action in "xyz"]
    env = walk(context=last_seen, demonstrate=lambda task, rng: moves)
    tree = chain(demonstrate(roomy(env), toys.task(), random.Random(0)))
    assert list(tree.contexts.values()) == [(0,), (0, 1), (2,), (3,)]
    assert toys.text(tree.tokens[tree.sampled]) == "".join(act(*"xyz"))


def test_the_built_in_memory_keeps_the_opening_and_idling_is_scored_as_such():
    rules = roomy(walk(context=from_memory))
    step = play(rules, "<think>hm</think><action>x</action>")
    assert "Where?\n\ngo\n<action>x</action>\nx" in toys.text(step.request.context.tokens)
    idle = play(rules, END, state=step.state)
    assert rules.notes(step.state, idle.state).annotations == {"score": -1}
