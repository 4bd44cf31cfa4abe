"""An index folder: building it so that it can resume, and opening it.

index.json           the format version, the settings and, once it is whole, the passages' count
shards/N.jsonl       the passages
shards/N.faiss       their vectors; or N.npz, their word counts, until those are merged into
*.npy, vocabulary.txt  BM25's matrix
"""

import contextlib
import itertools
import json
import logging
import math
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
    """Does what is not yet done to index `pages`, and returns their number.

    Args:
      pages: the corpus. To resume, it must be the same as before.
      folder: where the index lives.
      settings: to resume, they must be the same too.
      encode: makes the vectors of a dense index. None builds BM25.
      progress: shows how far the work is.
    """
    manifest = {"format_version": FORMAT_VERSION, **settings._asdict()}
    with _writing(folder, manifest) as is_whole:
        sizes = _store(pages, folder, settings.shard_size, is_whole)
        total = sum(sizes)
        if is_whole:
            return total
        parts = _shards(folder, len(sizes), ".faiss" if encode else ".npz")
        done = sum(size for size, part in zip(sizes, parts, strict=True) if part.exists())
        with progress("index", total, done) as advance:
            for part in parts:
                if not part.exists():
                    _index_shard(part, encode, advance)
        if not encode:
            with progress("merge", len(parts), 0) as advance:
                sparse.merge(parts, folder, advance)
        _write_manifest(folder, manifest | {"passages": total})
        if not encode:
            for part in parts:
                part.unlink()
    return total


def open_index(folder: Path, load: Callable[[str], dense.Encode]) -> tuple[Index, Passages]:
    """Opens a finished index. `load(name)` makes the encoder, if it has one."""
    manifest = _read_manifest(folder)
    if not manifest:
        raise UsageError(f"`index={folder}` holds no index. Build one with `agentrl index`.")
    count = manifest.get("passages")
    if not count:
        raise UsageError(f"The index in {folder} is unfinished. Run `agentrl index` again.")
    shard_count = math.ceil(count / manifest["shard_size"])
    with _reading(folder):
        passages = Passages(_shards(folder, shard_count, ".jsonl"))
        if len(passages) != count:
            raise ValueError(f"it has {len(passages)} of its {count} passages")
        if not manifest["encoder"]:
            return sparse.SparseIndex(folder, count), passages
        files = _shards(folder, shard_count, ".faiss")
        return dense.DenseIndex(files, load(manifest["encoder"]), count), passages


def open_ready_made(file: Path, corpus: Path, encode: dense.Encode) -> tuple[Index, Passages]:
    """A FAISS file whose vectors are those of the lines of `corpus`, such as Search-R1's."""
    passages = Passages([corpus])
    _ = passages[0]  # A file that holds no documents is refused now, and not in a search.
    with _reading(file):
        return dense.DenseIndex([file], encode, len(passages)), passages


def _store(pages: Iterable[Document], folder: Path, size: int, is_whole: bool) -> list[int]:
    """Copies the passages into shards, checks those that are there, and returns their sizes."""
    other_corpus = UsageError(
        f"{folder} holds an index of another corpus. Choose another `output`."
    )
    lines = map(as_line, pages)
    sizes: list[int] = []
    while shard := list(itertools.islice(lines, size)):
        path = _shard(folder, len(sizes), ".jsonl")
        content = b"".join(shard)
        if path.exists():
            if path.read_bytes() != content:
                raise other_corpus
        elif is_whole:
            raise other_corpus
        else:
            write_whole(locate(path), content)
        sizes.append(len(shard))
        _log.info("Read %d passages.", sum(sizes))
    if not sizes:
        raise UsageError("`corpus` holds no documents.")
    if _shard(folder, len(sizes), ".jsonl").exists():
        raise other_corpus
    return sizes


def _index_shard(part: Path, encode: dense.Encode | None, advance: Callable[[], None]) -> None:
    """Writes one shard's vectors or word counts, and calls `advance` once per page."""
    pages = list(stream_documents(str(part.with_suffix(".jsonl"))))
    if encode:
        write_whole(locate(part), dense.embed_shard(encode, advance, pages))
        return
    write_whole(locate(part), sparse.count_words(pages))
    for _ in pages:
        advance()


def _shard(folder: Path, number: int, suffix: str) -> Path:
    return folder / "shards" / f"{number:05d}{suffix}"


def _shards(folder: Path, count: int, suffix: str) -> list[Path]:
    return [_shard(folder, number, suffix) for number in range(count)]


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_whole(locate(folder / _MANIFEST), json.dumps(manifest))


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
        recorded = _read_manifest(folder)
        if not recorded and any(folder.glob("[!.]*")):
            raise UsageError(f"`output={folder}` holds other files. Choose another folder.")
        if any(folder.glob("shards/[!.]*")):
            _refuse_changes(folder, recorded, manifest)
        is_whole = "passages" in recorded
        with locked(locate(folder), "output"):
            if not is_whole:
                _write_manifest(folder, manifest)
            yield is_whole
    except OSError as error:
        raise UsageError(
            f"Cannot write `output={folder}`: {error.strerror}. Fix that, and it resumes."
        ) from None


def _refuse_changes(folder: Path, recorded: dict[str, Any], manifest: dict[str, Any]) -> None:
    for name, value in manifest.items():
        if recorded[name] != value:
            raise UsageError(f"The index in {folder} has {name} {recorded[name]}, not {value}.")


@contextlib.contextmanager
def _reading(place: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
        raise UsageError(f"Cannot read the index {place}: {str(error)[-200:]}") from error
