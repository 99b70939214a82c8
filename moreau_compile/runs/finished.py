"""A run that has ended, as `mc.run` returns it and `mc.load_run` reads it back."""

import copy
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from moreau_compile.compiler.feed import initial_buffers
from moreau_compile.data import Preprocessing
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.loading import load_saved, located
from moreau_compile.program import Program
from moreau_compile.runs import folder as files
from moreau_compile.runs.legacy_modules import restore_trained_collections
from moreau_compile.runs.predict import Predictions, columns_of, exclude_padded_classes, outputs_of
from moreau_compile.runs.prediction_data import read_prediction_data
from moreau_compile.runs.weights import load_weights
from moreau_compile.structure import PyTree


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    summary: dict[str, Any]
    graph: Graph = field(repr=False)
    weights: PyTree = field(repr=False)
    """After a failure or an interruption, those of the last checkpoint."""
    buffers: PyTree = field(repr=False)
    """The running statistics."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The records of metrics.jsonl."""
    preprocessing: Preprocessing = field(repr=False)

    @cached_property
    def program(self) -> Program:
        return Program(self.graph)

    def predict(self, data: Any, encoding: str | None = None) -> Predictions:
        """Return the columns of `moreau-compile predict`.

        Args:
            data: A path, an array, a mapping of arrays or of columns, or a data frame, in the data's own units.
            encoding: The encoding of a text table, by default that of the training table.
        """
        rows = read_prediction_data(data, self.source, self.graph, self.preprocessing, encoding)
        outputs = outputs_of(self.program, self.weights, self.buffers, rows.split)
        outputs = exclude_padded_classes(outputs, self.graph, rows.split)
        classifies = self.summary.get("task") == "classification"
        return Predictions(columns_of(outputs, rows.ids, self.graph, self.preprocessing, classifies), rows.counts)

    @property
    def source(self) -> Any:
        return self.graph.sections.get("data")


def saved_graph(folder: Path) -> Graph:
    files.read_manifest(folder)
    if not (folder / files.SPEC).exists():
        raise SpecError(f"{folder} has no spec, as its graph holds Python code", "pass that graph to mc.load_run")
    return load_saved(folder / files.SPEC)


def read_preprocessing(directory: Path) -> Preprocessing:
    """Return the preprocessing that the run in `directory` saved, after verifying its checksum."""
    manifest = files.read_manifest(directory)
    with files.intact(path := directory / files.PREPROCESSING):
        if files.checksum(text := path.read_bytes()) != manifest.get("preprocessing"):
            raise ValueError(f"it does not have the checksum in {files.MANIFEST}")
    return Preprocessing.from_json(text)


def _saved_preprocessing(folder: Path, graph: Graph) -> Preprocessing:
    fitted = read_preprocessing(folder) if graph.given else Preprocessing()
    for name in sorted({*fitted.scalings, *fitted.labels, *filter(None, [fitted.target])} - graph.given.keys()):
        raise SpecError(
            f"the run had an input '{name}', and this graph has none", "use the spec that it was trained with"
        )
    return fitted


def load_run(folder: str | os.PathLike[str], graph: Graph | None = None) -> Run:
    """A finished run. It needs its `graph` only if that has a `Function` node, which no spec can hold."""
    folder = Path(folder)
    files.read_manifest(folder)
    graph = copy.copy(graph) if graph else saved_graph(folder)
    graph.allows_probabilities = True
    graph = restore_trained_collections(graph, folder)
    summary = files.read_summary(folder) if (folder / files.SUMMARY).exists() else {"status": "interrupted"}
    if summary["status"] == "interrupted":
        raise SpecError(f"the run in {folder} has not finished", "go on with it: add --resume to its command")
    if summary["status"] not in files.FINISHED:
        raise SpecError(f"the run in {folder} failed", f"see the error in its {files.SUMMARY}, mend that, and resume")
    if not (folder / files.WEIGHTS).exists():
        raise SpecError(f"{folder} has no weights, as a sweep keeps only the best", f"run its {files.SPEC} again")
    with located(graph):
        lowering = Program(graph).lowering
    shapes = jax.eval_shape(lowering.checked, lowering.shapes)
    weights, buffers = load_weights(folder, shapes, initial_buffers(lowering.layout))
    weights, preprocessing = lowering.checked(weights), _saved_preprocessing(folder, graph)
    return Run(folder, summary, graph, weights, jax.device_put(buffers), files.read_records(folder), preprocessing)
