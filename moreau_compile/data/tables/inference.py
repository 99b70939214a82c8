"""Infers a schema from the training table. No other module draws conclusions from several rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from moreau_compile.data.labels import fold_label, format_list, normalize_column_name, normalize_label
from moreau_compile.data.preprocessing import Column
from moreau_compile.data.tables.cells import MARKS, Cells, get_number_pattern
from moreau_compile.data.tables.conversion import Converter
from moreau_compile.errors import SpecError, inside

ID_NAME = r"(.*[ .\-])?(id|uuid|guid)|id[ .\-].*|unnamed: \d+|index level \d+|index|idx|row ?(number|no|names?)?"
SUMMARY_LABEL = r"(?i)^((.* )?(sub-?)?totals?( .*)?|sum|average|avg|mean|median):?$"
MIN_ROWS_FOR_IDS = 10


def has_id_name(name: str) -> bool:
    return bool(re.fullmatch(ID_NAME, normalize_column_name(re.sub("(?<=[a-z])(?=I[dD]$)", " ", name))))


def classify_id(cells: Cells) -> tuple[bool, str]:
    """Return whether the column is certainly an id, and the reason why it may be one, if any."""
    numbers, size, name = cells.parse_numbers("point"), len(cells.table), normalize_column_name(cells.name)
    if np.any(numbers > np.floor(numbers)):
        return False, ""
    if has_id_name(cells.name):
        is_certain = re.fullmatch(r"id|unnamed: 0|index level \d+", name) or len(cells.distinct[0]) == size
        return bool(is_certain), "its name suggests so"
    if size >= MIN_ROWS_FOR_IDS and cells.is_text and len(cells.distinct[0]) > 0.9 * size:
        return False, "its values hardly ever repeat"
    is_first = size >= MIN_ROWS_FOR_IDS and cells.name == cells.table.names[0] and len(cells.table.names) > 3
    if (is_first or name in ("no", "#")) and np.all(np.diff(np.sort(numbers)) == 1):
        return name in ("no", "#"), "it numbers the rows"
    return False, ""


def select_columns(converter: Converter, notes: list[str]) -> tuple[list[str], list[str], list[str], set[str]]:
    """Return the names of the features, the targets, the ids and the columns declared categorical."""
    table, settings, named = converter.table, converter.settings, {}
    for key in ("target", "features", "id", "categorical", "time"):
        with inside(key):
            entry = getattr(settings, key) or ()
            indices = map(table.find_column, [entry] if isinstance(entry, str) else entry)
            named[key] = dict.fromkeys(table.names[index] for index in indices)
    for key in ("target", "id"):
        for name in named["features"].keys() & named[key]:
            raise SpecError(f"column '{name}' is also the {key}", "remove it from `features`", "features")
    ids = named["id"] | {name: None for name in named["time"] if name not in named["features"]}
    features = [*named["features"]] or [name for name in table.names if name not in ids and name not in named["target"]]
    for name in () if named["features"] else [name for name in features if name not in named["categorical"]]:
        with inside("path"):
            is_id, reason = classify_id(converter.get_cells(name))
        if is_id:
            ids[name] = None
            notes.append(f"column '{name}' is taken for an id; to use it, list it under `features`")
        elif reason:
            hint = "list it under `id` to leave it out, or under `features` or `categorical` to use it"
            raise SpecError(f"column '{name}' of {table.origin} may be an id: {reason}", hint, "path")
    features = [name for name in features if name not in ids]
    return features, [*named["target"]], sorted(ids, key=table.find_column), {*named["categorical"]}


def validate_examples(converter: Converter, categories: Collection[str] = ()) -> None:
    """Reject a spreadsheet's summary rows. `Total` or `Average` may also be a category, such as one of `categories`."""
    table = converter.table
    columns = [converter.get_cells(name) for name, same in table.indices.items() if len(same) == 1 and table.separator]
    cause, hint = "marks a summary row and not an example", "remove that row, or move it up if it is an example"
    for cells in (cells for cells in columns if cells.is_word.any() and cells.match(SUMMARY_LABEL).any()):
        texts, codes = cells.distinct
        rows = np.flatnonzero(is_summary := cells.match(SUMMARY_LABEL) & ~np.isin(texts, [*categories])[codes])
        is_trailing = np.logical_and.accumulate(is_summary[::-1])[::-1] & (np.bincount(codes)[codes] == 1)
        is_invalid = is_summary & (
            (is_trailing & ~cells.match("(?i)^total [a-z]")) | cells.match("(?i)(sub|grand)[- ]?total")
        )
        # Otherwise the labelled rows must hold the sums of the groups above them.
        starts = np.append(0, rows[:-1] + 1)
        for numbers in (np.nan_to_num(other.parse_numbers("point")) for other in columns if len(rows)):
            sums = np.append(0, np.cumsum(numbers))
            is_sum = np.isclose(sums[rows] - sums[starts], numbers[rows], 1e-6) & (rows - starts > 1)
            is_sum &= numbers[rows] > np.maximum(numbers[~is_summary].max(initial=0) / 2, 3)
            is_invalid[rows] |= is_sum & (is_sum.mean() > 0.5)
        cells.reject(is_invalid, cause, hint)
    # Whatever its label, a first or last row is a total if two of its numbers are the sums of their columns.
    sum_counts = np.zeros(len(table), int)
    for numbers in (np.nan_to_num(cells.parse_numbers("point")) for cells in columns if len(table) > 3):
        if (row := numbers.argmax()) in (0, len(table) - 1) and numbers[row] > 2 * np.delete(numbers, row).max() > 2:
            sum_counts[row] += np.isclose(numbers.sum(), 2 * numbers[row], 1e-6)
    for cells in columns[:1]:
        cells.reject(sum_counts > 1, cause, hint)


