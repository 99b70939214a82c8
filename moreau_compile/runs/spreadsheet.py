"""CSV that is safe to open in a spreadsheet: users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
CELLS_AT_ONCE = 2**16


def as_text(cell: Any) -> Any:
    """A spreadsheet runs `=1+1`, and shows `'=1+1` as text. A number such as `-3` needs no guard."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _cells(column: Sequence[Any]) -> list[Any]:
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        # NumPy writes the fewest digits that give back a float32, where Python would write seventeen.
        return column.astype(str).tolist() if column.dtype == np.float32 else column.tolist()
    return list(map(as_text, column))


def write_csv(file: BinaryIO, columns: Mapping[str, Sequence[Any]]) -> None:
    """Columns of equal length under their names, in UTF-8. None is an empty cell."""
    step = max(1, CELLS_AT_ONCE // len(columns))
    _write_rows(file, [map(as_text, columns)])
    for first in range(0, len(next(iter(columns.values()))), step):
        _write_rows(file, zip(*(_cells(column[first : first + step]) for column in columns.values()), strict=True))


def _write_rows(file: BinaryIO, rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(text := io.StringIO()).writerows(rows)
    file.write(text.getvalue().encode())
