"""Which rows each step sees. It depends on the seed and the step alone, so a resumed run sees the same ones."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

PADDING = -1
"""Stands in the place of a row where a batch is short."""
SHUFFLED_AT_ONCE = 2**14
"""Small sets are shuffled many epochs at a time, so that an epoch of one step costs no call into NumPy."""


@dataclass(frozen=True)
class Batches:
    rows: int
    size: int
    devices: int = 1

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.rows / self.size)

    @property
    def is_full(self) -> bool:
        """Every step sees every row."""
        return self.per_epoch == 1

    @property
    def width(self) -> int:
        """The size once padded, so that the devices share a batch evenly."""
        return math.ceil(self.size / self.devices) * self.devices

    @property
    def is_padded(self) -> bool:
        return self.per_epoch * self.width != self.rows

    def sizes(self, first: int, last: int) -> np.ndarray:
        """How many real rows each of these steps has."""
        return np.minimum(self.size, self.rows - np.arange(first, last) % self.per_epoch * self.size)

    def order(self, seed: int, first: int, last: int) -> np.ndarray:
        """For each step from `first` up to `last`, the numbers of its rows."""
        epochs = max(1, SHUFFLED_AT_ONCE // self.rows)
        span = epochs * self.per_epoch
        return np.concatenate([
            _block(self, seed, number, epochs)[max(first - number * span, 0) : last - number * span]
            for number in range(first // span, math.ceil(last / span))
        ])  # fmt: skip


@lru_cache(maxsize=2)
def _block(batches: Batches, seed: int, number: int, epochs: int) -> np.ndarray:
    """The batches of some epochs in a row."""
    places = np.full((epochs, batches.per_epoch * batches.size), PADDING, np.int32)
    real = places[:, : batches.rows]
    real[:] = np.arange(batches.rows)
    if not batches.is_full:
        np.random.default_rng([seed, number]).permuted(real, axis=1, out=real)
    block = np.full((epochs * batches.per_epoch, batches.width), PADDING, np.int32)
    block[:, : batches.size] = places.reshape(-1, batches.size)
    return block
