"""Runs variants side by side. Those that differ only in numbers share one compile, and all share their data."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moreau_compile.compiler.lowering import Arguments
from moreau_compile.data import Dataset, History
from moreau_compile.data.input_specs import build_input_specs, find_output_target
from moreau_compile.errors import Faults, SpecError, suggest
from moreau_compile.graph.graph import Graph
from moreau_compile.loading import located
from moreau_compile.report.ranking import TO_GOAL, Standing, Trial, number, ranked
from moreau_compile.runs import folder as files
from moreau_compile.runs.changes import list_setting_changes
from moreau_compile.runs.files import writing
from moreau_compile.runs.given import graph_of
from moreau_compile.runs.history import (
    adapt_inputs,
    list_legacy_cells,
    load_run_dataset,
    load_sweep_history,
    validate_outputs,
)
from moreau_compile.runs.interrupts import Interrupted
from moreau_compile.runs.legacy import accept_legacy_specs
from moreau_compile.runs.owned_files import OwnedFiles
from moreau_compile.runs.recorder import BEST_FILES, RUN_FILES, Display, LoggingDisplay, Recorder
from moreau_compile.runs.run import run_with
from moreau_compile.runs.start_from import validate_initial_values
from moreau_compile.runs.sweep_data import validate_data_unchanged
from moreau_compile.runs.sweep_goal import Goal
from moreau_compile.runs.sweep_results import SWEEP_FILES, Sweep, save_results
from moreau_compile.runs.sweep_variants import SpecLike, Variant, variants_of
from moreau_compile.training.course import train_of
from moreau_compile.training.records import Record
from moreau_compile.training.skeleton import objective_skeleton
from moreau_compile.training.trainer import Trainer, skeleton
from moreau_compile.training.unconverged import format_unconverged_solves

KIND = "sweep"


def sweep(
    specs: SpecLike | Sequence[SpecLike],
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = 1,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    data: Mapping[str, Any] | None = None,
    *,
    rank: str | None = None,
    until: str | None = None,
    keep_weights: bool = False,
    display: Display | None = None,
) -> Sweep:
    """Run each spec or graph with every combination of `vary`, such as `{"alpha": [0.1, 1]}`, and rank them.

    `until` is a goal such as "train_loss=0.05". Bad input raises `SpecError` before anything runs. A run that
    diverges raises nothing: it is one of the results.
    """
    with accept_legacy_specs(out, resume):
        variants = variants_of(specs, vary or {}, seeds, overrides or {}, data)
    return Sweeper(variants, seeds, rank, until, keep_weights).run(out, resume, display or LoggingDisplay())


class _MeasuresTrainingRows(Recorder):
    """A run evaluates all of its training rows only at its end, which is too late to time a goal on them."""

    def inspect(self, arguments: Callable[[], Arguments]) -> Record:
        given, trainer = arguments(), self.trainer
        weights, buffers = trainer.devices.put((given.weights, given.buffers))
        return trainer.evaluate(weights, buffers, ["train"])


@dataclass
class _LastDataset:
    """Only one is held, so that a sweep over data settings needs the memory of one run."""

    key: Any = None
    dataset: Dataset | None = None

    def of(self, graph: Graph, history: History) -> Dataset | None:
        earlier = train_of(graph).start_from, history.preprocessing
        if (
            key := (graph.sections.get("data"), build_input_specs(graph), find_output_target(graph), earlier)
        ) != self.key:
            self.key = self.dataset = None
            self.dataset, self.key = load_run_dataset(graph, history), key
        return self.dataset


def _by_compile(variants: Sequence[Variant]) -> list[list[Variant]]:
    skeletons: list[Any] = []
    groups: dict[int, list[Variant]] = {}
    for variant in variants:
        # The rows that the run in `start_from` trained on change the split.
        if (own := (skeleton(variant.graph), train_of(variant.graph).start_from)) not in skeletons:
            skeletons.append(own)
        groups.setdefault(skeletons.index(own), []).append(variant)
    return list(groups.values())


@dataclass
class Sweeper:
    variants: Sequence[Variant]
    seeds: int
    rank: str | None
    until: str | None
    keep_weights: bool
    data: _LastDataset = field(default_factory=_LastDataset)
    histories: dict[Variant, History] = field(default_factory=dict)
    digests: dict[Variant, str] = field(default_factory=dict)
    """What each variant's run directories are named after."""
    fingerprints: dict[Variant, str] = field(default_factory=dict)
    """The fingerprint of each variant's data, if it has any."""
    trained_cells: set[str] = field(default_factory=set)
    """The runs that this command has trained. No other run's weights or checkpoint are discarded."""

    def run(self, out: str | os.PathLike[str] | None, resume: bool, display: Display) -> Sweep:
        name = f"{self.variants[0].graph.method.name}-{KIND}"
        folder = Path(out) if out is not None else files.latest_folder(name) if resume else None
        if folder:
            files.check_free(folder, resume, KIND)
        self.goal = None if self.until is None else Goal.read(self.until)
        self.measures_training_rows = bool(self.goal and self.goal.metric.startswith("train_"))
        self.display, groups = display, self._group_variants(list_legacy_cells(folder) if folder else [])
        first, *others = (objective_skeleton(group[0].graph) for group in groups)
        self.losses_compare = all(other == first for other in others)
        self.metrics = self._ranking_metrics(self._checked(groups))
        self.folder, self.done = folder or files.fresh_folder(name), 0
        with files.claimed(self.folder, resume, KIND):
            owned_files = OwnedFiles(self.folder, SWEEP_FILES, KIND)
            self._validate_saved_runs()
            self.keep_weights = self.keep_weights or owned_files.entries.get("keep_weights", False)
            owned_files.entries = {"keep_weights": self.keep_weights}
            owned_files.save_manifest()
            # They rank the previous command's variants, and must not pass for this one's if it is interrupted.
            owned_files.delete_files(SWEEP_FILES)
            try:
                standings = self._standings(groups)
            except KeyboardInterrupt as stop:
                message = f"stopped after {self.done} finished runs; go on with --out {self.folder} --resume"
                raise Interrupted(message, getattr(stop, "signal_number", signal.SIGINT)) from None
            in_order = [standings[variant] for variant in self.variants]
            result = Sweep(self.folder, self.metrics[0], self.goal, ranked(in_order, self.metrics), self.losses_compare)
            save_results(result, owned_files, display)
        return result

    def _group_variants(self, legacy_cells: Sequence[Path]) -> list[list[Variant]]:
        """Group the variants that share a trainer, after adapting them to what earlier runs fix about their data."""
        groups, adapted = _by_compile(self.variants), {}
        for group in groups:
            with located(group[0].graph):
                history = load_sweep_history(group[0].graph, legacy_cells)
            for variant in group:
                adapted[variant] = replace(variant, graph=adapt_inputs(variant.graph, history))
                self.histories[adapted[variant]] = history
        self.variants = [adapted[variant] for variant in self.variants]
        return [[adapted[variant] for variant in group] for group in groups]

    def _trainer(self, variant: Variant) -> Trainer:
        with located(variant.graph):
            return Trainer(variant.graph, self.data.of(variant.graph, self.histories[variant]))

    def _checked(self, groups: Sequence[Sequence[Variant]]) -> set[str]:
        """Check every variant against its data. Gives the metrics that all of them measure."""
        faults, measured, warnings = Faults(), [], list[str]()
        for group in groups:
            with faults.catch():
                trainer = self._trainer(group[0])
                warnings += trainer.dataset.notes if trainer.dataset else ()
                names = ("loss", *getattr(trainer.evaluate.metrics, "names", ()))
                measured.append({f"{split}_{name}" for split in trainer.evaluate.splits for name in names})
                for variant in group:
                    with faults.catch(), located(variant.graph):
                        trainer.course(self._seeded(variant, self.seeds - 1))
                        warnings += _validate_start_from(variant.graph, trainer)
                        if trainer.dataset:
                            self.fingerprints[variant] = trainer.dataset.fingerprint
                        identity = self.fingerprints.get(variant), trainer.code, self.measures_training_rows
                        self.digests[variant] = variant.digest(*identity)
        faults.raise_any()
        for warning in dict.fromkeys(warnings):
            self.display.warn(warning)
        return set.intersection(*measured)

    def _get_cell(self, variant: Variant, offset: int) -> str:
        """Return the path, relative to the sweep directory, of the run with the variant's seed plus `offset`."""
        return f"{files.CELLS}/{self.digests[variant]}-{train_of(variant.graph).seed + offset}"

    def _validate_saved_runs(self) -> None:
        """Raise `SpecError`, before any file changes, if the data or a run to be reused is changed or damaged."""
        fingerprints = [(variant.graph, fingerprint) for variant, fingerprint in self.fingerprints.items()]
        validate_data_unchanged(self.folder.glob(f"{files.CELLS}/*"), fingerprints)
        for variant in self.variants:
            for offset in range(self.seeds):
                files.check_free(directory := self.folder / self._get_cell(variant, offset), resume=True)
                if directory.exists() and (changes := list_setting_changes(directory, self._seeded(variant, offset))):
                    cause = f"{directory} was resumed with other settings than the sweep's ({', '.join(changes)})"
                    raise SpecError(cause, "move it out of the sweep, which then repeats that run")
                if _has_ended(directory):
                    files.read_records(directory)
                else:
                    OwnedFiles(directory, RUN_FILES)

    def _ranking_metrics(self, measured: set[str]) -> list[str]:
        """What ranks the variants, and then what breaks ties. Test rows choose nothing unless the user says so."""
        if self.goal and self.goal.metric not in (known := {"loss", *measured}):
            raise SpecError(f"--until: not every run measures {self.goal.metric}", _how_to_get(self.goal.metric, known))
        known = {"steps", "train_seconds", *measured, *(TO_GOAL if self.goal else ())}
        if self.rank is not None and self.rank not in known:
            raise SpecError(f"--rank: not every run measures {self.rank}", _how_to_get(self.rank, known))
        monitored = f"validation_{train_of(self.variants[0].graph).monitor}"
        loss = "validation_loss" if "validation_loss" in measured else "train_loss"
        usual = monitored if monitored in measured else loss
        if usual == loss and not self.losses_compare:
            # By its own loss, the variant with the smallest penalty or the flattest objective would always win.
            common = (loss.replace("loss", name) for name in ("accuracy", "rmse"))
            usual = next((metric for metric in common if metric in measured), loss)
        return list(dict.fromkeys([self.rank or ("seconds_to_goal" if self.goal else usual), loss]))

    @staticmethod
    def _seeded(variant: Variant, offset: int) -> Graph:
        return graph_of(variant.graph, {"train.seed": train_of(variant.graph).seed + offset}, None)

    def _standings(self, groups: Sequence[Sequence[Variant]]) -> dict[Variant, Standing]:
        standings: dict[Variant, Standing] = {}
        leader: list[Standing] = []
        for group in groups:
            trainer = self._trainer(group[0])
            for variant in group:
                trials = [self._trial(trainer, variant, offset) for offset in range(self.seeds)]
                standings[variant] = Standing(variant.labels, trials)
                best, *beaten = ranked([*leader, standings[variant]], self.metrics)
                leader = [best]
                # Two spellings of one value share their folders.
                for cell in {t.folder for loser in beaten for t in loser.trials} - {t.folder for t in best.trials}:
                    self._discard_files(cell, files.WEIGHTS, files.BUFFERS)
            del trainer
        return standings

    def _trial(self, trainer: Trainer, variant: Variant, offset: int) -> Trial:
        graph, cell = self._seeded(variant, offset), self._get_cell(variant, offset)
        folder = self.folder / cell
        if not (was_done := _has_ended(folder)):
            recorder_type = _MeasuresTrainingRows if self.measures_training_rows else Recorder
            run_with(trainer, graph, folder, True, Display(), recorder_type)
            self.trained_cells.add(cell)
            self._discard_files(cell, *BEST_FILES)
        records = files.read_records(folder)
        summary = files.read_summary(folder) | (self.goal.reached(records) if self.goal else {})
        trial = Trial(train_of(graph).seed, cell, summary, records)
        self._tell(variant, trial, was_done)
        return trial

    def _discard_files(self, cell: str, *names: str) -> None:
        """Delete the checkpoint and the files `names` of a run that this command trained, unless weights are kept."""
        if cell in self.trained_cells and not self.keep_weights:
            OwnedFiles(self.folder / cell, ()).delete_files(names)
            with writing(path := self.folder / cell / files.CHECKPOINT):
                path.unlink(missing_ok=True)

    def _tell(self, variant: Variant, trial: Trial, was_done: bool) -> None:
        self.done, total = self.done + 1, len(self.variants) * self.seeds
        found = "  ".join(f"{metric} {number(metric, trial.summary.get(metric))}" for metric in self.metrics)
        if trial.failed:
            found = f"{trial.summary['status']} at step {trial.summary['failed_step']}"
        name = "  ".join([*variant.labels.values(), *[f"seed {trial.seed}"] * (self.seeds > 1)])
        self.display.say(f"[{self.done}/{total}] {name}:  {found}" + " (done earlier)" * was_done)
        if unconverged := trial.summary.get("unconverged_solves"):
            self.display.warn(f"{name}: {format_unconverged_solves(unconverged)}")
        self.display.advanced(self.done, total, [])


def _has_ended(directory: Path) -> bool:
    return (directory / files.SUMMARY).exists() and files.read_summary(directory)["status"] != "interrupted"


def _validate_start_from(graph: Graph, trainer: Trainer) -> list[str]:
    """Raise `SpecError` if the graph cannot start from its `train.start_from`, and return the warnings."""
    if (path := train_of(graph).start_from) is None:
        return []
    validate_outputs(graph, trainer.dataset)
    return validate_initial_values(path, trainer.lowering)


def _how_to_get(metric: str, known: set[str]) -> str:
    split = metric.partition("_")[0]
    if split in ("validation", "test") and f"{split}_loss" not in known:
        return f"hold out some rows, as with --set data.{split}=0.1"
    return "give a goal with --until" if metric in TO_GOAL else suggest(metric, known)
