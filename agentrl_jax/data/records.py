"""Reading files as records that know where they came from. The content tells the format."""

import functools
import json
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from agentrl_jax.base.errors import UsageError
from agentrl_jax.data.files import opened
from agentrl_jax.data.tables import column_key, table_rows
from agentrl_jax.data.tfds import PREFIX, tfds_rows

LARGEST_FILE = 2**30  # In bytes, unpacked. Files are read into memory.
_LIST_KEYS = ("data", "rows", "records", "items", "examples", "questions", "documents")
_PARQUET_MAGIC = b"PAR1"
_SPREADSHEET_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP, and Excel's older format.
Rows = list[tuple[str, Any]]  # Each with its place in the file.


class Columns(Mapping[str, Any]):
    """A record's values. A name matches whatever its case, and with `_` for a space."""

    def __init__(self, values: Mapping[str, Any]):
        self._values = values
        self._names_by_key = _by_key(tuple(values))

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            name = self._names_by_key.get(column_key(name), name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


@functools.lru_cache(maxsize=64)  # The records of a file share theirs.
def _by_key(names: tuple[str, ...]) -> dict[str, str]:
    return {column_key(name): name for name in names}


class Record(NamedTuple):
    """One row. `source` is the file's bare name, and `place` its path and line, for messages."""

    fields: Columns
    source: str
    place: str


def read_records(names: str, headers: Collection[str] = ()) -> Iterator[Record]:
    """The records of comma-separated files or `tfds:` sources.

    Args:
      names: JSON, JSON Lines, Parquet, CSV or TSV, each maybe gzipped.
      headers: column names by which a table's header is recognised.
    """
    files = split_names(names)
    stems = [_stem(name) for name in files]
    for name in files:
        if name.startswith(PREFIX):
            source, _, _ = name.removeprefix(PREFIX).rpartition("/")
            rows = tfds_rows(name)
        else:
            path = Path(name).expanduser()
            source = _stem(name)
            rows = _file_rows(path, headers)
            if stems.count(source) > 1:  # Such as nq/test.jsonl and tq/test.jsonl.
                source = f"{path.resolve().parent.name}/{source}"
        if not rows:
            raise UsageError(f"{name} holds no records.")
        for where, row in rows:
            yield as_record(row, source, f"{name}, {where}")


def split_names(names: str) -> list[str]:
    """The names between commas, unless all of it names one file or folder."""
    if os.path.exists(os.path.expanduser(names)):
        return [names]
    return [name.strip() for name in names.split(",")]


def _stem(name: str) -> str:
    return Path(name.removesuffix(".gz")).stem


def as_record(row: Any, source: str, place: str) -> Record:
    if not isinstance(row, dict):
        raise UsageError(f"{place}: expected an object, not {str(row)[:40]!r}.")
    return Record(Columns(row), source, place)


def parse_json_line(line: str | bytes, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place}: not JSON ({getattr(error, 'msg', error)}).") from None


def _file_rows(path: Path, headers: Collection[str]) -> Rows:
    data = _read_bytes(path)
    if data.startswith(_PARQUET_MAGIC):
        return _parquet_rows(data, path)
    if data.startswith(_SPREADSHEET_MAGICS):
        raise UsageError(f"{path} is a spreadsheet or an archive. Save it as CSV in UTF-8.")
    try:
        text = data.decode(json.detect_encoding(data))  # By the byte-order mark; else UTF-8.
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    if not text.strip():
        return []
    if _is_json(text, path):
        return _json_rows(text, path)
    return table_rows(text, str(path), headers)


def _is_json(text: str, path: Path) -> bool:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return False
    return "json" in suffix or text.lstrip().startswith(("[", "{"))


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise UsageError(f"There is no file at {str(path)!r}.")
    _check_size(path.stat().st_size, path)
    with opened(path) as content:
        is_compressed = content.start is None
        data = content.file.read(LARGEST_FILE + 1) if is_compressed else content.file.read()
    _check_size(len(data), path)
    return data


def _check_size(size: int, path: Path) -> None:
    if size > LARGEST_FILE:
        raise UsageError(f"{path} holds over {LARGEST_FILE / 2**30:g} GiB. Split it into files.")


def _parquet_rows(data: bytes, path: Path) -> Rows:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        _check_size(sum(group.total_byte_size for group in groups), path)
        return [(f"row {n}", row) for n, row in enumerate(file.read().to_pylist(), 1)]
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from error


def _json_rows(text: str, path: Path) -> Rows:
    try:
        value = json.loads(text)
    except RecursionError:
        raise UsageError(f"{path}: its JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
        return _json_lines_rows(text, path)
    return [(f"record {n}", row) for n, row in enumerate(_unwrapped(value), 1)]


def _json_lines_rows(text: str, path: Path) -> Rows:
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    rows = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            rows.append((f"line {number}", parse_json_line(line, f"{path}, line {number}")))
    return rows


def _unwrapped(value: Any) -> list[Any]:
    """The records of an array, of an object such as SQuAD's {"data": [...]}, or the one record."""
    if isinstance(value, dict) and "question" not in value:
        for key in _LIST_KEYS:
            rows = value.get(key)
            if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
                return rows
    return value if isinstance(value, list) else [value]
