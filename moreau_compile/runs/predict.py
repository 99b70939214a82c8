"""A graph's outputs for new rows, as named columns in the data's own terms."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from moreau_compile.data import Preprocessing, Split, prefetch_items
from moreau_compile.data.input_specs import find_output_target
from moreau_compile.data.source import ConversionCounts
from moreau_compile.graph.graph import Graph
from moreau_compile.masks.axes import keep_axes
from moreau_compile.ops.cross_entropy import BinaryCrossEntropy, CrossEntropy
from moreau_compile.ops.losses import Loss, aligned
from moreau_compile.program import Program
from moreau_compile.structure import PyTree
from moreau_compile.training.evaluation import chunk_size

Columns = dict[str, Any]


class Predictions(Columns):
    """Columns by name. `counts` has the input's filled cells, unknown categories and dropped columns."""

    def __init__(self, columns: Columns, counts: ConversionCounts) -> None:
        super().__init__(columns)
        self.counts = counts


def outputs_of(program: Program, weights: PyTree, buffers: PyTree, split: Split) -> np.ndarray:
    """The last chunk is filled up with earlier rows, so there is one compile."""
    size, rows = min(len(split), chunk_size(program.lowering.layout)), np.arange(len(split))
    batches = prefetch_items(split.take(np.resize(rows[first : first + size], size)) for first in rows[::size])
    return np.concatenate([np.asarray(program.forward(weights, b, buffers=buffers)) for b in batches])[: len(split)]


def output_loss(graph: Graph) -> Loss | None:
    """The loss that compares the graph's output itself with the target, if one does."""
    reads = (graph.last, find_output_target(graph))
    ops = (term.declaration.op for term in graph.terms.values() if term.reads == reads)
    return next((op for op in ops if isinstance(op, Loss)), None)


def exclude_padded_classes(outputs: np.ndarray, graph: Graph, split: Split) -> np.ndarray:
    """Return `outputs` with −∞ in the padding, if they are scores whose classes are the positions of a sequence."""
    masks, loss = keep_axes(graph.type_of(str(graph.last)).masks, -1), output_loss(graph)
    if not (any(masks) and loss and loss.classifies):
        return outputs
    is_binary = aligned(outputs.shape[1:], graph.type_of(str(find_output_target(graph))).shape)
    return outputs if is_binary else np.where(split.compute_validity(masks, split.rows), outputs, -np.inf)


def is_in_target_units(graph: Graph) -> bool:
    """Not so where nodes follow the one that is compared with the target."""
    return any(term.reads[0] == graph.last and find_output_target(graph) in term.reads for term in graph.terms.values())


def columns_of(outputs: np.ndarray, ids: Columns, graph: Graph, fitted: Preprocessing, classifies: bool) -> Columns:
    loss = output_loss(graph)
    if loss and classifies:
        is_binary = loss.classifies and aligned(outputs.shape[1:], graph.type_of(str(fitted.target)).shape)
        columns = (_yes_or_no if is_binary else _classes)(outputs, loss, fitted)
    else:
        values = fitted.restore(outputs) if is_in_target_units(graph) else outputs
        columns = _spread("prediction", values, fitted.target_columns)
    # An id column keeps its name, whatever that is.
    return ids | {_free(name, ids): column for name, column in columns.items()}


def _free(name: str, taken: Mapping[str, Any]) -> str:
    return _free(f"{name}_", taken) if name in taken else name


def _spread(stem: str, values: np.ndarray, names: list[str]) -> Columns:
    """A column for each entry of a row's value, by name if there are names for them and otherwise by position."""
    flat = values.reshape(len(values), -1)
    if flat.shape[1] == 1:
        return {stem: flat[:, 0]}
    if len(names) != flat.shape[1]:
        names = ["_".join(map(str, index)) for index in np.ndindex(values.shape[1:])]
    return {f"{stem}_{name}": column for name, column in zip(names, flat.T, strict=True)}


def _classes(scores: np.ndarray, loss: Loss, fitted: Preprocessing) -> Columns:
    """One of several classes, for a row or for each of its positions."""
    known = fitted.classes or fitted.vocabulary or []
    names = [*known, *map(str, range(len(known), scores.shape[-1]))]
    columns = _spread("prediction", (np.array(names) if known else np.arange(len(names)))[scores.argmax(-1)], [])
    stem = "score"
    if isinstance(loss, CrossEntropy):
        stem, scores = "probability", np.asarray(jax.nn.softmax(scores))
    # For a sequence, every class at every position would be too much to read.
    return columns | (_spread(stem, scores, names) if len(columns) == 1 else _spread(stem, scores.max(-1), []))


def _yes_or_no(scores: np.ndarray, loss: Loss, fitted: Preprocessing) -> Columns:
    names = np.array(fitted.classes) if fitted.classes else np.arange(2)
    columns = _spread("prediction", names[(scores > 0).astype(int)], fitted.target_columns)
    if not isinstance(loss, BinaryCrossEntropy):
        return columns | _spread("score", scores, fitted.target_columns)
    if len(columns) > 1:
        return columns | _spread("probability", np.asarray(jax.nn.sigmoid(scores)), fitted.target_columns)
    both = np.asarray(jax.nn.sigmoid(np.stack([-scores, scores], axis=-1)))
    return columns | _spread("probability", both, list(map(str, names)))
