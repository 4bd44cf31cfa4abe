"""`agentrl export`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, names_of, option, require
from agentrl_jax.cli.flags import Flags
from agentrl_jax.training.export import ExportOptions, export
from agentrl_jax.training.models import MODEL_HELP, CheckpointOptions


@dataclasses.dataclass(frozen=True)
class FolderOptions(Options):
    model: str | None = option(None, MODEL_HELP)
    output: str | None = option(None, "The folder to write. It must be new or empty.")


FLAGS = Flags("export", FolderOptions, ExportOptions, CheckpointOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = FLAGS.parse(arguments)
    output = require(values, "output")
    options = {name: values[name] for name in names_of(ExportOptions, CheckpointOptions)}
    try:
        return export(require(values, "model"), output, **options)
    except UsageError as error:  # This command's name for that argument.
        raise UsageError(str(error).replace("`run_dir=", "`model=")) from error
