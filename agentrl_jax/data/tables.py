"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import functools
import io
import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

from agentrl_jax.base.errors import UsageError

_log = logging.getLogger(__name__)
_DELIMITERS = ",\t;|"
_LINES_ABOVE_HEADER = 20
_LONGEST_CELL = 2**24
_DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_MARKDOWN = re.compile(r"```|:?-{3,}:?")  # A fence, or the rule under a header.


@functools.lru_cache(maxsize=256)
def column_key(name: str) -> str:
    """The spelling in which column names are compared."""
    return "_".join(str(name).replace("\ufeff", "").casefold().split())


def table_rows(text: str, name: str, headers: Collection[str]) -> list[tuple[str, Any]]:
    """The rows under the line that names most of `headers`. Blank rows are passed over."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = io.StringIO(text, newline=None).readlines()
    top, delimiter = _find_header(lines, name, {column_key(header) for header in headers})
    if any(line.strip(_DELIMITERS + " \n") for line in lines[:top]):
        _log.info("%s: the header is on line %d, and the lines above are not read.", name, top + 1)
    (_, header), *body = _split(lines, top, delimiter, name)
    keys = [column_key(cell) for cell in header]
    if twice := next((key for key in keys if key and keys.count(key) > 1), None):
        raise UsageError(f"{name}, line {top + 1}: two columns are called {twice!r}. Rename one.")
    while not keys[-1]:
        keys.pop()
    rows = []
    for line, cells in body:
        place = f"{name}, line {line}"
        if any(cells[len(keys) :]):
            raise UsageError(
                f"{place}: {len(cells)} cells under {len(keys)} column names. "
                f"Put a cell that holds {delimiter!r} in double quotes."
            )
        is_header = [column_key(cell) for cell in cells[: len(keys)]] == keys
        if not is_header and not all(map(_MARKDOWN.fullmatch, filter(None, cells))):
            cells = [_with_point(cell, place) if delimiter == ";" else cell for cell in cells]
            cells += [""] * (len(keys) - len(cells))
            rows.append((f"line {line}", {k: v for k, v in zip(keys, cells, strict=False) if k}))
    return rows


def _find_header(lines: Sequence[str], name: str, known: set[str]) -> tuple[int, str]:
    def fit(choice: tuple[int, str]) -> tuple[int, ...]:
        cells = [column_key(cell.strip().strip('"')) for cell in lines[choice[0]].split(choice[1])]
        return len(known.intersection(cells)), "question" in cells, -choice[0], len(cells)

    tops = range(min(len(lines), _LINES_ABOVE_HEADER + 1))
    best = max(((top, delimiter) for top in tops for delimiter in _DELIMITERS), key=fit)
    if not fit(best)[0]:
        first = next(n for n, line in enumerate(lines) if line.strip())
        raise UsageError(
            f"{name}, line {first + 1}: {lines[first].strip()[:80]!r} is no header that names "
            "a `question` or `text` column. Add one, or pass --question_column."
        )
    return best


def _split(lines: Sequence[str], top: int, delimiter: str, name: str) -> list[tuple[int, list]]:
    """Each row's first line, and its cells."""
    # Scripts write TSV without quoting, so there a quote may be just a character.
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)[: 1 + (delimiter == "\t")]:
        options: Any = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": True}
        reader, rows, line = csv.reader(lines[top:], strict=True, **options), [], top + 1
        try:
            for cells in reader:
                if quoting == csv.QUOTE_NONE and any(
                    c[:1] == '"' and c.count('"') % 2 for c in cells
                ):
                    raise csv.Error("a quote is left open")
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("a quote runs over several rows")
                rows.append((line, [cell.strip() for cell in cells]))
                line = top + reader.line_num + 1
            return rows
        except csv.Error as error:
            problem = f"{name}, line {line}: {error}. Close each quote, and double those inside."
    raise UsageError(problem)


def _with_point(cell: str, place: str) -> str:
    """Spreadsheets that separate cells with semicolons write 3.5 as 3,5."""
    if _MAYBE_THOUSANDS.fullmatch(cell):
        raise UsageError(
            f"{place}: {cell} may be a whole number or a fraction. Write it as "
            f"{re.sub('[.,]', '', cell)} or as {cell.replace(',', '.')}0."
        )
    return cell.replace(".", "").replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell
