"""The pictures of a sweep: curves with bands over the seeds, and a heat map of the step sizes that work."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import PercentFormatter

from moreau_compile.errors import SpecError
from moreau_compile.report.drawing import COLOURS, FAINT, INK, clipped, labelled, line, scale_to_fit
from moreau_compile.report.ranking import Standing, number, ranked, short_names
from moreau_compile.settings import read_number

STEP_SIZES = ("learning_rate", "learning_rate.start", "alpha", "step_size", "rate", "damping", "scale")
MOST_ROWS, MOST_COLUMNS = 40, 16
DASHES = ("-", "--", ":", "-.")
"""Two rules may give the very same curve, and neither should hide the other."""
Labels = tuple[tuple[str, str], ...]


def step_size_key(standings: Sequence[Standing]) -> str | None:
    """The varied key that is most like a step size, among those whose values are all numbers."""

    def is_numeric(key: str) -> bool:
        try:
            return len({read_number(standing.labels[key]) for standing in standings}) > 1
        except SpecError:
            return False

    keys = [key for key in standings[0].labels if key != "spec" and is_numeric(key)]
    return next((key for ending in STEP_SIZES for key in keys if f".{key}".endswith(f".{ending}")), None)


def families(ranking: Sequence[Standing]) -> dict[Labels, list[Standing]]:
    """The variants that differ only in their step size. Both the families and their members are best first."""
    key = step_size_key(ranking)
    found: dict[Labels, list[Standing]] = {}
    for standing in ranking:
        found.setdefault(tuple(pair for pair in standing.labels.items() if pair[0] != key), []).append(standing)
    return found


def _name(labels: Labels) -> str:
    names = short_names([key for key, _ in labels])
    # A word or a mapping explains itself, and a number does not.
    bare = {key for key, value in labels if key == "spec" or value[:1] == "{"}
    return ", ".join(value if key in bare else f"{names[key]} {value}" for key, value in labels)


def _band(axes: Axes, standing: Standing, metric: str, across: str, place: int) -> Any:
    """The mean over the seeds, and their range, at the steps that all of them measured."""
    trials = [trial for trial in standing.trials if not trial.failed] or standing.trials
    seen = [{r["step"]: (r[across], r[metric]) for r in trial.records if r.get(metric) is not None} for trial in trials]
    steps = sorted(set.intersection(*map(set, seen)))
    places, values = np.reshape([[own[step] for step in steps] for own in seen], (len(seen), -1, 2)).T
    colour = COLOURS[place]
    if len(seen) > 1:
        axes.fill_between(places.mean(1), values.min(1), values.max(1), color=colour, alpha=0.18, lw=0)
    return line(axes, places.mean(1), values.mean(1), color=colour, ls=DASHES[place % len(DASHES)])


def curves(ranking: Sequence[Standing], metric: str, goal: tuple[str, float] | None) -> Figure:
    """The training loss and `metric`, each against steps and against seconds."""
    finished = [standing for standing in ranking if standing.failures < len(standing.trials)] or ranking
    bests = [members[0] for members in families(finished).values()]
    shown = (bests if len(bests) > 1 else finished)[: len(COLOURS)]
    has_metric = any(metric in record for standing in shown for record in standing.trials[0].records)
    metrics = list(dict.fromkeys(["loss", *[metric] * has_metric]))
    names = [f"{ranking.index(standing) + 1}. {clipped(_name((*standing.labels.items(),)), 120)}" for standing in shown]

    figure = Figure((10, 3 * len(metrics) + 0.19 * len(shown) + 0.4), layout="constrained")
    for row, name in zip(figure.subplots(len(metrics), 2, squeeze=False), metrics, strict=True):
        for axes, across in zip(row, ("step", "seconds"), strict=True):
            labelled(axes, "loss on training batches" if name == "loss" else name, across)
            lines = [_band(axes, own, name, across, place) for place, own in enumerate(shown)]
            if goal and goal[0] == name:
                axes.axhline(goal[1], color=FAINT, lw=1, ls="--")
            axes.yaxis.set_major_formatter(PercentFormatter(1)) if name.endswith("accuracy") else scale_to_fit(axes)
    title = "Each at its best step size" if 1 < len(bests) < len(finished) else "The best variants"
    title += ". A band is the range over the seeds" * (len(shown[0].trials) > 1)
    figure.legend(lines, names, loc="outside lower left", title=title, alignment="left", fontsize=9)
    return figure


def heat_map(ranking: Sequence[Standing], metric: str) -> Figure | None:
    """Colours go by rank, so that one wild value does not flatten all of the others."""
    if (key := step_size_key(ranking)) is None:
        return None
    sizes = sorted([*dict.fromkeys(standing.labels[key] for standing in ranking)][:MOST_COLUMNS], key=read_number)
    rows = dict(list(families(ranking).items())[:MOST_ROWS])
    rows = dict(sorted(rows.items(), key=lambda row: [_natural(value) for _, value in row[0]]))
    # Equal values share a place, and so a colour.
    order = [own.mean(metric) for own in ranked([own for own in ranking if own.values(metric)], [metric])]
    names = [clipped(_name(labels), 64) for labels in rows]

    width = 0.95 * len(sizes) + 0.072 * max(map(len, names)) + 0.4
    figure = Figure((max(width, 6.5), 0.42 * len(rows) + 1.1), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.5, len(sizes) - 0.5), ylim=(len(rows) - 0.5, -0.5), xlabel=clipped(key, 70))
    axes.set_xticks(range(len(sizes)), [clipped(size, 11) for size in sizes])
    axes.set_yticks(range(len(rows)), names)
    axes.tick_params(length=0, labelcolor=INK)
    axes.grid(False)
    axes.spines[:].set_visible(False)
    figure.suptitle(f"{metric}: darker is better, and the best of a row is bold", x=0.01, ha="left", size=10)
    for y, members in enumerate(rows.values()):
        for standing in (member for member in members if member.labels[key] in sizes):
            x, seeds = sizes.index(standing.labels[key]), len(standing.trials)
            text, merit = number(metric, standing.mean(metric), 3), 0.0
            fill: Any = "#fbe3e0" if standing.failures else "#f5f7fa"
            if standing.failures:
                text = "failed" if standing.failures == seeds else f"{text}\n{standing.failures} of {seeds} failed"
            elif counted := len(standing.values(metric)):
                merit = 1 - order.index(standing.mean(metric)) / len(order)
                fill, text = (
                    matplotlib.colormaps["Blues"](0.1 + 0.75 * merit),
                    text + f" ({counted})" * (counted < seeds),
                )
            axes.add_artist(Rectangle((x - 0.5, y - 0.5), 1, 1, fc=fill, ec="white", lw=2))
            weight = "bold" if standing is members[0] and merit else "normal"
            colour = "#8a1c1c" if standing.failures else "white" if merit > 0.65 else INK
            axes.text(x, y, text, ha="center", va="center", color=colour, weight=weight, size=8.5)
    return figure


def _natural(label: str) -> tuple[float, str]:
    try:
        return read_number(label), ""
    except SpecError:
        return 0, label
