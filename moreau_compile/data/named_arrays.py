"""Sources whose arrays are named like the inputs: `.npz` files, mapped `.npy` files, and arrays given directly."""

import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.lib.format import open_memmap, read_array
from pydantic import BeforeValidator

from moreau_compile.data.partition import NO_HISTORY, History
from moreau_compile.data.source import (
    SOURCES,
    PathText,
    RawArrays,
    Source,
    SourceData,
    report_read_errors,
    require_memory,
)
from moreau_compile.errors import SpecError, first_line, inside
from moreau_compile.settings import Shape, as_mapping, read_numbers

SPLIT_ALIASES = {
    "train": "train",
    "test": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
}
MAX_INLINE_VALUES = 10_000
"""The maximum number of values of an `arrays` source that is written into a spec."""
_NUMPY_ERRORS = (zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, RuntimeError, MemoryError)


def convert_array(name: str, values: Any) -> np.ndarray:
    """Convert `values` to an array of real numbers or strings."""
    if np.ma.is_masked(values):
        raise SpecError(f"'{name}' is a masked array", "fill its masked entries with `filled`, or remove their rows")
    try:
        array = np.asanyarray(values)
    except (ValueError, TypeError) as error:
        raise SpecError(f"'{name}' is not an array: {first_line(error)}", "give every row one shape") from error
    if array.dtype.kind == "S" or (array.dtype.kind in "OT" and all(isinstance(cell, str) for cell in array.flat)):
        return np.char.decode(array, errors="replace") if array.dtype.kind == "S" else np.array(array.tolist(), str)
    if array.dtype.kind not in "biufU":
        raise SpecError(f"'{name}' holds values of type {array.dtype}", "convert it to real numbers")
    return array


def read_npz(path: str | Path) -> dict[str, np.ndarray]:
    with report_read_errors(path, "a file written by numpy.savez", *_NUMPY_ERRORS), zipfile.ZipFile(path) as archive:
        members = {m.filename.removesuffix(".npy"): m for m in archive.infolist() if m.filename.endswith(".npy")}
        require_memory(sum(member.file_size for member in members.values()), str(path), "save the arrays as npy files")
        return {name: _read_array(path, name, read_array, archive.open(member)) for name, member in members.items()}


def read_npy(path: str | Path) -> dict[str, np.ndarray]:
    """Map one file, or all in a directory, and name each array after its file."""
    files = sorted(Path(path).glob("[!.]*.npy")) if Path(path).is_dir() else [Path(path)]
    return {file.stem: _read_array(file, file.stem, open_memmap, file, "r") for file in files}


def _read_array(path: str | Path, name: str, read: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
    with (
        report_read_errors(path, "a file written by numpy.save or numpy.savez", *_NUMPY_ERRORS),
        inside(about=str(path)),
    ):
        try:
            return convert_array(name, read(*arguments))
        except ValueError as error:
            if not re.search("allow_pickle=False|Python objects", str(error)):
                raise
        cause = f"'{name}' holds pickled Python objects, which can run code when read"
        raise SpecError(cause, "save it again as numbers, or as text with astype(str)")


def group_by_split(arrays: Mapping[str, np.ndarray], origin: str) -> SourceData:
    """Sort arrays such as `x_train` and `test_x` into splits. `x_test` is an ordinary name if there is no `x`."""
    if not arrays:
        raise SpecError(f"{origin} holds no arrays", "save arrays named like the inputs")
    words = "|".join(SPLIT_ALIASES)
    split_and_stem = {}
    for name in arrays:
        if after := re.fullmatch(rf"(.+)[_-]({words})", name, re.IGNORECASE):
            split_and_stem[name] = (SPLIT_ALIASES[after[2].lower()], after[1])
        elif before := re.fullmatch(rf"({words})[_-](.+)", name, re.IGNORECASE):
            split_and_stem[name] = (SPLIT_ALIASES[before[1].lower()], before[2])
        else:
            split_and_stem[name] = ("train", name)
    splits: dict[str, dict[str, np.ndarray]] = {}
    for name, (split, stem) in split_and_stem.items():
        if ("train", stem) not in split_and_stem.values():
            split, stem = "train", name
        if stem in splits.setdefault(split, {}):
            raise SpecError(f"{origin} has two {split} arrays for '{stem}'", f"remove or rename '{name}'")
        splits[split][stem] = arrays[name]
    raw_splits = {
        key: RawArrays(named, origin if key == "train" else f"{origin} ({key})") for key, named in splits.items()
    }
    return SourceData(raw_splits, by_name=True)


@SOURCES.add("npz")
class Npz(Source):
    paths: ClassVar[tuple[str, ...]] = ("path",)
    path: PathText

    def load(self, history: History = NO_HISTORY) -> SourceData:
        with inside("path"):
            return group_by_split(read_npz(self.path), self.path)


@SOURCES.add("npy")
class Npy(Npz):
    """A directory with one file per input. The files are memory-mapped, so they may be larger than memory."""

    def load(self, history: History = NO_HISTORY) -> SourceData:
        with inside("path"):
            return group_by_split(read_npy(self.path), self.path)


def _read_values(entry: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for name, values in as_mapping(entry).items():
        with inside(name):
            arrays[name] = convert_array(name, values if hasattr(values, "shape") else read_numbers(values))
    return arrays


@SOURCES.add("arrays")
class Arrays(Source):
    """Numbers written in the spec, or arrays passed from Python."""

    values: Annotated[dict[str, Any], BeforeValidator(_read_values)] = {}  # noqa: RUF012
    omitted: dict[str, Shape] = {}  # noqa: RUF012
    """The shapes of arrays that were too large to write into a spec."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Arrays) or self.written() != other.written():
            return False
        return all(np.array_equal(array, other.values.get(name, ())) for name, array in self.values.items())

    def written(self) -> Any:
        arrays = self.values.values()
        if sum(array.size for array in arrays) <= MAX_INLINE_VALUES and all(
            array.dtype.kind in "iuf" for array in arrays
        ):
            return super().written()
        shapes = {name: array.shape for name, array in self.values.items()}
        return self.model_copy(update={"values": {}, "omitted": shapes}).written()

    def load(self, history: History = NO_HISTORY) -> SourceData:
        if missing := [name for name in self.omitted if name not in self.values]:
            cause = f"the arrays {', '.join(missing)} were passed from Python and are not in the spec"
            raise SpecError(cause, "pass them again, or save them with numpy.savez and use `source: npz`", "omitted")
        with inside("values"):
            return group_by_split(self.values, "`values`")
