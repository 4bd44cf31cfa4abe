"""`agentrl index`."""

from collections.abc import Sequence
from typing import Any

from agentrl_jax.base.options import build
from agentrl_jax.cli import process
from agentrl_jax.cli.flags import Flags
from agentrl_jax.retrieval.indexing import IndexOptions, index_corpus

FLAGS = Flags("index", IndexOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    options = build(IndexOptions, FLAGS.parse(arguments))
    if options.kind == "bm25":
        process.stay_on_cpu()
    return index_corpus(options)
