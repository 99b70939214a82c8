"""Turns the history of single steps into the records of metrics.jsonl."""

from typing import Any

import numpy as np

from moreau_compile.training.course import Course
from moreau_compile.training.schedule import Schedule
from moreau_compile.training.trainer import Advance, Trainer

Record = dict[str, Any]


class Log:
    """Gathers dispatches and makes many records at a time, which costs little more than making one."""

    def __init__(self, trainer: Trainer, course: Course, schedule: Schedule, step: int, unlogged: np.ndarray) -> None:
        self.trainer, self.every, self.step_count, self.schedule = trainer, course.log_every, course.steps, schedule
        self.histories = [unlogged] * (len(unlogged) > 0)
        self.logged, self.seen = step - len(unlogged), step
        """The step of the last record, and the last step that `take` has considered."""
        self.clock: list[tuple[int, float]] = []
        self.marks: dict[int, Record] = {}
        """Steps that get a record whatever `every` is, with more entries for it."""

    def add(self, advance: Advance, began: float, ended: float) -> None:
        self.histories.append(advance.history)
        self.clock = [*(self.clock or [(self.seen, began)]), (advance.step, ended)]

    @property
    def unlogged(self) -> np.ndarray:
        return np.concatenate(self.histories) if self.histories else np.zeros((0, 0))

    def take(self) -> list[Record]:
        """The records that have been completed since the last call."""
        history, first = self.unlogged, self.logged
        step = first + len(history)
        ends = sorted({*range(self.seen - self.seen % self.every + self.every, step + 1, self.every), *self.marks})
        records = []
        if ends:
            records = self._records(history[: ends[-1] - first], np.array(ends))
            records = [record | self.marks.get(record["step"], {}) for record in records]
            self.histories, self.logged = [history[ends[-1] - first :]], ends[-1]
        self.seen, self.clock, self.marks = step, [], {}
        return records

    def _records(self, history: np.ndarray, ends: np.ndarray) -> list[Record]:
        """A record at each step of `ends`, for the steps since the one before."""
        trainer, first = self.trainer, self.logged
        starts, rows = np.append(0, ends[:-1] - first), trainer.batches.sizes(first, ends[-1])
        columns = {"step": ends} | ({"epoch": ends / trainer.batches.per_epoch} if trainer.dataset else {})
        # The device has no clock, so the time of a dispatch is shared evenly among its steps.
        columns["seconds"] = np.interp(ends, *np.transpose(self.clock)).round(6)
        with np.errstate(all="ignore"):
            # A short batch counts for as many rows as it has.
            totals = history[:, 0] * rows if trainer.lowering.layout.mean else history[:, 0]
            columns["loss"] = np.add.reduceat(totals, starts) / np.add.reduceat(rows, starts)
            worst = np.maximum.reduceat(history[:, 2:], starts).reshape(len(ends), len(trainer.solvers), 2)
        rates = self.schedule.rate(self.schedule.numbers, ends - 1, self.step_count, np)
        columns["learning_rate"] = np.broadcast_to(rates, ends.shape)
        if trainer.stepper.adapts_alpha:
            columns["alpha"] = history[ends - first - 1, 1]
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        records = [dict(zip(columns, row, strict=True)) for row in values]
        for record, pairs in zip(records, worst.tolist(), strict=True):
            for name, (iterations, residual) in zip(trainer.solvers, pairs, strict=True):
                record.setdefault("solvers", {})[name] = {"iterations": int(iterations), "residual": residual}
        return records
