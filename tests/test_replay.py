"""The store of the replay stage stays within its bounds, and every checkpoint still resumes."""

import dataclasses
import shutil

import numpy as np
import pytest

from agentrl_jax.data.tasks import Task
from agentrl_jax.methods.stages import replay
from agentrl_jax.methods.stages.stage import Context, applied
from agentrl_jax.rollout.batch import Rollout
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.store import Store
from agentrl_jax.training.examples import batch_of
from agentrl_jax.tree.tree import Node, Tree

STAGE = replay.Replay(2)
FAILED = 999  # The token of a chain that failed. A success has the number of its step.


@dataclasses.dataclass
class Run:
    """Applies the stage as training does, and keeps the last two checkpoints."""

    folder: RunFolder

    def __post_init__(self):
        self.store, self.state, self.saved = Store(self.folder), STAGE.init(), {}

    def step(self, step, question, *, succeeds):
        """The token of the one chain, after the stage."""
        chain = Node(0, reward=float(succeeds))
        chain.add_sampled([step if succeeds else FAILED], [0.0])
        tree = Tree.build({0: Node(-1), 1: chain}, 2)
        batch = batch_of([tree], 8).with_rollouts([Rollout(Task(question), tree, {}, {})])
        context = Context(step, np.random.default_rng(step), None, None, None, {}, self.store)
        batch, self.state = applied(STAGE, batch, self.state, context)
        return int(batch.trees[0].tokens[0])

    def save(self, step):
        (self.folder.checkpoints / str(step)).mkdir(parents=True)
        self.saved[step] = self.state
        for old in self.folder.saved_steps()[:-2]:
            shutil.rmtree(self.folder.checkpoints / str(old))
            del self.saved[old]

    def resumed(self, step):
        other = Run(self.folder)
        other.state = self.saved[step]
        return other

    def files(self):
        return sorted(int(path.stem) for path in self.folder.stores.glob("replay/*"))


@pytest.fixture
def run(tmp_path):
    return Run(RunFolder(tmp_path))


def test_old_files_go_and_what_they_held_is_still_replayed(run):
    run.step(1, "once", succeeds=True)
    for step in range(2, 401):
        run.step(step, "often", succeeds=True)
        if step % 50 == 0:
            run.save(step)
    # The last merge was at step 384, when the checkpoints 300 and 350 needed the files from 256.
    assert run.files() == list(range(256, 401))
    assert run.state["files"] == [f"replay/{step}.json" for step in range(384, 401)]
    for saved in (350, 400):
        assert run.resumed(saved).step(saved + 1, "once", succeeds=False) == 1
        assert run.resumed(saved).step(saved + 1, "often", succeeds=False) in (saved - 1, saved)


def test_a_checkpoint_that_is_still_being_written_keeps_its_files(run):
    for step in range(1, 129):
        run.step(step, "often", succeeds=True)
        if step == 10:
            run.save(step)
        if step == 127:
            run.saved[step] = run.state  # Its folder is not there yet.
    assert run.resumed(127).step(128, "often", succeeds=False) in (126, 127)


def test_a_full_store_forgets_the_tasks_whose_last_success_is_oldest(run, monkeypatch):
    monkeypatch.setattr(replay, "_encoded", lambda path: f"{path[0].tokens[0]:10}")
    monkeypatch.setattr(replay, "_MOST_BYTES", 40)
    for step, question in enumerate("abcda", 1):
        run.step(step, question, succeeds=True)
    run.step(64, "e", succeeds=True)
    (file,) = run.state["files"]
    kept = [list(map(int, paths)) for paths in Store(run.folder).read(file).values()]
    assert kept == [[4], [1, 5], [64]]
