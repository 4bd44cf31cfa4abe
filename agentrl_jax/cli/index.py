"""`agentrl index`."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option, require
from agentrl_jax.base.progress import progress
from agentrl_jax.cli import process
from agentrl_jax.cli.flags import Flags
from agentrl_jax.data.streams import stream_documents
from agentrl_jax.retrieval import dense, folder

DEFAULT_ENCODER = "intfloat/e5-base-v2"


@dataclasses.dataclass(frozen=True)
class IndexOptions(Options):
    corpus: str | None = option(None, "Files of documents. A .jsonl file may have any size.")
    output: str | None = option(None, "The index's folder. Run it again to resume.")
    kind: str = option("bm25", "Keywords, or E5's vectors.", choices=["bm25", "dense"])
    encoder: str | None = option(None, f"A hub name or folder. Unset: {DEFAULT_ENCODER}.")
    shard_size: int = option(100_000, "Passages in memory at once, and lost to a crash.", low=1)


FLAGS = Flags("index", IndexOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    options, began = build(IndexOptions, values := FLAGS.parse(arguments)), time.perf_counter()
    output, name = Path(require(values, "output")).expanduser(), options.encoder
    if "://" in values["output"]:
        raise UsageError(f"--output={values['output']}: it must be a local folder.")
    if name and options.kind != "dense":
        raise UsageError("--encoder is only for --kind=dense.")
    if options.kind == "bm25":
        process.stay_on_cpu()
    pages = stream_documents(require(values, "corpus"))
    first = [*itertools.islice(pages, 1)]  # A wrong file is refused before anything is written.
    if options.kind == "dense":
        name = (
            str(Path(name).resolve()) if name and Path(name).is_dir() else name or DEFAULT_ENCODER
        )
    settings, encode = (
        folder.Settings(name, options.shard_size),
        load_encoder(name) if name else None,
    )
    count = folder.build(itertools.chain(first, pages), output, settings, encode, progress)
    seconds = round(time.perf_counter() - began, 1)
    return {"output": str(output), "kind": options.kind, "passages": count, "seconds": seconds}


def load_encoder(name: str, dtype: str | None = None) -> dense.Encode:
    dense.import_faiss()
    from agentrl_jax import hardware  # BM25 needs no JAX.
    from agentrl_jax.retrieval.encoder import Encoder

    return Encoder(name, dtype or hardware.fastest_dtype())
