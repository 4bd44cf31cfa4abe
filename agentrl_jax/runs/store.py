"""Append-only files in a run folder. A checkpoint holds their names, and not their content."""

import json
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.runs.folder import RunFolder
from agentrl_jax.runs.storage import write_whole


class Store:
    """JSON files under `stores/`, each of which is read at most once."""

    def __init__(self, run: RunFolder):
        self._run = run
        self._contents: dict[str, Any] = {}

    def add(self, name: str, content: Any, *, write: bool) -> None:
        """A name should hold its step, so that a step which is run again replaces only its own.

        Every host adds the same content, and one of them is to `write` it.
        """
        self._contents[name] = content
        if write:
            with self._run.writing():
                write_whole(self._run.stores / name, json.dumps(content))

    def read(self, name: str) -> Any:
        if name not in self._contents:
            path = self._run.stores / name
            try:
                self._contents[name] = json.loads(path.read_bytes())
            except (OSError, ValueError) as error:
                raise UsageError(
                    f"Cannot read {path}, which the checkpoint lists: {error}"
                ) from None
        return self._contents[name]
