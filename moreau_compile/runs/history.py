"""What earlier runs fix about a run's data: its split, its schema, and the rows that its weights were trained on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import networkx as nx
import numpy as np
import safetensors.numpy

from moreau_compile.data import Csv, Dataset, History, Preprocessing, Source, load_dataset
from moreau_compile.data.dataset import FINGERPRINT_PREFIX
from moreau_compile.data.input_specs import build_input_specs
from moreau_compile.data.labels import format_list, match_labels
from moreau_compile.errors import SpecError, inside
from moreau_compile.graph.existing_run import is_existing_run
from moreau_compile.graph.graph import Graph
from moreau_compile.runs import folder as files
from moreau_compile.runs.changes import preparation
from moreau_compile.runs.finished import read_preprocessing, saved_graph
from moreau_compile.runs.given import graph_of
from moreau_compile.runs.start_from import find_run_directory, list_source_files
from moreau_compile.runs.weights import read_tensors
from moreau_compile.training.course import train_of
from moreau_compile.training.trainer import dataset_of

MAX_ROUNDING_ROWS = 20


def load_history(graph: Graph, resumed: Path | None = None) -> History:
    """Return what the run in `resumed`, or else the one in `train.start_from`, fixes about the data.

    Args:
        graph: The graph to be trained.
        resumed: A directory that is to be resumed, which need not hold a run yet.
    """
    if "data" not in graph.sections:
        return History()
    if resumed and files.has_manifest(resumed):
        if is_legacy_run(resumed):
            return History(_read_schema(resumed), is_legacy=True)
        # The run in `start_from` may be gone by now.
        if (resumed / files.CHECKPOINT).exists() and (resumed / files.ROWS).exists():
            inherited = _read_row_keys(resumed)["inherited"]
            return History(read_preprocessing(resumed) if len(inherited) else None, inherited)
    with inside("train", "start_from"):
        if (directory := _find_earlier_run(graph)) is None:
            return History()
        features = next(iter(build_input_specs(graph)), "")
        is_reused = features and _loads_nearest_weights(graph, graph.digraph, features)
        return History(read_preprocessing(directory) if is_reused else None, _load_trained_keys(directory, graph))


def load_run_dataset(graph: Graph, history: History) -> Dataset | None:
    """Return the data of `graph` as `history` fixes it, or None for a graph without inputs."""
    source = graph.sections.get("data")
    return load_dataset(source, graph, history) if isinstance(source, Source) else dataset_of(graph)


def list_legacy_cells(sweep_directory: Path) -> list[Path]:
    """Return the runs of a sweep that have format 1."""
    cells = sorted(sweep_directory.glob(f"{files.CELLS}/*"))
    return [cell for cell in cells if is_legacy_run(cell)]


def load_sweep_history(graph: Graph, legacy_cells: Sequence[Path]) -> History:
    """As `load_history`, for a variant of a sweep. In a sweep with `legacy_cells`, all variants split as those did."""
    if not legacy_cells or "data" not in graph.sections:
        return load_history(graph)
    for cell in (cell for cell in legacy_cells if isinstance(graph.sections["data"], Csv)):
        with suppress(SpecError):
            saved = saved_graph(cell)
            names = (Path(getattr(side.sections["data"], "path", "")).name for side in (saved, graph))
            if preparation(saved) == preparation(graph) and len(set(names)) == 1:
                return load_history(graph, cell)
    return History(is_legacy=True)


def adapt_inputs(graph: Graph, history: History) -> Graph:
    """Return `graph` with the feature count of the earlier schema, which rare categories make depend on the split."""
    if history.preprocessing and history.preprocessing.columns and isinstance(graph.sections["data"], Csv):
        width = sum(column.width for column in history.preprocessing.columns)
        name, spec = next(iter(build_input_specs(graph).items()))
        if len(spec.shape) == 1 and spec.shape != (width,):
            # Where the graph cannot be rebuilt, loading the data reports the two shapes.
            with suppress(SpecError), is_existing_run.set(graph.allows_probabilities):
                return graph_of(graph, {f"inputs.{name}.shape": [width]}, None)
    return graph


def validate_outputs(graph: Graph, dataset: Dataset | None) -> None:
    """Raise `SpecError` if `start_from` gives the last weights, and their outputs now mean something else."""
    with inside("train", "start_from"):
        directory = _find_earlier_run(graph) if dataset else None
        if not (
            dataset and directory and _loads_nearest_weights(graph, nx.reverse_view(graph.digraph), str(graph.last))
        ):
            return
        earlier, current = read_preprocessing(directory), dataset.preprocessing
        sides = (earlier, current)
        if all(len(side.target_columns) > 1 for side in sides):
            noun, names = "target columns", [side.target_columns for side in sides]
        elif all(side.classes for side in sides) or any(side.labels.get(str(side.target)) for side in sides):
            count = max(len(side.classes or ()) for side in sides)
            noun, names = "classes", [side.classes or list(map(str, range(count))) for side in sides]
        else:
            return
        if match_labels(names[0], names[1], by_value=earlier.format == 1).tolist() != [*range(len(names[1]))]:
            before, after = map(format_list, names)
            cause = f"the run in {directory} had the {noun} {before}, and this one has {after}"
            raise SpecError(cause, f"use the same {noun}, or rename the last node so that it is initialised afresh")


def serialize_row_keys(dataset: Dataset) -> bytes:
    """Return the contents of rows.safetensors: hashes of the training rows, and those of earlier runs."""
    trained = dataset.get_hashes().compute_keys(dataset.train.rows)
    return safetensors.numpy.save({"trained": trained, "inherited": dataset.history.trained_keys})


def is_legacy_run(directory: Path) -> bool:
    """Return whether `directory` holds a run whose data has format 1."""
    manifest = files.read_json(directory / files.MANIFEST) if files.has_manifest(directory) else {}
    return not manifest.get("data", FINGERPRINT_PREFIX).startswith(FINGERPRINT_PREFIX)


def _read_schema(directory: Path) -> Preprocessing | None:
    """A run that was killed at its start may have saved none."""
    return read_preprocessing(directory) if (directory / files.PREPROCESSING).exists() else None


def _find_earlier_run(graph: Graph) -> Path | None:
    """Return the run directory that `start_from` names or lies in, if that run had data."""
    path = train_of(graph).start_from
    directory = path and find_run_directory(list_source_files(path)[0])
    return directory if directory and "data" in files.read_manifest(directory) else None


def _loads_nearest_weights(graph: Graph, edges: nx.DiGraph, start: str) -> bool:
    """Return whether `start_from` has weights for one of the first nodes with weights along `edges` from `start`."""
    weighted = {name for name, shapes in graph.weight_shapes().items() if shapes}
    reachable = nx.descendants(nx.subgraph_view(edges, filter_edge=lambda tail, _: tail not in weighted), start)
    saved = read_tensors(list_source_files(train_of(graph).start_from or Path())[0])
    return any(name.partition(".")[0] in weighted & {start, *reachable} for name in saved)


def _read_row_keys(directory: Path) -> dict[str, np.ndarray]:
    files.verify_file(directory, files.ROWS)
    return read_tensors(directory / files.ROWS)


def _load_trained_keys(directory: Path, current: Graph, visited: tuple[Path, ...] = ()) -> np.ndarray:
    """Return the keys of all rows that the run in `directory`, and those that it started from, trained on."""
    if not is_legacy_run(directory):
        return np.union1d(*_read_row_keys(directory).values())
    # Format 1 stored no keys, so its rows are looked for in its own data and then in that of the `current` graph.
    saved = saved_graph(directory) if (directory / files.SPEC).exists() else None
    dataset = (saved and _reload_legacy_dataset(directory, saved)) or _reload_legacy_dataset(directory, current)
    if dataset is None:
        cause = f"the run in {directory} has format 1, and its training rows cannot be identified"
        hint = f"restore its data, or start from a copy of {files.WEIGHTS} elsewhere and hold out only new rows"
        raise SpecError(f"{cause}: its data is missing or has changed", hint)
    keys = dataset.get_hashes().compute_keys(dataset.train.rows)
    if (earlier := saved and _find_earlier_run(saved)) and earlier not in (visited := (*visited, directory)):
        return np.union1d(keys, _load_trained_keys(earlier, current, visited))
    return keys


def _reload_legacy_dataset(directory: Path, graph: Graph) -> Dataset | None:
    """Return the dataset of the format-1 run in `directory`, if the data of `graph` is its rows and any later ones."""
    source, fingerprint = graph.sections["data"], files.read_manifest(directory)["data"]
    train_count, history = int(fingerprint.partition("-")[0]), load_history(graph, directory)
    fractions = [getattr(source, name) or 0 for name in ("test", "validation")]
    # The fingerprint starts with the number of training rows, which few row counts give.
    estimate = round(train_count / max(1 - sum(fractions), 1e-9))
    row_counts = [
        count
        for count in range(max(1, estimate - MAX_ROUNDING_ROWS), estimate + MAX_ROUNDING_ROWS)
        if count - sum(max(1, round(fraction * count)) for fraction in fractions if fraction) == train_count
    ]
    for row_count in (None, *row_counts):
        with suppress(SpecError):
            dataset = load_run_dataset(adapt_inputs(graph, history), replace(history, row_count=row_count))
            if dataset and dataset.fingerprint == fingerprint:
                return dataset
    return None
