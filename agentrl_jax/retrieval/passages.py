"""Passages that stay on disk, in JSON Lines files, and are read by number."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.documents import Document, parse_documents
from agentrl_jax.data.records import as_record, parse_json_line
from agentrl_jax.data.streams import opened

_BLOCK = 2**24


def contents(page: Document) -> str:
    """As in Search-R1's corpus: the quoted title, a line break, and the text."""
    return f'"{" ".join(page.title.split())}"\n{page.text}'


def as_line(page: Document) -> bytes:
    line = json.dumps({"contents": contents(page)}, ensure_ascii=False)
    return line.encode(errors="replace") + b"\n"


class Passages:
    """Opening scans the files once, and keeps eight bytes per passage."""

    def __init__(self, files: Sequence[Path]):
        self._files, self._starts = files, [_line_starts(file) for file in files]
        self._firsts = np.cumsum([0, *(len(starts) - 1 for starts in self._starts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, number: int) -> Document:
        part = int(np.searchsorted(self._firsts, number, "right")) - 1
        path, row = self._files[part], number - self._firsts[part]
        start, end = self._starts[part][row : row + 2]
        with path.open("rb") as file:
            file.seek(start)
            line, place = file.read(end - start), f"{path}, record {row + 1}"
        return parse_documents(as_record(parse_json_line(line, place), "", place))[0]


def _line_starts(path: Path) -> np.ndarray:
    """Where each line that is not empty starts, and then where the last one ends."""
    with opened(path) as (file, at):
        if at is None:
            raise UsageError(f"{path} is compressed. Unpack it with `gzip -d`.")
        parts = [np.array([at])]
        while block := file.read(_BLOCK):
            parts.append(at + 1 + np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            at += len(block)
    bounds = np.append(np.concatenate(parts), at)
    return np.append(bounds[:-1][np.diff(bounds) > len("\r\n")], at)
