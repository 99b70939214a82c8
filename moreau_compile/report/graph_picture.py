"""The graph as a picture: a node to a row with its rules beside it, so that a long graph is as legible as a short."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from moreau_compile.compiler.lowering import Lowering
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.method import Backprop
from moreau_compile.graph.scan import CARRY
from moreau_compile.graph.scope import Placed, Scope
from moreau_compile.report.drawing import FAINT, INK, clipped

MOST_ROWS = 300
LETTER = 0.072
"""The width of a letter, in inches, which are the unit of the whole picture."""
LANE, MOST_LANES = 0.11, 10
RULE_COLOURS = {"gbp": "#e4e7eb", "mbp": "#fbdcc0", "ibp": "#c5e2f6"}
OTHER_RULE, PLAIN, INPUT, TERM, LOOP = "#d5efe3", "#ffffff", "#f5f7fa", "#fdf3d0", "#eeeaf7"


@dataclass
class Row:
    key: str
    text: str
    shape: str = ""
    fill: str = PLAIN
    reads: list[str] = field(default_factory=list)
    """The keys of earlier rows."""
    inputs: list[str] = field(default_factory=list)
    """The inputs that join from the side, as a target does."""
    rules: dict[str, str] = field(default_factory=dict)
    body: int = 0
    """How many of the next rows it repeats."""


def _shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


class _Rows:
    def __init__(self, graph: Graph, lowering: Lowering, batch_size: int) -> None:
        self.graph, self.first = graph, next(iter(graph.given), None)
        self.lengths = {step.label: step.loops[-1].length for step in lowering.layout.steps if step.loops}
        self.rules: dict[str, dict[str, str]] = {}
        choices = lowering.plan(batch_size).choices if isinstance(graph.method.oracle, Backprop) else []
        for site, strategy in choices:
            rule, how = site.rule.label, strategy.name_at(site)
            for step in (step for step in site.steps if not step.reads_weight):
                block = "states" if site.inputs else "weights"
                self.rules.setdefault(step.label, {}).setdefault(block, rule if rule == "gbp" else f"{rule} · {how}")

    def __iter__(self) -> Iterator[Row]:
        if self.first is not None:
            yield Row(self.first, self.first, _shape(self.graph.given[self.first].shape), INPUT)
        rows_of = {name: name for name in self.graph.given if name == self.first}
        yield from self._scope(self.graph, "", rows_of)
        for term in self.graph.terms.values():
            row = self._row(term, term.name, rows_of)
            row.fill, row.shape = TERM, ""
            yield row

    def _scope(self, scope: Scope, prefix: str, rows_of: dict[str, str]) -> Iterator[Row]:
        """`rows_of` gives the row that a name stands for here, and gains this scope's nodes."""
        for node in scope.placed.values():
            row, body = self._row(node, prefix + node.name, rows_of), []
            rows_of[node.name] = row.key
            if node.body:
                inner = rows_of | dict.fromkeys([CARRY, *node.body.given], row.key)
                body = list(self._scope(node.body, f"{row.key}.", inner))
                row.body, row.fill, rows_of[node.name] = len(body), LOOP, inner[str(node.body.last)]
            yield from [row, *body]

    def _row(self, node: Placed, key: str, rows_of: dict[str, str]) -> Row:
        op, names = node.declaration.op, dict.fromkeys(name.partition(".")[0] for name in node.reads)
        kind = op.label + (f" + {inside.label}" if (inside := getattr(op, "activation", None)) else "")
        text = clipped(node.name, 26) + f": {kind}" * (node.name.rpartition("/")[2] != kind)
        if steps := node.length if node.body else hasattr(op, "unfold") and self.lengths.get(key):
            text += f", {steps:,} steps"
        rules = dict(self.rules.get(key, {}))
        if node.has_weights and getattr(node.declaration, "frozen", False):
            rules["weights"] = "frozen"
        if tie := getattr(node.declaration, "tie", None):
            rules["weights"] = f"{rules.get('weights', 'weights')}, tied to {clipped(tie, 16)}"
        reads, inputs = [rows_of[n] for n in names if n in rows_of], [n for n in names if n not in rows_of]
        return Row(key, text, _shape(node.type.shape), PLAIN, reads, inputs, rules)


def _shortened(rows: list[Row]) -> tuple[list[Row], dict[str, int]]:
    """The rows to draw, and the place of every key. One row stands for the middle of a very long graph."""
    half, hidden = MOST_ROWS // 2, max(len(rows) - MOST_ROWS, 0)
    places = {row.key: at if at < half else max(at - max(hidden - 1, 0), half) for at, row in enumerate(rows)}
    if hidden:
        reads = [key for row in rows[half:-half] for key in row.reads if places[key] < half]
        rows = [*rows[:half], Row("", f"… {hidden:,} more …", fill=INPUT, reads=reads), *rows[-half:]]
    return rows, places


