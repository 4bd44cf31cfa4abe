"""Finds the mistakes in a command before machines are paid for. The launch scripts run it.

    python -m agentrl_jax.cli.preflight WORKERS COMMAND [FLAG ...]

Run it in the folder that the workers will get. It reads no data and no weights, runs none of the
user's code, and asks no server but the hub. A mistake exits with 2.
"""

import dataclasses
import importlib
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Values, build, unread_settings_warn
from agentrl_jax.base.paths import expanded
from agentrl_jax.cli import naming, process
from agentrl_jax.cli.help import COMMANDS
from agentrl_jax.data.records import split_names
from agentrl_jax.envs.factory import check_name
from agentrl_jax.methods.presets import preset_settings
from agentrl_jax.training.assess import EVAL_GROUPS
from agentrl_jax.training.policy import open_policy
from agentrl_jax.training.recorded_task import CODE_SETTINGS
from agentrl_jax.training.settings import SFT_GROUPS, TRAIN_GROUPS

_log = logging.getLogger("agentrl_jax.cli.preflight")
_GROUPS = {"train": TRAIN_GROUPS, "sft": SFT_GROUPS, "eval": EVAL_GROUPS}
_MODELS = ("model", "teacher")
_DATA = ("train_data", "eval_data", "corpus")
_ELSEWHERE = re.compile(r"(tfds|hf|gs):")
_CODE_FILE = re.compile(r"([^,]+\.py):\w+(?:,|$)")


@dataclasses.dataclass(frozen=True)
class Workers:
    """Which files the workers will have.

    Attributes:
      get_a_copy: they get a copy of the working folder, on a disk that goes with them. Otherwise
        they share this machine's files.
      have_their_own: they also have files that cannot be seen from here, as in an image.
      left_behind: matches the paths, from the working folder, that are not copied.
    """

    get_a_copy: bool
    have_their_own: bool = False
    left_behind: str | None = None


WORKERS = {
    "slice": Workers(get_a_copy=True, left_behind=r"out(/|$)|(.*/)?\.venv"),  # See ship.sh.
    "image": Workers(get_a_copy=True, have_their_own=True),
    "shared": Workers(get_a_copy=False, have_their_own=True),
}


def check(workers: Workers, command: str, arguments: Sequence[str]) -> None:
    """Raises a `UsageError` for what would fail on the workers, and warns of what it cannot see."""
    if command not in COMMANDS:
        raise UsageError(f"{command!r} is no command. Use one of {', '.join(COMMANDS)}.")
    flags = importlib.import_module(f"agentrl_jax.cli.{command}").FLAGS
    for argument in arguments:
        name, _, file = argument.partition("=")
        if name == "--flagfile" and not _can_check_file(workers, argument, file):
            return
    given = flags.given(arguments)
    if command not in _GROUPS:
        return
    for group in _GROUPS[command]:
        build(group, given)
    if given.get("env"):
        check_name(given["env"], "env")
    if given.get("method") and ":" not in given["method"]:
        preset_settings(given["method"])
    if "run_dir" in flags.defaults:
        _check_run_dir(workers, given.get("run_dir"))
    for name, file in _files(given):
        _can_check_file(workers, f"--{name}={file}", file)
    for name in _MODELS:
        if given.get(name) and not _ELSEWHERE.match(given[name]):
            _check_model(workers, name, given[name])


def _check_run_dir(workers: Workers, run_dir: str | None) -> None:
    if not run_dir:
        raise UsageError("--run_dir is required.")
    if run_dir.startswith("gs://") or not workers.get_a_copy:
        return
    if workers.have_their_own and os.path.isabs(run_dir):
        _log.warning("--run_dir=%s is lost in a restart, unless it is a shared mount.", run_dir)
        return
    raise UsageError(
        f"--run_dir={run_dir} is on a worker's own disk, so the run would be lost with the "
        "worker. Use gs://BUCKET/FOLDER."
    )


def _files(given: Values) -> Iterator[tuple[str, str]]:
    """The files of data and of code that the flags name, each after its flag."""
    for name in _DATA:
        for source in split_names(given.get(name) or ""):
            if source and not _ELSEWHERE.match(source):
                yield name, source
    for name in CODE_SETTINGS:
        for file in _CODE_FILE.findall(given.get(name) or ""):
            yield name, file.strip()
    if re.fullmatch(r"[^\s:]+\.json", given.get("mcp") or ""):
        yield "mcp", given["mcp"]


def _can_check_file(workers: Workers, flag: str, file: str) -> bool:
    """Whether the workers will see the file that is here. It raises if they will have none."""
    path = expanded(file)
    is_shared = not workers.get_a_copy and os.path.exists(path)
    if workers.have_their_own and path.is_absolute() and not is_shared:
        _log.warning("%s is not checked. The workers must have it.", flag)
        return False
    if not os.path.exists(path):
        raise UsageError(f"{flag}: there is no such file in {Path.cwd()}.")
    if workers.get_a_copy and not _is_copied(workers, path):
        raise UsageError(
            f"{flag} would not reach the workers. Put it into {Path.cwd()}, but not into out/, "
            "and name it by its path from there."
        )
    return True


def _is_copied(workers: Workers, path: Path) -> bool:
    """A link is copied as a link, so its target must be copied too."""
    if path.is_absolute() or not path.resolve().is_relative_to(Path.cwd()):
        return False
    inside = path.resolve().relative_to(Path.cwd()).as_posix()
    return not (workers.left_behind and re.match(workers.left_behind, inside))


def _check_model(workers: Workers, name: str, model: str) -> None:
    from huggingface_hub.errors import LocalEntryNotFoundError

    is_local = model.startswith(("/", ".", "~")) or os.path.exists(model)
    if is_local and not _can_check_file(workers, f"--{name}={model}", model):
        return
    try:
        open_policy(model, with_weights=False)
    except UsageError as error:
        if not isinstance(error.__cause__, LocalEntryNotFoundError):
            raise
        _log.warning("--%s=%s is not checked, because the hub cannot be reached.", name, model)


def main(arguments: Sequence[str]) -> None:
    workers, command, *flags = arguments
    process.stay_on_cpu()
    try:
        with unread_settings_warn():
            check(WORKERS[workers], command, flags)
    except UsageError as error:
        print(f"agentrl: {naming.with_flags(str(error))}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main(sys.argv[1:])
