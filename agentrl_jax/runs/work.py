"""A folder of work that may be taken up again, under the settings with which it began."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from agentrl_jax.base.errors import UsageError
from agentrl_jax.runs.folder import ADJUSTABLE, check_format, to_json
from agentrl_jax.runs.storage import write_whole

FORMAT_VERSION = 1


def begin_or_resume(manifest: epath.Path, settings: Mapping[str, Any]) -> None:
    """Records the settings, or raises if they are not those that the file has recorded."""
    settings = {name: value for name, value in settings.items() if name not in ADJUSTABLE}
    if not manifest.exists():
        write_json(manifest, {"format_version": FORMAT_VERSION, "settings": settings})
        return
    recorded = read_json(manifest)
    check_format(recorded["format_version"], manifest, FORMAT_VERSION)
    changes = [
        f"`{name}` was {before} and is now {settings[name]}"
        for name, before in recorded["settings"].items()
        if name in settings and before != settings[name]
    ]
    if changes:
        raise UsageError(
            f"{manifest.parent} holds work with other settings: {', '.join(changes)}. "
            "Undo that to resume it, or remove the folder."
        )


def write_json(path: epath.Path, content: Any) -> None:
    try:
        write_whole(path, to_json(content) + "\n")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None
