"""`agentrl retriever`."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.base.options import Options, build, option, require
from agentrl_jax.cli import process
from agentrl_jax.cli.flags import Flags
from agentrl_jax.cli.index import DEFAULT_ENCODER, load_encoder
from agentrl_jax.parallel import preemption
from agentrl_jax.retrieval import folder
from agentrl_jax.retrieval.server import Server
from agentrl_jax.runs.folder import to_json

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RetrieverOptions(Options):
    index: str | None = option(None, "A folder from `agentrl index`, or a FAISS file.")
    corpus: str | None = option(None, "For a FAISS file: its passages, as JSON Lines.")
    encoder: str | None = option(None, f"Unset: the folder's own, or else {DEFAULT_ENCODER}.")
    host: str = option("127.0.0.1", "Anyone who can reach this address can read the corpus.")
    port: int = option(8000, "0 takes a free one.", low=0, high=65535)


FLAGS = Flags("retriever", RetrieverOptions)


def run(arguments: Sequence[str]) -> dict[str, Any]:
    """Prints its address once it is ready, and serves until SIGTERM or an interrupt."""
    options = build(RetrieverOptions, values := FLAGS.parse(arguments))
    path = Path(require(values, "index")).expanduser()
    if path.is_file() != bool(options.corpus):
        raise UsageError("Pass an index's folder as --index, or a FAISS file and its --corpus.")
    process.stay_on_cpu()
    load = functools.partial(load_encoder, dtype="float32")
    with Server(options.host, options.port) as server:
        if options.corpus:
            encode = load(options.encoder or DEFAULT_ENCODER)
            index, passages = folder.open_ready_made(
                path, Path(options.corpus).expanduser(), encode
            )
        else:
            index, passages = folder.open_index(path, lambda own: load(options.encoder or own))
        server.load(index, passages)
        server.answer(["warm up"], 1, True)
        ready = {"url": f"http://{options.host}:{server.server_port}", "passages": len(passages)}
        _log.info("Serving %(passages)d passages at %(url)s/retrieve.", ready)
        with (
            contextlib.suppress(KeyboardInterrupt, preemption.Preempted),
            preemption.listening(),
            preemption.interruptible(),
        ):
            print(to_json(ready), flush=True)
            server.serve_forever()
        return ready | server.counts
