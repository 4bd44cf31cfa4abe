"""The layout of a run folder, and its plain files."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from agentrl_jax.base.errors import UsageError
from agentrl_jax.runs.storage import append, is_remote, locate, refuse_wildcards, write_whole

FORMAT_VERSION = 1  # Of a study.
RUN_FORMAT = 2  # Of a run and its checkpoints. training/migrations.py reads the older ones.
# Settings that leave what a run learns the same, beyond rounding, and may differ when it resumes.
ADJUSTABLE = {
    *("run_dir", "steps", "save_every", "keep_checkpoints", "eval_every", "eval_data", "log_trees"),
    *("mesh", "dtype", "micro_batch_tokens", "rematerialize", "decode_slots", "kv_tokens"),
    *("tool_timeout", "tool_workers", "deterministic", "profile", "unsafe_code"),
    *("judge_url", "judge_rate", "judge_cache", "keep_best", "token_budget", "eval_set"),
    *("tensorboard", "wandb"),
    *("retriever_url", "retriever_timeout", "retriever_patience"),
}


class RunFolder:
    """Paths into one run. Constructing it touches no file."""

    def __init__(self, path: str | os.PathLike):
        self.path = locate(path)
        self.flags = self.path / "config.flags"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        self.reference = self.path / "reference"
        self.stores = self.path / "stores"
        self.trees = self.path / "trees"
        self.predictions = self.path / "predictions"
        self.profile = self.path / "profile"
        self.tensorboard = self.path / "tensorboard"
        self.report = self.path / "report.html"
        self.test = self.path / "test.jsonl"  # In a study: the final predictions.
        self.validation = self.path / "validation.json"  # In a study: a trial's scores.
        self._manifest = self.path / "run.json"

    def command(self) -> str | None:
        """The command that made the run, or None if there is no run here."""
        try:
            manifest = json.loads(self._manifest.read_bytes())
            check_format(manifest["format_version"], self.path, RUN_FORMAT)
            refuse_wildcards(self.path)
            return manifest["command"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except UsageError:
            raise
        except Exception as error:  # The storage client's errors have no common class.
            raise UsageError(f"Cannot read {self._manifest}: {error!r}") from error

    def saved_steps(self) -> list[int]:
        """The steps with a whole checkpoint, oldest first."""
        # Orbax renames a local folder once it is whole. A bucket cannot, so it adds a file.
        folders = list(self.checkpoints.glob("*"))
        if is_remote(self.path):
            folders = [path for path in folders if (path / "commit_success.txt").exists()]
        return sorted(int(path.name) for path in folders if path.name.isdecimal())

    def check_usable(self, command: str) -> None:
        """Refuses a folder in which `command` would overwrite what it did not write."""
        refuse_wildcards(self.path)
        owner = self.command()
        if owner not in (None, command):
            raise UsageError(
                f"`run_dir={self.path}` holds a run of `{owner}`. Choose another folder; "
                f"to start from its weights, pass `model={self.path}`."
            )
        ours = self.flags, self.metrics, self.model, self.checkpoints, self.reference, self.trees
        taken = [path for path in ours if path.exists()]
        if taken and not owner:
            raise UsageError(f"{taken[0]} exists but belongs to no run. Choose another `run_dir`.")

    def begin(self, command: str, flags: str) -> None:
        """Creates the folder if need be, and records the settings."""
        manifest = {"format_version": RUN_FORMAT, "command": command}
        write_whole(self._manifest, json.dumps(manifest) + "\n")
        write_whole(self.flags, flags)

    def describe_data(self, counts: Mapping[str, int]) -> None:
        write_whole(self.path / "data.json", to_json(counts) + "\n")

    def write_failure(self, reason: str) -> UsageError:
        kept = ""
        with contextlib.suppress(OSError):
            steps = self.saved_steps()
            if steps:
                kept = f" Fix that, and the run resumes after step {steps[-1]}."
        return UsageError(f"Cannot write to `run_dir={self.path}`: {reason}.{kept}")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Explains a failure to write, such as a full disk."""
        try:
            yield
        except OSError as error:
            raise self.write_failure(error.strerror or str(error)) from error

    def read_metrics(self) -> list[dict[str, Any]]:
        """One record per step. A last line that a crash cut short is left out."""
        text = self.metrics.read_text() if self.metrics.exists() else ""
        try:
            return [json.loads(line) for line in text.split("\n")[:-1]]
        except json.JSONDecodeError as error:
            raise UsageError(f"{self.metrics} has a damaged line: {error.doc[:60]!r}") from error

    def add_metrics(self, record: Mapping[str, Any]) -> None:
        append(self.metrics, to_json(record) + "\n")

    def add_trees(self, step: int, trees: list[dict[str, Any]]) -> None:
        write_whole(self.trees / f"{step}.json", to_json(trees) + "\n")

    def add_predictions(self, step: int, rows: Iterable[Mapping[str, Any]]) -> None:
        write_lines(self.predictions / f"{step}.jsonl", rows)

    def amend(self, step: int, values: Mapping[str, Any]) -> None:
        """Adds values to the record of a step."""
        records = self.read_metrics()
        for record in records:
            if record["step"] == step:
                record.update(values)
        write_lines(self.metrics, records)

    def rewind(self, step: int) -> None:
        """Forgets the records of the steps after `step`, which are about to be run again."""
        kept = (record for record in self.read_metrics() if record["step"] <= step)
        write_lines(self.metrics, kept)
        for path in (*self.trees.glob("*.json"), *self.predictions.glob("*.jsonl")):
            if path.stem.isdecimal() and int(path.stem) > step:
                path.unlink()


def scores_by_step(records: Iterable[Mapping[str, Any]], name: str) -> dict[int, float]:
    """An evaluation's score, named as `em`, `by_benchmark.em` or `by_source.nq.f1`."""

    scores = {}
    for record in records:
        score = _find(record, "eval_" + name.removeprefix("eval_"))
        if isinstance(score, int | float) and not math.isnan(score):
            scores[record["step"]] = score
    return scores


def _find(values: Any, dotted_name: str) -> Any:
    """A value in nested dictionaries, whose keys may hold dots themselves. None if it is absent."""
    if not isinstance(values, Mapping):
        return None
    if dotted_name in values:
        return values[dotted_name]
    for key, inner in values.items():
        if dotted_name.startswith(f"{key}."):
            found = _find(inner, dotted_name.removeprefix(f"{key}."))
            if found is not None:
                return found
    return None


def write_lines(path: epath.Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_whole(path, "".join(to_json(row) + "\n" for row in rows))


def check_format(version: int, place: object, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise UsageError(
            f"{place} has format {version}, and this release reads up to {newest}. "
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
