"""The real Agents SDK, LangGraph and smolagents on the endpoint, and OpenEnv's real server."""

import concurrent.futures
import dataclasses
import shlex
import socket
import subprocess
import time
from pathlib import Path

import jax
import optax
import pytest

import agentrl_jax as arl
from agentrl_jax.agents.demonstrations import begin
from tests import toys
from tests.heavy.test_llama_cpp import is_ready
from tests.hosting import play

HERE = Path(__file__).parent / "frameworks"
PYTHON = Path(__file__).parents[2] / ".venv-agents/bin/python"


def on(*arguments):
    return arl.make_env(
        agent_command=shlex.join(map(str, [PYTHON, HERE / "agents_on.py", *arguments]))
    )


@pytest.mark.parametrize("how", ["whole", "stream"])
@pytest.mark.parametrize("framework", ["agents_sdk", "langgraph"])
def test_a_framework_calls_its_tool_and_keeps_the_sampled_ids(framework, how):
    call = '<tool_call>{"arguments":{"country":"France"},  "name":"capital"}</tool_call>'
    played = play(on(framework, how), call, "Paris", timeout=120)
    assert played.finish.score, played.finish.error
    assert played.finish.score.reward == 1 and played.events == ["tool_calls"]
    observed = toys.text(played.prompts[1][len(played.prompts[0]) :])
    assert observed.startswith(call) and "<tool_response>\nParis, in France\n" in observed


@pytest.mark.parametrize("how", ["whole", "stream"])
def test_smolagents_rewrites_its_history(how):
    first = ' "capital", "arguments": {"country": "France"}}</tool_call>'
    last = ' "final_answer", "arguments": {"answer": "Paris"}}</tool_call>'
    limits = {"max_prompt_tokens": 9000, "max_response_tokens": 20000}
    played = play(on("smolagents", how), first, last, timeout=120, **limits)
    assert played.finish.score, played.finish.error
    assert played.finish.score.reward == 1 and "new_contexts" in played.events
    assert "Observation:" in played.samples[0].stop_strings
    assert "Paris, in France" in toys.text(played.prompts[1])


@pytest.mark.parametrize("framework", ["agents_sdk", "langgraph", "smolagents"])
def test_a_framework_is_trained_on_what_was_sampled(framework):
    config = dataclasses.replace(toys.CONFIG, max_position_embeddings=16384)
    model = toys.model(toys.random_params(), config)
    method = arl.preset("at2po", chains=2, rounds=1, branches=1)
    limits = {"max_prompt_tokens": 6000, "max_turns": 1, "max_turn_tokens": 8}
    sampler = arl.Sampler(model, on(framework), method.growth, limits=limits, decode_slots=4)
    objective = dataclasses.replace(method.objective, needs_advantage=False)
    learner = arl.Learner(model, objective, optax.sgd(0))
    state = learner.init()
    batch = sampler.grow(state.policy, [toys.task()], jax.random.key(0))
    assert len(batch[0].scores) == 3, batch[0].failures
    (part,) = learner.pack(arl.give_credit(batch, method.credit), trees=1)
    assert learner.update(state, part, on_policy=True)[1]["logprob_gap"] < 1e-4


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([PYTHON, HERE / "openenv_server.py", str(port)]) as server:
        try:
            while server.poll() is None and not is_ready(f"http://127.0.0.1:{port}"):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_many_paths_share_an_openenv_server_that_allows_one(url):
    env = arl.make_env("openenv", url=url, protocol="json")
    rules = toys.roomy(env)
    (schema,) = rules.dialogue.schemas
    assert list(schema.parameters["properties"]) == ["amount"]

    def add(amount):
        return toys.json_call("action", amount=amount) + toys.END

    def episode(number):
        task = env.generate(f"train/0/{number}")
        total = task.columns["seed"] % 5
        fork = toys.play(rules, add("lots"), add(1), state=begin(rules, task).state).state
        assert fork.world.opening == f"The total is {total}."
        assert fork.episode.texts("tool")[0].startswith("Error: amount: ")
        ends = [toys.play(rules, add(amount), state=fork) for amount in (9 - total, 20)]
        return [toys.score(rules, end).reward for end in ends]

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(episode, range(8))) == [[0, -1]] * 8  # The bad action costs 1.
