"""The plots of one run: its curves, what went on in each node, and a control problem's trajectory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, PercentFormatter

from moreau_compile.arrays import named_leaves
from moreau_compile.compiler.layout import Layout, note
from moreau_compile.compiler.probe import dynamics
from moreau_compile.ops.expr import split_fields
from moreau_compile.ops.ode import TimeStep
from moreau_compile.report.drawing import COLOURS, FAINT, clipped, legend, line, panel, scale_to_fit
from moreau_compile.structure import PyTree

Records = Sequence[Mapping[str, Any]]
Series = dict[int, float]
"""Values by step."""
SPLITS = ("train", "validation", "test")
MOST_PANELS = 16
"""Of one loop's states, and again of its controls."""


def series(records: Records, key: str) -> Series:
    return {record["step"]: record[key] for record in records if record.get(key) is not None}


def by_node(records: Records, group: str, key: str) -> dict[str, Series]:
    """One of the measures that records hold under `nodes` or `solvers`."""
    found: dict[str, Series] = {}
    for record in records:
        for name, measures in record.get(group, {}).items():
            if measures.get(key) is not None:
                found.setdefault(name, {})[record["step"]] = measures[key]
    return found


def _lines(axes: Axes, named: Mapping[str, Series], colours: Mapping[str, str] | None = None) -> Axes:
    colours = colours or dict(zip(named, COLOURS, strict=False))
    drawn = {name: line(axes, [*own], [*own.values()], color=colours[name]) for name, own in named.items() if own}
    if drawn:
        legend(axes, drawn)
    return axes


def curves(records: Records, has_data: bool, best_step: int | None) -> Iterator[Axes]:
    colours = dict(zip(SPLITS, COLOURS, strict=False)) | {"training batches": COLOURS[0]}
    losses = {split: series(records, f"{split}_loss") for split in SPLITS[1:]}
    if has_data:
        axes = _lines(panel("Loss"), {"training batches": series(records, "loss")} | losses, colours)
    else:
        # A record holds the cost from before its step.
        costs, axes = series(records, "loss"), panel("Cost")
        line(axes, [step - 1 for step in costs], [*costs.values()])
    scale_to_fit(axes)
    if best_step is not None:
        axes.axvline(best_step, color=FAINT, lw=0.8, ls=":")
    yield axes
    for metric, title in (("accuracy", "Accuracy"), ("rmse", "Root mean square error")):
        if any((held_out := {split: series(records, f"{split}_{metric}") for split in SPLITS}).values()):
            axes = _lines(panel(title), held_out, colours)
            axes.yaxis.set_major_formatter(PercentFormatter(1)) if metric == "accuracy" else scale_to_fit(axes)
            yield axes
    if alphas := series(records, "alpha"):
        line(axes := panel("α"), [*alphas], [*alphas.values()])
        scale_to_fit(axes)
        yield axes


def _profile(title: str, named: Mapping[str, Series]) -> Axes:
    """Too many nodes for a line each: the nodes go across, with a line for the first, middle and last moment."""
    axes, names = panel(title, "nodes, from first to last"), list(named)
    steps = sorted({step for own in named.values() for step in own})
    shades = {steps[0]: "#a6cee3", steps[len(steps) // 2]: "#4b9ccb", steps[-1]: "#08457e"}
    drawn = {
        f"step {step:,}": line(axes, range(len(names)), [own.get(step) for own in named.values()], color=shade)
        for step, shade in shades.items()
    }
    legend(axes, drawn)
    axes.set_xticks(np.linspace(0, len(names) - 1, 3).round())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda place, _: clipped(names[int(place)], 22)))
    axes.tick_params("x", labelsize=8)
    axes.set_position((0.16, 0.16, 0.68, 0.74))
    return axes


