"""Reads a file or a data frame into typed or text columns, without interpreting any cell."""

import bz2
import csv
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy from pyarrow import parquet

from moreau_compile.data.labels import format_list, normalize_column_name
from moreau_compile.data.source import report_read_errors
from moreau_compile.data.tables.settings import TableSettings
from moreau_compile.errors import SpecError, suggest
from moreau_compile.settings import shown

MAX_HEADER_LINE = 100
LETTER = re.compile(r"[^\W\d]")
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
SIGNATURES = {
    "a zip archive or a workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "compressed, but not named .gz, .bz2 or .xz": rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf",
    "an Arrow, HDF5, SQLite or NumPy file": rb"ARROW1\0|\x89HDF|SQLite format 3\0|\x93NUMPY",
}
NO_HEADER_HINT = "add a header row, or name the columns under `columns`"


@dataclass(frozen=True, eq=False)
class Table:
    origin: str
    names: list[str]
    columns: list[pa.ChunkedArray]
    get_line: Callable[[int], int] = lambda row: row + 1
    separator: str = ""
    """Empty unless the table is delimited text."""

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @cached_property
    def indices(self) -> dict[str, list[int]]:
        """The column indices of each normalized name."""
        indices: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(normalize_column_name(name), []).append(index)
        return indices

    def find_column(self, name: str) -> int:
        similar = self.indices.get(normalize_column_name(name), [])
        if not (matches := [index for index in similar if self.names[index] == name] or similar):
            cause = f"{self.origin} has no column '{name}' in its header ({format_list(map(shown, self.names), 12)})"
            raise SpecError(cause, suggest(name, self.names))
        if len(matches) > 1:
            raise SpecError(f"{self.origin} has {len(matches)} columns named '{name}'", "rename all but one")
        return matches[0]

    def drop_empty_rows(self) -> Table:
        if not self.separator or pc.binary_length(self.columns[0]).to_numpy().all():
            return self
        rows = np.flatnonzero(np.any([pc.binary_length(column).to_numpy() > 0 for column in self.columns], axis=0))
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, get_line=lambda row: self.get_line(int(rows[row])))

    def locate_cell(self, row: int, name: str) -> str:
        return f"{self.origin}, row {self.get_line(row)}, column '{name}'"


def convert_frame(frame: Any) -> Table:
    """Wrap `frame`, an Arrow-compatible data frame or a mapping of columns."""
    with report_read_errors("the table", "columns of one length and one type each", pa.ArrowException, TypeError):
        table = pa.table(frame)
    return Table("the table", table.column_names, table.columns)


def read_table(path: str | Path, expected: Sequence[str], settings: TableSettings) -> Table:
    """Read Parquet, or delimited text whose header is the row with the most `expected` names."""
    with report_read_errors(
        path, "a CSV, TSV or Parquet file", pa.ArrowException, csv.Error, lzma.LZMAError, zlib.error
    ):
        content = b""
        if not (is_directory := Path(path).is_dir()):
            with OPENERS.get(Path(path).suffix.lower(), open)(path, "rb") as file:
                content = file.read()
        if is_directory or (content.startswith(b"PAR1") and b"\0" in content):
            table = parquet.read_table(path if is_directory else pa.BufferReader(content))
            return Table(str(path), table.column_names, table.columns)
        if file_type := next((name for name, magic in SIGNATURES.items() if re.match(magic, content)), None):
            raise SpecError(f"{path} is {file_type}", "extract the table or save it as CSV, or add a missing suffix")
        try:
            content = content.decode(settings.encoding).removeprefix("\ufeff").encode()
        except LookupError:
            raise SpecError(f"unknown `encoding` {shown(settings.encoding)}", "use one such as cp1252") from None
        except UnicodeDecodeError as error:
            cause = f"{path} is not {settings.encoding} text, at line {content.count(b'\n', 0, error.start) + 1}"
            raise SpecError(cause, "set `encoding`, such as cp1252 or utf-16, or save it as UTF-8") from None
        if b"\0" in content[:4]:
            raise SpecError(f"{path} is binary, or UTF-16 text", "save it as CSV, or set `encoding` to utf-16-le")
        return _parse_text(str(path), content, {*map(normalize_column_name, expected)}, settings)


