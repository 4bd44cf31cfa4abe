"""An index folder: building it so that it can resume, and opening it.

index.json           the format version, the settings and, once it is whole, the passages' count
shards/N.jsonl       the passages
shards/N.faiss       their vectors; or N.npz, their word counts, until those are merged into
*.npy, vocabulary.txt  BM25's matrix
"""

import contextlib
import functools
import itertools
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.documents import Document
from agentrl_jax.data.streams import stream_documents
from agentrl_jax.retrieval import dense, sparse
from agentrl_jax.retrieval.passages import Passages, as_line
from agentrl_jax.runs.storage import locate, locked, write_whole
from agentrl_jax.tools.bm25 import Hits

_log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_MANIFEST = "index.json"
# `progress(label, total, done)` yields a function to call after each unit.
Progress = Callable[[str, int, int], contextlib.AbstractContextManager[Callable[[], None]]]


class Index(Protocol):
    def search(self, queries: Sequence[str], count: int) -> list[Hits]: ...


class Settings(NamedTuple):
    """Without an `encoder`, the index is BM25."""

    encoder: str | None
    shard_size: int


def build(
    pages: Iterable[Document],
    folder: Path,
    settings: Settings,
    encode: dense.Encode | None,
    progress: Progress,
) -> int:
    """Does what is not yet done, and returns the number of passages."""
    manifest = {"format_version": FORMAT_VERSION, **settings._asdict()}
    with _writing(folder, manifest) as is_whole:
        sizes = _store(pages, folder, settings.shard_size, is_whole)
        if is_whole:
            return sum(sizes)
        parts = _shards(folder, len(sizes), ".faiss" if encode else ".npz")
        done = sum(size for size, part in zip(sizes, parts, strict=True) if part.exists())
        with progress("index", sum(sizes), done) as advance:
            make = functools.partial(dense.embed_shard, encode, advance) if encode else None
            for part in (part for part in parts if not part.exists()):
                own = [*stream_documents(str(part.with_suffix(".jsonl")))]
                write_whole(locate(part), (make or sparse.count_words)(own))
                for _ in () if make else own:
                    advance()
        if not encode:
            with progress("merge", len(parts), 0) as advance:
                sparse.merge(parts, folder, advance)
        write_whole(locate(folder / _MANIFEST), json.dumps(manifest | {"passages": sum(sizes)}))
        for part in () if encode else parts:
            part.unlink()
    return sum(sizes)


def open_index(folder: Path, load: Callable[[str], dense.Encode]) -> tuple[Index, Passages]:
    """`load(name)` makes the encoder, if the index has one."""
    if not (manifest := _read_manifest(folder)):
        raise UsageError(f"--index={folder} holds no index. Build one with `agentrl index`.")
    if not (count := manifest.get("passages")):
        raise UsageError(f"The index in {folder} is unfinished. Run `agentrl index` again.")
    shards = -(-count // manifest["shard_size"])
    with _reading(folder):
        if len(passages := Passages(_shards(folder, shards, ".jsonl"))) != count:
            raise ValueError(f"it has {len(passages)} of its {count} passages")
        if not manifest["encoder"]:
            return sparse.SparseIndex(folder, count), passages
        files = _shards(folder, shards, ".faiss")
        return dense.DenseIndex(files, load(manifest["encoder"]), count), passages


def open_ready_made(file: Path, corpus: Path, encode: dense.Encode) -> tuple[Index, Passages]:
    """A FAISS file whose vectors are those of the lines of `corpus`, such as Search-R1's."""
    (passages := Passages([corpus]))[0]
    with _reading(file):
        return dense.DenseIndex([file], encode, len(passages)), passages


def _store(pages: Iterable[Document], folder: Path, size: int, is_whole: bool) -> list[int]:
    """Copies the passages into shards, checks those that are there, and returns their sizes."""
    lines, sizes = map(as_line, pages), list[int]()
    other = UsageError(f"{folder} holds an index of another corpus. Choose another --output.")
    while shard := list(itertools.islice(lines, size)):
        path, content = _shards(folder, len(sizes) + 1, ".jsonl")[-1], b"".join(shard)
        if path.read_bytes() != content if path.exists() else is_whole:
            raise other
        if not path.exists():
            write_whole(locate(path), content)
        sizes.append(len(shard))
        _log.info("Read %d passages.", sum(sizes))
    if not sizes:
        raise UsageError("--corpus holds no documents.")
    if _shards(folder, len(sizes) + 1, ".jsonl")[-1].exists():
        raise other
    return sizes


def _shards(folder: Path, count: int, suffix: str) -> list[Path]:
    return [folder / "shards" / f"{number:05d}{suffix}" for number in range(count)]


def _read_manifest(folder: Path) -> dict[str, Any]:
    with _reading(folder):
        if not (folder / _MANIFEST).exists():
            return {}
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UsageError(f"The index in {folder} has a newer format. Upgrade agentrl_jax.")
        return manifest


@contextlib.contextmanager
def _writing(folder: Path, manifest: dict[str, Any]) -> Iterator[bool]:
    """Takes the folder, and yields whether its index is whole."""
    try:
        if not (known := _read_manifest(folder)) and any(folder.glob("[!.]*")):
            raise UsageError(f"--output={folder} holds other files. Choose another folder.")
        for name, value in manifest.items() if any(folder.glob("shards/[!.]*")) else ():
            if known[name] != value:
                raise UsageError(f"The index in {folder} has {name} {known[name]}, not {value}.")
        with locked(locate(folder), "--output"):
            if "passages" not in known:
                write_whole(locate(folder / _MANIFEST), json.dumps(manifest))
            yield "passages" in known
    except OSError as error:
        raise UsageError(
            f"Cannot write --output={folder}: {error.strerror}. Fix that, and it resumes."
        ) from None


@contextlib.contextmanager
def _reading(place: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"Cannot read the index {place}: {str(error)[-200:]}") from error
