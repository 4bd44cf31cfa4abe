"""What a study records of its settings. One may change until something saved depends on it."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Values
from agentrl_jax.data.records import split_names
from agentrl_jax.runs.folder import ADJUSTABLE, RunFolder
from agentrl_jax.runs.study import START, Design, StudyFolder
from agentrl_jax.studies.options import OF_THE_TASK, without

# Finished runs are not run again, so what ends a run or scores it must not change.
FREE = ADJUSTABLE - {"steps", "token_budget", "eval_data", "eval_set", "eval_every"}
_DATA = ("train_data", "eval_data", "test_data", "corpus")
_CHECKSUM = " checksum"  # After a setting's name, for the content of the files that it names.


class Recorder:
    """Picks what to record of settings. Arms mostly share their data, so it reads a file once."""

    def __init__(self) -> None:
        self._digest = functools.cache(_digest)

    def lasting(self, settings: Values) -> Values:
        """The settings that affect results, with a digest of the local files of data they name."""
        lasting = without(settings, FREE)
        for name in _DATA:
            paths = [Path(file) for file in split_names(settings.get(name) or "")]
            digests = [self._digest(path) for path in paths if path.is_file()]
            if digests:
                lasting[name + _CHECKSUM] = ",".join(digests)
        return lasting


def merged(folder: StudyFolder, new: Design) -> Design:
    """The folder's design, with a launch's arms and seeds added.

    Raises:
      UsageError: if the launch changes a setting on which something in the folder depends.
    """
    has_start = folder.has_saved(START)
    has_scores = folder.has_scores()
    old = folder.read()
    if old is None:
        if RunFolder(folder.path).command() or has_start or has_scores:
            raise UsageError(f"`run_dir={folder.path}` holds other runs. Choose a new folder.")
        old = Design(settings={}, arms={}, seeds=[])
    begun = [arm for arm in old.arms if folder.has_saved(arm)]

    holder = f"{folder.path} holds"
    if has_scores:
        _refuse_changes(f"{holder} a study", old.settings["test"], new.settings["test"])
    if old.tuning or any(folder.has_saved(arm, "seed*") for arm in begun):
        _refuse_changes(f"{holder} a study", old.settings["tuning"], new.settings["tuning"])
    if begun or has_start:
        _refuse_changes(f"{holder} a study", old.settings["warm_start"], new.settings["warm_start"])
    for arm in begun:
        if arm in new.arms:
            _refuse_changes(f"{holder} an arm {arm}", old.arms[arm], new.arms[arm])

    # Arms keep their order. One that saved nothing, and is no longer named, is forgotten.
    kept = {arm: settings for arm, settings in old.arms.items() if arm in begun or arm in new.arms}
    arms = kept | new.arms
    start = _of_the_start(next(iter(arms.values())))
    if has_start:
        _refuse_changes(f"{holder} a start", old.settings["start"], start)
    return Design(
        settings=new.settings | {"start": start},
        arms=arms,
        seeds=sorted({*old.seeds, *new.seeds}),
        tuning=old.tuning,
    )


def _of_the_start(first_arm: Values) -> Values:
    """The model before RL is tested with the first arm's model and task."""
    names = OF_THE_TASK | {"model"}
    return {key: value for key, value in first_arm.items() if key.removesuffix(_CHECKSUM) in names}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _refuse_changes(holder: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key in sorted({*before, *now}):
        if before.get(key) != now.get(key):
            name, checksum, _ = key.partition(_CHECKSUM)
            raise UsageError(
                f"{holder} whose `{name}`{checksum} was {before.get(key)}, not {now.get(key)}. "
                "Undo that, or use a new `run_dir`."
            )
