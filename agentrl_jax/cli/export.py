"""`agentrl export`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option, require
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.model import MODEL_HELP, CheckpointOptions
from agentrl_jax.parallel import hardware
from agentrl_jax.training.export import export
from agentrl_jax.training.policy import open_policy


@dataclasses.dataclass(frozen=True)
class ExportOptions(Options):
    model: str | None = option(None, MODEL_HELP)
    output: str | None = option(None, "The folder to write. It must be new or empty.")
    dtype: str = option("float32", "Of the weights.", choices=hardware.DTYPES)
    adapter: bool = option(False, "Of a LoRA run: a PEFT adapter, and not merged weights.")
    shard_mib: int = option(2048, "The size of a weight file, which bounds the memory.", low=1)


FLAGS = Flags("export", ExportOptions, CheckpointOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = FLAGS.parse(arguments)
    options, output = build(ExportOptions, values), Path(require(values, "output")).expanduser()
    if "://" in values["output"]:
        raise UsageError(f"--output={values['output']}: it must be a local folder.")
    step = build(CheckpointOptions, values).choose(require(values, "model"))
    policy, size = open_policy(values["model"], step), options.shard_mib << 20
    export(policy, output.resolve(), options.dtype, shard_bytes=size, adapter=options.adapter)
    return {"output": str(output), "step": step}
