"""Matches a source's arrays to a graph's inputs, and validates their shapes and values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from moreau_compile.data.input_specs import InputSpec
from moreau_compile.data.labels import encode_labels, fold_label, format_label, format_list
from moreau_compile.data.source import RawArrays
from moreau_compile.data.split import Split
from moreau_compile.errors import SpecError, suggest
from moreau_compile.ops.losses import aligned
from moreau_compile.settings import LARGEST_COUNT, shown

MAX_CLASSES = 1_000_000


def match_names(raw: RawArrays, names: Sequence[str]) -> dict[str, str]:
    """Return the array name for each of `names`, ignoring letter case."""
    known = {name.casefold(): name for name in raw.arrays}
    matched = {name: name if name in raw.arrays else known.get(name.casefold(), "") for name in names}
    for name in names:
        if not matched[name]:
            others = [other for other in raw.arrays if other not in matched.values()]
            hint = f"name arrays like the inputs: {suggest(name, others)}" if others else "add it"
            raise SpecError(f"{raw.origin} has no array named '{name}'", hint, "inputs", name)
    return matched


def match_roles(raw: RawArrays, specs: Mapping[str, InputSpec]) -> dict[str, str]:
    """Assign the features to the first input and the target to the second."""
    names = [name for name, spec in specs.items() if spec.is_fed]
    if len(names) > len(raw.arrays):
        provided = "features and a target" if len(raw.arrays) > 1 else "only features"
        hint = "remove that input" if len(raw.arrays) > 1 else "name the `target` column under `data`"
        extra = min(names[1:], key=lambda name: specs[name].is_target)
        raise SpecError(f"{raw.origin} gives {provided}, so nothing feeds '{extra}'", hint, "inputs", extra)
    return dict(zip(names, raw.arrays, strict=False))


def add_batch_axis(raw: RawArrays, array_names: Mapping[str, str], specs: Mapping[str, InputSpec]) -> RawArrays:
    """Return the arrays that feed inputs, with a batch axis added if each is a single example."""
    arrays = {stored: raw.arrays[stored] for stored in array_names.values()}
    if all(arrays[stored].shape == specs[name].shape for name, stored in array_names.items()):
        arrays = {stored: array[None] for stored, array in arrays.items()}
    return replace(raw, arrays=arrays)


def validate_shapes(split: Split, trained_shapes: Mapping[str, Sequence[int]]) -> None:
    for name, stored in split.array_names.items():
        spec, shape = split.specs[name], split.get_stored(name).shape[1:]
        # A flat input accepts any shape of its size, so the axes are compared with those of the training rows.
        trained = tuple(trained_shapes.get(name, shape))
        is_transposed = sum(side > 1 for side in shape) > 1 and not aligned(shape, trained)
        if is_transposed or not spec.accepts(shape):
            expected = trained if is_transposed else spec.shape
            cause = f"the input '{name}' has shape {expected}, but '{stored}' in {split.raw.origin} has {shape}"
            hint = "make them equal; shapes leave out the batch axis"
            if len(shape) == 3 and (*shape[1:], shape[0]) == expected:
                hint = "store the images with their channels last"
            raise SpecError(cause, hint, "inputs", name)


def count_classes(split: Split, name: str) -> int:
    """Return the number of classes for input `name`, or 0 if it holds no labels."""
    spec = split.specs[name]
    if spec.is_one_hot(split.get_stored(name).shape[1:]):
        return spec.shape[-1]
    # An autoencoder's input is a binary target too, but it is no label.
    return 2 if spec.binary and not spec.for_output else spec.classes


def _is_out_of_range(count: int, values: np.ndarray) -> np.ndarray:
    in_range = (values >= 0) & (values < count)
    return ~(in_range & (values == np.floor(values)) if values.dtype.kind == "f" else in_range)


def _is_not_class_index(split: Split, name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "U":
        return np.ones(values.shape, bool)
    if split.specs[name].binary and not split.specs[name].is_one_hot(split.get_stored(name).shape[1:]):
        is_integer = split.specs[name].dtype.kind != "f"
        return _is_out_of_range(2, values) if is_integer else ~((values >= 0) & (values <= 1))
    return _is_out_of_range(count_classes(split, name), values)


def fit_labels(splits: Sequence[Split], name: str) -> list[str] | None:
    """Return the label of each class over all `splits`, or None if the labels are class indices."""
    first, count = splits[0], count_classes(splits[0], name)
    chunks = (values for split in splits for values in split.iterate_valid_values(name))
    if not count or not any(_is_not_class_index(first, name, values).any() for values in chunks):
        return None
    distinct: set[str | float] = set()
    for values in (values for split in splits for values in split.iterate_valid_values(name)):
        if len(distinct) <= MAX_CLASSES:
            distinct.update(np.unique(values).tolist())
    ordered = sorted(distinct, key=lambda label: (label.casefold(), label) if isinstance(label, str) else label)
    names = list(map(format_label, ordered))
    if len(names) != count:
        listed = format_list(map(shown, names))
        cause = f"is one of {len(names):,} different labels ({listed}), but the graph has {count} classes"
        hint = f"correct the labels, or give the last node {len(names)} features, or just 1 to predict a quantity"
        if first.specs[name].binary or any(isinstance(label, float) and label % 1 for label in ordered):
            hint = "use cross_entropy with one output a class, or squared_error with one output a number"
        spellings = {fold_label(label): label for label in names}
        if pairs := [f"{a!r} and {b!r}" for a in names if (b := spellings[fold_label(a)]) != a]:
            hint = f"spell each label one way: {', '.join(pairs[:4])}"
        for split in splits:
            split.reject(name, lambda values: _is_not_class_index(first, name, values), cause, hint)
    return names


def validate_finite(split: Split, name: str) -> None:
    if split.get_stored(name).dtype.kind == "f":
        dtype = split.specs[name].dtype if split.specs[name].dtype.kind == "f" else np.dtype(float)
        # Standardizing squares the values.
        largest = np.float64(min(float(np.finfo(dtype.name).max), 1e150))
        cause = f"is not a finite number that {dtype} can work with"
        split.reject(name, lambda values: ~(np.abs(values) <= largest), cause, "replace it, or remove its row")


def validate_values(split: Split, name: str) -> None:
    """Reject labels and ids that are out of range, and values of the wrong type."""
    spec, kind, count = split.specs[name], split.get_stored(name).dtype.kind, count_classes(split, name)
    if labels := split.preprocessing.labels.get(name):
        cause, hint = "is not one of the classes of this run", suggest("", labels)
        split.reject(name, lambda values: encode_labels(values, labels) < 0, cause, hint)
    elif count:
        cause, hint = f"is not one of the graph's {count} classes", f"use labels from 0 to {count - 1}"
        split.reject(name, lambda values: _is_not_class_index(split, name, values), cause, hint)
    elif kind == "U":
        hint = "for classes, use cross_entropy with one output a class"
        for is_word in (lambda values: np.char.strip(values, "+-.,0123456789") != "", lambda values: values == values):
            split.reject(name, is_word, "is not a number", hint)
    if spec.vocabulary and kind != "U":
        cause, hint = f"is not an id from 0 to {spec.vocabulary - 1}", "raise the embedding's `vocabulary`"
        split.reject(name, lambda values: _is_out_of_range(spec.vocabulary, values), cause, hint)
    elif spec.dtype.kind == "i" and not (labels or count):
        cause, hint = "is not a whole number of 32 bits", f"declare '{name}' as float"
        split.reject(name, lambda values: _is_out_of_range(LARGEST_COUNT, np.abs(values.astype(float))), cause, hint)
