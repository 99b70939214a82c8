"""New data for a finished run, converted by the run's saved preprocessing alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from moreau_compile.data import Arrays, Cifar10, Csv, Npz, Preprocessing, Source, Split, Text, validation
from moreau_compile.data.images import CIFAR_SHAPE, find_idx_file, read_cifar, read_idx
from moreau_compile.data.inference import LABEL_NAMES
from moreau_compile.data.input_specs import InputSpec, build_input_specs
from moreau_compile.data.labels import normalize_column_name
from moreau_compile.data.named_arrays import convert_array, group_by_split, read_npy, read_npz
from moreau_compile.data.preprocessing import Column
from moreau_compile.data.sequences import read_characters
from moreau_compile.data.source import ConversionCounts, RawArrays, report_read_errors
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
lazy from moreau_compile.data.tables.conversion import Converter
lazy from moreau_compile.data.tables.inference import has_id_name
lazy from moreau_compile.data.tables.reading import Table, convert_frame, read_table

MAX_FLOAT_PIXEL = 3
"""Float pixels are in [0, 1], which noise may exceed. A value above this is in another unit."""


@dataclass
class PredictionData:
    split: Split
    ids: dict[str, list[str]]
    """A table's id columns, as text."""
    counts: ConversionCounts


def read_prediction_data(
    data: Any, source: Source | None, graph: Graph, preprocessing: Preprocessing, encoding: str | None = None
) -> PredictionData:
    """Read the inputs that the graph's output depends on, for every row of `data` in its order.

    Args:
        data: A path, an array, a mapping of arrays or of columns, or a data frame.
        source: The run's `data` section.
        graph: The run's graph.
        preprocessing: The run's saved preprocessing.
        encoding: The encoding of a text table, by default that of the training table.
    """
    specs = build_input_specs(graph)
    required = [name for name, spec in specs.items() if spec.for_output]
    if not required:
        raise SpecError("the graph's output depends on no input", "read its result from the run directory")
    reader, features = _Reader(source, specs, preprocessing, encoding), required[0]
    raw = reader.read_file(Path(data)) if isinstance(data, str | Path) else reader.read_object(data)
    if len(required) == 1 and features.casefold() not in map(str.casefold, raw.arrays):
        raw = _rename_by_shape(raw, features, specs[features], is_strict=isinstance(source, Npz | Arrays))
    array_names = validation.match_names(raw, required)
    if not len(raw := validation.add_batch_axis(raw, array_names, specs)):
        raise SpecError(f"{raw.origin} has no rows", "add some")
    split = Split(raw, np.arange(len(raw)), array_names, specs, preprocessing)
    # Format 1 stored no shapes.
    validation.validate_shapes(split, {features: CIFAR_SHAPE} if isinstance(source, Cifar10) else preprocessing.shapes)
    for name in required:
        validation.validate_finite(split, name)
        validation.validate_values(split, name)
    if preprocessing.brightest:
        split = _apply_pixel_units(split, features, reader.is_table)
    return PredictionData(split, reader.ids, reader.counts)


def _apply_pixel_units(split: Split, name: str, is_table: bool) -> Split:
    """Integers and the cells of a table are stored pixels, and floats are in [0, 1]."""
    stored_range = f"integers from 0 to {split.preprocessing.brightest}"
    if is_table:
        split.reject(name, lambda values: values % 1 != 0, "is not a stored pixel", f"write pixels as {stored_range}")
    if is_table or split.get_stored(name).dtype.kind in "iu":
        return split
    hint = f"pass floats in [0, 1], or {stored_range} with an integer dtype"
    split.reject(name, lambda values: values > MAX_FLOAT_PIXEL, "is far outside [0, 1], the range of floats", hint)
    return replace(split, preprocessing=replace(split.preprocessing, brightest=None))


def _drop_trailing_empty_rows(table: Table) -> Table:
    """Spreadsheets append rows of bare separators. Dropping those shifts no prediction."""
    row_count = len(table)
    while table.separator and row_count and not any(column[row_count - 1].as_py() for column in table.columns):
        row_count -= 1
    return replace(table, columns=[column[:row_count] for column in table.columns])


def _rename_by_shape(raw: RawArrays, name: str, spec: InputSpec, is_strict: bool) -> RawArrays:
    """Give `name` to the only array that fits `spec`. With `is_strict`, it must be the only array."""
    fitting = [key for key, array in raw.arrays.items() if spec.accepts(array.shape[1:]) or len(raw.arrays) == 1]
    if len(fitting) != 1 or (is_strict and len(raw.arrays) > 1):
        return raw
    return RawArrays({name: raw.arrays[fitting[0]]}, raw.origin)


