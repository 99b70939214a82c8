"""A value that runs should reach, and how soon each one did."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from moreau_compile.errors import SpecError, inside
from moreau_compile.report.ranking import TO_GOAL, is_higher_better
from moreau_compile.settings import read_number


class Goal(NamedTuple):
    metric: str
    value: float

    @classmethod
    def read(cls, text: Any) -> Goal:
        metric, equals, value = (part.strip() for part in str(text).partition("="))
        if not (metric and equals):
            raise SpecError(f"--until {text} is not a goal", "write metric=value, as in train_loss=0.05")
        with inside(about="--until"):
            goal = cls(metric, read_number(value))
        if not math.isfinite(goal.value) or (is_higher_better(metric) and goal.value > 1):
            raise SpecError(f"--until: {metric} cannot reach {value}", "give a finite number, and 0.9 for 90%")
        return goal

    def __str__(self) -> str:
        return f"{self.metric} {'≥' if is_higher_better(self.metric) else '≤'} {self.value:g}"

    def reached(self, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The step and the training time of the first record that is as good as the goal."""
        sign = -1 if is_higher_better(self.metric) else 1
        measured = (record for record in records if record.get(self.metric) is not None)
        first = next((record for record in measured if sign * record[self.metric] <= sign * self.value), {})
        return dict(zip(TO_GOAL, (first.get("step"), first.get("seconds")), strict=True))
