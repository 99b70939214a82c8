"""Row hashes, which keep equal rows in one split and an earlier run's training rows out of the held-out splits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from moreau_compile.data.preprocessing import Preprocessing

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
MAX_DISCRETE_VALUES = 16
SAMPLE_SIZE = 1024


@dataclass(frozen=True, eq=False)
class History:
    """What an earlier run fixes about the data of this one."""

    preprocessing: Preprocessing | None = None
    """Its columns or vocabulary are reused."""
    trained_keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    is_legacy: bool = False
    """Whether to split and fingerprint as format 1 did."""
    row_count: int | None = None
    """For a format-1 run whose data has grown: the number of rows that it had."""


NO_HISTORY = History()


def hash_values(values: np.ndarray, seed: int) -> np.ndarray:
    """Hash each row of `values`, whatever the width of its dtype except for bytes. Runs store the results."""
    values = np.ascontiguousarray(values).reshape(len(values), -1)
    if values.dtype.kind == "U":
        points = values.view(np.uint32).reshape(*values.shape, -1)
        words = points @ MULTIPLIER ** np.arange(points.shape[-1], dtype=np.uint64)
    elif values.itemsize == 1 and values.shape[1] > 1:
        words = np.pad(values, ((0, 0), (0, -values.shape[1] % 8))).view(np.uint64)
    else:
        words = np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # Adding zero turns −0 into 0.
    words = words + (np.arange(words.shape[1], dtype=np.uint64) + np.uint64(seed << 32)) * MULTIPLIER
    for _ in range(2):
        words ^= words >> np.uint64(32)
        words *= MULTIPLIER
    return (words ^ (words >> np.uint64(29))).sum(axis=1)


def _count_earlier_copies(keys: np.ndarray) -> np.ndarray:
    """Return, for each entry of `keys`, the number of equal entries before it."""
    order, counts = np.argsort(keys, kind="stable"), np.empty(len(keys), np.uint64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


@dataclass(frozen=True, eq=False)
class RowHashes:
    features: np.ndarray
    targets: np.ndarray
    get_columns: Callable[[np.ndarray], Iterable[tuple[np.ndarray, bool]]]
    """Yields the values of each feature in the given rows, and whether they are categories."""

    @cached_property
    def is_discrete(self) -> bool:
        """Whether equal features are independent draws from few possible values, and not copies of one example."""
        distinct_rows = np.unique(self.features, return_index=True)[1]
        if len(distinct_rows) == len(self.features):
            return False
        sample = np.sort(distinct_rows[:SAMPLE_SIZE])
        combination_count, has_rare_value = 1, np.zeros(len(sample), bool)
        for values, is_categorical in self.get_columns(sample):
            _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
            if len(counts) > MAX_DISCRETE_VALUES and not is_categorical:
                return False
            combination_count *= len(counts)
            has_rare_value |= counts[codes] <= 2
        # Holding out all rows with some features would leave the training rows without one of their values.
        is_irreplaceable = len(sample) <= MAX_DISCRETE_VALUES or has_rare_value.mean() > 0.5
        is_frequent = len(self.features) >= 5 * len(distinct_rows)
        return bool(combination_count <= 2 * len(distinct_rows) or (is_frequent and is_irreplaceable))

    def compute_groups(self) -> np.ndarray:
        """Return, for each row, the index of the first row that must be in the same split."""
        keys = self.features
        if self.is_discrete:
            counts = np.unique(keys := keys + self.targets, return_counts=True)[1]
            # With a continuous target, equal rows are copies. Otherwise a common factor of the counts shows copies.
            if len(np.unique(self.targets)) <= max(MAX_DISCRETE_VALUES, 2 * len(np.unique(self.features))):
                copy_count = np.gcd.reduce(counts) if len(counts) > MAX_DISCRETE_VALUES else 1
                keys = keys + _count_earlier_copies(keys) // np.uint64(copy_count)
        _, first_rows, codes = np.unique(keys, return_index=True, return_inverse=True)
        return first_rows[codes]

    def compute_keys(self, rows: np.ndarray) -> np.ndarray:
        """Return the keys by which a later run recognizes `rows`: by their features, or whole and counting copies."""
        keys = (self.features + self.targets)[rows]
        return np.concatenate([self.features[rows], keys + _count_earlier_copies(keys)])

    def find_trained(self, trained_keys: np.ndarray) -> np.ndarray:
        """Return whether each row is among `trained_keys`. A corrected target does not make a row a new one."""
        keys = self.features + self.targets
        return np.isin(keys + _count_earlier_copies(keys) if self.is_discrete else self.features, trained_keys)
