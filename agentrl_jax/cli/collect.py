"""`agentrl collect`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.options import Options, build, names_of, option, require
from agentrl_jax.cli import process
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.rollout.options import EngineOptions
from agentrl_jax.training.collect import COLLECT_GROUPS, collect


@dataclasses.dataclass(frozen=True)
class OutputOptions(Options):
    output: str | None = option(None, "The JSON Lines file to write. It must be new.")


FLAGS = Flags("collect", OutputOptions, *COLLECT_GROUPS, DeviceOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    given = FLAGS.given(arguments)
    output = require(FLAGS.defaults | given, "output")
    if given.get("endpoint"):
        process.stay_on_cpu()
    build(DeviceOptions, given).connect(deterministic=build(EngineOptions, given).deterministic)
    settings = {name: value for name, value in given.items() if name in names_of(*COLLECT_GROUPS)}
    unset: dict[str, Any] = dict.fromkeys(("model", "env", "tasks"))
    result = collect(**unset | settings, output=output)
    return result | {"records": len(result["records"])}
