"""Running a model's SQL on SQLite: it can only read, and its time and its rows are bounded."""

import contextlib
import sqlite3
import time
from pathlib import Path

from agentrl_jax.base.errors import ToolError

SECONDS = 5
MOST_ROWS = 10_000
LONGEST_VALUE = 1_000_000  # In bytes.
LARGEST_RESULT = 20_000_000  # In characters and bytes.
_STEPS_BETWEEN_CHECKS = 100
# Even a read-only connection could attach another file, or copy itself into one.
_READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
# Any other error, such as a locked or damaged file, is not the model's fault.
_BAD_QUERY = {
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_AUTH,
    sqlite3.SQLITE_INTERRUPT,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_TOOBIG,
}


def rows_in_file(sql: str, database: str) -> list[tuple]:
    """Raises a `ToolError` if the query is wrong, writes, or goes past a limit."""
    address = Path(database).resolve().as_uri() + "?mode=ro"
    with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
        return _rows(connection, sql)


def rows_after_script(sql: str, script: str) -> list[tuple]:
    """As `rows_in_file`, in a new database in memory, which a trusted script fills."""
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(script)
        return _rows(connection, sql)


def _rows(connection: sqlite3.Connection, sql: str) -> list[tuple]:
    deadline = time.monotonic() + SECONDS
    connection.set_authorizer(_only_reading)
    connection.set_progress_handler(lambda: time.monotonic() > deadline, _STEPS_BETWEEN_CHECKS)
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LONGEST_VALUE)
    connection.text_factory = lambda data: data.decode(errors="replace")
    rows: list[tuple] = []
    size = 0
    try:
        cursor = connection.execute(sql)
        for row in cursor:
            rows.append(row)
            size += sum(len(value) for value in row if isinstance(value, str | bytes))
            if len(rows) > MOST_ROWS:
                raise ToolError(f"the result has over {MOST_ROWS} rows")
            if size > LARGEST_RESULT:
                raise ToolError("the result is too big")
    except sqlite3.Error as error:
        # Python's own refusals, such as that of two statements, have no code.
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) in _BAD_QUERY:
            raise ToolError(str(error)) from None
        raise
    if not cursor.description:
        raise ToolError("this is no query")
    return rows


def _only_reading(action: int, *_: object) -> int:
    return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY
