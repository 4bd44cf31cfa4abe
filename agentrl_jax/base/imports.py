"""Flags that name a user's code, or hold JSON."""

import importlib
import importlib.util
import json
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from agentrl_jax.base.errors import UsageError, blamed

FILE_PREFIX = "agentrl_file_"  # Of the names of modules that were loaded from files.


def load(reference: str, flag: str) -> Any:
    """What `package.module:name` or `file.py:name` names. The working folder is importable."""
    place, _, name = reference.strip().rpartition(":")
    if not place or not name:
        raise UsageError(f"--{flag}={reference}: write package.module:name or file.py:name.")
    with blamed(f"--{flag}={reference}: the import"):
        module = _file(Path(place).expanduser()) if place.endswith(".py") else _module(place)
    if not hasattr(module, name):
        raise UsageError(f"--{flag}={reference}: {place} has no {name!r}.")
    return getattr(module, name)


def json_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    except ValueError:
        pass
    raise UsageError(f"--{flag}={text}: write a JSON object, as in --{flag}='{{\"name\": true}}'.")


def _module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _file(path: Path) -> ModuleType:
    """A file is run once, however many flags name it. It can import its neighbours."""
    path = path.resolve(strict=True)
    name = f"{FILE_PREFIX}{path.stem}_{zlib.crc32(bytes(path)):08x}"
    if name not in sys.modules:
        sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
