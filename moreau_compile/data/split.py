"""A subset of the rows, converted into batches on demand."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat, takewhile
from math import prod
from typing import Any

import numpy as np
import psutil

from moreau_compile.data.input_specs import InputSpec
from moreau_compile.data.labels import encode_labels
from moreau_compile.data.partition import RowHashes, hash_values
from moreau_compile.data.preprocessing import Preprocessing
from moreau_compile.data.source import RawArrays
from moreau_compile.errors import SpecError
from moreau_compile.masks.axes import Masks, compute_validity, list_sources
from moreau_compile.settings import shown

CHUNK_SIZE = 2**19
"""The number of values that a pass over the data holds at once, which fits the CPU cache."""
MAX_MEMORY_FRACTION = 1 / 4


@dataclass(frozen=True, eq=False)
class Split:
    raw: RawArrays
    rows: np.ndarray
    """Ascending row indices into `raw`."""
    array_names: Mapping[str, str]
    """The name in `raw` of each input's array."""
    specs: Mapping[str, InputSpec]
    preprocessing: Preprocessing

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        """The size of `arrays()`."""
        return len(self) * sum(
            prod(self.specs[name].shape) * self.specs[name].dtype.itemsize for name in self.array_names
        )

    @property
    def fits_in_memory(self) -> bool:
        return self.nbytes <= MAX_MEMORY_FRACTION * psutil.virtual_memory().total

    def take(self, rows: Any) -> dict[str, np.ndarray]:
        """Return `rows`, which are indices or a slice, preprocessed and in the graph's shapes and dtypes."""
        indices = self.rows[rows]
        return {name: self._encode_rows(name, indices) for name in self.array_names}

    def arrays(self) -> dict[str, np.ndarray]:
        """Return all rows, as `take` does."""
        arrays = {
            name: np.empty((len(self), *self.specs[name].shape), self.specs[name].dtype) for name in self.array_names
        }
        for name, array in arrays.items():
            for chunk in self._iterate_chunks(name):
                array[chunk] = self._encode_rows(name, self.rows[chunk])
        return arrays

    def get_stored(self, name: str) -> np.ndarray:
        return self.raw.arrays[self.array_names[name]]

    def iterate_valid_values(self, name: str) -> Iterator[np.ndarray]:
        """Yield flat chunks of the stored values of input `name`, without padding."""
        for chunk in self._iterate_chunks(name):
            values, is_valid = self._fetch_rows(name, self.rows[chunk])
            yield values.ravel() if is_valid is None else values[is_valid]

    def hash_rows(self) -> RowHashes:
        """Hash the stored values without their padding, unless the source has hashed them."""
        if self.raw.hashes:
            return self.raw.hashes
        features, targets = np.zeros((2, len(self)), np.uint64)
        for index, name in enumerate(self.array_names):
            for chunk in self._iterate_chunks(name, CHUNK_SIZE // 16):
                values, is_valid = self._fetch_rows(name, self.rows[chunk])
                values = values if is_valid is None else np.where(is_valid, values, np.zeros((), values.dtype))
                (features if self.specs[name].for_output else targets)[chunk] += hash_values(values, index)
        return RowHashes(features, targets, self._iterate_feature_columns)

    def _iterate_feature_columns(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
        for name in (name for name in self.array_names if self.specs[name].for_output):
            for values in self.get_stored(name)[rows].reshape(len(rows), -1).T:
                yield values, bool(self.specs[name].vocabulary)

    def reject(self, name: str, is_invalid: Callable[[np.ndarray], np.ndarray], cause: str, hint: str) -> None:
        """Raise `SpecError` with the location of the first value of input `name` that `is_invalid`."""
        for chunk in self._iterate_chunks(name):
            values, is_valid = self._fetch_rows(name, self.rows[chunk])
            invalid = is_invalid(values) if is_valid is None else is_invalid(values) & is_valid
            if invalid.any():
                row, position = divmod(int(invalid.argmax()), values[0].size if values.ndim > 1 else 1)
                location = self.raw.locate_value(self.array_names[name], int(self.rows[chunk][row]), position)
                value = shown(values.flat[invalid.argmax()].item())
                raise SpecError(f"{location}: {value} {cause}", hint, "inputs", name)

    def _iterate_chunks(self, name: str, size: int = CHUNK_SIZE) -> Iterator[slice]:
        step = max(1, size // max(1, prod(self.get_stored(name).shape[1:])))
        return (slice(start, start + step) for start in range(0, len(self), step))

    def _fetch_rows(self, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a copy of the stored `rows` and, for a masked input, which values are valid."""
        values, spec = np.asarray(self.get_stored(name)[rows]), self.specs[name]
        rank = len(spec.shape) - spec.is_one_hot(values.shape[1:])
        if (is_valid := self.compute_validity(spec.masks[:rank], rows)) is None:
            return values, None
        return values, np.broadcast_to(is_valid, (len(rows), *spec.shape[:rank])).reshape(values.shape)

    def compute_validity(self, masks: Masks, rows: np.ndarray) -> Any:
        """Return which entries of a value with `masks` are valid in the stored `rows`, or None if all are."""
        if not self.array_names.keys() >= {*(sources := list_sources(masks))}:
            return None
        return compute_validity(
            masks, {name: self.get_stored(name)[rows].reshape(len(rows), -1) != 0 for name in sources}
        )

    def _encode_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        spec, fitted = self.specs[name], self.preprocessing
        values, is_valid = self._fetch_rows(name, rows)
        if name in fitted.labels:
            values = encode_labels(values, fitted.labels[name])
        if is_valid is not None:
            values = np.where(is_valid, values, 0)
        if spec.is_one_hot(values.shape[1:]):
            values = values[..., None] == np.arange(spec.shape[-1])
        elif spec.dtype.kind == "f":
            # Wide values are centred before they are rounded, or a large offset would cost precision.
            values = values.astype(np.promote_types(values.dtype, spec.dtype), copy=False)
            if fitted.brightest and name == next(iter(self.specs)):
                values /= fitted.brightest
            if name in fitted.scalings:
                values = fitted.scalings[name].apply(values)
        return values.astype(spec.dtype, copy=False).reshape(len(rows), *spec.shape)


def prefetch_items[Item](items: Iterable[Item], depth: int = 2) -> Iterator[Item]:
    """Yield `items`, computed up to `depth` ahead on another thread. Exceptions propagate in order."""
    iterator, end = iter(items), object()
    with ThreadPoolExecutor(1, "prefetch") as pool:
        yield from takewhile(
            lambda item: item is not end, pool.map(next, repeat(iterator), repeat(end), buffersize=depth)
        )
