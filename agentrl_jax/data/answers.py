"""The accepted answers in a column's value."""

import ast
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LIST_IN_A_CELL = re.compile(rf"\[\s*(?:(?:{_QUOTED})\s*(?:,\s*)?)*\]")
_OBJECT_IN_A_CELL = re.compile(
    rf"""^\{{.*?["'](?:text|target)["']: *(?:array\()?({_LIST_IN_A_CELL.pattern})""", re.S
)
_WORKED_SOLUTION = re.compile(r"(?:^|\n)#### *(.+)\Z")  # GSM8K's.


def accepted_answers(value: Any) -> Iterator[str]:
    """From text, a number, a list of those, or an object with them under `target` or `text`."""
    if isinstance(value, dict):
        yield from accepted_answers(value["target"] if "target" in value else value["text"])
    elif isinstance(value, list):
        for item in value:
            yield from accepted_answers(item)
    elif isinstance(value, float):
        if not math.isnan(value):
            yield _float_as_text(value)
    elif value is not None:
        for answer in _in_text(str(value).strip()):
            if answer.strip():
                yield answer.strip()


def _float_as_text(value: float) -> str:
    if value.is_integer():  # A column of years with one gap is saved as floats.
        return str(int(value))
    if abs(value) < 1e38 and float(np.float32(value)) == value:
        return str(np.float32(value))  # A float32 of 0.1 arrives as 0.10000000149011612.
    return str(value)


def _in_text(text: str) -> list[str]:
    if _LIST_IN_A_CELL.fullmatch(text):  # As JSON, Python or NumPy write it.
        return [_unquoted(item) for item in re.findall(_QUOTED, text)]
    exported_object = _OBJECT_IN_A_CELL.search(text)
    if exported_object:
        return _in_text(exported_object[1])
    final_answer = _WORKED_SOLUTION.search(text)
    if final_answer:
        return [final_answer[1].replace(",", "")]
    if re.fullmatch(r"-?\d+\.0", text):  # A whole number saved as a float, or a version.
        return [text.removesuffix(".0"), text]
    return text.split("<|answer_split|>")


def _unquoted(item: str) -> str:
    try:
        return json.loads(item)
    except ValueError:
        return ast.literal_eval(item)
