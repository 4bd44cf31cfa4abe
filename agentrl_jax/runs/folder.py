"""The layout of a run folder, and its plain files."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.errors import UsageError

FORMAT_VERSION = 1


class RunFolder:
    """Paths into one run. Constructing it touches no file."""

    def __init__(self, path: str | Path):
        self.path = Path(path).expanduser().absolute()
        self.flags = self.path / "config.flags"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.reference = self.path / "reference"
        self.trees = self.path / "trees"
        self._manifest = self.path / "run.json"

    def command(self) -> str | None:
        """The command that made the run, or None if there is no run here."""
        if not self._manifest.exists():
            return None
        try:
            manifest = json.loads(self._manifest.read_bytes())
            check_format(manifest["format_version"], self.path)
            return manifest["command"]
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise UsageError(f"{self._manifest} is damaged: {error!r}") from error

    def saved_steps(self) -> list[int]:
        """The steps with a checkpoint, oldest first. Orbax names one only once it is whole."""
        names = (path.name for path in self.checkpoints.glob("*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def check_usable(self, command: str) -> None:
        """Refuses a folder in which `command` would overwrite what it did not write."""
        if (owner := self.command()) not in (None, command):
            raise UsageError(
                f"--run_dir={self.path} holds a run of `{owner}`. Choose another folder; "
                f"to start from its weights, pass --model={self.path}."
            )
        ours = self.flags, self.metrics, self.model, self.checkpoints, self.reference, self.trees
        if not owner and (taken := [path for path in ours if path.exists()]):
            raise UsageError(f"{taken[0]} exists but belongs to no run. Choose another --run_dir.")

    def begin(self, command: str, flags: str) -> None:
        """Creates the folder if need be, and records the settings."""
        manifest = {"format_version": FORMAT_VERSION, "command": command}
        try:
            write_whole(self._manifest, json.dumps(manifest) + "\n")
            write_whole(self.flags, flags)
        except OSError as error:
            raise UsageError(f"Cannot write to --run_dir={self.path}: {error.strerror}.") from error

    def read_metrics(self) -> list[dict[str, Any]]:
        """One record per step. A last line that a crash cut short is left out."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def add_metrics(self, record: Mapping[str, Any]) -> None:
        with self.metrics.open("a") as file:
            file.write(to_json(record) + "\n")

    def add_trees(self, step: int, trees: list[dict[str, Any]]) -> None:
        write_whole(self.trees / f"{step}.json", to_json(trees) + "\n")

    def rewind(self, step: int) -> None:
        """Forgets the records of the steps after `step`, which are about to be run again."""
        kept = (record for record in self.read_metrics() if record["step"] <= step)
        write_whole(self.metrics, "".join(to_json(record) + "\n" for record in kept))
        for path in self.trees.glob("*.json"):
            if path.stem.isdecimal() and int(path.stem) > step:
                path.unlink()


def check_format(version: int, place: object) -> None:
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{place} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade agentrl_jax."
        )


def to_json(value: Any) -> str:
    """Strict JSON on one line: NaN and infinity become null."""

    def strict(x: Any) -> Any:
        if isinstance(x, Mapping):
            return {key: strict(item) for key, item in x.items()}
        if isinstance(x, list):
            return [strict(item) for item in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(strict(value))


def write_whole(path: Path, text: str) -> None:
    """Replaces a file in one step, so that a crash leaves the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, "utf-8")
    partial.replace(path)
