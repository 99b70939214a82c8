"""Trains or solves a graph, into a run folder."""

import os
import signal
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax

from moreau_compile.compiler.feed import initial_buffers
from moreau_compile.data import Preprocessing
from moreau_compile.errors import RunError, SpecError, inside
from moreau_compile.graph.graph import Graph
from moreau_compile.loading import located
from moreau_compile.runs import folder as files
from moreau_compile.runs.changes import applied_changes, identity, preparation
from moreau_compile.runs.checkpoint import load_checkpoint
from moreau_compile.runs.finished import Run
from moreau_compile.runs.given import graph_of
from moreau_compile.runs.history import adapt_inputs, load_history, load_run_dataset, validate_outputs
from moreau_compile.runs.interrupts import Interrupted, deferred_signals
from moreau_compile.runs.legacy import accept_legacy_specs
from moreau_compile.runs.legacy_modules import restore_trained_collections
from moreau_compile.runs.recorder import Display, LoggingDisplay, Recorder, serialize_records
from moreau_compile.runs.reporter import Reporter
from moreau_compile.runs.start_from import load_initial_values
from moreau_compile.spec.writing import written
from moreau_compile.structure import PyTree
from moreau_compile.training.course import optimizer_of, train_of
from moreau_compile.training.hosts import is_first_process, same_on_all_hosts, together
from moreau_compile.training.loop import Training
from moreau_compile.training.position import RUNNING, Position, to_host
from moreau_compile.training.records import Record
from moreau_compile.training.trainer import Trainer
from moreau_compile.training.unconverged import find_unconverged_solves, format_unconverged_solves

PathLike = str | os.PathLike[str]


def run(
    spec: PathLike | Graph,
    overrides: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    data: Mapping[str, Any] | None = None,
    *,
    report: bool = True,
    display: Display | None = None,
) -> Run:
    """Train or solve a spec file or a graph, in the folder `out` or else a fresh one under runs/.

    `data` maps the names of inputs to arrays, and takes the place of the spec's source. Without `report` there is
    no report.html, which saves a compile. Raises `SpecError` for bad input, and `RunError` if the run fails.
    """
    display = display or LoggingDisplay()
    with together(), accept_legacy_specs(out, resume):
        graph = graph_of(spec, overrides or {}, data)
        folder = Path(out) if out is not None else files.latest_folder(graph.method.name) if resume else None
        if folder and is_first_process():
            files.check_free(folder, resume)
        with located(graph):
            history = load_history(graph, folder if resume else None)
            graph.allows_probabilities |= history.is_legacy
            graph = restore_trained_collections(graph, folder) if folder and resume else graph
        with located(graph := adapt_inputs(graph, history)):
            trainer = Trainer(graph, load_run_dataset(graph, history))
    for note in trainer.dataset.notes if trainer.dataset else ():
        display.warn(note)
    result = run_with(trainer, graph, folder, resume, display, Reporter if report else Recorder)
    if "error" in result.summary:
        raise RunError(result.summary["error"])
    return result


def run_with(
    trainer: Trainer, graph: Graph, folder: Path | None, resume: bool, display: Display, kind: type[Recorder] = Recorder
) -> Run:
    """One run of a trainer that `fits` the graph. A failure is not raised: it is the summary's `error`."""
    compiled_before = trainer.compile_seconds
    resumes = bool(resume and folder and (folder / files.CHECKPOINT).exists())
    _check_hosts_agree(graph, trainer, resumes)
    with located(graph):
        training = Training(trainer, graph)
        start = None if resumes else _first_position(training, graph, display)
    with ExitStack() as stack:
        with together():
            folder = folder or (files.fresh_folder(graph.method.name) if is_first_process() else files.RUNS)
            if is_first_process():
                stack.enter_context(files.claimed(folder, resume=resume))
            start, records = _resumed(training, graph, folder, start, display) if resume else (start, [])
            assert start is not None
            recorder = kind(folder, trainer, display, records)
        with together():
            recorder.begin(graph, takes_steps=start.status == RUNNING and int(start.state.step) < training.course.steps)
        recorder.signals = stack.enter_context(deferred_signals())
        position = training.run(start, recorder)
        summary = _summary(training, graph, position, trainer.compile_seconds - compiled_before)
        if unconverged := find_unconverged_solves(recorder.records, trainer.lowering):
            summary["unconverged_solves"] = unconverged
            display.warn(format_unconverged_solves(unconverged))
        preprocessing = trainer.dataset.preprocessing if trainer.dataset else Preprocessing()
        statistics = {key: training.kept.buffers[key] for key in initial_buffers(trainer.lowering.layout)}
        weights, statistics = jax.device_put((training.kept.weights, statistics))
        result = Run(folder, summary, graph, weights, statistics, recorder.records, preprocessing)
        with together():
            recorder.end(result, position, finished=bool(training.results))
    if position.status == "interrupted" or recorder.signals:
        message = f"stopped and saved at step {position.state.step}; go on with --out {folder} --resume"
        raise Interrupted(message, next(iter(recorder.signals), signal.SIGINT))
    return result


