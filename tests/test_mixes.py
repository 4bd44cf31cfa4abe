"""Several environments in one run, and tasks that are drawn by their recent reward."""

import collections
import json

import chex
import numpy as np
import pytest

import agentrl_jax as arl
from agentrl_jax.agents.limits import Limits
from agentrl_jax.agents.playing import program_for
from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Task
from agentrl_jax.envs.reward import Score
from agentrl_jax.methods.stages.curriculum import Curriculum, CurriculumOptions
from agentrl_jax.methods.stages.stage import Context
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.training.examples import batch_of
from tests import toys
from tests.commands import agentrl, refusal, weights

LETTERS = [{"question": letter, "answer": letter} for letter in "abc"]


def mix(**changes):
    letters = {"env": "qa", "train_data": LETTERS, "eval_data": LETTERS[:2], "max_turn_tokens": 5}
    letters |= {"instruction": "Repeat", "system_prompt": "", "weight": 3} | changes
    return arl.make_env("mix", letters=letters, hops={"env": "lookup"})


def test_parts_come_by_weight_and_each_keeps_its_epochs():
    stream = [arl.load_tasks(mix(), seed=1).at(0)]
    tasks = arl.load_tasks(mix(), seed=1)
    stream += [tasks.at(position) for position in range(1, 24)]
    for first in range(0, 24, 4):
        parts = collections.Counter(task.source.split("/")[0] for task in stream[first : first + 4])
        assert parts == {"letters": 3, "hops": 1}
    letters = [task.question for task in stream if task.source.startswith("letters")]
    assert [sorted(letters[i : i + 3]) for i in range(0, 18, 3)] == [["a", "b", "c"]] * 6
    alone = arl.load_tasks(arl.make_env("lookup"), seed=1)
    hops = [task.question for task in stream if task.source.startswith("hops")]
    assert hops == [alone.at(position).question for position in range(6)]
    held_out = arl.load_tasks(mix(), limit=6).all()
    assert [task.source[0] for task in held_out] == list("lhlhhh") and len(tasks) == 2 + 512


def test_each_part_has_its_own_prompt_and_limits():
    env = mix()
    program = program_for(env, toys.chat(), Limits(max_turn_tokens=9), 4096)
    letters, hops = map(program.start, arl.load_tasks(env, limit=2))
    assert "Repeat" in toys.text(letters.tokens) and "Repeat" not in toys.text(hops.tokens)
    assert "</search>" in hops.request.stops.strings and not letters.request.stops.strings
    assert (letters.request.budget, hops.request.budget) == (5, 9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": 0}, "'letters' of the mix: Its weight"),
        ({"wieght": 1}, "Did you mean `weight`"),
        ({"train_data": None}, "needs a train_data"),
        ({"weight": 1e-9}, "under 1/2520"),
        ({"eval_data": None}, "give its part 'letters' an eval_data"),
    ],
)
def test_a_bad_part_is_named(changes, message):
    with pytest.raises(UsageError, match=message):
        arl.load_tasks(mix(**changes)).all()


def context(grown=()):
    return Context(1, np.random.default_rng(0), None, None, None, {}, None, grown)


def after(stage, state, **rewards):
    """The state after a step in which each question's episodes earned these rewards."""
    grown = [
        Rollout(Task(question), None, {}, dict(enumerate(map(Score, earned))))
        for question, earned in rewards.items()
    ]
    return stage.apply(batch_of([], 1), state, context(grown))[1]


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({"curriculum": "hard"}, [0.1, 0.625, 1, 1]),
        ({"curriculum": "frontier"}, [0.1, 0.9375, 0.1, 1]),
        ({"retire_at": 0.9}, [0, 1, 1, 1]),
    ],
)
def test_tasks_are_drawn_by_their_recent_success(options, chances):
    stage = Curriculum(CurriculumOptions(**options))
    state = after(stage, stage.init(), easy=[1, 2], some=[1, 0], never=[0, -1])
    state = after(stage, state, some=[1, 0.5, 0, 0, float("nan")])  # (1/2 + 1/4) / 2 = 0.375.
    drawing = context()
    for question, chance in zip(["easy", "some", "never", "new"], chances, strict=True):
        drawn = np.mean([stage.accepts(Task(question), state, drawing) for _ in range(2000)])
        assert drawn == pytest.approx(chance, abs=0.04 if 0 < chance < 1 else 0)


def only_a(task, episode):
    return 1.0 if task.question == "a" else toys.hashed(episode.texts("assistant")[0]) / 2


def test_a_mix_with_a_curriculum_resumes_exactly(toy_folder, tmp_path, capsys, caplog):
    data = tmp_path / "letters.jsonl"
    data.write_text("\n".join(map(json.dumps, LETTERS)))
    shared = {"reward": f"{__name__}:only_a", "train_data": str(data), "eval_data": str(data)}
    parts = {"bare": shared | {"system_prompt": ""}, "told": shared | {"system_prompt": "Say"}}
    flags = {"model": toy_folder, "env": "mix", "env_args": json.dumps(parts), "mesh": "data=1"}
    flags |= {"method": "grpo", "chains": 3, "prompts_per_step": 6, "max_response_tokens": 8}
    flags |= {"retire_at": 1, "deterministic": True, "decode_slots": 16, "dtype": "float32"}
    flags |= {"log_trees": 6, "learning_rate": 1e-3}
    last = agentrl("train", run_dir=tmp_path / "straight", steps=2, eval_every=2, **flags)
    first = agentrl("train", run_dir=tmp_path / "resumed", steps=1, **flags)
    agentrl("train", run_dir=tmp_path / "resumed", steps=2)
    chex.assert_trees_all_equal(weights(tmp_path / "straight"), weights(tmp_path / "resumed"))
    assert (first["env_bare_trees"], first["known_tasks"], first["retired_tasks"]) == (3, 3, 1)
    assert first["reward"] == pytest.approx(
        (first["env_bare_reward"] + first["env_told_reward"]) / 2
    )
    trees = json.loads((tmp_path / "resumed/trees/2.json").read_text())
    assert len(trees) == 6 and {tree["question"] for tree in trees} == {"b", "c"}
    assert sorted(last["eval_by_source"]) == ["bare/letters", "told/letters"]

    data.write_text(json.dumps(LETTERS[0]))
    assert "tasks are solved" in refusal(capsys, "train", run_dir=tmp_path / "resumed", steps=3)
    assert "The content of `train_data` changed" in caplog.text