def node_plots(records: Records, layout: Layout) -> Iterator[Axes]:
    titles = {
        ("nodes", "costate_norm"): "Co-state norm",
        ("nodes", "angle"): "Angle to the true gradient, in degrees",
        ("solvers", "residual"): "Solver residual",
        ("solvers", "iterations"): "Solver iterations",
    }
    places = {step.label: place for place, step in enumerate(layout.steps)}
    nodes = [*by_node(records, "nodes", "costate_norm"), *by_node(records, "nodes", "angle")]
    colours = dict(zip(dict.fromkeys(nodes), COLOURS, strict=False)) if len(set(nodes)) <= len(COLOURS) else None
    for (group, key), title in titles.items():
        if not (named := by_node(records, group, key)):
            continue
        # Flat lines say no more than the table does.
        if key == "iterations" and all(len(set(own.values())) == 1 for own in named.values()):
            continue
        if len(named) > len(COLOURS):
            # Solvers are recorded in the order of the backward pass.
            order = sorted(named, key=lambda name: places.get(name, places.get(name.rpartition(".")[0], 0)))
            axes = _profile(title, {name: named[name] for name in order})
        else:
            axes = _lines(panel(title), named, colours if group == "nodes" else None)
        largest = max(value for own in named.values() for value in own.values())
        if key == "angle":
            axes.set(ylim=(-3, 183 if largest > 90 else 93), yticks=range(0, 181 if largest > 90 else 91, 30))
        elif key == "iterations":
            axes.set_ylim(0, 1.1 * max(largest, 1))
            axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        else:
            scale_to_fit(axes, by_decades=key == "residual")
        yield axes


def _signal(title: str, across: str, times: np.ndarray, values: Any, **style: Any) -> Axes:
    """A quantity over time, with a line for each of its first few entries."""
    axes, entries = panel(title, across), np.reshape(values, (len(times), -1)).T[: len(COLOURS)]
    drawn = {f"[{place}]": line(axes, list(times), entry, marker="", **style) for place, entry in enumerate(entries)}
    if len(drawn) > 1:
        legend(axes, drawn)
    return axes


def trajectories(layout: Layout, weights: PyTree, paths: Mapping[str, Any]) -> Iterator[Axes]:
    for loop, last in dynamics(layout):
        dt, across = (last.op.ode.dt, "time") if isinstance(last.op, TimeStep) else (1, "step")
        times, order = dt * np.arange(loop.length + 1), slice(None, None, -1 if loop.reverse else 1)
        states = np.concatenate([[paths[loop.start]], paths[loop.result][order]])
        places: dict[str, Any] = split_fields(np.arange(states[0].size), last.type.fields)  # type: ignore[arg-type]
        states, target = states.reshape(len(times), -1), paths.get(note(loop.key, "target"))
        for name, where in list((places or {loop.key: np.arange(states.shape[1])}).items())[:MOST_PANELS]:
            axes = _signal(f"State {name}", across, times, states[:, np.ravel(where)])
            if target is not None and target.size == states[1:].size and where.size == 1:
                dots = target.reshape(loop.length, -1)[order, where.item()]
                measured = line(axes, list(times[1:]), dots, marker="o", ls="", color=FAINT)
                legend(axes, {"model": axes.lines[0], "target": measured})
            yield axes
        for key, source in loop.along.items():
            yield _signal(f"Input {source}", across, times[1:], paths[key][order])
        controls = [
            (name, np.asarray(values)[order], layout.owners[owner].bounds.get(name, ()))
            for owner, own in loop.changing(layout.by_owner(weights)).items()
            for name, values in named_leaves(own).items()
        ]
        for name, values, bounds in controls[:MOST_PANELS]:
            held = np.concatenate([values, values[-1:]])
            colour = {"color": COLOURS[1]} if values[0].size == 1 else {}
            title = f"Control {name}" + (", within [{:g}, {:g}]".format(*bounds) if bounds else "")
            axes = _signal(title, across, times, held, drawstyle="steps-post", **colour)
            for bound in filter(np.isfinite, bounds):
                axes.axhline(bound, color=FAINT, lw=1, ls="--", zorder=1)
            yield axes
