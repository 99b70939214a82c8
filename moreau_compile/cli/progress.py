"""What `run` shows: a bar on a terminal, a line for each evaluation anywhere, and the outcome."""

from collections.abc import Mapping
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from moreau_compile.runs.finished import Run
from moreau_compile.runs.recorder import Display
from moreau_compile.training.records import Record

SPLITS = ("train", "validation", "test")
HEADLINES = ("loss", "accuracy", "rmse")
ENDINGS = {"completed": "completed", "converged": "converged after", "early_stopped": "stopped early after"}


class ProgressBar(Display):
    def __init__(self, shows: bool) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.shows = shows
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self.bar = Progress(
            *columns,
            console=self.console,
            transient=True,
            refresh_per_second=4,
            disable=not (shows and self.console.is_terminal),
        )
        self.task = self.bar.add_task("loading and compiling", total=None)

    def __enter__(self) -> Self:
        if not self.bar.disable:
            self.bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def say(self, message: str) -> None:
        self.console.print(message)

    def advanced(self, step: int, steps: int, records: list[Record]) -> None:
        self.bar.update(self.task, completed=step, total=steps)
        if records:
            self.bar.update(self.task, description=f"loss {records[-1]['loss']:.4g}")
        if self.shows and (lines := [_line(record, steps) for record in records if record.get("evaluated")]):
            self.say("\n".join(lines))


def _line(record: Record, steps: int) -> str:
    shown = [f"{split} {_values(record, split, HEADLINES)}" for split in SPLITS if f"{split}_loss" in record]
    step = f"step {record['step']:>{len(str(steps))}}/{steps}"
    return "   ".join([step, f"loss {record['loss']:<9.4g}", *shown]).rstrip()


def _values(found: Mapping[str, Any], split: str, names: tuple[str, ...] = ()) -> str:
    values = {key.removeprefix(f"{split}_"): found[key] for key in found if key.startswith(f"{split}_")}
    return "  ".join(
        f"{name} {value:.2%}" if name == "accuracy" else f"{name} {value:<#9.{4 if names else 6}g}"
        for name, value in values.items()
        if name != "seconds" and name in (names or values)
    )


def outcome(run: Run) -> str:
    summary = run.summary
    times = f"in {summary['train_seconds']:.3g} s, and {summary['compile_seconds']:.1f} s of compiling"
    lines = [f"{ENDINGS[summary['status']]} {summary['steps']:,} steps {times}"]
    if summary["weights_step"] != summary["steps"]:
        lines.append(f"kept the best weights, from step {summary['weights_step']:,}")
    results = [f"  {split:<12}{_values(summary, split)}".rstrip() for split in SPLITS if f"{split}_loss" in summary]
    lines += results if run.graph.given else [f"  cost {summary['train_loss']:.6g}"]
    return "\n".join([*lines, f"saved in {run.folder}"])
