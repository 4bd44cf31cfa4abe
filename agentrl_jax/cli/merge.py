"""`agentrl merge`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, option, require
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.records import split_names
from agentrl_jax.training.export import FileOptions
from agentrl_jax.training.merge import merge


@dataclasses.dataclass(frozen=True)
class MergeOptions(Options):
    models: str | None = option(None, "The runs or other models to merge, between commas.")
    output: str | None = option(None, "The folder to write. It must be new or empty.")
    shares: str | None = option(
        None, "A number for each model, between commas. If unset, they are equal and add up to 1."
    )
    base: str | None = option(
        None, "The model that they began from. The shares then scale their changes to it."
    )


FLAGS = Flags("merge", MergeOptions, FileOptions, positional="models")


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = FLAGS.parse(arguments)
    models = split_names(require(values, "models"))
    try:
        shares = [float(x) for x in values["shares"].split(",")] if values["shares"] else None
    except ValueError:
        raise UsageError(f"`shares={values['shares']}`: write numbers, as in 0.7,0.3.") from None
    options = {name: values[name] for name in ("base", "dtype", "shard_mib")}
    return merge(models, require(values, "output"), shares=shares, **options)
