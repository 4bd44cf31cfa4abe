"""Reads run folders and studies, and groups the runs that differ only in their seed."""

import collections
import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.runs.folder import ADJUSTABLE, RunFolder
from agentrl_jax.runs.study import START, StudyFolder


@dataclasses.dataclass(frozen=True)
class Run:
    """`flags` are as `config.flags` spells them, and `records` are the lines of its metrics."""

    folder: RunFolder
    seed: int
    flags: dict[str, str]
    records: list[dict[str, Any]]
    awaits_test: bool = False  # It is part of a study, and has not finished.

    def values(self, name: str) -> list[float]:
        return [record[name] for record in self.records if record.get(name) is not None]

    def predictions(self) -> list[dict[str, Any]]:
        """Those of a study's test or else of the last evaluation, if there are any."""
        files = {int(x.stem): x for x in self.folder.predictions.glob("*") if x.stem.isdecimal()}
        if self.folder.test.exists():
            file = self.folder.test
        elif files and not self.awaits_test:
            file = files[max(files)]
        else:
            return []
        try:
            return [json.loads(line) for line in file.read_text().split("\n") if line]
        except ValueError as error:
            raise UsageError(f"{file} is damaged: {error}.") from error


class Arm(NamedTuple):
    """Runs with different seeds. `tuning` has the validation score of each learning rate."""

    name: str
    runs: list[Run]
    tuning: dict[str, float]
    is_start: bool = False


def load(paths: Sequence[str]) -> list[Arm]:
    """Each path is a run folder or a study. Arms keep their order, and have different names."""
    arms, groups = list[Arm](), collections.defaultdict[Any, list[Run]](list)
    for study in {(own := StudyFolder(path)).path: own for path in paths}.values():
        if design := study.read():
            for name in (*design.arms, START):
                runs = [_read(study.run(name, seed), seed) for seed in design.seeds]
                runs = [run for run in runs if run.records or not run.awaits_test]
                arms += [Arm(name, runs, design.tuning.get(name, {}), name == START)] * bool(runs)
        elif (folder := RunFolder(study.path)).command():
            key = _without_seed(run := _read(folder))
            is_repeat = any(other.seed == run.seed for other in groups.get(key, ()))
            groups[folder.path if is_repeat else key].append(run)
        else:
            raise UsageError(f"--run_dir={study.path} holds neither a run nor a study.")
    arms += [Arm(_name(runs), runs, {}) for runs in groups.values()]
    names = collections.Counter(arm.name for arm in arms)
    return [
        arm if names[arm.name] == 1 else arm._replace(name=f"{arm.name} ({number})")
        for number, arm in enumerate(arms, 1)
    ]


def _read(folder: RunFolder, seed: int | None = None) -> Run:
    """A study gives the `seed`."""
    text = folder.flags.read_text() if folder.flags.exists() else ""
    flags = dict(re.findall(r"^--(\w+)=(.*)$", text, re.MULTILINE))
    if seed is None:
        return Run(folder, int(flags.get("seed", 0)), flags, folder.read_metrics())
    return Run(folder, seed, flags, folder.read_metrics(), awaits_test=not folder.test.exists())


def _without_seed(run: Run) -> tuple:
    """Each seed may have its own starting model, if its path says `seed` and the number."""
    model = re.sub(rf"seed[_=-]?{run.seed}(?!\d)", "seed", run.flags.get("model", ""))
    flags = run.flags | {"model": model}
    return tuple(sorted(item for item in flags.items() if item[0] not in {"seed", *ADJUSTABLE}))


def _name(runs: Sequence[Run]) -> str:
    """What the folders' names share, or else their parent's."""
    shared = os.path.commonprefix([run.folder.path.name for run in runs])  # noqa: RUF071
    stem = re.sub(r"[\W_]*(seed)?[\W_]*\d*$", "", shared)
    return (shared if len(runs) == 1 and stem else stem) or runs[0].folder.path.parent.name
