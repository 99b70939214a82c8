"""The keys of a table source."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from moreau_compile.data.source import PathText, Source
from moreau_compile.errors import SpecError
from moreau_compile.settings import Names, choice, read_numbers, shown


def _parse_missing(entry: Any) -> str | float | None:
    if entry is None or (word := str(entry).strip().lower()) in ("mean", "median"):
        return entry and word
    try:
        return float(read_numbers(entry))
    except SpecError, TypeError:
        raise SpecError(f"{shown(entry)} is not a fill method", "use mean, median or a finite number") from None


class TableSettings(Source):
    paths: ClassVar[tuple[str, ...]] = ("path", "test_path")

    path: PathText
    test_path: PathText | None = None
    target: Names = ()
    features: Names = ()
    """By default every column that is not a target, an id or the time."""
    id: Names = ()
    categorical: Names = ()
    """Columns of words are categorical without being listed."""
    time: str | None = None
    """A column of dates or numbers. The latest rows are held out."""
    missing: Annotated[str | float | None, BeforeValidator(_parse_missing)] = None
    missing_values: Names = ()
    """Further cell values that mean missing, such as `unknown`."""
    decimal: Annotated[str, choice("point", "comma")] | None = None
    keep_case: bool | None = None
    """Whether categories that differ only in letter case are distinct."""
    columns: Names = ()
    """The column names of a file that has no header."""
    encoding: str = "utf-8"
