"""The built-in environments that need no other process."""

import random

import gymnasium
import pytest

from agentrl_jax import testing
from agentrl_jax.agents.demonstrations import begin, demonstrate
from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.documents import Document
from agentrl_jax.envs import Environment, GymWorld, Move, Step, Task
from agentrl_jax.envs.builtin import gym, lookup, sokoban
from agentrl_jax.envs.builtin.search import search
from agentrl_jax.tools.bm25 import Bm25
from tests import toys

PAGES = [
    Document("Lima", "Lima lies on the Rimac."),
    Document("Peru", "The capital of Peru is Lima."),
    Document("Chile", "Chile borders Peru. " + "Long. " * 300),
]
QUESTION = "Which river crosses the capital of Peru?"
TWO_HOPS = Task(QUESTION, ("Rimac",), "", {"supporting_facts": [["Lima", 0], ["Peru", 0]]})


def search_env(protocol="tags", results=1):
    return search(Bm25(PAGES).search, results, protocol)


def test_search_numbers_and_cuts_its_pages():
    (find,) = search_env(results=3).tools
    first, second = find('"Peru"').split("\nPage 2: ")
    assert first == 'Page 1: "Peru"\nThe capital of Peru is Lima.'
    assert second.startswith('"Chile"') and len(second) == 1000
    assert find("the zebra") == find("") == "No page matches the query."


def test_search_r1_sees_its_own_observations_and_answers_in_its_own_tags():
    rules = toys.roomy(search_env("search_r1"))
    step = toys.play(rules, "<search> Rimac </search>")
    page = 'Doc 1(Title: "Lima") Lima lies on the Rimac.'
    assert toys.text(step.tokens) == f"\n\n<information>{page}</information>\n\n"
    step = toys.play(rules, "<answer> Paris </answer>" + toys.END, state=step.state)
    assert toys.score(rules, step).reward == 1


@pytest.mark.parametrize(
    ("task", "queries"), [(TWO_HOPS, ["Peru", "Lima"]), (Task(QUESTION, ("Rimac",)), [QUESTION])]
)
def test_a_script_searches_for_supporting_titles_or_the_question(task, queries):
    *moves, _ = search_env().demonstrate(task, random.Random(0))
    assert [move.arguments["query"] for move in moves] == queries


@pytest.mark.parametrize("protocol", ["tags", "search_r1", "json"])
def test_a_demonstration_earns_the_reward_and_trains_no_page(protocol):
    env = search_env(protocol)
    spans = demonstrate(toys.roomy(env), TWO_HOPS, random.Random(0))
    trained = [toys.text(span.tokens) for span in spans if span.trained]
    assert len(trained) == 3 and "lies on" not in "".join(trained)
    assert "lies on the Rimac" in toys.text(spans[4].tokens)
    assert testing.check_environment(env, [TWO_HOPS]) == [1]
    for limits in ({"max_prompt_tokens": 9}, {"max_turns": 1}, {"max_turn_tokens": 9}):
        assert demonstrate(toys.roomy(env, **limits), TWO_HOPS, random.Random(0)) is None


def test_lookup_questions_are_solved_by_following_their_own_facts():
    tasks = [lookup.lookup_task(str(i)) for i in range(300)]
    for task in tasks:
        name, *relations = task.question.rstrip("?").split()
        for relation in relations:
            words = lookup.page(task, name).split()
            name = words[words.index(relation) + 1]
        assert (name,) == task.answers
    assert {task.source for task in tasks} == {"1_hop", "2_hop", "3_hop"}
    assert len({str(lookup.facts(task, "Bado")) for task in tasks}) > 290


def test_a_harder_lookup_has_long_chains_and_names_and_dead_ends_that_lead_nowhere():
    env = lookup.lookup(max_hops=6, name_tokens=2, distractors=3, dead_ends=0.5)
    tasks, forks, hops = [env.generate(str(i)) for i in range(300)], 0, 0
    for task in tasks:
        name, *relations = task.question.rstrip("?").split()
        for hop, relation in enumerate(relations, 1):
            shown = lookup.facts(task, name)
            assert {own for own, _ in shown} == set(lookup.POOLS)
            values = [value for own, value in shown if own == relation]
            (name,) = (value for value in values if lookup.page(task, value) != "unknown")
            assert sum(map(str.isupper, name)) == 2
            forks, hops = forks + len(values) - 1, hops + (hop < len(relations))
        assert (name,) == task.answers and len(values) == 1
    assert {task.source for task in tasks} == {f"{n}_hop" for n in range(1, 7)}
    assert forks / hops == pytest.approx(0.5, abs=0.06)
    alone = lookup.lookup(distractors=0).generate("0")
    assert len(lookup.facts(alone, alone.question.split()[0])) == 1


