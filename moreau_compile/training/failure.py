"""Finds the exact step at which a run failed, and why.

The loop keeps no earlier weights and does not inspect the new ones, since either would cost a pass over them at
every step. A run is deterministic, so after a failure it is replayed from its last good position.
"""

import math
from typing import NamedTuple

from moreau_compile.compiler.diagnosis import LOWER_THE_STEP, diagnose
from moreau_compile.training.course import Course
from moreau_compile.training.position import is_finite, to_devices, to_host
from moreau_compile.training.step import DIVERGED, STATUSES, UNBOUNDED, State
from moreau_compile.training.trainer import Advance, Controls, Trainer

FAILED = (DIVERGED, UNBOUNDED)


class Failure(NamedTuple):
    status: str
    step: int
    """Counted from 1."""
    reason: str

    def __str__(self) -> str:
        return f"the run {'diverged' if self.status == 'diverged' else 'stopped'} at step {self.step}: {self.reason}"


def replay(trainer: Trainer, controls: Controls, course: Course, start: State, last: int) -> tuple[State, Advance]:
    """Steps up to `last` or a failure, on a copy of `start`."""
    state, step = to_devices(start, trainer.devices), int(start.step)
    while True:
        state, advance = trainer.advance(state, controls, course, step, last)
        if (step := advance.step) >= last or advance.code in FAILED:
            return state, advance


def find_failure(trainer: Trainer, controls: Controls, course: Course, good: State, failed_by: int) -> Failure:
    """`good` is sound, and something is wrong once step `failed_by` has been taken."""
    while failed_by - good.step > 1:
        state, advance = replay(trainer, controls, course, good, (int(good.step) + failed_by) // 2)
        if advance.code not in FAILED and is_finite(state):
            good = to_host(state)
        else:
            failed_by = advance.step
    state, advance = replay(trainer, controls, course, good, failed_by)
    loss = advance.history[0, 0]
    if advance.code not in FAILED and is_finite(state):
        # Only the final evaluation saw what the last update did.
        return Failure("diverged", failed_by, f"its update made the loss huge or not finite; {LOWER_THE_STEP}")
    if advance.code == DIVERGED and math.isfinite(loss):
        return Failure("diverged", failed_by, f"the loss has grown a millionfold, to {loss:.3g}; {LOWER_THE_STEP}")
    overflowed = "the optimizer's state" if is_finite(state._replace(optimizer=None)) else "the weights"
    symptom = f"its update made {overflowed} not finite" if math.isfinite(loss) else f"the loss is {loss}"
    reason = diagnose(trainer.lowering, trainer.arguments(good, controls)) or f"{symptom}; {LOWER_THE_STEP}"
    return Failure(STATUSES[max(advance.code, DIVERGED)], failed_by, reason)
