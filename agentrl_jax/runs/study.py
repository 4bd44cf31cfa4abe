"""The layout of a study's folder: one run for each arm and seed, with its test predictions."""

import dataclasses
import json
import os
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.runs.folder import FORMAT_VERSION, RunFolder, check_format
from agentrl_jax.runs.storage import locate, refuse_wildcards, write_whole

START = "start"  # In the place of an arm's name: the model before RL.
TABLES = "tables"


@dataclasses.dataclass(frozen=True)
class Design:
    """What `study.json` holds.

    Attributes:
      settings: those that belong to no arm, by part, and the report's `metric` and `baseline`.
      arms: each one's settings, in the order of the tables.
      seeds: of the runs that are tested.
      tuning: per arm, the validation score of each learning rate, keyed by its `repr`.
    """

    settings: dict[str, Any]
    arms: dict[str, dict[str, Any]]
    seeds: list[int]
    tuning: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)

    def best_rate(self, arm: str) -> float | None:
        """The rate with the best score, or None if none was tried. Of equals, the lowest."""
        scores = self.tuning.get(arm)
        if not scores:
            return None
        best_score = max(scores.values())
        return min(float(rate) for rate, score in scores.items() if score == best_score)


class StudyFolder:
    """Paths into one study. Constructing it touches no file."""

    def __init__(self, path: str | os.PathLike):
        self.path = locate(path)
        refuse_wildcards(self.path)
        self.tables = self.path / TABLES
        self._manifest = self.path / "study.json"

    def read(self) -> Design | None:
        try:
            fields = json.loads(self._manifest.read_bytes())
            check_format(fields.pop("format_version"), self.path)
            return Design(**fields)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            raise UsageError(f"Cannot read {self._manifest}: {error!r}") from error

    def write(self, design: Design) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(design)}
        write_whole(self._manifest, json.dumps(fields, indent=2) + "\n")

    def run(self, arm: str, seed: int) -> RunFolder:
        return RunFolder(self.path / arm / f"seed{seed}")

    def trial(self, arm: str, rate: float) -> RunFolder:
        return RunFolder(self.path / arm / f"rate{rate!r}")

    def has_saved(self, arm: str, pattern: str = "*") -> bool:
        """Whether one of the arm's runs has a checkpoint or scores."""
        runs = map(RunFolder, (self.path / arm).glob(pattern))
        return any(run.saved_steps() or _is_scored(run) for run in runs)

    def has_scores(self) -> bool:
        """Whether any run has been tested or validated."""
        return any(_is_scored(RunFolder(path)) for path in self.path.glob("*/*"))


def _is_scored(run: RunFolder) -> bool:
    return run.test.exists() or run.validation.exists()