def _iterate_rows(content: bytes, separator: str, skipped: int = 0) -> Iterator[tuple[int, list[str]]]:
    """Yield the last line number and the cells of each row after `skipped` lines, up to a cell that is too long."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    reader = csv.reader(islice(lines, skipped, None), delimiter=separator, skipinitialspace=True)
    with suppress(csv.Error):
        yield from ((skipped + reader.line_num, [cell.strip() for cell in row]) for row in reader)


def _count_columns(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _find_header(content: bytes, expected: set[str], settings: TableSettings) -> tuple[str, int, list[str]]:
    """Return the separator, the header's last line (0 if `columns` replaces it) and the column names."""
    best: tuple[tuple[int, ...], str, int, list[str]] = ((0, 0), ",", 0, [])
    for separator in "\t,;|":
        for line, cells in takewhile(lambda row: row[0] <= MAX_HEADER_LINE, _iterate_rows(content, separator)):
            if width := _count_columns(cells):
                # numpy.savetxt writes its header as a comment.
                cells[0] = cells[0] if normalize_column_name(cells[0]) in expected else cells[0].removeprefix("# ")
                matches = len(expected.intersection(map(normalize_column_name, cells)))
                is_named = 2 * sum(map(bool, map(LETTER.search, cells))) > width > 1
                # A title may repeat the target's name, but it is alone on its line.
                score = (matches if width > 1 else 0, matches, is_named and not settings.columns, width, -line)
                best = max(best, (score, separator, line, cells[:width]), key=lambda candidate: candidate[0])
    (_, match_count, *_), separator, line, names = best
    if not settings.columns or (expected and match_count == len(expected)):
        return separator, line, names
    # A file for prediction may lack the target.
    targets = {*map(normalize_column_name, settings.target)} if len(names) < len(settings.columns) else set()
    return separator, 0, [name for name in settings.columns if normalize_column_name(name) not in targets - expected]


def _parse_text(path: str, content: bytes, expected: set[str], settings: TableSettings) -> Table:
    separator, header_line, names = _find_header(content, expected, settings)
    first_row = next((cells for _, cells in _iterate_rows(content, separator, header_line) if any(cells)), None)
    if first_row is None:
        raise SpecError(f"{path} has no rows under a header", "add a header row and rows of data")
    # Rows may end in extra separators. With one column, a blank line is an empty cell.
    width, skips_blank_lines = max(len(names), len(first_row)), len(names) > 1

    def iterate_data_rows() -> Iterator[tuple[int, list[str]]]:
        rows = _iterate_rows(content, separator, header_line)
        return (row for row in rows if any(row[1]) or len(row[1]) == width or not skips_blank_lines)

    def validate_widths() -> None:
        for line, cells in iterate_data_rows():
            if any(cells) and (len(cells) != width or _count_columns(cells) > len(names)):
                cause = f"{path}, row {line} has {len(cells)} cells, but the header has {len(names)}"
                raise SpecError(cause, f"give every row one cell per column, and quote cells that hold {separator!r}")

    content = content.rstrip(b"\r\n") + b"\n"
    if b' "' in content:  # pyarrow opens a quote only directly after a separator.
        content = re.sub(rb'(^|[%b]) *("[^"]*(?:""[^"]*)*")' % separator.encode(), rb"\1\2", content, flags=re.M)
    try:
        cells = pa.csv.read_csv(
            pa.BufferReader(content),
            pa.csv.ReadOptions(block_size=2**24, skip_rows=header_line, column_names=[*map(str, range(width))]),
            pa.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in content,
                ignore_empty_lines=skips_blank_lines,
                invalid_row_handler=lambda row: "error" if row.text.strip(f'{separator} \t"') else "skip",
            ),
            pa.csv.ConvertOptions(check_utf8=False, default_column_type=pa.string()),
        )
    except pa.ArrowInvalid:
        validate_widths()
        raise
    # A regular expression is compiled once for each chunk.
    trimmed = [pc.utf8_trim_whitespace(column) for column in cells.combine_chunks().columns]
    is_used = [bool(pc.max(pc.binary_length(column)).as_py()) for column in trimmed]
    if any(is_used[len(names) :]):
        validate_widths()
    kept = [index for index, name in enumerate(names) if name or is_used[index]]
    table = Table(
        path,
        [names[index] or f"Unnamed: {index}" for index in kept],
        [trimmed[index] for index in kept],
        lambda row: next(islice(iterate_data_rows(), row, None), [header_line + row + 1])[0],
        separator,
    )
    if b'"' in content and len(content.splitlines()) > header_line + len(table):
        for name, index in zip(table.names, kept, strict=True):
            _validate_quotes(table, name, cells[index], width, index == width - 1 and content.rstrip()[-1:] != b'"')
    if header_line:
        _validate_header(table, header_line, expected, content)
    return table