def _lanes(skips: Sequence[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """Short skips run nearest to the boxes. Those from one source share a lane."""
    ends = {source: max(end for start, end in skips if start == source) for source, _ in skips}
    taken: list[set[int]] = [set() for _ in range(MOST_LANES)]
    lanes = {}
    for source, end in sorted(ends.items(), key=lambda skip: skip[1] - skip[0]):
        span = set(range(source, end))
        lanes[source] = next((lane for lane, used in enumerate(taken) if used.isdisjoint(span)), MOST_LANES - 1)
        taken[lanes[source]] |= span
    return {skip: lanes[skip[0]] for skip in skips}


def _box(axes: Axes, left: float, middle: float, width: float, height: float, fill: str, edge: str = "none") -> None:
    corner, style = (left, middle - height / 2), "round,pad=0,rounding_size=0.05"
    axes.add_artist(FancyBboxPatch(corner, width, height, boxstyle=style, fc=fill, ec=edge, lw=0.8))


def _arrow(axes: Axes, xs: Sequence[float], ys: Sequence[float], head: Any) -> None:
    axes.plot(xs, ys, color=FAINT, lw=0.9, marker=head, markevery=[-1], markersize=4.5, markeredgewidth=0)


def _width(texts: Sequence[str], least: int = 0) -> float:
    return LETTER * longest + 0.24 if (longest := max([least, *map(len, texts)])) else 0


def graph_picture(graph: Graph, lowering: Lowering, batch_size: int) -> Figure:
    rows, places = _shortened(list(_Rows(graph, lowering, batch_size)))
    edges = [(places[key], place) for place, row in enumerate(rows) for key in row.reads]
    lanes = _lanes([(source, place) for source, place in edges if place - source > 1])
    pitch, height = (0.44, 0.28) if len(rows) <= 20 else (0.3, 0.2)
    texts, sides = [clipped(row.text, 48) for row in rows], [clipped(", ".join(row.inputs), 20) for row in rows]

    left, width = 0.12 + (_width(sides) + 0.25) * any(sides), _width(texts, 14)
    right = left + width
    columns = {"output": right + 0.3 + LANE * (max(lanes.values(), default=-1) + 1)}
    columns["states"] = columns["output"] + _width([row.shape for row in rows], 6)
    columns["weights"] = columns["states"] + _width([row.rules.get("states", "") for row in rows], 14) + 0.1
    size = (
        columns["weights"] + _width([row.rules.get("weights", "") for row in rows], 14) + 0.1,
        pitch * len(rows) + 0.4,
    )
    figure = Figure(size)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, size[0]), ylim=(size[1], 0))
    axes.set_axis_off()
    middles = [0.35 + pitch * (place + 0.5) for place in range(len(rows))]

    def write(x: float, y: float, text: str, align: str = "left", **style: Any) -> None:
        axes.text(x, y, text, ha=align, va="center_baseline", **style)

    headings = {"output": "output", "states": "rule on states", "weights": "rule on weights"}
    if not isinstance(graph.method.oracle, Backprop):
        headings = {"output": "output", "states": f"the {graph.method.oracle.label} oracle replaces the rules"}
    for column, heading in headings.items():
        write(columns[column], 0.18, heading, color=FAINT, weight="bold", size=8.5)
    for row, text, side, y in zip(rows, texts, sides, middles, strict=True):
        if row.body:
            _box(axes, left - 0.07, y + pitch * row.body / 2, width + 0.14, pitch * (row.body + 1) - 0.04, LOOP)
        _box(axes, left, y, width, height, row.fill, "#9aa5b1")
        write(left + width / 2, y, text, "center")
        write(columns["output"], y, row.shape, color=FAINT)
        if side:
            _box(axes, left - 0.25 - _width([side]), y, _width([side]), height, INPUT, "#9aa5b1")
            write(left - 0.25 - _width([side]) / 2, y, side, "center")
            _arrow(axes, [left - 0.25, left - 0.03], [y, y], ">")
        for block, rule in row.rules.items():
            fill = INPUT if rule.startswith("frozen") else RULE_COLOURS.get(rule.split()[0].rstrip(","), OTHER_RULE)
            _box(axes, columns[block], y, _width([rule]), min(height, 0.22), fill)
            write(columns[block] + _width([rule]) / 2, y, clipped(rule, 80), "center", color=INK)
    for source, place in dict.fromkeys(edges):
        if place - source == 1:
            _arrow(
                axes, [left + width / 2] * 2, [middles[source] + height / 2, middles[place] - height / 2 - 0.03], "v"
            )
        elif place > source:
            lane, out, back = right + 0.08 + LANE * (lanes[source, place] + 1), middles[source], middles[place]
            _arrow(axes, [right, lane, lane, right + 0.03], [out + 0.04, out + 0.04, back - 0.04, back - 0.04], "<")
    return figure
