"""A run folder while a process trains in it."""

import contextlib
import json
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from agentrl_jax.agents.agent_file import AGENT_FILE
from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Values, setting_warnings
from agentrl_jax.base.progress import activity
from agentrl_jax.learner.state import TrainState
from agentrl_jax.models.model import Model
from agentrl_jax.parallel import hosts
from agentrl_jax.runs.folder import Fingerprints, RunFolder
from agentrl_jax.runs.settings import as_arguments
from agentrl_jax.runs.storage import locked, write_whole
from agentrl_jax.runs.warnings import record_warnings
from agentrl_jax.training import checkpoints
from agentrl_jax.training.checkpoints import Checkpoints, Progress
from agentrl_jax.training.models import describe, keep_other_parts
from agentrl_jax.training.tracking import Track, TrackingOptions, tracking

_log = logging.getLogger(__name__)
_SECONDS_OF_STALE_FILES = 65  # NFS remembers for a minute that a file was missing.


class RunWriter:
    """A context manager that holds the folder. All hosts call it, and the first writes the files.

    Args:
      folder: the run's.
      command: the kind of run.
      model: whose configuration and tokenizer it keeps.
      settings: to record. All hosts must agree on them.
      keep_checkpoints: how many of the newest.
      tracking: where metrics go beside the folder.
      agent, data_report: the contents of `agent.json` and `data.json`, if there are any.
      fingerprints: of the data, to record. All hosts must train on the same.
      eval_set: the place among those of the set that this launch evaluates on.

    Attributes:
      checkpoints: once it has been entered.
    """

    def __init__(
        self,
        folder: RunFolder,
        command: str,
        model: Model,
        settings: Values,
        *,
        keep_checkpoints: int,
        tracking: TrackingOptions,
        agent: Mapping[str, Any] | None = None,
        data_report: Mapping[str, int] | None = None,
        fingerprints: Fingerprints | None = None,
        eval_set: int = 0,
    ):
        self.folder, self.data_report = folder, dict(data_report or {})
        self._command, self._model, self._settings, self._agent = command, model, settings, agent
        self._keep, self._tracking = keep_checkpoints, tracking
        self._fingerprints = fingerprints or Fingerprints()
        self.eval_set = eval_set
        self._warnings = setting_warnings()
        self._track: Track | None = None

    def __enter__(self) -> Self:
        self._check_hosts_agree()
        with contextlib.ExitStack() as held:
            if hosts.is_first():
                with self.folder.writing():
                    held.enter_context(locked(self.folder.path))
                    self._write_settings()
            self._wait_until_hosts_see_it()
            if hosts.is_first():
                self._track = held.enter_context(
                    tracking(self.folder, self._tracking, self._settings)
                )
            saves = Checkpoints(self.folder, self._keep, self._model.config)
            self.checkpoints = held.enter_context(saves)
            self._held = held.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        """Waits for a save that is under way, writes the report, and lets go of the folder."""
        self._held.__exit__(*error)

    def begin(self, state: TrainState) -> None:
        """For a run without a checkpoint: keeps what will not change, and clears old records."""
        if state.reference:
            self.checkpoints.save_reference(state.reference)
        if hosts.is_first():
            if steps := len(self.folder.read_metrics()):
                message = "%s never saved a checkpoint, so its %d recorded steps are run afresh."
                _log.warning(message, self.folder.path, steps)
            with self.folder.writing():
                describe(self._model, self.folder.model)
                keep_other_parts(self._model, self.folder.model)
                self.folder.rewind(0)

    def resume(self, like: TrainState) -> tuple[TrainState, Progress]:
        """Reads the latest checkpoint into an abstract state, and forgets the later records."""
        step = self.folder.saved_steps()[-1]
        _log.info("Resuming %s after step %d.", self.folder.path, step)
        with activity("reading the checkpoint"):
            state, progress = checkpoints.restore(self.folder, step, like)
        if hosts.is_first():
            with self.folder.writing():
                self.folder.rewind(step)
        return state, progress

    def log(self, record: Mapping[str, Any], trees: Sequence[dict[str, Any]] = ()) -> None:
        """Writes a step's metrics, and its trees as JSON."""
        if hosts.is_first():
            with self.folder.writing():
                if trees:
                    self.folder.add_trees(record["step"], list(trees))
                self.folder.add_metrics(record)
                self._record_new_warnings()

    def track(self, record: Mapping[str, Any]) -> None:
        """Passes the metrics on to the report, TensorBoard and Weights & Biases."""
        if self._track:
            self._track(record)

    def _write_settings(self) -> None:
        lines = "".join(f"{line}\n" for line in as_arguments(self._settings))
        self.folder.begin(self._command, lines, self._fingerprints)
        record_warnings(self.folder.path, resumes=bool(self.folder.saved_steps()))
        self.folder.stopped.unlink(missing_ok=True)
        self.folder.describe_data(self.data_report)
        if self._agent:
            write_whole(self.folder.model / AGENT_FILE, json.dumps(self._agent, indent=2) + "\n")

    def _record_new_warnings(self) -> None:
        if setting_warnings() != self._warnings:
            self._warnings = setting_warnings()
            record_warnings(self.folder.path, resumes=True)

    def _check_hosts_agree(self) -> None:
        for what, own in (("settings", self._settings), ("data", self._fingerprints.trained_on)):
            first, *others = hosts.exchange(own)
            for name, value in first.items():
                if any(other.get(name) != value for other in others):
                    raise UsageError(f"The hosts disagree on `{name}`. Give all the same {what}.")

    def _wait_until_hosts_see_it(self) -> None:
        hosts.exchange(None)
        for _ in range(_SECONDS_OF_STALE_FILES):
            views = hosts.exchange((self.folder.command(), *self.folder.saved_steps()))
            if len(set(views)) == 1:
                return
            time.sleep(1)
        raise UsageError(
            f"The hosts see different files at `run_dir={self.folder.path}`. "
            "Use a gs:// path or a shared file system."
        )