def _validate_quotes(table: Table, name: str, column: pa.ChunkedArray, width: int, may_be_open: bool) -> None:
    """Reject a stray quote, which makes one cell of all rows up to the next quote or the end of the file."""
    for row in np.flatnonzero(pc.match_substring_regex(column, "[\r\n]")).tolist():
        cell = column[row].as_py()
        holds_rows = cell.count(table.separator) == len(re.findall("[\r\n]+", cell)) * (width - 1)
        if holds_rows or cell[0] in f"{table.separator}\r\n" or (may_be_open and row == len(table) - 1):
            line = table.get_line(row) - len(cell.splitlines()) + 1
            cause = f"{table.origin}, row {line}, column '{name}' opens a quote that includes the rows after it"
            raise SpecError(cause, "close the quote, or remove it")


def _validate_header(table: Table, line: int, expected: set[str], content: bytes) -> None:
    """Reject a header that is a row of data: most of its cells are numbers or recur in their columns."""
    is_number = np.array([bool(re.fullmatch(r"[+\-]?[\d.,]*\d\.?([eE][+\-]?\d+)?", name)) for name in table.names])
    numbers = [name for name, flag in zip(table.names, is_number, strict=True) if flag]
    recurs, repeats = np.zeros(len(is_number), bool), np.arange(len(table))
    spellings = [[name, name.lower(), name.upper(), name.title(), f"\ufeff{name}"] for name in table.names]
    all_spellings = pa.array(np.ravel(spellings))
    for index, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        if index or not name.startswith("Unnamed: "):
            recurs[index] = pc.is_in(column, pa.array(spellings[index])).to_numpy().any()
            repeats = repeats[pc.is_in(column.take(repeats), all_spellings).to_numpy()] if len(repeats) else repeats
    # Consecutive integers, such as pandas' default names or years, are names.
    if all(map(str.isdecimal, numbers)) and {*np.diff([*map(int, numbers)])} == {1} and not recurs[~is_number].any():
        return
    # A joined file may have its columns in another order.
    for row in repeats.tolist() if is_number.mean() < 0.5 and len(table.names) > 1 else ():
        if len({column[row].as_py() for column in table.columns}) == len({*table.names}):
            cause = f"{table.origin}, row {table.get_line(row)} repeats the header at row {line}"
            raise SpecError(cause, f"remove that row; if row {line} is data, {NO_HEADER_HINT}")
    is_data = is_number | recurs
    is_expected = [normalize_column_name(name) in expected for name in table.names]
    widths = [_count_columns(row) for end, row in islice(_iterate_rows(content, table.separator), line) if end < line]
    # Two of three signs decide: most cells are data, the expected names are, and the row above is as wide.
    names_are_data = is_data[is_expected].all() if any(is_expected) else is_data.mean() > 0.5
    if np.sum([is_data.mean() > 0.5, names_are_data, widths[-1:] == [len(is_data)]]) > 1:
        raise SpecError(f"{table.origin} has no header: row {line} holds data and not names", NO_HEADER_HINT)