@pytest.mark.parametrize("distractors", [0, 2])
def test_a_demonstration_tries_the_other_value_after_a_dead_end(distractors):
    env, rng = lookup.lookup(max_hops=4, distractors=distractors, dead_ends=1), random.Random(0)
    recovered = 0
    for task in map(env.generate, map(str, range(300))):
        *searches, last = lookup.demonstrate(task, rng)
        pages = [lookup.page(task, move.arguments["query"]) for move in searches]
        recovered += "unknown" in pages and last.answer in task.answers
    assert 20 < recovered < 70  # 20% solve; of those, 1/2, 3/4 and 7/8 meet one in 2 to 4 hops.


@pytest.mark.parametrize(
    "setting", [{"max_hops": 0}, {"name_tokens": 1.5}, {"distractors": 4}, {"dead_ends": "1"}]
)
def test_lookup_refuses_a_setting_by_name(setting):
    with pytest.raises(UsageError, match=f"{next(iter(setting))} must be"):
        lookup.lookup(**setting)


def test_most_lookup_demonstrations_are_wrong():
    rng, tasks = random.Random(0), [lookup.lookup_task(str(i)) for i in range(1000)]
    right = sum([*lookup.demonstrate(task, rng)][-1].answer in task.answers for task in tasks)
    assert 330 < right < 450  # 20% solve, and stopping early spares the quarter with one hop.


def test_sokoban_by_hand():
    world = sokoban.Sokoban()
    world.reset(Task("#######\n#PXO_X#\n#___O_#\n#######"), 0)
    steps = [world.step(move) for move in ("up", "jump", " Right", "right", "right")]
    assert [step.reward for step in steps] == pytest.approx([-0.1, -0.1, 0.9, -1.1, -0.1])
    assert [step.observation.split("\n")[-3] for step in steps[2:]] == [
        "# _ P * _ X #",
        "# _ _ + X X #",
        "# _ _ + X X #",  # Two boxes in a row do not move.
    ]
    world.reset(Task("#####\n#PXO#\n#####"), 0)
    assert world.step("right") == Step("# # # # #\n# _ P * #\n# # # # #", 10.9, True, True)


@pytest.mark.parametrize("settings", [{}, {"size": 7, "boxes": 2, "moves": 12, "rebuild": True}])
def test_every_sokoban_board_is_solved_by_its_demonstration(settings):
    env = sokoban.sokoban(**settings)
    tasks = [env.generate(str(i)) for i in range(12)]
    moves, boxes = [int(task.source.split("_")[0]) for task in tasks], settings.get("boxes", 1)
    assert len({task.question for task in tasks}) == 12 and max(moves) <= settings.get("moves", 5)
    wanted = [10 + boxes - 0.1 * count for count in moves]
    assert testing.check_environment(env, tasks) == pytest.approx(wanted)


def test_a_gym_world_plays_as_gymnasium_does():
    world, twin = GymWorld(gymnasium.make("Taxi-v4")), gymnasium.make("Taxi-v4")
    assert world.reset(Task(""), 5) == str(twin.reset(seed=5)[0])
    assert world.step("6") == Step(
        "That is no action. Takes one action: 0, 1, 2, 3, 4, 5.", -1, invalid=True
    )
    for action in (0, 2, 4, 1):
        observation, reward, *_ = twin.step(action)
        assert world.step(str(action)) == Step(str(observation), reward)
    with pytest.raises(UsageError, match="Discrete or Text"):
        GymWorld(gymnasium.make("Pendulum-v1"))


def test_a_picture_keeps_what_it_marks_by_colour_and_reaching_the_goal_solves():
    env = gym.gym("FrozenLake-v1", ["l", "d", "r", "u"], desc=["SF", "HG"], is_slippery=False)
    world = env.world()
    assert world.reset(Task(""), 0) == "[S]F\nHG"
    assert [(step.done, step.solved) for step in map(world.step, "rd")] == [(0, 0), (1, 1)]
    world.reset(Task(""), 0)
    assert (world.step("d").done, world.step("d").solved) == (True, False)


def test_slippery_frozenlake_has_a_map_per_task_and_replays_exactly():
    env = gym.frozenlake(slippery=True)
    tasks = [env.generate(str(i)) for i in range(8)]
    assert len({begin(toys.roomy(env), task).state.world.opening for task in tasks}) > 5
    moves = [Move("action", {"action": move}) for move in ("down", "right") * 3]
    assert set(testing.check_environment(env, tasks, moves)) == {-1, 0}


def test_an_environment_names_a_bad_field():
    with pytest.raises(UsageError, match="protocol is 'xml'"):
        Environment(protocol="xml")
    with pytest.raises(UsageError, match="world must be callable"):
        Environment(world=sokoban.Sokoban())


@pytest.mark.parametrize("make", [lambda: sokoban.sokoban(5, moves=3), lambda: gym.frozenlake(3)])
def test_evaluation_puzzles_are_never_trained_on(make):
    rules = toys.roomy(env := make())
    train, test = (
        {tuple(rules.prompt(env.generate(f"{split}/{i}"))) for i in range(40)}
        for split in ("train", "eval")
    )
    assert len(test) > 3 and not train & test
