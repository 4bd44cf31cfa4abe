"""Passages that stay on disk, in JSON Lines files, and are read by number."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.documents import Document, parse_documents
from agentrl_jax.data.files import opened
from agentrl_jax.data.records import as_record, parse_json_line

_BLOCK = 2**24


def contents(page: Document) -> str:
    """As in Search-R1's corpus: the quoted title, a line break, and the text."""
    title = " ".join(page.title.split())
    return f'"{title}"\n{page.text}'


def as_line(page: Document) -> bytes:
    line = json.dumps({"contents": contents(page)}, ensure_ascii=False)
    return line.encode(errors="replace") + b"\n"


class Passages:
    """Opening scans the files once, and keeps eight bytes per passage."""

    def __init__(self, files: Sequence[Path]):
        self._files = files
        self._line_starts = [_line_starts(file) for file in files]
        counts = [len(starts) - 1 for starts in self._line_starts]
        self._first_numbers = np.cumsum([0, *counts])  # Of each file, and then the total.

    def __len__(self) -> int:
        return int(self._first_numbers[-1])

    def __getitem__(self, number: int) -> Document:
        part = int(np.searchsorted(self._first_numbers, number, "right")) - 1
        path = self._files[part]
        row = number - self._first_numbers[part]
        start, end = self._line_starts[part][row : row + 2]
        with path.open("rb") as file:
            file.seek(start)
            line = file.read(end - start)
        place = f"{path}, record {row + 1}"
        record = as_record(parse_json_line(line, place), source="", place=place)
        return parse_documents(record)[0]


def _line_starts(path: Path) -> np.ndarray:
    """Where each line that is not empty starts, and then where the last one ends."""
    with opened(path, unpack_tar=True) as content:
        if content.start is None:
            raise UsageError(f"{path} is compressed. Unpack it with `gzip -d`.")
        offset = content.start
        starts = [np.array([offset])]
        while block := content.file.read(_BLOCK):
            line_breaks = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
            starts.append(offset + line_breaks + 1)
            offset += len(block)
    bounds = np.append(np.concatenate(starts), offset)
    has_text = np.diff(bounds) > len("\r\n")
    return np.append(bounds[:-1][has_text], offset)
