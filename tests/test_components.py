"""Experts, text stores and predictors."""

import json
import time

import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax.base.errors import UsageError
from tests import toys
from tests.servers import serving


def test_an_expert_counts_its_calls_and_those_that_fail_or_are_late():
    def script(messages):
        text = messages[-1]["content"]
        time.sleep(5 if text == "slow" else 0)
        return {"a": "A", "slow": "S", "number": 3}[text]

    expert = arl.Expert(script, timeout=0.3)
    assert expert.ask_all(["a", "unknown", "slow", "number"]) == ["A", None, None, None]
    assert expert([{"role": "user", "content": "a"}]) == "A"
    with pytest.raises(RuntimeError, match="KeyError"):
        expert("unknown")
    assert (expert.calls, expert.failures) == (6, 4)


def test_a_served_expert_gets_its_key_and_tool_results_as_a_users_messages(monkeypatch):
    monkeypatch.setenv("EXPERT_API_KEY", "secret")
    with serving(lambda body: {"choices": [{"message": {"content": "Hi"}}]}) as (url, requests):
        expert = arl.Expert(f"{url}/v1", model="big", max_tokens=9)
        assert expert([{"role": "tool", "content": "page", "history": True}]) == "Hi"
    (request,) = requests
    messages = [{"role": "user", "content": "page"}]
    assert request.body == {"model": "big", "max_tokens": 9, "messages": messages}
    assert request.path == "/v1/chat/completions"
    assert request.headers["Authorization"] == "Bearer secret"


def test_a_frozen_model_is_an_expert_whose_overlong_prompts_fail():
    params = toys.scripted({toys.ANY: ["a"], "a": ["c"], "c": [toys.END]})
    expert = arl.Expert(toys.model(params), max_tokens=8)
    assert expert.ask_all(["q", "q" * 500, "r"]) == ["ac", None, "ac"]


@pytest.mark.parametrize("source", [7, "no_colon", lambda: ""])
def test_what_cannot_be_an_expert_is_refused(source):
    with pytest.raises(UsageError, match="expert"):
        arl.Expert(source)


def texts(entries):
    return [entry["text"] for entry in entries]


def test_a_full_store_evicts_only_for_a_higher_score_and_never_edits_its_old_state():
    store = arl.TextStore(capacity=2)
    full = store.add(store.add(store.init(), "a", 1), "b", 2)
    snapshot = json.dumps(full)
    assert texts(store.entries(store.add(full, "c", 1))) == ["b", "a"]
    assert texts(store.entries(store.add(full, "c", 3))) == ["c", "b"]
    assert [x["score"] for x in store.entries(store.add(full, "a", 5))] == [5, 2]
    assert json.dumps(full) == snapshot


def test_a_store_finds_entries_by_their_keys():
    store, state = arl.TextStore(capacity=9), arl.TextStore(9).init()
    for text, key, score in [("x", "red door", 1), ("y", "red room", 9), ("x", "blue", 5)]:
        state = store.add(state, text, score, key=key)
    assert [x["key"] for x in store.nearest(state, "red door", 3)] == [
        "red door",
        "red room",
        "blue",
    ]
    assert texts(store.nearest(state, "red door", 3, at_least=0.6)) == ["x"]  # The next has ½.


def test_a_logistic_predictor_starts_at_a_half_and_finds_each_items_rate():
    predictor = arl.Predictor(logistic=True, learning_rate=0.1)
    features = np.eye(3)
    np.testing.assert_array_equal(predictor.predict(predictor.init(), features), [[0.5] * 3])
    state, loss = predictor.fit(predictor.init(), features, [0.1, 0.5, 0.8], updates=300)
    assert loss == pytest.approx(np.log(2))
    np.testing.assert_allclose(predictor.predict(state, features), [[0.1, 0.5, 0.8]], atol=0.01)


def test_a_predictor_goes_on_exactly_from_json_and_its_slow_copy_lags():
    predictor = arl.Predictor(heads=2, width=16, slow_rate=0.01)
    features, targets = [[0, 0], [0, 1], [1, 0], [1, 1]], [[0, 1, 1, 0], [2, 2, 2, 2]]
    half, _ = predictor.fit(None, features, targets, updates=150)
    resumed, _ = predictor.fit(json.loads(json.dumps(half)), features, targets, updates=150)
    assert resumed == predictor.fit(half, features, targets, updates=150)[0]
    np.testing.assert_allclose(predictor.predict(resumed, features), targets, atol=0.05)
    assert predictor.predict(half, features, slow=True)[1].max() < 1.8
    with pytest.raises(UsageError, match="had 2"):
        predictor.predict(half, [[1, 2, 3]])
    with pytest.raises(UsageError, match="finite"):
        predictor.fit(half, features, [0, 0, 0, np.nan])
