"""The runs of a sweep, gathered by variant and ranked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from moreau_compile.training.metrics import HIGHER_IS_BETTER

FAILURES = ("diverged", "unbounded")
TO_GOAL = ("steps_to_goal", "seconds_to_goal")


def is_higher_better(metric: str) -> bool:
    return metric.endswith(HIGHER_IS_BETTER)


@dataclass(frozen=True, eq=False)
class Trial:
    """One seed of one variant."""

    seed: int
    folder: str
    summary: Mapping[str, Any]
    records: Sequence[Mapping[str, Any]]

    @property
    def failed(self) -> bool:
        return self.summary["status"] in FAILURES


@dataclass(frozen=True, eq=False)
class Standing:
    """A variant, with all of its seeds."""

    labels: Mapping[str, str]
    """What tells it from the others: its spec if there are several, and the value of each varied key."""
    trials: Sequence[Trial]

    def values(self, metric: str) -> list[float]:
        """Those of the seeds that did not fail and have one."""
        found = (trial.summary.get(metric) for trial in self.trials if not trial.failed)
        return [value for value in found if value is not None and math.isfinite(value)]

    def mean(self, metric: str) -> float | None:
        return float(np.mean(values)) if (values := self.values(metric)) else None

    def deviation(self, metric: str) -> float | None:
        return float(np.std(values, ddof=1)) if len(values := self.values(metric)) > 1 else None

    @property
    def failures(self) -> int:
        return sum(trial.failed for trial in self.trials)

    @property
    def status(self) -> str:
        statuses = [trial.summary["status"].replace("_", " ") for trial in self.trials]
        if len(set(statuses)) == 1:
            return statuses[0]
        return ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))


def ranked(standings: Sequence[Standing], metrics: Sequence[str]) -> list[Standing]:
    """Best first, by the first metric and then by the next. A lucky seed never lifts a variant over a reliable one."""

    def badness(standing: Standing) -> list[float]:
        order: list[float] = [standing.failures]
        for metric in metrics:
            sign = -1 if is_higher_better(metric) else 1
            order += [-len(standing.values(metric)), sign * (standing.mean(metric) or 0)]
        return order

    return sorted(standings, key=badness)


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """Each dotted key without its section, where that leaves it distinct."""
    tails = {key: key.partition(".")[2] or key for key in keys}
    return {key: tail if list(tails.values()).count(tail) == 1 else key for key, tail in tails.items()}


def number(metric: str, value: float | None, digits: int = 4) -> str:
    if value is None:
        return "–"
    if metric.endswith("accuracy"):
        return f"{value:.2%}"
    if metric.endswith("seconds") or metric.startswith("seconds"):
        digits = min(digits, 3)
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.{digits}g}"


def ranking_table(ranking: Sequence[Standing], rank: str) -> list[list[str]]:
    """A heading, and then a row for each variant. The metric that ranks them is the first."""
    usual = [*TO_GOAL, "train_loss", "validation_loss", "validation_accuracy", "validation_rmse"]
    usual += ("test_loss",) * (not any(s.values("test_accuracy") or s.values("test_rmse") for s in ranking))
    usual += ("test_accuracy", "test_rmse", "train_seconds")
    metrics = [name for name in dict.fromkeys((rank, *usual)) if name == rank or any(s.values(name) for s in ranking)]

    def entry(standing: Standing, metric: str) -> str:
        text, counted = number(metric, standing.mean(metric)), len(standing.values(metric))
        if metric == rank and (deviation := standing.deviation(metric)) is not None:
            text += f" ± {number(metric, deviation, 2)}"
        return text + f" ({counted}/{len(standing.trials)})" * (metric == rank and 0 < counted < len(standing.trials))

    heading = ["#", *short_names(list(ranking[0].labels)).values(), *metrics, "status"]
    rows = [
        [str(place), *standing.labels.values(), *(entry(standing, metric) for metric in metrics), standing.status]
        for place, standing in enumerate(ranking, 1)
    ]
    return [heading, *rows]
