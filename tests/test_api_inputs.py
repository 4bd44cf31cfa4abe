"""What Python callers pass to `load_model`, `make_env`, `load_tasks` and `export`."""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import pytest

from agentrl_jax.base.errors import UsageError
from agentrl_jax.envs import Environment, Task
from agentrl_jax.envs.factory import make_env, settings_of
from agentrl_jax.envs.memory import from_memory
from agentrl_jax.envs.tasks import load_tasks
from agentrl_jax.runs.card import model_card
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.training.export import export
from agentrl_jax.training.models import load_model
from agentrl_jax.training.recorded_task import with_recorded_task
from agentrl_jax.training.setup import Setup

ROWS = [{"question": letter, "answer": letter.upper()} for letter in "abcde"]


def shout(text: str) -> str:
    """Shouts."""
    return text.upper()


def questions(tasks):
    return "".join(task.question for task in tasks)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("abc.json").write_text(json.dumps(ROWS[:3]))
    Path("de.json").write_text(json.dumps(ROWS[3:]))
    Path("wiki.jsonl").write_text('{"title": "Oslo", "text": "cold city"}\n')


@pytest.mark.parametrize(
    "source",
    [
        "abc.json,de.json",
        [Path("abc.json"), "de.json"],
        ROWS,
        [Task(row["question"], (row["answer"],)) for row in ROWS],
    ],
)
def test_every_source_gives_the_order_that_old_runs_resume_on(source):
    tasks = load_tasks(source, seed=3)
    # NumPy's permutations of five, for the seeds [3, 0] and [3, 1].
    assert questions(tasks.at(position) for position in range(10)) == "ecbdabeacd"
    assert questions(tasks.batch(2, size=4)) == "abea"
    assert questions(tasks.all()) == "abcde" and tasks.all()[4].answers == ("E",)


def test_generated_tasks_are_named_by_seed_position_and_set():
    tasks = load_tasks(Environment(generate=Task), seed=7, limit=2, eval_set="dev")
    assert [task.question for task in tasks.batch(2, size=3)] == [
        "train/7/1",
        "train/7/0",
        "train/7/1",
    ]
    assert [task.question for task in tasks] == ["eval/dev/0", "eval/dev/1"]


def test_the_limit_counts_only_tasks_that_can_be_scored():
    tasks = load_tasks([{"question": "?"}, *ROWS], limit=2)
    assert questions(tasks.usable_in(Environment())) == "ab"
    assert questions(tasks.usable_in(Environment(reward=lambda task, episode: 0))) == "?a"


def test_a_search_takes_paths_or_tasks_as_its_corpus():
    assert "cold city" in make_env("search", corpus=[Path("wiki.jsonl")]).tools[0]("Oslo")
    tasks = load_tasks([{"question": "?", "context": "warm town"}])
    assert make_env("search", corpus=tasks).tools[0]("town") == "Page 1: warm town"


def test_an_environment_remembers_what_a_run_can_record():
    def reward(task, episode):
        return 1

    env = make_env("lookup", env_args={"distractors": 0}, max_hops=1, tools=shout, reward=reward)
    assert env.tools[1] is shout and env.reward is reward
    assert {env.generate(str(number)).source for number in range(20)} == {"1_hop"}
    settings = settings_of(env)
    assert settings["env_args"] == '{"distractors": 0, "max_hops": 1}'
    assert (settings["tools"], settings["reward"]) == (f"{__name__}:shout", "<python>")
    assert settings_of(dataclasses.replace(env, instruction="Go.")) is None


def test_objects_win_over_settings_and_are_recorded_only_by_a_true_name():
    env = make_env("lookup", max_hops=1)
    setup = Setup({"env": "sokoban"}, env=env, tasks=load_tasks(env, seed=2, limit=3))
    assert setup.training(0)[1].at(4) == env.generate("train/2/1")
    assert [setup.settings[name] for name in ("env", "train_data", "limit")] == ["lookup", None, 3]
    setup = Setup({"rebuild_context": True}, env=Environment(), tasks=ROWS, eval_tasks="de.json")
    assert setup.training(0)[0].context is from_memory
    assert questions(setup.evaluation()[1]) == "de" and setup.report["overlap"] == 2
    recorded = [setup.settings[name] for name in ("env", "train_data", "eval_data")]
    assert recorded == ["<python>", "<python>", "de.json"]


