import random

import pytest

from agentrl_jax.data.documents import Document
from agentrl_jax.data.tasks import Task
from agentrl_jax.envs.bm25 import Bm25
from agentrl_jax.envs.demonstrations import demonstrate
from agentrl_jax.envs.lookup import LookupEnv, facts, lookup_task
from agentrl_jax.envs.search import SearchEnv
from agentrl_jax.text.protocols import JsonProtocol, TagProtocol
from tests import toys

PAGES = [
    Document("Lima", "Lima lies on the Rimac."),
    Document("Peru", "The capital of Peru is Lima."),
    Document("Chile", "Chile borders Peru. " + "Long. " * 300),
]
QUESTION = "Which river crosses the capital of Peru?"


def search_env(protocol=None, results=1):
    return SearchEnv(Bm25(PAGES).search, protocol or TagProtocol({"search": "query"}), results)


def test_search_numbers_and_cuts_its_pages():
    env = search_env(results=3)
    first, second = env.search('"Peru"').split("\nPage 2: ")
    assert first == 'Page 1: "Peru"\nThe capital of Peru is Lima.'
    assert second.startswith('"Chile"') and len(second) == 1000
    assert env.search("the zebra") == env.search("") == "No page matches the query."


@pytest.mark.parametrize(
    ("titles", "queries"), [(("Lima", "Peru"), ["Peru", "Lima"]), ((), [QUESTION])]
)
def test_a_script_searches_for_supporting_titles_or_the_question(titles, queries):
    turns = search_env().script(Task(QUESTION, ("Rimac",), "", {}, titles), random.Random(0))
    assert [turn.call.arguments["query"] for turn in turns[:-1]] == queries


@pytest.mark.parametrize("protocol", [TagProtocol({"search": "query"}), JsonProtocol()])
def test_a_demonstration_earns_the_reward_and_trains_no_page(protocol):
    env, task = search_env(protocol), Task(QUESTION, ("Rimac",), "", {}, ("Lima", "Peru"))
    spans = demonstrate(toys.rules(env, 2000, max_prompt_tokens=999), task, random.Random(0))
    trained = [toys.text(span.tokens) for span in spans if span.trained]
    assert len(trained) == 3 and "Page 1" not in "".join(trained)
    assert "lies on the Rimac" in toys.text(spans[4].tokens)
    assert env.score(task, protocol.empty_result.join(trained), training=True).reward == 1
    for limits in ({"max_prompt_tokens": 9}, {"max_turns": 1}, {"max_turn_tokens": 9}):
        rules = toys.rules(env, 2000, **{"max_prompt_tokens": 999} | limits)
        assert demonstrate(rules, task, random.Random(0)) is None


def test_lookup_questions_are_solved_by_following_their_own_facts():
    tasks = [lookup_task(str(i)) for i in range(300)]
    for task in tasks:
        name, *relations = task.question.rstrip("?").split()
        for relation in relations:
            words = LookupEnv().tools(task)["search"](name).split()
            name = words[words.index(relation) + 1]
        assert (name,) == task.answers
    assert {task.source for task in tasks} == {"1_hop", "2_hop", "3_hop"}
    assert len({str(facts(task, "Bado")) for task in tasks}) > 290


def test_most_lookup_demonstrations_are_wrong():
    env, rng, tasks = LookupEnv(), random.Random(0), [lookup_task(str(i)) for i in range(1000)]
    right = sum(env.score(t, env.script(t, rng)[-1].text, training=False).em for t in tasks)
    assert 330 < right < 450  # 20% solve, and stopping early spares the quarter with one hop.
