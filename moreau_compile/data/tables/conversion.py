"""Converts a table by a stored schema, row by row. A cell that does not fit the schema is an error."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from moreau_compile.data.labels import match_labels
from moreau_compile.data.preprocessing import Column, Preprocessing
from moreau_compile.data.source import ConversionCounts, RawArrays, require_memory
from moreau_compile.data.tables.cells import CURRENCY, MARKS, Cells
from moreau_compile.data.tables.reading import Table
from moreau_compile.data.tables.settings import TableSettings
from moreau_compile.errors import SpecError, suggest

FILL_HINT = "correct it, or set `missing` to mean, median or a number to fill such cells"
NANOSECONDS = {"s": 1e9, "ms": 1e6, "us": 1e3, "ns": 1}


@dataclass(frozen=True)
class FeatureMatrix:
    """A float64 matrix whose one-hot entries are expanded only for the rows that are indexed."""

    shape: tuple[int, int]
    numbers: np.ndarray
    number_indices: np.ndarray
    one_hot_indices: np.ndarray
    """For each row and categorical column, the index of the entry that is 1, or −1 for none."""
    ndim, dtype = 2, np.dtype(float)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        indices = self.one_hot_indices[rows]
        matrix = np.zeros((len(indices), self.shape[1]))
        matrix[:, self.number_indices] = self.numbers[rows]
        matrix[np.nonzero(indices >= 0)[0], indices[indices >= 0]] = 1
        return matrix


@dataclass
class Converter:
    table: Table
    settings: TableSettings
    file_format: int = Preprocessing.format
    """Of the schema. Format 1 stored numeric categories by value, and no units."""
    fills_words: bool = False
    """For the training files of a format-1 run, in which a word counted as a missing number."""
    counts: ConversionCounts = field(default_factory=ConversionCounts)
    _cells: dict[str, Cells] = field(default_factory=dict)
    _marks: dict[str, str] = field(default_factory=dict)

    def get_cells(self, name: str) -> Cells:
        if name not in self._cells:
            self._cells[name] = Cells(self.table, name, self.settings.missing_values)
        return self._cells[name]

    def convert_numbers(self, column: Column) -> np.ndarray:
        """Return the values of `column` in the schema's unit, with NaN for missing cells."""
        cells, decimal = self.get_cells(column.name), column.decimal or "point"
        if self.file_format > 1 and bool(cells.unit) != bool(column.unit):
            cause = f"column '{cells.name}' of {self.table.origin} has type {cells.column.type}"
            raise SpecError(cause, f"store it as {'a duration' if column.unit else 'plain numbers'}, as in training")
        numbers = cells.parse_numbers(decimal)
        if cells.is_typed_number:
            return numbers * NANOSECONDS[str(cells.unit)] / NANOSECONDS[column.unit] if column.unit else numbers
        if np.isnan(numbers).any():
            hint = "correct it, list the column under `categorical` or `id`, or the value under `missing_values`"
            cells.reject(cells.is_word & (not self.fills_words), "is not a number", hint)
            other = cells.parse_numbers(other_mark := "comma" if decimal == "point" else "point")
            if (has_other_mark := np.isnan(numbers) & ~np.isnan(other)).any():
                if (np.isnan(other) & ~np.isnan(numbers)).any():
                    cells.reject(has_other_mark, f"is not a number with a decimal {decimal}", "use one decimal mark")
                self._marks[column.name], numbers = other_mark, other
        if len(signs := sorted({*cells.find_currencies(), *(column.currency or "")})) > 1:
            is_other = cells.match(CURRENCY) & ~cells.match(f"[{column.currency or signs[0]}]")
            cells.reject(is_other, f"is not in {column.currency or signs[0]}", "use one currency in a column")
        return numbers

    def validate_separators(self, columns: Sequence[Column]) -> None:
        """Reject cells such as `1.234` unless the schema determines them and no cell contradicts its marks."""
        for column in columns:
            cells, (mark, thousands) = self.get_cells(column.name), MARKS[column.decimal or "point"]
            is_unknown = self._marks or (not column.decimal and self.table.separator == ";")
            allows_thousands = column.has_thousands or (column.decimal and self.file_format == 1)
            ambiguous = mark + thousands if is_unknown else "" if allows_thousands else thousands
            if column.levels is not None or cells.is_typed_number:
                continue
            if "." in ambiguous or (ambiguous and cells.plain_numbers is None):
                hint = "write more or fewer decimals and no thousands separator, or train with `decimal` set"
                pattern = rf"^[^\d.,]*[1-9]\d{{0,2}}[{ambiguous}]\d{{3}}[^\d.,]*$"
                cells.reject(cells.match(pattern), "may have a decimal mark or a thousands separator", hint)

    def convert_categories(self, name: str, known: Sequence[str]) -> np.ndarray:
        """Return each row's index in `known`: −1 for an unknown category, −2 for a missing one."""
        cells, is_legacy = self.get_cells(name), self.file_format == 1
        texts, codes = cells.distinct
        keep_case = bool(self.settings.keep_case) and not is_legacy
        indices = match_labels(texts, known, keep_case, by_value=cells.is_typed_number or is_legacy)
        return np.where([bool(text) for text in texts], indices, -2)[codes]

    def convert_features(self, columns: Sequence[Column]) -> FeatureMatrix:
        widths, widest = [column.width for column in columns], max(columns, key=lambda column: column.width)
        shape, offsets = (len(self.table), sum(widths)), np.cumsum([0, *widths[:-1]])
        description = f"{shape[0]:,} rows of {shape[1]:,} features, {widest.width:,} of them for '{widest.name}',"
        # Training holds the features twice, on the host and on the device.
        require_memory(8 * shape[0] * shape[1], description, "use fewer columns, rows or categories")
        numbers, one_hot = [], []
        for column, offset in zip(columns, offsets, strict=True):
            cells = self.get_cells(column.name)
            if column.levels is None:
                is_missing = np.isnan(values := self.convert_numbers(column))
                numbers.append(np.where(is_missing, column.fill or 0.0, values) if is_missing.any() else values)
            else:
                indices = self.convert_categories(column.name, known := [*column.levels, *column.spare_levels])
                is_missing, is_unknown = indices == -2, indices == -1
                if column.fill is None and is_unknown.any():
                    hint = suggest(cells.text[int(is_unknown.argmax())].as_py(), known)
                    cells.reject(is_unknown, "is not one of the categories seen in training", hint)
                if unknown_count := int(np.count_nonzero(is_unknown | (indices >= column.width))):
                    self.counts.unknown_categories[cells.name] = unknown_count
                one_hot.append(np.where((indices >= 0) & (indices < column.width), indices + offset, -1))
            if is_missing.any():
                cells.reject(is_missing & (column.fill is None), "is a missing value", FILL_HINT)
                self.counts.filled_cells[cells.name] = int(is_missing.sum())
        self.validate_separators(columns)
        number_indices = offsets[[column.levels is None for column in columns]]
        stacked = (np.array(arrays).reshape(-1, shape[0]).T.copy() for arrays in (numbers, one_hot))
        return FeatureMatrix(shape, next(stacked), number_indices, next(stacked).astype(np.int32))

    def convert_targets(self, columns: Sequence[Column]) -> np.ndarray:
        """Return numbers, or labels in the spelling of `levels`. A target is never filled."""
        hint, first = "give every row a target, or remove the row", self.get_cells(columns[0].name)
        if (known := columns[0].levels) is not None:
            texts, codes = first.distinct
            first.reject(np.array([not text for text in texts])[codes], "is not a label", hint)
            # A label without a match stays as it is, since a rare class may occur only in the test file.
            matches = match_labels(texts, known, bool(self.settings.keep_case))
            labels = np.array(
                [known[index] if index >= 0 else text for index, text in zip(matches, texts, strict=True)]
            )
            require_memory(labels.itemsize * len(codes), f"the labels of '{first.name}'", "choose another `target`")
            return labels[codes]
        numbers = [self.convert_numbers(column) for column in columns]
        for column, values in zip(columns, numbers, strict=True):
            self.get_cells(column.name).reject(np.isnan(values), "is not a finite number", hint)
        self.validate_separators(columns)
        return numbers[0] if len(columns) == 1 else np.stack(numbers, axis=1)

    def convert(self, features: Sequence[Column], targets: Sequence[Column] = ()) -> RawArrays:
        arrays: dict[str, Any] = {"features": self.convert_features(features)}
        arrays |= {"target": self.convert_targets(targets)} if targets else {}
        names = {"features": [c.name for c in features for _ in range(c.width)], "target": [c.name for c in targets]}
        table = self.table
        return RawArrays(arrays, table.origin, lambda key, row, index: table.locate_cell(row, names[key][index]))