def infer_number_columns(converter: Converter, names: Sequence[str]) -> dict[str, Column]:
    """A column's decimal mark is that of its unambiguous cells, or `decimal`, or that of the other columns."""
    marks, stated = dict[str, str](), converter.settings.decimal
    for name in names:
        cells = converter.get_cells(name)
        # The first rows nearly always decide.
        for row_count in () if cells.is_typed_number else (1000, None):
            if name not in marks and cells.match("[.,]", row_count).any():
                point, comma = (cells.match(get_number_pattern(decimal), row_count) for decimal in MARKS)
                marks |= {name: "point" if point.sum() >= comma.sum() else "comma"} if (point != comma).any() else {}
    default = stated or (next(iter(marks.values())) if len({*marks.values()}) == 1 else None)
    columns = {}
    for name in names:
        cells, decimal = converter.get_cells(name), marks.get(name, default)
        is_plain = cells.is_typed_number or (decimal == "point" and cells.plain_numbers is not None)
        is_grouped = stated or (decimal and not is_plain and cells.match(f"[{MARKS[decimal][1]}]").any())
        currency = min(cells.find_currencies(), default=None)
        columns[name] = Column(
            name, decimal=decimal, has_thousands=bool(is_grouped), currency=currency, unit=cells.unit
        )
    return columns


def infer_levels(cells: Cells, keep_case: bool | None, notes: list[str]) -> list[str]:
    """Return the categories in order, each in its most frequent spelling. Merged spellings go to `notes`."""
    if cells.column.type.num_fields:
        cause = f"column '{cells.name}' of {cells.table.origin} has the nested type {cells.column.type}"
        raise SpecError(cause, "list it under `id`, or give each of its entries a column")
    (texts, codes), levels, merged = cells.distinct, dict[str, str](), []
    counts = Counter({text: count for text, count in zip(texts, np.bincount(codes).tolist(), strict=True) if text})
    for text, count in counts.most_common():
        if (level := levels.setdefault(normalize_label(text) if keep_case else fold_label(text), text)) != text:
            is_stray = len(text) > 2 and count <= max(2, counts[level] / 10)
            if keep_case is None and not is_stray and normalize_label(level) != normalize_label(text):
                cause = f"({count:,} rows) and {level!r} ({counts[level]:,} rows) may be one category or two"
                is_first = np.arange(len(codes)) == np.argmax(codes == texts.index(text))
                cells.reject(is_first, cause, "set `keep_case: false` for one, or `keep_case: true` for two")
            merged.append(f"{text!r} as {level!r}")
    if merged:
        notes.append(f"column '{cells.name}': read {format_list(merged, 4)}")
    if "NA" in counts:
        notes.append(f"column '{cells.name}': 'NA' is a category; if it means missing, add it to `missing_values`")
    ordered = sorted(levels.values(), key=lambda level: (fold_label(level), level))
    is_numeric = all(re.fullmatch(r"[+-]?\d*\.?\d+", level) for level in ordered)
    return sorted(ordered, key=float) if is_numeric else ordered


def fit_column(converter: Converter, column: Column, train_rows: np.ndarray) -> Column:
    """Return `column` with the categories and the fill value of `train_rows`."""
    missing = converter.settings.missing
    if (levels := column.levels) is not None:
        seen = {*np.unique(converter.convert_categories(column.name, levels)[train_rows]).tolist()}
        used, unused = (
            [text for index, text in enumerate(levels) if (index in seen) == side] for side in (True, False)
        )
        return replace(column, levels=used, spare_levels=unused, fill=None if missing is None else 0.0)
    if not isinstance(missing, str):
        return replace(column, fill=missing)
    numbers = converter.convert_numbers(column)[train_rows]
    if not len(numbers := numbers[~np.isnan(numbers)]):
        cause = f"column '{column.name}' of {converter.table.origin} has no number in any training row"
        raise SpecError(cause, "leave it out of `features`, or list it under `id`")
    return replace(column, fill=float(np.mean(numbers) if missing == "mean" else np.median(numbers)))
