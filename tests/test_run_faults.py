"""A run loses nothing: not to Ctrl-C, to a fault, to other data or to a careless path."""

import contextlib
import dataclasses
import json
import logging
import os
import shutil
import signal
import sys
import types
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import agentrl_jax as arl
from agentrl_jax.base.errors import UsageError
from agentrl_jax.cli import methods as methods_command
from agentrl_jax.cli.main import main
from agentrl_jax.data.tasks import Task
from agentrl_jax.evaluation.predictions_file import check_predictions, write_predictions
from agentrl_jax.learner.state import TrainState
from agentrl_jax.models import naming
from agentrl_jax.parallel import hosts
from agentrl_jax.parallel.replicas import MeshReplicas
from agentrl_jax.runs.folder import Fingerprints, RunFolder
from agentrl_jax.runs.warnings import read_warnings
from agentrl_jax.training import fingerprints, tracking
from agentrl_jax.training.checkpoints import Progress
from agentrl_jax.training.launch import Launch
from agentrl_jax.training.loop import Loop, StepResult
from agentrl_jax.training.models import CheckpointOptions
from agentrl_jax.training.options import TrainOptions
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.recorded_task import with_recorded_task
from agentrl_jax.training.settings import TRAIN
from tests import toys
from tests.commands import agentrl, refusal

RELEASE = Path(__file__).parent / "release/files"
QUICK = {"mesh": "data=1", "tensorboard": False}
ROW = {"task": 0, "sample": 0, "question": "?", "prediction": "a", "scores": {}, "end": "finished"}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing it would take most of these tests' time."""
    monkeypatch.setattr(tracking, "_write_report", lambda run: [])


@pytest.fixture(autouse=True)
def ctrl_c_as_in_a_terminal():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


class Counting:
    """A trainer whose one weight counts its updates, two a step. Each consumes the state.

    `before` and `between` map a step to what happens before, and between, its updates.
    """

    def __init__(self, before=None, between=None, metrics=None):
        self._before, self._between, self._metrics = before or {}, between or {}, metrics or {}
        self.learner = self

    def init(self, seed=0):
        return TrainState({"count": jax.device_put(np.zeros(1, np.float32), jax.devices()[0])}, ())

    def abstract_state(self):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), self.init()
        )

    def step(self, state, progress):
        step = progress.step + 1
        self._before.get(step, lambda: None)()
        state = self._update(state)
        self._between.get(step, lambda: None)()
        state = self._update(state)
        metrics = {"count": state.params["count"].item()} | self._metrics.get(step, {})
        return StepResult(state, Progress(step), metrics, [{"question": "?", "nodes": []}])

    def observe(self, progress, scores):
        return progress

    def _update(self, state):
        count = state.params["count"]
        moved = (count + 1).block_until_ready()
        count.delete()
        return TrainState({"count": moved}, ())


