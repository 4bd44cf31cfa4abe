"""A table, and its forms as CSV, LaTeX and Markdown. Names stay text in each."""

import csv
import io
import math
import re
from typing import Any, NamedTuple

from agentrl_jax.runs.drawing import printable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


class Column(NamedTuple):
    """Without a `format` for numbers, it holds text."""

    name: str
    format: str = ""


class Table(NamedTuple):
    """`name` is that of its files. NaN stands for no value."""

    name: str
    title: str
    columns: list[Column]
    rows: list[list[Any]]

    def cells(self) -> list[list[str]]:
        """The header and the rows, as they are shown."""
        rows = (zip(row, self.columns, strict=True) for row in self.rows)
        shown = [["" if _is_missing(x) else format(x, c.format) for x, c in row] for row in rows]
        return [[printable(x) for x in row] for row in ([c.name for c in self.columns], *shown)]

    def as_csv(self) -> str:
        """Numbers are not rounded. Text that a spreadsheet would run gets a leading quote."""

        def cell(value: Any) -> Any:
            if isinstance(value, str):
                return re.sub(r"^(?=\s*[=+\-@])", "'", printable(value))
            return "" if _is_missing(value) else value

        rows: list[list[Any]] = [[column.name for column in self.columns], *self.rows]
        csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in rows)
        return text.getvalue()

    def as_latex(self) -> str:
        """It needs the package booktabs."""
        header, *rows = (
            " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\"
            for row in self.cells()
        )
        layout = "".join("r" if column.format else "l" for column in self.columns)
        lines = [f"% {printable(self.title)}", rf"\begin{{tabular}}{{{layout}}}", r"\toprule"]
        return "\n".join([*lines, header, r"\midrule", *rows, r"\bottomrule", "\\end{tabular}\n"])

    def as_markdown(self) -> str:
        header, *rows = (
            "| " + " | ".join(re.sub(r"[\\|<\[*`]", r"\\\g<0>", cell) for cell in row) + " |"
            for row in self.cells()
        )
        return "\n".join([header, "|---" * len(self.columns) + "|", *rows, ""])


def _is_missing(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
