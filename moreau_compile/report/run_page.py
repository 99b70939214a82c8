"""The report of one run."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from moreau_compile.arrays import named_leaves
from moreau_compile.compiler.lowering import Lowering
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.method import Backprop
from moreau_compile.report import run_plots
from moreau_compile.report.drawing import saved, styled
from moreau_compile.report.explain import Row, rows
from moreau_compile.report.graph_picture import graph_picture
from moreau_compile.report.page import Page
from moreau_compile.report.ranking import number
from moreau_compile.report.run_plots import SPLITS, Records, by_node
from moreau_compile.spec.writing import dumps
from moreau_compile.structure import PyTree

ENDINGS = {
    "completed": "Completed",
    "converged": "Converged after",
    "early_stopped": "Stopped early after",
    "interrupted": "Interrupted after",
}
METRICS = ("loss", "accuracy", "macro_f1", "rmse", "mae", "r2")
FEW_ENTRIES = 4


@dataclass(frozen=True)
class RunPage:
    graph: Graph
    lowering: Lowering
    batch_size: int
    summary: Mapping[str, Any]
    records: Records
    weights: PyTree
    paths: Mapping[str, Any]
    """The probe's, at those weights. Empty if there is no trajectory to draw."""

    def page(self) -> Page:
        page = Page(self.graph.method.name)
        self._outcome(page)
        with styled():
            page.section("Trajectory", self._trajectory)
            page.section("Training", self._curves)
            page.section("Inside the nodes", self._nodes)
            page.section("The graph and its rules", self._graph)
        return page

    def _outcome(self, page: Page) -> None:
        summary, steps = self.summary, self.summary["steps"]
        seconds = [number("seconds", summary[f"{name}_seconds"]) for name in ("train", "compile")]
        text = f"{ENDINGS.get(summary['status'], 'Failed after')} {steps:,} step{'s' * (steps != 1)}. "
        text += "Training took {} s, and compiling {} s.".format(*seconds)
        if summary.get("weights_step", steps) != steps:
            text += f" The results are those of the best weights, from step {summary['weights_step']:,}."
        page.text(text)
        if error := summary.get("error"):
            page.warning(f"{error[0].upper()}{error[1:]}.")
        elif not self.graph.given and summary["train_loss"] is not None:
            page.text(f"The final cost is {number('loss', summary['train_loss'], 6)}.")
        elif metrics := [name for name in METRICS if summary.get(f"train_{name}") is not None]:
            splits = [split for split in SPLITS if f"{split}_loss" in summary]
            body = [[split, *(number(name, summary[f"{split}_{name}"]) for name in metrics)] for split in splits]
            page.table([["split", *metrics], *body])

    @staticmethod
    def _plots(page: Page, plots: Iterable[Axes]) -> None:
        page.pictures(saved(axes.figure, "svg") for axes in plots)

    def _trajectory(self, page: Page) -> None:
        if self.paths:
            which = "the final weights" if self.summary["train_loss"] is not None else "the last saved weights"
            page.text(f"Under {which}{', for one training example' * bool(self.graph.given)}.")
            self._plots(page, run_plots.trajectories(self.lowering.layout, self.weights, self.paths))
            # Where a model is fitted to measurements, these are the answer.
            few = {name: np.ravel(own) for name, own in named_leaves(self.weights).items() if own.size <= FEW_ENTRIES}
            if body := [[name, ", ".join(f"{entry:.6g}" for entry in own)] for name, own in few.items()]:
                page.table([["weight", "value"], *body], f"All {len(body)} small weights, as a table")

    def _curves(self, page: Page) -> None:
        if run_plots.series(self.records, "loss"):
            kept = self.summary.get("weights_step", self.summary["steps"])
            best_step = kept if kept != self.summary["steps"] else None
            if best_step is not None:
                page.text("The dotted line marks the weights that were kept.")
            self._plots(page, run_plots.curves(self.records, bool(self.graph.given), best_step))

    def _nodes(self, page: Page) -> None:
        norms, angles = (by_node(self.records, "nodes", key) for key in ("costate_norm", "angle"))
        residuals, iterations = (by_node(self.records, "solvers", key) for key in ("residual", "iterations"))
        bounded = any(owner.bounds for owner in self.lowering.layout.owners.values())
        by_oracle = not isinstance(self.graph.method.oracle, Backprop)
        notes = {
            "A co-state is what the backward pass brings to a node's output, for one example.": norms,
            "The angle is between the direction of a node's weights and their gradient, on one batch: gbp gives 0°, "
            "and below 90° a small step goes downhill.": angles,
            "The gradient takes no account of bounds, so the angle nears 90° where they hold.": angles and bounded,
            "The oracle allows for curvature, so an angle near 90° is no fault.": angles and by_oracle,
            "A residual is how far a solver stopped from its answer, relative to where it began.": residuals,
            "No rule iterates, so there are no solver residuals.": norms and not residuals,
            "An oracle that takes few iterations keeps a large one; judge it by the cost.": residuals and by_oracle,
        }
        if not any(notes.values()):
            return
        page.text(" ".join(note for note, applies in notes.items() if applies))
        self._plots(page, run_plots.node_plots(self.records, self.lowering.layout))

        def last(values: Mapping[int, float] | None, form: str) -> str:
            return form.format(values[max(values)]) if values else "–"

        if names := dict.fromkeys([*norms, *angles]):
            columns = {"last co-state norm": (norms, "{:.3g}"), "last angle": (angles, "{:.1f}°")}
            columns = {heading: column for heading, column in columns.items() if column[0]}
            body = [[name, *(last(own.get(name), form) for own, form in columns.values())] for name in names]
            page.table([["node", *columns], *body], f"All {len(body)} nodes, as a table")
        if residuals:
            body = [
                [name, last(own, "{:.3g}"), f"{max(own.values()):.3g}", str(max(iterations[name].values()))]
                for name, own in residuals.items()
            ]
            heading = ["solver", "last residual", "worst residual", "most iterations"]
            page.table([heading, *body], f"All {len(body)} solvers, as a table")

    def _graph(self, page: Page) -> None:
        page.pictures([saved(graph_picture(self.graph, self.lowering, self.batch_size), "svg")], wide=True)
        if solved := [row for row in rows(self.lowering, self.batch_size) if row.rule]:
            page.text("The cost is in operations, relative to gbp on the same block. ≤ marks an iteration at its cap.")
            table = [(row.node, *row[3:]) for row in (Row(*Row._fields), *solved)]
            page.table(table, "How each rule is computed, and why")
        # A graph that holds code has no spec.
        with suppress(SpecError):
            page.listing("The spec", dumps(self.graph))
