"""Metrics of predictions. Each kind sums a chunk of rows on the device, and then joins the sums on the host."""

from dataclasses import dataclass
from typing import ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from moreau_compile.arrays import divide, keep, lead
from moreau_compile.compiler.call import Call
from moreau_compile.compiler.layout import Layout, Step
from moreau_compile.data import Dataset
from moreau_compile.data.input_specs import build_input_specs, find_output_target
from moreau_compile.data.validation import count_classes
from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.masks.axes import fill_padding
from moreau_compile.ops.losses import Loss
from moreau_compile.structure import ValueType

Sums = dict[str, jax.Array]
HIGHER_IS_BETTER = ("accuracy", "macro_f1", "r2")


def _find_valid_entries(call: Call, predictions: jax.Array) -> jax.Array:
    """Return which entries of `predictions`, the term's first input, belong to a valid row and a valid position."""
    is_valid = jnp.broadcast_to(lead(call.rows, predictions), predictions.shape)
    return fill_padding(is_valid, call.step.context.masks, call.mask_arrays)


def _count_columns(value_type: ValueType) -> int:
    """Return the number of outputs: the length of the last axis, unless there is none or it is masked."""
    return value_type.shape[-1] if value_type.shape and not value_type.masks[-1] else 1


@dataclass(frozen=True)
class Classification:
    term: Step
    names: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1")

    def sums(self, call: Call) -> Sums:
        op, (scores, target) = self.term.op, call.each(lambda example: example.arguments)
        assert isinstance(op, Loss)
        label_count, counted = 1, _find_valid_entries(call, scores)
        if op.classifies and target.size == scores.size:
            classes, predicted = 2, scores > 0
            actual = predicted == call.each(lambda example: op.correct(example.arguments))
            label_count = min(map(_count_columns, self.term.context.types))
        else:
            classes, predicted = scores.shape[-1], jnp.where(counted, scores, -jnp.inf).argmax(-1)
            actual = target.reshape(predicted.shape) if op.classifies else target.reshape(scores.shape).argmax(-1)
            counted = counted.any(-1)

        def count_labels(labels: jax.Array, included: jax.Array) -> jax.Array:
            labels, included = (array.reshape(-1, label_count).astype(jnp.int32) for array in (labels, included))
            return jnp.zeros((label_count, classes), jnp.int32).at[np.arange(label_count), labels].add(included)

        hits = count_labels(actual, counted & (predicted == actual))
        return {"hits": hits, "actual": count_labels(actual, counted), "predicted": count_labels(predicted, counted)}

    def joined(self, sums: dict[str, np.ndarray]) -> dict[str, float]:
        hits, actual, predicted = (sums[name].sum(0) for name in ("hits", "actual", "predicted"))
        f1 = 2 * hits / np.maximum(actual + predicted, 1)
        # Several 0/1 labels average the F1 of each label's positive class. One label averages that of its classes.
        averaged = f1[:, 1] if len(f1) > 1 else f1[actual + predicted > 0]
        return {"accuracy": hits.sum() / actual.sum(), "macro_f1": averaged.mean()}


@dataclass(frozen=True)
class Regression:
    term: Step
    units: list[float]
    """What 1 stands for in each column of a standardised target."""
    names: ClassVar[tuple[str, ...]] = ("rmse", "mae", "r2")

    def sums(self, call: Call) -> Sums:
        op = self.term.op
        assert isinstance(op, Loss)
        prediction, target = call.each(lambda example: op.pair(example.arguments))
        counted, columns = _find_valid_entries(call, prediction), _count_columns(self.term.context.types[0])
        error, target, counted = (entries.reshape(-1, columns) for entries in (prediction - target, target, counted))
        count = counted.sum(0, dtype=target.dtype)
        mean = divide(keep(counted, target).sum(0), count)
        parts = {"squares": error**2, "sizes": jnp.abs(error), "spread": (target - mean) ** 2}
        return {"count": count, "mean": mean} | {name: keep(counted, part).sum(0) for name, part in parts.items()}

    def joined(self, sums: dict[str, np.ndarray]) -> dict[str, float]:
        counts, means = sums["count"], sums["mean"]
        units = np.resize(self.units, counts.shape[1])
        between = counts * (means - (counts * means).sum(0) / counts.sum(0)) ** 2
        squares, spread = (np.sum(part * units**2) for part in (sums["squares"], sums["spread"] + between))
        return {
            "rmse": np.sqrt(squares / counts.sum()),
            "mae": np.sum(sums["sizes"] * units) / counts.sum(),
            "r2": 1 - squares / spread if spread else np.nan,
        }


def _find_target_term(layout: Layout, target: str | None) -> Step | None:
    terms = (term for term in layout.terms if isinstance(term.op, Loss) and term.inputs[1:] == (target,))
    return next(terms, None)


def metrics_for(layout: Layout, dataset: Dataset | None) -> Classification | Regression | None:
    """Those of the first term that compares a node with the data's target."""
    if dataset is None or (term := _find_target_term(layout, dataset.preprocessing.target)) is None:
        return None
    target = term.inputs[1]
    if cast(Loss, term.op).classifies or count_classes(dataset.train, target):
        return Classification(term)
    scaling = dataset.preprocessing.scalings.get(target)
    return Regression(term, scaling.deviation if scaling else [1.0])


def list_possible_metrics(graph: Graph, layout: Layout) -> tuple[str, ...]:
    """Return the names of the metrics, besides the loss, that `graph` with this `layout` has on at least some data."""
    if (term := _find_target_term(layout, find_output_target(graph))) is None:
        return ()
    if cast(Loss, term.op).classifies:
        return Classification.names
    spec = build_input_specs(graph)[term.inputs[1]]
    return (*Classification.names, *Regression.names) if spec.is_one_hot(spec.shape[:-1]) else Regression.names


def validate_monitor(monitor: str, metric_names: tuple[str, ...]) -> None:
    """Raise `SpecError` unless `monitor` is the loss or one of `metric_names`."""
    if monitor not in (known := ("loss", *metric_names)):
        raise SpecError(f"this model has no {monitor}", f"use one of: {', '.join(known)}", "train", "monitor")