def questions(path, *texts):
    path.write_text("".join(json.dumps({"question": x, "answer": "a"}) + "\n" for x in texts))
    return path


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def train(toy_folder, folder, tmp_path):
    """Runs the real launch and loop with a stand-in trainer. `scores` are by step."""
    data = questions(tmp_path / "train.jsonl", "One?", "Two?")

    def run(trainer=None, scores=None, tasks=None, **settings):
        given = QUICK | {"run_dir": folder.path, "steps": 9}
        given |= {"train_data": data} if tasks is None else {}
        launch = Launch(TRAIN, toy_folder, "qa", tasks, given | settings)
        launch.setup.training(0)
        launch.evaluator()

        def evaluator(state):
            score = scores[state.policies["count"].item() // 2]
            return {"n": 1, "em": score, "loss": score}, []

        loop = Loop(trainer or Counting(), launch.writer(), launch.options, scores and evaluator)
        return loop.run("train")

    return run


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raising(error):
    def fail():
        raise error

    return fail


def test_ctrl_c_between_two_updates_finishes_the_step_and_saves_it(train, folder):
    with pytest.raises(KeyboardInterrupt, match="resumes after step 3") as stop:
        train(Counting(between={3: ctrl_c}))
    assert stop.type is KeyboardInterrupt and folder.saved_steps() == [3]
    assert train(steps=4)["count"] == 8


def test_ctrl_c_in_the_last_step_is_not_swallowed(train, folder):
    with pytest.raises(KeyboardInterrupt):
        train(Counting(between={1: ctrl_c}), steps=1)
    assert folder.saved_steps() == [1]


def test_a_second_ctrl_c_leaves_without_saving(train, folder, skip_time):
    def twice():
        ctrl_c()
        skip_time(1)
        ctrl_c()
        pytest.fail("The step went on.")

    with pytest.raises(KeyboardInterrupt):
        train(Counting(before={3: twice}))
    assert folder.saved_steps() == []


def test_a_callers_own_handler_of_ctrl_c_stays_in_charge(train):
    presses = []
    previous = signal.signal(signal.SIGINT, lambda *_: presses.append(1))
    try:
        assert train(Counting(before={1: ctrl_c}), steps=2)["step"] == 2
    finally:
        signal.signal(signal.SIGINT, previous)
    assert presses == [1]


@pytest.mark.parametrize("kind", [UsageError, KeyError, KeyboardInterrupt])
def test_any_error_before_a_steps_updates_saves_the_step_before(kind, train, folder):
    with pytest.raises(kind, match="resumes after step 2"):
        train(Counting(before={3: raising(kind("No."))}))
    assert folder.saved_steps() == [2]
    assert folder.stopped.exists() == (kind is UsageError)


def test_an_error_between_two_updates_saves_no_half_step(train, folder):
    with pytest.raises(UsageError, match=r"No\. The run resumes after step 2"):
        train(Counting(between={4: raising(UsageError("No."))}), save_every=2)
    assert folder.stopped.read_text() == "No. The run resumes after step 2.\n"
    assert train(steps=4)["count"] == 8 and not folder.stopped.exists()


def test_diverged_weights_are_not_saved_and_each_resume_says_so(train, folder):
    advice = "after step 4, .* last good step was 3. Export the checkpoint of step 3.*learning_rate"
    for _ in range(2):
        with pytest.raises(UsageError, match=advice):
            train(Counting(before={5: raising(FloatingPointError())}), save_every=3)
        assert folder.saved_steps() == [3]


def test_a_run_whose_updates_are_all_skipped_stops_and_keeps_a_good_checkpoint(train, folder):
    some, every = {"updates": 2, "skipped_updates": 1}, {"updates": 2, "skipped_updates": 2}
    metrics = {1: some, 2: some, 3: some, 4: every, 5: every, 6: every}
    with pytest.raises(UsageError, match=r"after step 3, .* checkpoint of step 2"):
        train(Counting(metrics=metrics), save_every=1)
    assert folder.saved_steps() == [2, 3] and len(folder.read_metrics()) == 6


@pytest.mark.parametrize("deleted", ["checkpoints", "checkpoints/2"])
def test_a_run_that_lost_its_checkpoints_is_refused_and_keeps_its_records(deleted, train, folder):
    train(steps=2)
    shutil.rmtree(folder.path / deleted)
    with pytest.raises(UsageError, match=r"checkpoints of .* are gone"):
        train(steps=2)
    assert len(folder.read_metrics()) == len(list(folder.trees.iterdir())) == 2


@pytest.mark.parametrize("deleted", ["checkpoints", "checkpoints/2"])
def test_so_is_a_run_of_the_release(deleted, folder, capsys):
    shutil.copytree(RELEASE / "full", folder.path)
    shutil.rmtree(folder.path / deleted)
    assert "are gone" in refusal(capsys, "train", run_dir=folder.path)
    assert len(folder.read_metrics()) == 2


def test_a_run_that_never_saved_starts_afresh_as_another_tracked_run(train, folder, monkeypatch):
    @contextlib.contextmanager
    def sending(run, place, values):
        ids.append(tracking._wandb_id(run))
        yield lambda record: None

    ids = []
    monkeypatch.setattr(tracking, "_wandb", sending)
    monkeypatch.setattr(tracking.TrackingOptions, "__post_init__", lambda self: None)
    with pytest.raises(UsageError, match="No"):
        train(Counting(between={2: raising(UsageError("No."))}), wandb="trial")
    train(steps=1, wandb="trial")
    train(steps=2, wandb="trial")
    shutil.rmtree(folder.path)
    train(steps=1, wandb="trial")
    abandoned, begun, resumed, reused = ids
    assert begun == resumed and len({abandoned, begun, reused}) == 3


def test_a_resume_goes_by_the_content_of_its_data(train, folder, tmp_path, caplog):
    train(steps=1)
    moved = (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    assert train(steps=2, train_data=moved)["step"] == 2
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    other = questions(tmp_path / "other.jsonl", "One?", "Three?")
    with pytest.raises(UsageError, match=r"other data: `train_data` was .*moved.jsonl"):
        train(steps=3, train_data=other)
    assert f"--train_data={moved}\n" in folder.read_flags()

    other.replace(moved)
    train(steps=3, train_data=moved)
    assert "The content of `train_data` changed after step 2." in caplog.text


def test_a_list_of_tasks_is_checked_too(train, caplog):
    def tasks(answer):
        return [Task("One?", (answer,), columns={"world": object(), "tags": {"x", "y"}})]

    first, same = tasks("a"), tasks("a")
    train(steps=1, tasks=first)
    train(steps=1, tasks=same)
    assert "changed" not in caplog.text
    train(steps=1, tasks=tasks("b"))
    assert "The content of `train_data` changed" in caplog.text


def test_a_run_of_the_release_compares_a_new_path_with_its_old_one(tmp_path, caplog):
    run, old = RunFolder(RELEASE / "full"), questions(tmp_path / "old.jsonl", "One?")

    def resume_on(path):
        found = Fingerprints({"train_data": fingerprints.of_files(str(path))})
        fingerprints.continued(run, {"train_data": str(old)}, {"train_data": str(path)}, found)

    resume_on(questions(tmp_path / "same.jsonl", "One?"))
    with pytest.raises(UsageError, match="other data"):
        resume_on(questions(tmp_path / "other.jsonl", "Two?"))
    assert not caplog.text
    resume_on(old.rename(tmp_path / "moved.jsonl"))
    assert "which is gone" in caplog.text


def test_the_best_checkpoint_of_each_evaluation_set_is_kept(train, folder, tmp_path, caplog):
    scores = {1: 0.5, 2: 0.25, 3: 0.875, 4: 0.75, 5: 0.375}
    settings = {"scores": scores, "eval_every": 1, "keep_best": "em", "keep_checkpoints": 1}
    settings["system_prompt"] = "Answer."  # The usual one is too long for the toy model.
    train(steps=2, eval_data=questions(tmp_path / "hard.jsonl", "Hard?"), **settings)
    train(steps=4, eval_data=questions(tmp_path / "easy.jsonl", "Easy?"), **settings)
    assert folder.saved_steps() == [1, 3, 4] and "tasks changed after step 2" in caplog.text
    train(steps=5, eval_data=questions(tmp_path / "again.jsonl", "Hard?"), **settings)
    assert [record.get("eval_set_number", 0) for record in folder.read_metrics()] == [0, 0, 1, 1, 0]
    assert CheckpointOptions(best="em").choose(str(folder.path)) == 1


def test_the_best_loss_is_the_lowest(train, folder, tmp_path):
    settings = {"eval_every": 1, "keep_best": "loss", "keep_checkpoints": 1, "system_prompt": "Go."}
    held_out = questions(tmp_path / "held_out.jsonl", "Hard?")
    train(scores={1: 3.0, 2: 1.0, 3: 2.0}, steps=3, eval_data=held_out, **settings)
    assert folder.saved_steps() == [2, 3]
    assert CheckpointOptions(best="loss").choose(str(folder.path)) == 2


def test_a_run_in_python_keeps_its_warnings_too(toy_folder, folder, monkeypatch):
    def reinforce(sampler, **_):
        return types.SimpleNamespace(
            learner=Counting(), step=Counting().step, options=TrainOptions(), sampler=sampler
        )

    monkeypatch.setattr("agentrl_jax.training.train.Reinforce", reinforce)
    for answer in ("a", "b"):
        tasks = [dataclasses.replace(toys.task(), answers=(answer,))]
        arl.train(toy_folder, toys.toy_env(), tasks, "grpo", run_dir=folder.path, steps=1, **QUICK)
    (warning,) = read_warnings(folder.path)
    assert warning.startswith("The content of `train_data` changed after step 1.")


def test_hosts_all_plan_for_the_smallest_memory(monkeypatch):
    monkeypatch.setattr(hosts, "exchange", lambda memory: [memory, 2**20, 2**60])
    assert MeshReplicas.parse("data=1").chip.memory == 2**20


def test_hosts_with_other_data_at_one_path_are_refused(train, monkeypatch):
    def exchange(value):
        is_of_data = isinstance(value, dict) and list(value) == ["train_data"]
        return [value, {"train_data": "another digest"} if is_of_data else value]

    monkeypatch.setattr(hosts, "exchange", exchange)
    with pytest.raises(UsageError, match="disagree on `train_data`"):
        train()


def test_evaluation_leaves_room_for_a_teacher(toy_folder, folder, monkeypatch):
    def pool_size(*arguments):
        reserved.append(arguments[-1])
        return real(*arguments)

    engine = sys.modules["agentrl_jax.rollout.engine"]
    reserved, real = [], engine.pool_size
    monkeypatch.setattr(engine, "pool_size", pool_size)
    monkeypatch.setattr(Loop, "run", lambda self, label: {})
    settings = {"mesh": "data=1", "teacher": toy_folder, "eval_every": 1, "max_prompt_tokens": 64}
    tasks = [toys.task()]
    settings |= {"eval_data": tasks, "run_dir": folder.path, "steps": 1}
    arl.train(toy_folder, toys.toy_env(), tasks, "opd", **settings)
    assert reserved == [sum(x.nbytes for x in jax.tree.leaves(toys.searcher()))] * 2


@pytest.mark.parametrize("text", ['{"task": "Add.", "answer": 2}\n', '{"task":', "[]", "\xff"])
def test_predictions_replace_no_other_file(text, tmp_path):
    (file := tmp_path / "mine.jsonl").write_text(text, "latin-1")
    with pytest.raises(UsageError, match="holds something else"):
        write_predictions(str(file), [ROW])
    assert file.read_text("latin-1") == text


def test_predictions_that_serve_as_tasks_are_not_replaced(toy_folder, tmp_path, capsys):
    write_predictions(str(file := tmp_path / "p.jsonl"), [ROW])
    (link := tmp_path / "link.jsonl").symlink_to(file)
    flags = {"model": toy_folder, "env": "qa", "eval_data": link, "predictions": file}
    assert "is also an input" in refusal(capsys, "eval", **flags)


def test_predictions_go_through_a_link_and_into_a_pipe(tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target.jsonl")
    for row in (ROW, ROW | {"task": 1}):
        write_predictions(str(link), [row])
        assert link.is_symlink() and json.loads(target.read_text()) == row

    os.mkfifo(pipe := tmp_path / "pipe")
    check_predictions(str(pipe))
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_predictions(str(pipe), [ROW])
        assert json.loads(reader.read()) == ROW and pipe.is_fifo()


@pytest.mark.parametrize("name", ["export", "full"])
def test_exporting_a_model_onto_itself_advises_no_removal(name, capsys):
    message = refusal(capsys, "export", model=RELEASE / name, output=RELEASE / name)
    assert message.endswith("holds the model that is to be exported. Choose a new or empty folder.")


def test_an_export_fills_an_empty_folder_and_does_not_replace_it(toy_folder, tmp_path):
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    arl.export(toy_folder, tmp_path)
    assert tmp_path.stat().st_ino == inode and not list(tmp_path.glob(".*"))
    assert open_policy(str(tmp_path)).config == toys.CONFIG


def test_our_reader_of_one_layer_agrees_with_orbax(warm):
    with ocp.StandardCheckpointer() as checkpointer:
        wanted = dict(
            naming.named(checkpointer.restore(warm / "checkpoints/1/params"), toys.CONFIG)
        )
    np.testing.assert_equal(dict(open_policy(str(warm)).tensors()), jax.device_get(wanted))


def test_a_run_without_its_flags_exports_and_says_why_it_cannot_resume(warm, tmp_path, capsys):
    shutil.copytree(warm, run := tmp_path / "run")
    (run / "config.flags").unlink()
    assert "Cannot read the run's settings" in refusal(capsys, "sft", run_dir=run)
    assert agentrl("export", model=run, output=tmp_path / "out")["step"] == 1
    assert with_recorded_task({"model": run})["env"] == "lookup"


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        *(("train", flag) for flag in ("run_dir", "model", "train_data", "tools")),
        ("eval", "predictions"),
        ("export", "output"),
        ("export", "model"),
        ("report", "run_dir"),
    ],
)
def test_the_home_of_an_unknown_user_is_named(command, flag, toy_folder, tmp_path, capsys):
    flags = {
        "train": {"model": toy_folder, "run_dir": tmp_path, "env": "qa"},
        "eval": {"model": toy_folder, "env": "lookup"},
        "export": {"model": toy_folder, "output": tmp_path},
        "report": {},
    }[command]
    name = "~no-such-user/q.py:f" if flag == "tools" else "~no-such-user/q.csv"
    data = {"train_data": questions(tmp_path / "q.jsonl", "?")} if command == "train" else {}
    message = refusal(capsys, command, **flags | data | {flag: name})
    assert "there is no home folder ~no-such-user" in message


def test_what_a_command_prints_on_the_way_goes_to_stderr(monkeypatch, capsys):
    monkeypatch.setattr(methods_command, "run", lambda _: print("chatter", end="") or {"n": 1})
    main(["methods"])
    assert capsys.readouterr() == ('{"n": 1}\n', "chatter")


@pytest.fixture
def foreign(toy_folder, tmp_path):
    """A folder whose run and agent both name code."""
    run = RunFolder(shutil.copytree(toy_folder, tmp_path / "foreign"))
    named = {"env": "theirs:env", "tools": "theirs:tool", "reward": "theirs:reward"}
    named |= {"mcp": "sh theirs.sh\x1b[2K", "judge_url": "http://theirs.invalid"}
    run.begin("train", "".join(f"--{name}={value}\n" for name, value in named.items()))
    agent = {"format_version": 1, "flags": named}
    (run.path / "agent.json").write_text(json.dumps(agent))
    return types.SimpleNamespace(path=Path(run.path), named=named)


def test_a_name_on_the_hub_brings_no_code(foreign, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: foreign.path)
    assert with_recorded_task({"model": "them/model"}) == {"model": "them/model"}

    agent = {"format_version": 1, "flags": {"env_args": '{"id": "theirs:World-v0"}'}}
    (foreign.path / "agent.json").write_text(json.dumps(agent))
    assert "env_args" not in with_recorded_task({"model": "them/model", "env": "gym"})


def test_a_local_run_shows_what_it_will_run(foreign, caplog):
    assert with_recorded_task({"model": foreign.path}).items() > foreign.named.items()
    with (foreign.path / "config.flags").open("a") as flags:
        flags.write("--model=base\n--loss=theirs:loss\n")
    Launch(TRAIN, None, None, None, {"run_dir": foreign.path})
    as_model, resumed = [x.getMessage() for x in caplog.records if x.levelno == logging.WARNING]
    for name, value in foreign.named.items():
        shown = f"`{name}={value}`".replace("\x1b", " ")
        assert shown in as_model and shown in resumed
    assert "`loss=theirs:loss`" in resumed


def launch_from(run, tmp_path, tasks=None, **given):
    return Launch(TRAIN, run.path, None, tasks, {"run_dir": tmp_path / "new"} | given).values


def test_training_takes_the_task_of_the_run_that_it_starts_from(folder, tmp_path):
    task = {"env": "search", "corpus": "c.json", "train_data": "t.json", "max_turns": 3}
    task |= {"answer_column": "gold", "limit": 5}
    others = {"eval_data": "e.json", "unsafe_code": "true", "learning_rate": 0.5}
    folder.begin("train", "".join(f"--{name}={x}\n" for name, x in (task | others).items()))

    values = launch_from(folder, tmp_path)
    assert values.items() > task.items()
    assert [values[name] for name in others] == [None, False, 1e-6]
    assert launch_from(folder, tmp_path, eval_every=2)["eval_data"] == "e.json"
    assert launch_from(folder, tmp_path, max_turns=4)["max_turns"] == 4

    own = launch_from(folder, tmp_path, tasks="mine.json")
    assert [own[name] for name in task] == ["search", "c.json", "mine.json", 3, None, None]
    another = launch_from(folder, tmp_path, env="lookup")
    assert [another[name] for name in task] == ["lookup", None, None, 6, None, None]


def test_conversations_are_not_taken_for_tasks(folder, tmp_path):
    folder.begin("sft", "--tools=mine:tool\n--train_data=t.json\n")
    assert launch_from(folder, tmp_path)["train_data"] is None
    folder.describe_data({"train_tasks": 1})
    assert launch_from(folder, tmp_path)["train_data"] == "t.json"


def test_a_model_object_brings_its_runs_task_too(warm, folder):
    model = arl.load_model(warm, mesh="data=1")
    assert Launch(TRAIN, model, None, None, {"run_dir": folder.path}).values["env"] == "lookup"
