"""Loads the tables of a run: infers the schema, splits the rows, and converts each file."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from moreau_compile.data.labels import fold_label, match_labels, normalize_column_name
from moreau_compile.data.partition import History, RowHashes, hash_values
from moreau_compile.data.preprocessing import Column, Preprocessing
from moreau_compile.data.source import RawArrays, SourceData
from moreau_compile.data.tables import inference
from moreau_compile.data.tables.conversion import Converter
from moreau_compile.data.tables.reading import read_table
from moreau_compile.data.tables.settings import TableSettings
from moreau_compile.errors import SpecError, inside


def load_tables(settings: TableSettings, history: History, is_lenient: bool = False) -> SourceData:
    earlier, notes = history.preprocessing or Preprocessing(), list[str]()
    # A format-1 run keeps its schema, and the rows and cells that its release accepted.
    is_legacy = history.is_legacy and earlier.format == 1 and bool(earlier.columns)
    is_lenient |= is_legacy

    def read(key: str, expected: Sequence[str], categories: Sequence[str] = ()) -> Converter:
        with inside(key):
            table = read_table(getattr(settings, key), expected, settings).drop_empty_rows()
            if not len(table):
                raise SpecError(f"{table.origin} has no rows", "add some")
            converter = Converter(table, settings, 1 if is_lenient else Preprocessing.format, fills_words=is_lenient)
            if not is_lenient:
                inference.validate_examples(converter, categories)
        return converter

    train = read("path", (*settings.target, *settings.features, *settings.id, *settings.categorical))
    if is_legacy:
        names, target_names, ids = [c.name for c in earlier.columns], earlier.target_columns, earlier.id_columns
        categorical = {column.name for column in earlier.columns if column.levels is not None}
    else:
        names, target_names, ids, categorical = inference.select_columns(train, notes)
    with inside("path"):
        categorical = {n for n in names if n in categorical or train.get_cells(n).is_text}
        categorical |= {n for n in names if train.get_cells(n).column.type.num_fields}
        # A target that is standardized holds numbers, so a word in it is reported at its cell.
        may_hold_words = len(target_names) == 1 and not settings.standardize_target
        categorical |= {n for n in target_names if may_hold_words and train.get_cells(n).is_word.any()}
        columns = inference.infer_number_columns(train, [n for n in (*names, *target_names) if n not in categorical])
        for name in (name for name in (*names, *target_names) if name in categorical):
            keep_case = bool(settings.keep_case) if is_lenient else settings.keep_case
            columns[name] = Column(
                name, inference.infer_levels(train.get_cells(name), keep_case, [] if is_legacy else notes)
            )
        features, targets = [columns[name] for name in names], [columns[name] for name in target_names]
        hashes = _hash_rows(train, features, targets)
    with inside("time"):
        times = _parse_times(train, settings.time) if settings.time else None
    rows = settings.split_rows(RawArrays({"rows": hashes.features}, train.table.origin), lambda: hashes, history, times)
    with inside("path"):
        features = [inference.fit_column(train, column, rows["train"]) for column in features]
        features = earlier.get_schema() if is_legacy else _match_columns(train, features, earlier)
        if not any(column.width for column in features):
            raise SpecError(f"{train.table.origin} has no feature column", "add one, or name it in `features`")
        converters, raw_splits = {"train": train}, {"train": replace(train.convert(features, targets), hashes=hashes)}
    if settings.test_path:
        levels = [level for column in columns.values() for level in column.levels or ()]
        converters["test"] = test = read("test_path", [*names, *target_names], levels)
        with inside("test_path"):
            raw_splits["test"] = replace(test.convert(features, targets), hashes=_hash_rows(test, features, targets))

    def get_labelled_splits() -> dict[str, RawArrays]:
        """Plain integers stay numbers, since they may be class indices."""
        if train.get_cells(name).has_plain_integers:
            return raw_splits
        typed = [Column(name, inference.infer_levels(train.get_cells(name), True, []))]
        labels = {key: converter.convert_targets(typed) for key, converter in converters.items()}
        return {key: replace(raw, arrays={**raw.arrays, "target": labels[key]}) for key, raw in raw_splits.items()}

    name = target_names[0] if targets else ""
    notes += [line for converter in converters.values() for line in converter.counts.describe()]
    schema = Preprocessing(columns=features, id_columns=ids, target_columns=target_names)
    may_be_labels = len(targets) == 1 and name not in categorical and not is_legacy
    return SourceData(
        raw_splits,
        False,
        (),
        earlier if is_legacy else schema,
        rows,
        get_labelled_splits if may_be_labels else None,
        notes,
    )


def _hash_rows(converter: Converter, features: Sequence[Column], targets: Sequence[Column]) -> RowHashes:
    """The hashes depend on neither the order of the columns nor the other rows."""
    hashes, columns = np.zeros((2, len(converter.table)), np.uint64), []
    for side, column in [*((0, column) for column in features), *((1, column) for column in targets)]:
        if column.levels is None:
            values = converter.convert_numbers(column)
        else:
            texts, codes = converter.get_cells(column.name).distinct
            keys = [text if converter.settings.keep_case else fold_label(text) for text in texts]
            values = np.array([zlib.crc32(key.encode()) for key in keys])[codes]
        hashes[side] += hash_values(values, zlib.crc32(fold_label(column.name).encode()))
        columns += [] if side else [(values, column.levels is not None)]
    return RowHashes(hashes[0], hashes[1], lambda rows: ((values[rows], flag) for values, flag in columns))


def _parse_times(converter: Converter, name: str) -> np.ndarray:
    cells = converter.get_cells(name)
    if (times := cells.parse_dates()) is None:
        times = cells.parse_numbers("point")
        is_invalid = np.isnan(times) & ~cells.match(r"^\d{4}-\d\d-\d\d")
        hint = "give every row a number, or a date such as 2024-01-31 in one format"
        cells.reject(is_invalid if is_invalid.any() else np.isnan(times), "is not a time", hint)
    return times


def _match_columns(converter: Converter, columns: list[Column], earlier: Preprocessing) -> list[Column]:
    """Give `columns` the order and the categories of the `earlier` schema, whose weights the run starts from."""
    by_name, matched = {converter.table.find_column(column.name): column for column in columns}, []
    hint = "use the earlier run's columns and categories, or rename the first node so that it starts afresh"
    for old in earlier.columns:
        indices = converter.table.indices.get(normalize_column_name(old.name), [])
        new = by_name.pop(converter.table.find_column(old.name), None) if indices else None
        if new is None or (new.levels is None) != (old.levels is None):
            kind = "number" if old.levels is None else "categorical"
            raise SpecError(f"the run in `start_from` had the {kind} feature '{old.name}', and this has not", hint)
        if old.levels is not None:
            if earlier.format == 1:  # It stored `01` as `1`.
                typed = [*(new.levels or ()), *new.spare_levels]
                known = [*old.levels, *old.spare_levels]
                indices = match_labels(known, typed, by_value=True)
                known = [typed[index] if index >= 0 else level for index, level in zip(indices, known, strict=True)]
                old = replace(old, levels=known[: old.width], spare_levels=known[old.width :])
            is_new = converter.convert_categories(old.name, [*(old.levels or ()), *old.spare_levels]) == -1
            converter.get_cells(old.name).reject(is_new, "is not a category of the run in `start_from`", hint)
        matched.append(replace(new, levels=old.levels, spare_levels=old.spare_levels, unit=old.unit or new.unit))
    for new in by_name.values() if earlier.columns else ():
        raise SpecError(f"the run in `start_from` had no feature '{new.name}'", hint)
    return matched or columns
