"""What a sweep found, in Python and in its folder."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moreau_compile.report.page import Page
from moreau_compile.report.ranking import Standing, ranking_table
from moreau_compile.runs import folder as files
from moreau_compile.runs.owned_files import OwnedFiles
from moreau_compile.runs.recorder import Display
from moreau_compile.runs.reporter import optional
from moreau_compile.runs.spreadsheet import write_csv
from moreau_compile.runs.sweep_goal import Goal
lazy from moreau_compile.report.drawing import saved, styled
lazy from moreau_compile.report.sweep_plots import curves, heat_map

Row = dict[str, Any]
SWEEP_FILES = ("results.csv", "curves.csv", "step-sizes.png", "curves.png", files.REPORT)
_NOT_RESULTS = ("format", "name")
_NOT_CURVES = ("step", "epoch", "seconds")


@dataclass(frozen=True, eq=False)
class Sweep:
    folder: Path
    rank: str
    """The metric that orders `ranking`."""
    goal: Goal | None
    ranking: list[Standing] = field(repr=False)
    """The variants, best first."""
    losses_compare: bool = True
    """Whether all variants have one objective."""

    @property
    def results(self) -> list[Row]:
        """The rows of results.csv: one for each run."""
        return [
            {"rank": place, **standing.labels, "seed": trial.seed, "folder": trial.folder}
            | {key: value for key, value in trial.summary.items() if key not in _NOT_RESULTS}
            for place, standing in enumerate(self.ranking, 1)
            for trial in standing.trials
        ]

    @property
    def curves(self) -> Iterator[Row]:
        """The rows of curves.csv: one for each value measured along a run."""
        for standing in self.ranking:
            for trial in standing.trials:
                for record in trial.records:
                    when = {**standing.labels, "seed": trial.seed, "step": record["step"], "seconds": record["seconds"]}
                    for metric, value in record.items():
                        if isinstance(value, float) and metric not in _NOT_CURVES:
                            yield when | {"metric": metric, "value": value}

    @property
    def best(self) -> Path | None:
        """The folder of the best variant's first finished run, if its weights were kept."""
        folders = (self.folder / trial.folder for trial in self.ranking[0].trials)
        return next((folder for folder in folders if (folder / files.WEIGHTS).exists()), None)

    @property
    def caption(self) -> str:
        seeds = len(self.ranking[0].trials)
        caption = f"ranked by {self.rank}" + f", the mean ± standard deviation of {seeds} seeds" * (seeds > 1)
        caption += "; the objectives differ, so their losses do not compare" * (not self.losses_compare)
        if self.goal is None:
            return caption
        finer = "log_every" if self.goal.metric == "loss" else "evaluate_every"
        trials = (trial for standing in self.ranking for trial in standing.trials if not trial.failed)
        records = (record for trial in trials for record in trial.records[:-1])
        steps = [record["step"] for record in records if self.goal.metric in record]
        checked = f"every {min(steps):,} step{'s' * (min(steps) > 1)}" if steps else "at the end"
        return f"{caption}; the goal is {self.goal}, checked {checked} (train.{finer})"

    def __str__(self) -> str:
        table = ranking_table(self.ranking, self.rank)
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table]
        return "\n".join([self.caption, *lines])


def _serialize_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    names, buffer = dict.fromkeys(name for row in rows for name in row), io.BytesIO()
    write_csv(buffer, {name: [row.get(name) for row in rows] for name in names} or {"metric": []})
    return buffer.getvalue()


def save_results(sweep: Sweep, owned_files: OwnedFiles, display: Display) -> None:
    tables = {"results.csv": sweep.results, "curves.csv": list(sweep.curves)}
    owned_files.write_files({name: _serialize_csv(rows) for name, rows in tables.items()})
    with optional("drawing the sweep", display):
        _save_pictures(sweep, owned_files, display)


def _save_pictures(sweep: Sweep, owned_files: OwnedFiles, display: Display) -> None:

    def draw(page: Page, name: str, figure: Any) -> None:
        if figure:
            owned_files.write_files({name: saved(figure, "png")})
            # The layout has been found, and finding it again would take as long.
            figure.set_layout_engine("none")
            page.pictures([saved(figure, "svg")], wide=True)

    ranking, goal, page = sweep.ranking, sweep.goal, Page(f"Sweep {sweep.folder.resolve().name}")
    page.text(f"{sweep.caption[0].upper()}{sweep.caption[1:]}.")
    page.table(ranking_table(ranking, sweep.rank))
    along = goal.metric if goal else sweep.rank if sweep.rank.startswith(("validation", "test")) else "validation_loss"
    with styled():
        page.section("Step sizes", lambda page: draw(page, "step-sizes.png", heat_map(ranking, sweep.rank)))
        page.section("Curves", lambda page: draw(page, "curves.png", curves(ranking, along, goal)))
    if failed := [[str(row["rank"]), str(row["seed"]), row["error"]] for row in sweep.results if "error" in row]:
        causes = [["#", "seed", "cause"], *failed]
        page.section("Failures", lambda page: page.table(causes, f"Why {len(failed)} runs failed"))
    owned_files.write_files({files.REPORT: str(page).encode()})
    for failure in page.failures:
        display.say(f"in the report, {failure}")
