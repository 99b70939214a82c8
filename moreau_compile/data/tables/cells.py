"""Parses the cells of one column as text, numbers or times. No result for a cell depends on another cell."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from moreau_compile.data.tables.reading import Table
from moreau_compile.errors import SpecError
from moreau_compile.settings import shown

MARKS = {"point": (".", ","), "comma": (",", ".")}
"""The decimal mark and the thousands separator."""
MISSING_CATEGORIES = ("", "?", "n/a", "N/A", "#N/A", "<NA>", "nan", "NaN", "null", "NULL")
MISSING_NUMBER = r"(?i)^([?.\-–—]?|#?n/?a|<na>|nan|null|[+\-]?inf(inity)?|#(div/0|value|ref|num)!)$"
CURRENCY = "[$€£¥₹]"
DIGIT_SPACES = "'’ \u00a0\u202f"
DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%Y-%m")
NAMED_MONTH_FORMATS = ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %Y")


class Cells:
    def __init__(self, table: Table, name: str, missing_values: Sequence[str] = ()) -> None:
        index = table.find_column(name)
        self.table, self.name, self.missing_values = table, table.names[index], missing_values
        column = table.columns[index]
        self.column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
        self.unit = self.column.type.unit if pa.types.is_duration(self.column.type) else None
        numeric_types = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration)
        self.is_typed_number = any(is_type(self.column.type) for is_type in numeric_types)
        self._numbers: dict[str, np.ndarray] = {}

    @cached_property
    def text(self) -> pa.ChunkedArray:
        if self.table.separator:
            return self.column
        if not isinstance(self.column.type, pa.BaseExtensionType):
            with suppress(pa.ArrowException):
                return pc.utf8_trim_whitespace(self.column.cast(pa.string()).fill_null(""))
        values = (value.hex() if isinstance(value, bytes) else value for value in self.column.to_pylist())
        return pa.chunked_array([["" if value is None else str(value) for value in values]], pa.string())

    @cached_property
    def _encoded(self) -> pa.DictionaryArray:
        return self.text.combine_chunks().dictionary_encode()

    @cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The distinct texts, with "" for a missing category, and each row's index among them."""
        encoded, missing = self._encoded, {*MISSING_CATEGORIES, *self.missing_values}
        return ["" if text in missing else text for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()

    def match(self, pattern: str, row_count: int | None = None) -> np.ndarray:
        """Return whether each cell, or each of the first `row_count`, contains `pattern`."""
        if row_count or self.plain_numbers is not None:
            return pc.match_substring_regex(self.text[:row_count], pattern).to_numpy()
        return np.asarray(pc.match_substring_regex(self._encoded.dictionary, pattern))[self._encoded.indices]

    def parse_numbers(self, decimal: str) -> np.ndarray:
        """Return float64 values, with NaN for each cell that is not a finite number with the `decimal` mark."""
        if decimal not in self._numbers:
            column = self.column.cast(pa.int64()) if self.unit else self.column
            values = column.cast(pa.float64(), safe=False) if self.is_typed_number else self._parse_text(decimal)
            is_valid = np.isfinite(values := values.to_numpy()) & ~self.is_declared_missing
            self._numbers[decimal] = np.where(is_valid, values, np.nan)
        return self._numbers[decimal]

    @cached_property
    def plain_numbers(self) -> pa.ChunkedArray | None:
        with suppress(pa.ArrowInvalid):
            self.text[:100].cast(pa.float64())  # A failing cast is slow, so a few cells are tried first.
            return self.text.cast(pa.float64())
        return None

    def _parse_text(self, decimal: str) -> pa.ChunkedArray:
        if decimal == "point" and self.plain_numbers is not None:
            return self.plain_numbers
        distinct, thousands = self._encoded.dictionary, f"[{MARKS[decimal][1]}{DIGIT_SPACES}]"
        text = pc.if_else(pc.match_substring_regex(distinct, get_number_pattern(decimal)), distinct, None)
        text = pc.replace_substring_regex(text, rf"{thousands}|{CURRENCY}|\s", "")
        text = pc.replace_substring(pc.replace_substring(text, ",", "."), "−", "-")
        return pa.chunked_array([text.cast(pa.float64()).take(self._encoded.indices)])

    @cached_property
    def is_declared_missing(self) -> np.ndarray | np.bool_:
        return pc.is_in(self.text, pa.array(self.missing_values)).to_numpy() if self.missing_values else np.False_

    @cached_property
    def is_word(self) -> np.ndarray:
        """Whether each cell is neither missing nor a number with either decimal mark."""
        is_word = np.isnan(self.parse_numbers("point")) & (not self.is_typed_number)
        if is_word.any():
            is_word &= ~(self.match(f"{MISSING_NUMBER}|{get_number_pattern('comma')}") | self.is_declared_missing)
        return is_word

    @cached_property
    def is_text(self) -> bool:
        """Whether the column holds only words. Cells such as `12%` or `2024-01-31` are not words."""
        # The ranges stand for letters, as \pL takes milliseconds to compile.
        return bool(self.is_word.any()) and not self.match("^[^A-Za-zÀ-\u1fff\u2c00-\U0010ffff]*[0-9]").any()

    @property
    def has_plain_integers(self) -> bool:
        """Whether all cells are integers that lose nothing as float64, as `007` would."""
        return bool(self.match(r"^[+-]?(0|[1-9]\d{0,14})(\.0+)?$").all())

    def find_currencies(self) -> set[str]:
        if self.is_typed_number or self.plain_numbers is not None:
            return set()
        return set(re.findall(CURRENCY, "".join(self.distinct[0])))

    def parse_dates(self) -> np.ndarray | None:
        """Return the chronological rank of each cell, or None unless all are dates of one format."""
        if self.is_typed_number or not self.match(r"\d\d.*\d", 1).all():
            return None
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return pc.rank(self.text.cast(pa.timestamp("ns", zone)), tiebreaker="dense").to_numpy()
        orders, year = [], "%Y" if self.match(r"\d{4}", 1).all() else "%y"
        for date, time in product((*DATE_FORMATS, *NAMED_MONTH_FORMATS), ("", " %H:%M", " %H:%M:%S", " %I:%M %p")):
            with suppress(pa.ArrowInvalid):
                times = pc.strptime(self.text, date.replace("%Y", year) + time, "s")
                orders.append(pc.rank(times, tiebreaker="dense").to_numpy().astype(int))
        # Many rows that are sorted under one format are not so by chance.
        orders = [
            order for order in orders if order.max() >= 10 and len({*np.sign(np.diff(order))} - {0}) == 1
        ] or orders
        for order in orders[1:]:
            self.reject(order != orders[0], "has an ambiguous order of day and month", "write dates as 2024-01-31")
        return orders[0] if orders else None

    def reject(self, is_invalid: np.ndarray, cause: str, hint: str) -> None:
        """Raise `SpecError` at the first cell that `is_invalid`, if any."""
        if count := np.count_nonzero(is_invalid):
            cell = self.text[row := int(is_invalid.argmax())].as_py()
            cause = (
                f"{shown(cell) if cell else 'an empty cell'} {cause}{f' ({count:,} such cells)' if count > 1 else ''}"
            )
            raise SpecError(f"{self.table.locate_cell(row, self.name)}: {cause}", hint)


def get_number_pattern(decimal: str) -> str:
    mark, thousands = MARKS[decimal]
    digits = rf"((\d+|[1-9]\d{{0,2}}([{thousands}{DIGIT_SPACES}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][+\-−]?\d+)?"
    sign = r"[+\-−]?"
    return rf"^({sign}({CURRENCY} ?)?{digits}|{CURRENCY} ?{sign}{digits}|{sign}{digits}[ \x{{a0}}]?{CURRENCY})$"
