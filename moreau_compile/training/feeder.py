"""Hands the compiled loop its rows, a stretch of steps at a time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from moreau_compile.data import Split, prefetch_items
from moreau_compile.training.batches import PADDING, Batches
from moreau_compile.training.devices import Devices

LONGEST_STRETCH = 4096
ROWS_IN_A_STRETCH = 2**17
STREAMED_BYTES = 2**26
"""How much of the data that does not fit in memory one stretch holds."""


class Stretch(NamedTuple):
    arrays: dict[str, Any]
    order: Any
    """For each step, its rows of the arrays. None where every step takes the arrays as they are."""


class Feeder:
    """Data that fits stays on the device, and only row numbers are sent. A thread prepares what comes next."""

    def __init__(self, split: Split | None, batches: Batches, devices: Devices) -> None:
        self.split, self.batches, self.devices = split, batches, devices
        self.streams = split is not None and not devices.can_hold(split) and not batches.is_full
        self.arrays = devices.put(split.arrays()) if split and not self.streams else {}
        rows = STREAMED_BYTES * len(split) // split.nbytes if split and self.streams else ROWS_IN_A_STRETCH
        self.gathers = not batches.is_full or batches.is_padded
        self.length = min(max(rows // batches.width, 1), LONGEST_STRETCH) if self.gathers else LONGEST_STRETCH
        """The steps in a stretch. Stretches begin at its multiples."""
        self._place: tuple[int, int, int] | None = None
        self._ahead: Iterator[Stretch] = iter(())
        self._current = Stretch(self.arrays, None)

    def at(self, step: int, seed: int, steps: int) -> Stretch:
        """The stretch that holds this step of a run."""
        number = step // self.length
        if self.gathers and self._place != (seed, steps, number):
            if self._place != (seed, steps, number - 1):
                numbers = range(number, math.ceil(steps / self.length))
                self._ahead = prefetch_items(self._stretch(later * self.length, seed, steps) for later in numbers)
            self._place, self._current = (seed, steps, number), next(self._ahead)
        return self._current

    def _stretch(self, first: int, seed: int, steps: int) -> Stretch:
        order = np.full((self.length, self.batches.width), PADDING, np.int32)
        order[: steps - first] = self.batches.order(seed, first, min(first + self.length, steps))
        if not (self.split and self.streams):
            return Stretch(self.arrays, self.devices.put(order))
        # A disk is fastest when it is read in order.
        rising = np.argsort(order, axis=None)
        arrays = self.split.take(np.maximum(order.ravel()[rising], 0))
        order.ravel()[rising] = np.where(order.ravel()[rising] == PADDING, PADDING, np.arange(order.size))
        return self.devices.put(Stretch(arrays, order))

    def batch(self, stretch: Stretch, place: jax.Array) -> tuple[dict[str, jax.Array], jax.Array | None]:
        """Under `jit`: the batch at a place in the stretch, and the mask of its real rows if any step is short."""
        if stretch.order is None:
            return self.devices.split(stretch.arrays), None
        rows = self.devices.split(jax.lax.dynamic_index_in_dim(stretch.order, place, keepdims=False))
        batch = {name: array.take(rows, axis=0, mode="clip") for name, array in stretch.arrays.items()}
        return self.devices.split(batch), rows != PADDING if self.batches.is_padded else None
