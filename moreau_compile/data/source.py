"""The base class of sources, with the keys of every `data` section, and the raw arrays that it loads."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import psutil
from pydantic import BeforeValidator

from moreau_compile.data.labels import format_list
from moreau_compile.data.partition import NO_HISTORY, History, RowHashes
from moreau_compile.data.preprocessing import Preprocessing
from moreau_compile.errors import SpecError, first_line
from moreau_compile.settings import Count, Fraction, Named, Natural, Registry

SOURCES: Registry[Source] = Registry("source", "source")
PathText = Annotated[str, BeforeValidator(lambda entry: str(entry) if isinstance(entry, Path) else entry)]


@dataclass(frozen=True)
class ConversionCounts:
    """What the conversion of a table changed or left out. The counts are by column."""

    filled_cells: dict[str, int] = field(default_factory=dict)
    unknown_categories: dict[str, int] = field(default_factory=dict)
    dropped_columns: list[str] = field(default_factory=list)

    def describe(self) -> list[str]:
        """Return a line for each kind of change that occurred."""
        lines = []
        for key, entry in vars(self).items():
            items = [f"{name} {entry[name]:,}" for name in entry] if isinstance(entry, dict) else entry
            if total := sum(entry.values()) if isinstance(entry, dict) else len(entry):
                lines.append(f"{key.replace('_', ' ')}: {total:,} ({format_list(items)})")
        return lines


@dataclass(frozen=True)
class RawArrays:
    """Raw arrays with their rows first, which may be mapped from files."""

    arrays: Mapping[str, Any]
    origin: str
    locate: Callable[[str, int, int], str] | None = None
    """Describes an array name, a row and a flat index as a location in the file."""
    hashes: RowHashes | None = None

    def __len__(self) -> int:
        sizes = {name: len(array) if array.ndim else 0 for name, array in self.arrays.items()}
        if len(set(sizes.values())) > 1:
            cause = f"the arrays in {self.origin} differ in their number of rows: {sizes}"
            raise SpecError(cause, "give each one row for every example, along its first axis")
        return next(iter(sizes.values()), 0)

    def locate_value(self, name: str, row: int, position: int) -> str:
        if self.locate:
            return self.locate(name, row, position)
        index = (row, *np.unravel_index(position, self.arrays[name].shape[1:]))
        return f"{self.origin}, {name}[{', '.join(map(str, index))}]"


@dataclass(frozen=True)
class SourceData:
    """Everything that a source holds, before it is split and fitted to a graph."""

    raw_splits: Mapping[str, RawArrays]
    """Under `train` and, where the source has its own, `validation` and `test`."""
    by_name: bool = False
    """Whether arrays go to the inputs of their names. If not they are the features and then, if any, the target."""
    image_shape: tuple[int, ...] = ()
    """The height, width and channels of features that are known to be images."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    """The preprocessing fields that the source determines."""
    rows: dict[str, np.ndarray] | None = None
    """The split of the training arrays, if the source had to make it."""
    get_labelled_splits: Callable[[], Mapping[str, RawArrays]] | None = None
    """The arrays with a numeric target as typed, such as `01234`, for a classifier."""
    notes: list[str] = field(default_factory=list)


class Source(Named):
    registry: ClassVar[Registry[Source]] = SOURCES
    paths: ClassVar[tuple[str, ...]] = ()
    """The fields that hold paths."""
    is_sequential: ClassVar[bool] = False
    """For rows that overlap, which a random split would leak."""

    validation: Fraction = 0.0
    test: Fraction | None = None
    """By default the source's own test rows, if it has any."""
    seed: Natural = 0
    limit: Count | None = None
    standardize: bool = False
    standardize_target: bool = False
    flip: bool = False
    crop: Natural = 0

    def load(self, history: History = NO_HISTORY) -> SourceData:
        """Read the data, with the schema or the vocabulary of `history` if it has one."""
        raise NotImplementedError

    def load_sample(self) -> SourceData:
        """Load enough of the data to infer its shapes."""
        return self.load()

    def resolve_paths(self, directory: str | Path) -> Self:
        """Return a copy whose paths are absolute, resolving relative ones against `directory`."""
        relative = {name: path for name in self.paths if (path := getattr(self, name)) is not None}
        try:
            paths = {name: str((directory / Path(path).expanduser()).resolve()) for name, path in relative.items()}
        except (RuntimeError, ValueError, OSError) as error:
            raise SpecError(f"the path cannot be used: {first_line(error)}", "correct it", "path") from error
        return self.model_copy(update=paths)

    def split_rows(
        self, raw: RawArrays, get_hashes: Callable[[], RowHashes], history: History, times: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Return each split's row indices. The test rows do not depend on `validation` or `limit`."""
        size = min(len(raw), history.row_count or len(raw))
        fractions = {"test": self.test, "validation": self.validation}
        counts = {name: max(1, round(fraction * size)) for name, fraction in fractions.items() if fraction}
        times = np.arange(size) if self.is_sequential else times
        # Rows are held out in order of rank, and those of one rank together. RandomState's stream never changes.
        ranks = np.argsort(np.random.RandomState(self.seed).permutation(size)) if times is None else -1.0 * times
        if counts and size and times is None and not history.is_legacy:
            groups = get_hashes().compute_groups()
            # A large group would be most of a held-out split, so it comes last.
            ranks = ranks[groups] + size * (np.bincount(groups)[groups] > max(1, size / 20))
        order, trained, rows = np.argsort(ranks, kind="stable"), np.zeros(0, int), {}
        if counts and len(history.trained_keys):
            is_trained = get_hashes().find_trained(history.trained_keys)[order]
            order, trained = order[~is_trained], order[is_trained]
            if len(trained) and len(order) < (total := sum(counts.values())):
                counts = {name: count * len(order) // total for name, count in counts.items()}
        for name, count in counts.items():
            if len(trained) and not (count and len(order)):
                cause = f"the run in `start_from` trained on the rows of {raw.origin}, which leaves none for {name}"
                raise SpecError(cause, f"add rows, or set `{name}: 0`", name)
            end = np.searchsorted(ranks[order], ranks[order[:count]].max(initial=ranks.min(initial=0)), "right")
            rows[name], order = np.split(order, [end])
        if not len(order) + len(trained):
            cause = f"{raw.origin} has {size} rows, which leaves none for training"
            raise SpecError(cause, "lower `test` or `validation`, or add distinct rows" if size else "add some")
        order = np.concatenate([order, trained])
        rows["train"] = order[np.argsort(ranks[order], kind="stable")][::-1][: self.limit]
        return {name: np.sort(indices) for name, indices in rows.items()}


@contextmanager
def report_read_errors(path: str | Path, file_format: str, *errors: type[Exception]) -> Iterator[None]:
    """Convert a failure to open or decode `path` into a `SpecError` that names it."""
    failures: tuple[type[Exception], ...] = (OSError, EOFError, ValueError, *errors)
    try:
        yield
    except SpecError:
        raise
    except FileNotFoundError:
        raise SpecError(f"{path} does not exist", "correct the path") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path} is not UTF-8 text, at line {line}", f"save it as {file_format} in UTF-8") from None
    except failures as error:
        raise SpecError(f"{path} cannot be read: {first_line(error)}", f"point to {file_format}") from error


def require_memory(size: float, description: str, hint: str, *key_path: Any) -> None:
    """Raise `SpecError` if `size` bytes exceed half of the machine's memory."""
    if size > (memory := psutil.virtual_memory().total) / 2:
        cause = f"{description} would take {size / 1e9:,.1f} GB, over half of the {memory / 1e9:.1f} GB of memory"
        raise SpecError(cause, hint, *key_path)
