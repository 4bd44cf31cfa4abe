"""A program of one's own: roles, contexts and stops."""

import jax
import numpy as np
import pytest

from agentrl_jax.agents.program import (
    CONTINUE,
    Context,
    Finish,
    Program,
    Sample,
    Stops,
    Transition,
)
from agentrl_jax.base.errors import Halt
from agentrl_jax.envs.episode import End
from agentrl_jax.envs.reward import Score
from agentrl_jax.rollout.growth import Growth
from agentrl_jax.rollout.sampler import Sampler
from agentrl_jax.serving.completions import Segment
from agentrl_jax.serving.loop import play
from tests import reference, toys
from tests.toys import CONFIG

PROMPT = list(range(10, 30))
NEVER = Stops()
AT_EVEN_IDS = Stops(tokens=tuple(range(0, CONFIG.vocab_size, 2)))
POLICY_WEIGHTS = toys.random_params(0)
WORKER_WEIGHTS = toys.random_params(1)


class Delegation(Program):
    """A planner writes, a worker reads only that, and the planner goes on with the worker's text.

    The state is what each turn has sampled.
    """

    def __init__(self, worker_sees=None):
        super().__init__(
            depth=3,
            context=64,
            longest_prompt=len(PROMPT),
            longest_response=64,
            stops=[NEVER, AT_EVEN_IDS],
            roles=["planner", "worker"],
        )
        self.worker_sees = worker_sees

    def start(self, task, mode=None):
        return Transition((), Sample("planner", CONTINUE, NEVER, 5), PROMPT, opens_turn=True)

    def resume(self, state, result):
        state = (*state, list(result.tokens))
        if len(state) == 1:
            request = Sample("worker", Context(self.worker_sees, state[0]), NEVER, 6)
        elif len(state) == 2:
            request = Sample("planner", Context(1, state[1]), AT_EVEN_IDS, 12)
        else:
            return Transition(state, Finish(End.FINISHED, Score(len(state[2]))))
        return Transition(state, request, opens_turn=True)


def grow(program, frozen):
    growth = Growth(2, 1, 3, lambda turns, key, count: np.array([1, 2, 3]))
    sampler = Sampler(
        toys.model(), program, growth, sampling={"top_k": 3}, frozen=frozen, decode_slots=4
    )
    return sampler.grow(POLICY_WEIGHTS, [toys.task()] * 2, jax.random.key(0), version=7)


def assert_logprobs(tree, node, seen):
    span = tree.span(node)
    fresh = reference.logprobs(CONFIG, POLICY_WEIGHTS, [*seen, *tree.tokens[span]])[len(seen) :]
    np.testing.assert_allclose(tree.logprobs[span], fresh * tree.sampled[span], atol=2e-5)


@pytest.mark.parametrize("is_frozen", [True, False])
def test_each_role_samples_with_its_weights_in_its_context(is_frozen):
    batch = grow(Delegation(), {"worker": WORKER_WEIGHTS} if is_frozen else None)
    assert [len(tree.leaves) for tree in batch.trees] == [5, 5]
    for tree in batch.trees:
        for leaf in tree.leaves:
            _, plan, work, answer = tree.paths[leaf]
            turns = [plan, work, answer]
            planned, worked, answered = (tree.tokens[tree.span(node)].tolist() for node in turns)
            assert tree.context[turns].tolist() == [0, -1, plan]
            assert tree.data["role"][turns].tolist() == [0, 1, 0]
            assert tree.data["version"][turns].tolist() == [7, 0 if is_frozen else 7, 7]
            assert tree.sampled_counts[turns].tolist() == [
                5,
                0 if is_frozen else 6,
                tree.reward[leaf],
            ]
            assert (worked[:5], answered[:6]) == (planned, worked[5:])
            assert [token % 2 for token in answered[6:]] == [1] * (len(answered) - 7) + [0]

            assert_logprobs(tree, plan, PROMPT)
            assert_logprobs(tree, work, [])
            assert_logprobs(tree, answer, [*PROMPT, *planned])
            weights = WORKER_WEIGHTS if is_frozen else POLICY_WEIGHTS
            logits = reference.logits(CONFIG, weights, np.array(worked))[4:-1]
            for token, likeliest in zip(worked[5:], np.argsort(logits)[:, -3:], strict=True):
                assert token in likeliest
    assert batch.metrics["sampled_tokens"] == sum(tree.sampled.sum() for tree in batch.trees)


def test_a_frozen_role_cannot_read_the_policys_cache():
    with pytest.raises(Halt, match="other weights have read"):
        grow(Delegation(worker_sees=0), {"worker": WORKER_WEIGHTS})


@pytest.mark.parametrize(
    ("size", "value", "message"),
    [("depth", 2, "more turns than its depth"), ("context", 40, "12 tokens after 31")],
)
def test_a_program_that_outgrows_its_sizes_is_stopped(size, value, message):
    program = Delegation()
    setattr(program, size, value)
    with pytest.raises(Halt, match=message):
        grow(program, None)


def test_a_server_is_sent_the_same_contexts():
    asked = []

    def server(context, budget, stops):
        asked.append(context)
        return Segment([len(asked)] * 2, stopped=True, exact=True)

    finish = play(Delegation(), server, toys.task(), tool_timeout=1).finish
    assert asked == [PROMPT, [1, 1], [*PROMPT, 1, 1, 2, 2]]
    assert finish.score.reward == 2
