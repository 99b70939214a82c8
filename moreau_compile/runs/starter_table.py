"""Proposes the `data` keys of a starter spec for a table."""

from dataclasses import dataclass, field

import numpy as np

from moreau_compile.data import Csv
from moreau_compile.data.labels import normalize_column_name
from moreau_compile.data.tables import inference
from moreau_compile.data.tables.cells import Cells
from moreau_compile.data.tables.conversion import Converter
from moreau_compile.data.tables.reading import read_table

MAX_GUESSED_LEVELS = 20
"""A column that is not all words and has more distinct values than this is not taken for categories or classes."""
MIN_TIMES = 10
"""Fewer distinct dates cannot be split three ways."""
DATE_NAMES = ("date", "datetime", "timestamp")
COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
PERIOD_NAMES = ("year", "month", "week", "day", "time")
"""A column of numbers so named is the time only if it rises from row to row."""


@dataclass
class TableProposal:
    row_count: int
    target: str
    class_count: int | None = None
    """None for a quantity."""
    time: str | None = None
    ids: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    incomplete: list[str] = field(default_factory=list)
    """The features that have missing cells."""
    notes: list[str] = field(default_factory=list)


def propose_columns(source: Csv) -> TableProposal:
    """Guess each column's role, for a person to confirm.

    Args:
        source: The table and its target. Its `id`, `categorical` and `time` keys override the guesses.
    """
    table = read_table(source.path, source.target, source).drop_empty_rows()
    converter = Converter(table, source)
    target = converter.get_cells(source.target[0])
    inference.validate_examples(converter)
    proposal = TableProposal(len(table), target.name, _count_classes(converter, target))
    ids, categorical = ({converter.get_cells(name).name for name in names} for names in (source.id, source.categorical))
    candidates = [name for name in table.names if name not in {target.name, *ids, *categorical}]
    proposal.time = converter.get_cells(source.time).name if source.time else _find_time_column(converter, candidates)
    for name in table.names:
        cells = converter.get_cells(name)
        if name in (target.name, proposal.time):
            continue
        is_present = ~np.isnan(cells.parse_numbers("point")) | ~np.isnan(cells.parse_numbers("comma"))
        is_unusable = cells.column.type.num_fields or not (is_present | cells.is_word).any()
        if name not in categorical and (name in ids or is_unusable or any(inference.classify_id(cells))):
            proposal.ids.append(name)
        elif name in categorical or cells.is_text or (_has_codes(cells) and _has_few_levels(cells)):
            proposal.features.append(name)
            proposal.categorical.append(name)
            if "" in cells.distinct[0]:
                proposal.incomplete.append(name)
        elif cells.is_word.any():
            proposal.ids.append(name)
            row = int(cells.is_word.argmax())
            cause = f"{table.locate_cell(row, name)}: {cells.text[row].as_py()!r} is not a number"
            proposal.notes.append(f"{cause}, so the column is listed under `id` and is not a feature")
            if not proposal.time and cells.match(r"^\d{1,4}[-/.]\d\d?[-/.]\d{1,4}").mean() > 0.5:
                proposal.notes.append(
                    f"the split is random; to split by '{name}', give every row a date and set `time`"
                )
        else:
            proposal.features.append(name)
            if not is_present.all():
                proposal.incomplete.append(name)
    return proposal


def _has_few_levels(cells: Cells) -> bool:
    return len(cells.distinct[0]) <= min(MAX_GUESSED_LEVELS, len(cells.table) / 2)


def _has_codes(cells: Cells) -> bool:
    """Whether some cells are words, or integers with a leading zero such as `01234`."""
    return bool(cells.is_word.any() or (not cells.is_typed_number and cells.match(r"^0\d+$").any()))


def _find_time_column(converter: Converter, names: list[str]) -> str | None:
    """Return a column of dates, preferring one by which the rows are sorted."""
    unsorted = []
    for name in names:
        cells, key = converter.get_cells(name), normalize_column_name(name)
        is_number = (key in (*DATE_NAMES, *PERIOD_NAMES) and not cells.is_word.any()) or cells.match(COMPACT_DATE).all()
        times = cells.parse_numbers("point") if is_number else cells.parse_dates() if cells.is_word.all() else None
        if times is None or not np.isfinite(times).all() or len(np.unique(times)) < MIN_TIMES:
            continue
        steps = np.diff(times.astype(float))
        if is_number and key in PERIOD_NAMES and not (steps > 0).all():
            continue
        if (steps >= 0).all() or (steps <= 0).all():
            return name
        unsorted.append(name)
    return next(iter(unsorted), None)


def _count_classes(converter: Converter, target: Cells) -> int | None:
    is_declared = normalize_column_name(target.name) in map(normalize_column_name, converter.settings.categorical)
    if target.is_word.any():
        # A word among many distinct numbers is an error in a quantity.
        if not (is_declared or _has_few_levels(target) or np.isnan(target.parse_numbers("point")).mean() > 0.5):
            target.reject(target.is_word, "is not a number", "correct it, or remove the row")
        return len(inference.infer_levels(target, converter.settings.keep_case, []))
    column = inference.infer_number_columns(converter, [target.name])[target.name]
    values = converter.convert_targets([column])
    if not is_declared and (np.any(values % 1) or len(np.unique(values)) > min(MAX_GUESSED_LEVELS, len(values) / 2)):
        return None
    return len(np.unique(values) if target.has_plain_integers else target.distinct[0])
