"""`agentrl prepare`."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.options import build
from agentrl_jax.cli.flags import Flags
from agentrl_jax.retrieval.benchmark_files import PrepareOptions, write_benchmarks

FLAGS = Flags("prepare", PrepareOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    return write_benchmarks(build(PrepareOptions, FLAGS.parse(arguments)))
