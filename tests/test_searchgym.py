"""The environment `searchgym`, and the generation of verified tasks."""

import random
import re

import pytest

import agentrl_jax as arl
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Episode, Task
from agentrl_jax.envs.builtin.synthesis import Candidate, Synthesis
from agentrl_jax.envs.builtin.wiki import Wiki

ENV = arl.make_env("searchgym", entities=60, max_hops=12)
HELD_OUT = arl.load_tasks(ENV, limit=60)
TRAINING = arl.load_tasks(ENV)


def answer_from_the_words(task):
    """Reads the question's text, and the graph itself."""
    named = Wiki(task.columns["wiki"], 60).named

    def followed(entity, relations):
        for relation in relations:
            entity = named[entity.facts[relation]]
        return entity

    paths = [x.split("'s ") for x in re.findall(r"[A-Z]\w+(?:'s \w+)+", task.question)]
    oldest = min((followed(named[name], rest) for name, *rest in paths), key=lambda x: x.year)
    then = re.search(r"its (.*)\?", task.question)
    return followed(oldest, then[1].split("'s ") if then else []).name


def test_questions_have_their_answers_and_the_solver_reads_a_page_per_hop():
    tasks = HELD_OUT.all()
    assert {task.source.partition("_")[0] for task in tasks} == {
        "path",
        "comparison",
        "composition",
    }
    for task in tasks:
        assert task.answers == (answer_from_the_words(task),)
        assert task.answers[0] not in task.question
        assert len(list(ENV.demonstrate(task, random.Random()))) == 2 * task.columns["hops"] + 1
    assert arl.testing.check_environment(ENV, tasks[:4]) == [1] * 4


def test_the_splits_share_no_wiki_and_no_sequence_of_relations():
    def sequences(tasks):
        longer = [task.question for task in tasks if task.columns["hops"] > 1]
        return {re.sub(r"\w+(rin|tex|burg|land|hall)\b", "", question) for question in longer}

    training, held_out = TRAINING.batch(1, size=300), HELD_OUT.all()
    assert not sequences(training) & sequences(held_out)
    assert not {x.columns["wiki"] for x in training} & {x.columns["wiki"] for x in held_out}
    assert len({task.question for task in held_out}) == len(held_out)


@pytest.mark.parametrize(
    ("answer", "end", "wanted"),
    [("barin", "finished", 1), ("Sir Barin", "finished", 2 / 3), ("Barin", "turn_limit", 0)],
)
def test_the_reward_is_the_f1_of_a_finished_episode(answer, end, wanted):
    episode = Episode(answer=answer, end=end)
    assert ENV.reward(Task("?", ("Barin",)), episode) == pytest.approx(wanted)


def test_failed_draws_are_counted_and_a_held_out_set_runs_out():
    def draw(rng, is_held_out):
        number = str(rng.randrange(6))
        return Candidate(Task(number), None, identity=number)

    generate = Synthesis(draw, verify=lambda task: int(task.question) % 2 == 0)
    assert sorted(generate(f"eval/{number}").question for number in (2, 0, 1)) == ["0", "2", "4"]
    rejected = [generate(f"train/0/{number}").columns["rejected"] for number in range(400)]
    assert sum(rejected) / 400 == pytest.approx(1, abs=0.25)
    with pytest.raises(UsageError, match="after 3 others"):
        generate("eval/3")