def _check_hosts_agree(graph: Graph, trainer: Trainer, resumes: bool) -> None:
    """Each host takes the others' numbers and rows on trust, so a difference would give a wrong answer unseen."""
    if jax.process_count() == 1:
        return
    train = train_of(graph).model_copy(update={"start_from": None})
    described = [identity(graph, trainer), resumes, train, optimizer_of(graph), trainer.lowering.settings]
    # A graph that has no spec is covered by the digest of its code.
    with suppress(SpecError):
        described.append({key: entry for key, entry in written(graph).items() if key not in graph.sections})
    if not same_on_all_hosts(zlib.crc32(repr([*described, preparation(graph), trainer.feeder.streams]).encode())):
        remedy = "give them the same spec, data and memory, and to resume, a folder that all can read"
        raise SpecError("the processes differ in their settings, their data or their checkpoint", remedy)


def _first_position(training: Training, graph: Graph, display: Display) -> Position:
    if (path := training.course.train.start_from) is None:
        return training.first_position()
    with together():
        validate_outputs(graph, training.trainer.dataset)

    def load_saved_values(weights: PyTree, buffers: PyTree) -> tuple[PyTree, PyTree]:
        with together(), inside("train", "start_from"):
            initial = load_initial_values(path, training.trainer.lowering.layout, *to_host((weights, buffers)))
        for warning in initial.warnings:
            display.warn(warning)
        return initial.weights, initial.buffers

    return training.first_position(load_saved_values)


def _resumed(
    training: Training, graph: Graph, folder: Path, start: Position | None, display: Display
) -> tuple[Position, list[Record]]:
    """`start` is given where the folder has no checkpoint yet."""
    trainer, has_begun = training.trainer, (folder / files.MANIFEST).exists()
    changes = applied_changes(folder, files.read_manifest(folder), graph, trainer) if has_begun else []
    listed = "".join(f"\n  changed {change}" for change in changes)
    if start:
        display.say(f"{folder} has no checkpoint, so the run begins at its first step{listed}")
        return start, []
    checkpoint = load_checkpoint(folder / files.CHECKPOINT, trainer.start.jitted.eval_shape(training.controls))
    if (step := int(checkpoint.position.state.step)) > training.course.steps:
        cause = f"{folder} has taken {step} steps, and this run would end after {training.course.steps}"
        raise SpecError(cause, "raise train.epochs or train.steps")
    records = files.read_records(folder, checkpoint.records)
    if checkpoint.records_checksum not in (None, zlib.crc32(serialize_records(records))):
        cause = f"{folder / files.METRICS} is damaged: it does not have the checksum in {files.CHECKPOINT}"
        raise SpecError(cause, f"restore it from a copy, or delete {files.CHECKPOINT} to resume from the first step")
    display.say(f"resuming {folder} from step {step}{listed}")
    # A run that converged or stopped early may go on under other settings.
    position = replace(checkpoint.position, status=RUNNING) if changes else checkpoint.position
    return position, records


def _summary(training: Training, graph: Graph, position: Position, compile_seconds: float) -> dict[str, Any]:
    failure, best = training.failure, position.best
    summary: dict[str, Any] = {"format": files.FORMAT, "name": graph.method.name, "status": position.status}
    summary |= {"steps": failure.step - 1 if failure else training.step}
    if metrics := training.trainer.evaluate.metrics:
        summary["task"] = type(metrics).__name__.lower()
    if failure:
        summary |= {"failed_step": failure.step, "error": str(failure)}
    summary |= {"train_loss": None} | training.results | ({"best_step": best.step} if best else {})
    if training.results:
        summary["weights_step"] = int(training.kept.step)
    times = {"compile": compile_seconds, "train": position.seconds, "evaluate": training.evaluate_seconds}
    return summary | {f"{name}_seconds": round(seconds, 6) for name, seconds in times.items()}
