"""`agentrl methods`, and what `--method` names."""

import inspect
import json
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.imports import FILE_PREFIX, load
from agentrl_jax.base.options import Values
from agentrl_jax.cli.flags import Flags, as_arguments
from agentrl_jax.methods.presets import PRESETS

_log = logging.getLogger(__name__)
FLAGS = Flags("methods")


def run(arguments: Sequence[str]) -> dict[str, Any]:
    FLAGS.parse(arguments)
    for name, flags in PRESETS.items():
        _log.info("%-14s %s", name, " ".join(as_arguments(flags)) or "The defaults.")
    return {"methods": list(PRESETS), "flags": PRESETS}


def preset(name: str, flags: Flags) -> Values:
    """A user's preset is a dictionary of flags. Its "method" names one of ours to start from."""
    if name in PRESETS:
        return PRESETS[name]
    if ":" not in name:
        raise UsageError(
            f"--method={name}: use one of {', '.join(PRESETS)}, or package.module:name."
        )
    if not isinstance(own := load(name, "method"), Mapping):
        raise UsageError(f"--method={name} must be a dictionary of flags, not {own!r:.60}.")
    if (base := own.get("method", "at2po")) not in PRESETS:
        raise UsageError(f"--method={name} starts from {base!r}, which is no preset.")
    recordable = {flag: _as_text(value) for flag, value in own.items() if flag != "method"}
    return PRESETS[base] | flags.given(as_arguments(recordable))


def _as_text(value: Any) -> Any:
    if not inspect.isfunction(value):
        return json.dumps(value) if isinstance(value, Mapping) else value
    module = sys.modules[value.__module__]
    place = module.__file__ if module.__name__.startswith(FILE_PREFIX) else module.__name__
    return f"{place}:{value.__name__}"
