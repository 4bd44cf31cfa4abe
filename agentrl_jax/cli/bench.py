"""`agentrl bench`."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.options import build
from agentrl_jax.cli import process
from agentrl_jax.cli.devices import DeviceOptions
from agentrl_jax.cli.flags import Flags
from agentrl_jax.planning.bench.timing import BENCH_GROUPS, bench

FLAGS = Flags("bench", *BENCH_GROUPS, DeviceOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    values = FLAGS.parse(arguments)
    build(DeviceOptions, values).connect(deterministic=values["deterministic"])
    return bench(values, process.STARTED)
