"""The look that all pictures share. It uses no pyplot, so it needs no screen and leaves the user's figures alone."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

INK, FAINT, RULED = "#1f2933", "#616e7c", "#e4e7eb"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
"""Mostly Okabe and Ito's, which colour-blind readers can tell apart."""
PANEL = (4.6, 2.9)
"""In inches."""

_STYLE = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
    # Users' names stay as they are typed, dollar signs too.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "moreau-compile",
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.labelcolor": FAINT,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    # A title that is placed by hand saves measuring every tick.
    "axes.titley": 1.0,
    "grid.color": RULED,
    "xtick.color": FAINT,
    "ytick.color": FAINT,
    "lines.linewidth": 1.6,
    "lines.markersize": 3.5,
    "legend.fontsize": 8,
    "legend.edgecolor": "none",
    "savefig.dpi": 150,
}


@contextmanager
def styled() -> Iterator[None]:
    """Make and save figures inside this."""
    defaults: Any = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    with matplotlib.rc_context(defaults | _STYLE), warnings.catch_warnings(), np.errstate(all="ignore"):
        # Such as a glyph that the font lacks, which the browser finds elsewhere.
        warnings.simplefilter("ignore", UserWarning)
        yield


def clipped(text: str, most: int) -> str:
    """On one line, and with its middle left out if it is long. Names differ most at their ends."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-((most - 1) // 2) :]}"


def tick(value: float, _: Any = None) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.5g}")


def labelled(axes: Axes, title: str, across: str) -> Axes:
    axes.set_title(clipped(title, 48))
    axes.set_xlabel(across)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=across == "step", min_n_ticks=1, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(tick))
    return axes


def panel(title: str, across: str = "step") -> Axes:
    """A figure with one plot. Its margins are fixed, since fitting them takes longer than all of the drawing."""
    return labelled(Figure(PANEL).add_axes((0.14, 0.16, 0.82, 0.74)), title, across)


def scale_to_fit(axes: Axes, by_decades: bool = False) -> None:
    """A logarithmic scale, where the lines are positive and span enough to need one. `by_decades` is for values of
    which only the order of magnitude matters."""
    values = np.concatenate([[], *(np.asarray(line.get_ydata(), float) for line in axes.lines)])
    values = values[np.isfinite(values) & (values != 0)]
    if len(values) and values.min() > 0 and (by_decades or values.max() > 10 * values.min()):
        axes.set_yscale("log", nonpositive="mask")
        if by_decades:
            axes.set_ylim(values.min() / 12, values.max() * 12)
        narrow = values.max() < 100 * values.min() and not by_decades
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,), numticks=7))
        axes.yaxis.set_major_formatter(FuncFormatter(tick))
        axes.yaxis.set_minor_locator(NullLocator())


def line(axes: Axes, across: Sequence[float], values: Sequence[Any], **style: Any) -> Any:
    """With dots if it has few points. What is None or too large for an axis leaves a gap."""
    heights = np.array(values, float)
    heights[~(np.abs(heights) < 1e150)] = np.nan
    style.setdefault("marker", "o" if len(heights) <= 30 else "")
    return axes.plot(across, heights, **style)[0]


def legend(axes: Axes, lines: dict[str, Any]) -> None:
    # A legend drops a label that starts with an underscore, so each gets a space in front.
    axes.legend(lines.values(), [f" {clipped(name, 28)}" for name in lines], ncols=1 + (len(lines) > 4))


def saved(figure: Any, kind: str) -> bytes:
    """The content of a png, svg or pdf file."""
    content = io.BytesIO()
    bare = dict.fromkeys(("Creator", "Date", "Format", "Type")) if kind == "svg" else None
    figure.savefig(content, format=kind, metadata=bare)
    return content.getvalue()
