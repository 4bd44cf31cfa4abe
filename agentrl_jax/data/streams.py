"""Corpora that are too large for memory: JSON Lines, maybe in gzip, tar, or both."""

import contextlib
import gzip
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.documents import Document, parse_documents, read_documents
from agentrl_jax.data.records import Record, as_record, parse_json_line, split_names


def stream_documents(names: str) -> Iterator[Document]:
    """In order, with any repeats. Only files named .jsonl are read a line at a time."""
    for name in split_names(names):
        path = Path(name).expanduser()
        if ".jsonl" in path.suffixes and path.is_file() and not _is_utf_16(path):
            yield from (page for record in stream_records(path) for page in parse_documents(record))
        else:
            yield from read_documents(name)


def stream_records(path: Path) -> Iterator[Record]:
    with opened(path) as (file, _):
        for number, line in enumerate(file, 1):
            if line.strip():
                place = f"{path}, line {number}"
                yield as_record(parse_json_line(line, place), path.stem, place)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], int | None]]:
    """The file's content, and where that starts in the file, or None if it is compressed.

    Search-R1's `wiki-18.jsonl` is, despite its name, a tar archive with one file.
    """
    try:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if packed := file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            is_tar, start = file.read(262)[257:] == b"ustar", 0
            file.seek(0)
            if is_tar:
                archive = stack.enter_context(tarfile.open(fileobj=file, mode="r:"))
                if not (member := next((entry for entry in archive if entry.isfile()), None)):
                    raise UsageError(f"{path} is an archive without a file.")
                file, start = archive.extractfile(member), member.offset_data
            yield file, None if packed else start
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {error}") from None


def _is_utf_16(path: Path) -> bool:
    with opened(path) as (file, _):
        return file.read(2) in (b"\xff\xfe", b"\xfe\xff")
