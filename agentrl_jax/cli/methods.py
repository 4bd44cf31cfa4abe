"""`agentrl methods`."""

import logging
from collections.abc import Sequence
from typing import Any

from agentrl_jax.cli.flags import Flags
from agentrl_jax.methods.table import PRESETS, RECIPES
from agentrl_jax.runs.settings import as_arguments

_log = logging.getLogger(__name__)
FLAGS = Flags("methods")


def run(arguments: Sequence[str]) -> dict[str, Any]:
    FLAGS.parse(arguments)
    for name, flags in PRESETS.items():
        _log.info("%-14s %s", name, " ".join(as_arguments(flags)) or "The defaults.")
    _log.info("\nRecipes, each of which is experiments/systems/NAME.py in the repository:")
    for name, summary in RECIPES.items():
        _log.info("%-17s %s", name, summary)
    return {"methods": list(PRESETS), "flags": PRESETS, "recipes": RECIPES}
