"""The loss and the metrics over a whole split, in evaluation mode. Every row counts once."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from moreau_compile.arrays import keep
from moreau_compile.compiler.call import Call
from moreau_compile.compiler.layout import Layout
from moreau_compile.compiler.lowering import Arguments, Lowering
from moreau_compile.data import Dataset, Split, prefetch_items
from moreau_compile.structure import PyTree
from moreau_compile.training.compiled import Compiled
from moreau_compile.training.devices import Devices
from moreau_compile.training.metrics import metrics_for

Chunk = tuple[dict[str, Any], Any]
"""A batch and the mask of its real rows."""


def chunk_size(layout: Layout) -> int:
    """As many rows as a forward pass can take at once in little memory."""
    widest = max(step.type.size * math.prod(loop.length for loop in step.loops) for step in layout.steps)
    return min(max(2**21 // max(widest, 1), 1), 1024)


class Evaluator:
    def __init__(self, lowering: Lowering, dataset: Dataset | None, batch_size: int, devices: Devices) -> None:
        self.lowering, self.devices = lowering, devices
        self.metrics = metrics_for(lowering.layout, dataset)
        self.splits: dict[str, Split | None] = {"train": None}
        if dataset:
            self.splits = {name: split for name in ("train", "validation", "test") if (split := getattr(dataset, name))}
        longest = max(len(split or ()) for split in self.splits.values())
        self.size = devices.share(min(longest, max(batch_size, chunk_size(lowering.layout))))
        self.compiled = Compiled(self._sums, devices)
        self._kept: dict[str, list[Chunk]] = {}

    @property
    def held_out(self) -> list[str]:
        return list(self.splits)[1:]

    def __call__(self, weights: PyTree, buffers: PyTree, names: Iterable[str]) -> dict[str, float]:
        """The loss per example and each metric, under keys such as `test_loss`."""
        return {
            f"{name}_{metric}": value
            for name in names
            for metric, value in self._over(weights, buffers, self._chunks(name)).items()
        }

    def sample_loss(self, weights: PyTree, buffers: PyTree) -> float:
        """The loss per example on a few training rows, evenly spaced."""
        split = self.splits["train"]
        rows = np.linspace(0, len(split) - 1, min(self.size, len(split)), dtype=int) if split else None
        return self._over(weights, buffers, [self._chunk(split, rows)])["loss"]

    def _chunks(self, name: str) -> Iterable[Chunk]:
        if (split := self.splits[name]) is None:
            return [self._chunk(None, None)]
        spans = (np.arange(first, min(first + self.size, len(split))) for first in range(0, len(split), self.size))
        chunks = (self._chunk(split, rows) for rows in spans)
        if name == "train" or not self.devices.can_hold(split):
            return prefetch_items(chunks)
        if name not in self._kept:
            self._kept[name] = list(chunks)
        return self._kept[name]

    def _chunk(self, split: Split | None, rows: Any) -> Chunk:
        if split is None:
            return {}, None
        return self.devices.put((split.take(np.resize(rows, self.size)), np.arange(self.size) < len(rows)))

    def _sums(self, weights: PyTree, buffers: PyTree, chunk: Chunk) -> dict[str, jax.Array]:
        batch, mask = self.devices.split(chunk)
        _, tape = self.lowering.evaluate(Arguments(weights, batch, None, buffers, mask), training=False)
        sums: dict[str, Any] = self.metrics.sums(Call.of(self.metrics.term, tape.get, False)) if self.metrics else {}
        sums |= {"rows": 1 if mask is None else mask.sum(), "of_rows": 0, "of_weights": 0}
        for term in self.lowering.layout.terms:
            sums["of_weights" if term.once else "of_rows"] += keep(tape[term.rows], tape[term.key]).sum()
        return sums

    def _over(self, weights: PyTree, buffers: PyTree, chunks: Iterable[Chunk]) -> dict[str, float]:
        parts = [jax.device_get(self.compiled(weights, buffers, chunk)) for chunk in chunks]
        sums = {name: np.array([part[name] for part in parts], np.float64) for name in parts[0]}
        rows = sums["rows"].sum()
        with np.errstate(all="ignore"):
            # A term on the weights counts once, however the rows are chunked.
            loss = sums["of_rows"].sum() / rows + sums["of_weights"][0] / (1 if self.lowering.layout.mean else rows)
            found = {"loss": loss} | (self.metrics.joined(sums) if self.metrics else {})
        return {name: float(value) for name, value in found.items()}
