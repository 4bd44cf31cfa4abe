"""Build time, disk, memory and speed of an index of generated passages. Linux only.

    python experiments/benchmarks/retrieval.py bm25|dense PASSAGES

A passage has 100 words, drawn by Zipf's law. A dense index has random vectors, of e5-small-v2's
size; its server encodes the queries for real.
"""

import contextlib
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import numpy as np

from agentrl_jax.base.progress import progress
from agentrl_jax.data.streams import stream_documents
from agentrl_jax.retrieval import folder

RNG = np.random.default_rng(0)
COMMONEST, RAREST = 30, 5_000_000  # Ranks of words. Those before are stop words.
SECONDS_PER_RATE = 5


def sentences(count, words):
    ranks = COMMONEST * (RAREST / COMMONEST) ** RNG.random((count, words))
    return [" ".join(f"w{rank:x}" for rank in row) for row in ranks.astype(int).tolist()]


class RandomVectors:
    size = 384

    def __call__(self, texts, on_text):
        return RNG.standard_normal((len(texts), self.size), np.float32)


@contextlib.contextmanager
def serving(*flags):
    """Yields the server's process, and a function from queries and a count to hits."""
    command = sys.executable, "-m", "agentrl_jax", "retriever", "--port=0", *flags
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = json.loads(server.stdout.readline())["url"] + "/retrieve"

            def search(queries, count):
                body = {"queries": queries, "topk": count, "return_scores": True}
                return client.post(url, json=body).raise_for_status().json()["result"]

            with httpx.Client(timeout=None) as client:
                yield server, search
        finally:
            server.terminate()
            server.communicate()


def rate(search, batch):
    search(sentences(batch, 6), 3)
    began, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS_PER_RATE:
        done += len(search(sentences(batch, 6), 3))
    return done / seconds


def measure(kind, passages, scratch):
    with (corpus := scratch / "corpus.jsonl").open("w") as file:
        for first in range(0, passages, 10_000):
            for i, text in enumerate(sentences(min(10_000, passages - first), 100), first):
                file.write(json.dumps({"title": f"w{i // 6:x}", "text": text}) + "\n")
    encoder, encode = ("intfloat/e5-small-v2", RandomVectors()) if kind == "dense" else (None, None)
    began, settings = time.perf_counter(), folder.Settings(encoder, 100_000)
    folder.build(stream_documents(str(corpus)), scratch / "index", settings, encode, progress)
    result = {
        "build_s": time.perf_counter() - began,
        "build_peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "disk_gib": sum(f.stat().st_size for f in scratch.glob("index/**/*.*")) / 2**30,
    }
    with serving(f"--index={scratch / 'index'}") as (server, search):
        result |= {f"queries_per_s_by_{batch}": rate(search, batch) for batch in (1, 64)}
        lines = map(str.split, Path(f"/proc/{server.pid}/status").read_text().splitlines())
        memory = {name: int(rest[0]) / 2**20 for name, *rest in lines if name.startswith("Rss")}
    return result | {"own_gib": memory["RssAnon:"], "mapped_gib": memory["RssFile:"]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(sys.argv[1], int(sys.argv[2]), Path(scratch))
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
