"""Reading JSON, JSON Lines and Parquet files as records that know where they came from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agentrl_jax.errors import UsageError


class Record(NamedTuple):
    """One row of a file. `place` names the file and the line or row, for messages."""

    fields: dict[str, Any]
    path: Path
    place: str


def read_records(paths: str) -> Iterator[Record]:
    """The records of comma-separated files. A file that holds one JSON object is one record."""
    for name in paths.split(","):
        path = Path(name.strip()).expanduser()
        if not path.is_file():
            raise UsageError(f"There is no file at {name.strip()!r}.")
        rows = _parquet_rows(path) if path.suffix == ".parquet" else _json_rows(path)
        if not rows:
            raise UsageError(f"{path} holds no records.")
        for where, row in rows:
            if not isinstance(row, dict):
                raise UsageError(f"{path}, {where}: expected an object, not {str(row)[:40]!r}.")
            yield Record(row, path, f"{path}, {where}")


def _parquet_rows(path: Path) -> list[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error}") from error
    return [(f"row {n}", row) for n, row in enumerate(rows, 1)]


def _json_rows(path: Path) -> list[tuple[str, Any]]:
    try:
        text = path.read_text("utf-8-sig")
    except (UnicodeDecodeError, OSError) as error:
        raise UsageError(f"Cannot read {path} as JSON in UTF-8: {error}") from error
    if not text.strip():
        return []
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UsageError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None
    else:
        rows = value if isinstance(value, list) else [value]
        return [(f"record {n}", row) for n, row in enumerate(rows, 1)]
    rows = []
    for n, line in enumerate(text.split("\n"), 1):  # `splitlines` also splits inside strings.
        try:
            rows += [(f"line {n}", json.loads(line))] if line.strip() else []
        except json.JSONDecodeError as error:
            raise UsageError(f"{path}, line {n}: not JSON ({error.msg}).") from None
    return rows