def test_a_setting_that_was_an_object_must_be_given_again():
    RunFolder("run").begin("train", "--tools=<python>\n--eval_data=<python>\n--instruction=Go.\n")
    given = {"model": Path("run")}
    with pytest.raises(UsageError, match="Give `tools` again"):
        Setup(with_recorded_task(given))
    given["tools"] = f"{__name__}:shout"
    with pytest.raises(UsageError, match="Give `eval_data` again"):
        Setup(with_recorded_task(given)).evaluation()
    env, tasks = Setup(with_recorded_task(given | {"eval_data": "de.json"})).evaluation()
    assert (env.instruction, env.tools, questions(tasks)) == ("Go.", [shout], "de")


def test_a_model_takes_paths_dictionaries_and_dtypes(toy_folder):
    Path("link").symlink_to(toy_folder)
    model = load_model(Path("link"), mesh={"fsdp": 2}, dtype=jnp.bfloat16, lora_rank=4)
    assert model.settings == {
        "model": str(toy_folder.resolve()),
        "mesh": "fsdp=2",
        "dtype": "bfloat16",
        "lora_rank": 4,
        "lora_alpha": None,
        "continue_adapter": False,
    }
    assert model.config.lora_alpha == 8 and model.replicas.shape["fsdp"] == 2


def test_the_card_of_a_users_own_loop_does_not_call_it_supervised():
    run = RunFolder("run")
    run.begin("python", "--model=Qwen/Qwen3-4B\n")
    run.add_metrics({"step": 1, "eval_n": 4, "eval_em": 0.25})
    card = model_card((run, 1), adapter=False)
    assert '"method": "its own, written in Python"' in card and '"em": 0.25' in card
    assert 'base_model: "Qwen/Qwen3-4B"' in card


def test_inspecting_a_file_loads_no_jax():
    code = (
        "import sys; from agentrl_jax.cli import inspect; "
        "print(inspect.run(['de.json'])['n'], 'jax' in sys.modules)"
    )
    root = Path(__file__).parents[1]
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(root)!r}); {code}"]
    assert subprocess.check_output(command, text=True) == "2 False\n"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_env(), "`name` is required"),
        (lambda: make_env("chess"), "`name=chess` is unknown"),
        (lambda: make_env(3), "`name` must be"),
        (lambda: make_env("search"), "Pass `corpus`"),
        (lambda: make_env("search", corpus=3), "`corpus` must be"),
        (lambda: make_env("search", corpos="wiki.jsonl"), "Did you mean `corpus`?"),
        (lambda: make_env("lookup", max_hop=2), "Did you mean `max_hops`?"),
        (lambda: make_env("lookup", env_args=[2]), "`env_args=[2]`"),
        (lambda: make_env("lookup", corpus="wiki.jsonl"), "Remove `corpus`"),
        (lambda: make_env("sokoban", size="6"), "size must be a whole number"),
        (lambda: make_env("qa", chat_template_args={}), "`chat_template_args` to Sampler"),
        (lambda: make_env(tools=[3]), "`tools` must be"),
        (lambda: make_env(reward=shout), "`reward=shout` must take (task, episode)"),
        (lambda: Environment(reward=shout), "`reward=shout` must take (task, episode)"),
        (lambda: Environment(hint=lambda: ""), "`hint=<lambda>` must take (task)"),
        (lambda: load_tasks(ROWS[0]), "`source` must be"),
        (lambda: load_tasks("nope.jsonl"), "`source`: There is no file at 'nope.jsonl'"),
        (lambda: make_env("search", corpus="nope.jsonl"), "`corpus`: There is no file"),
        (lambda: load_tasks([]), "`source` holds no tasks"),
        (lambda: load_tasks([ROWS[0], "de.json"]), "a list of dict and str"),
        (lambda: load_tasks([Task("2 + 2?", "4")]), "a tuple of texts"),
        (lambda: load_tasks(Environment()), "generates no tasks"),
        (lambda: load_tasks(ROWS, seed=0.5), "`seed` must be"),
        (lambda: load_tasks(ROWS, limits=2), "Did you mean `limit`?"),
        (lambda: load_tasks(ROWS, eval_set="dev"), "`eval_set` is for generated"),
        (lambda: load_tasks(ROWS).batch(0, size=2), "`step=0`"),
        (lambda: load_model(None), "`name` must be"),
        (lambda: load_model(".", mesh=4), "`mesh=4`"),
        (lambda: load_model(".", dtype=jnp.float16), "`dtype=float16`"),
        (lambda: load_model(".", lora_alpha=8), "needs a `lora_rank`"),
        (lambda: load_model(".", step=2), "need a run"),
        (lambda: export(".", 3), "`output` must be"),
        (lambda: export(".", "out", adaptor=True), "Did you mean `adapter`?"),
    ],
)
def test_a_mistake_names_its_argument(call, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        call()