@dataclass
class _Reader:
    source: Source | None
    specs: Mapping[str, InputSpec]
    preprocessing: Preprocessing
    encoding: str | None
    ids: dict[str, list[str]] = field(default_factory=dict)
    counts: ConversionCounts = field(default_factory=ConversionCounts)
    is_table: bool = False

    @property
    def features(self) -> str:
        return next(name for name, spec in self.specs.items() if spec.is_fed)

    @property
    def settings(self) -> Csv:
        settings = self.source if isinstance(self.source, Csv) else Csv(path="")
        return settings.model_copy(update={"encoding": self.encoding or settings.encoding})

    def read_object(self, data: Any) -> RawArrays:
        columns = self.preprocessing.columns
        if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
            table = convert_frame(data)
            if columns or self.features not in table.names:
                return self._convert_table(table)
            data = {name: np.array(column.to_pylist()) for name, column in zip(table.names, table.columns, strict=True)}
        entries = {str(name): values for name, values in data.items()} if hasattr(data, "items") else {}
        if columns and entries and (self.features not in entries or all(column.name in entries for column in columns)):
            # A masked array is refused here as everywhere.
            checked = {name: convert_array(name, v) if np.ma.isMaskedArray(v) else v for name, v in entries.items()}
            return self._convert_table(convert_frame(checked))
        entries = entries if hasattr(data, "items") else {self.features: data}
        return RawArrays({name: convert_array(name, values) for name, values in entries.items()}, "the arrays")

    def read_file(self, path: Path) -> RawArrays:
        suffix = path.suffix.lower()
        if path.is_dir() and (
            images := find_idx_file(path, "test", "images") or find_idx_file(path, "train", "images")
        ):
            return RawArrays({self.features: read_idx(images)}, str(images))
        if suffix in (".npy", ".npz") or (path.is_dir() and not any(path.rglob("*.parquet"))):
            raw_splits = group_by_split((read_npz if suffix == ".npz" else read_npy)(path), str(path)).raw_splits
            return raw_splits.get("test", raw_splits["train"])
        if suffix == ".bin":
            return RawArrays({self.features: read_cifar([path]).arrays["image"]}, str(path))
        if isinstance(self.source, Text):
            windows = self.source.build_windows(read_characters(path, self.preprocessing.vocabulary)[0], str(path))
            return RawArrays({self.features: windows.arrays["tokens"]}, windows.origin)
        if not path.is_dir():
            with report_read_errors(path, "a data file"), path.open("rb") as file:
                if file.read(2) == b"\0\0" or "ubyte" in path.name or ".idx" in path.suffixes:
                    return RawArrays({self.features: read_idx(path)}, str(path))
        return self._convert_table(read_table(path, [c.name for c in self.preprocessing.columns], self.settings))

    def _convert_table(self, table: Table) -> RawArrays:
        fitted, columns = self.preprocessing, self.preprocessing.get_schema()
        if len(table.names) > 1 and all(column.fill is None for column in columns):
            table = _drop_trailing_empty_rows(table)
        if not len(table):
            raise SpecError(f"{table.origin} has no rows", "add some")
        targets = {*map(normalize_column_name, fitted.target_columns if columns else (*self.specs, *LABEL_NAMES))}
        targets -= {normalize_column_name(self.features)} if not columns else set()
        used, known_ids = {table.find_column(c.name) for c in columns}, {*map(normalize_column_name, fitted.id_columns)}
        converter = Converter(table, self.settings, fitted.format if columns else 1, counts=self.counts)
        for index, name in enumerate(table.names):
            if index in used or (key := normalize_column_name(name)) in targets:
                continue
            if (key in known_ids or has_id_name(name)) and len(table.indices[key]) == 1:
                self.ids[name] = converter.get_cells(name).text.to_pylist()
            elif fitted.columns:
                self.counts.dropped_columns.append(name)
            else:
                # A run that was not trained on a table knows no names, so the columns are taken in their order.
                columns.append(Column(name))
        if not columns:
            raise SpecError(f"{table.origin} has no feature column", "add the features")
        raw, self.is_table = converter.convert(columns), True
        arrays = {self.features: raw.arrays["features"]}
        return RawArrays(arrays, raw.origin, lambda _, row, index: raw.locate_value("features", row, index))
