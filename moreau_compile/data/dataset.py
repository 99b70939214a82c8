"""Builds validated splits from a source and a graph, and fits the preprocessing on the training rows."""

import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from moreau_compile.data import validation
from moreau_compile.data.augment import Augment, build_augmentation
from moreau_compile.data.input_specs import InputSpec, build_input_specs, find_output_target
from moreau_compile.data.partition import NO_HISTORY, History, RowHashes
from moreau_compile.data.preprocessing import Preprocessing, Scaling
from moreau_compile.data.source import Source, SourceData
from moreau_compile.data.split import Split
from moreau_compile.errors import SpecError, inside
from moreau_compile.graph.graph import Graph

FINGERPRINT_PREFIX = "v2-"


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    validation: Split | None
    test: Split | None
    preprocessing: Preprocessing
    augment: Augment | None
    history: History
    notes: list[str]
    """What was inferred about the data, a line each."""
    get_hashes: Callable[[], RowHashes]

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the stored values, the names of their columns and the split. Format 1 covers no names."""
        fitted, is_legacy = self.preprocessing, self.history.is_legacy
        names = [[(c.name, c.levels) for c in fitted.columns], fitted.target_columns, fitted.vocabulary]
        digest = 0 if is_legacy else zlib.crc32(json.dumps(names).encode())
        for split in filter(None, (self.train, self.validation, self.test)):
            digest = zlib.crc32(split.rows.astype("<i8").data, digest)
            for name in split.array_names:
                for values in split.iterate_valid_values(name):
                    digest = zlib.crc32(values.view(np.uint8).data, digest)
        return f"{'' if is_legacy else FINGERPRINT_PREFIX}{len(self.train)}-{digest:08x}"


def load_dataset(source: Source, graph: Graph, history: History = NO_HISTORY) -> Dataset:
    """Read, split and check the data.

    Args:
        source: The `data` section.
        graph: The graph that the data feeds.
        history: What an earlier run fixes, for a run that resumes it or starts from its weights.
    """
    specs = build_input_specs(graph)
    fed = [name for name, spec in specs.items() if spec.is_fed]
    if not fed:
        raise SpecError("the graph has no inputs for the data to feed", "declare `inputs`, or remove `data`", "data")
    with inside("data"):
        loaded = source.load(history)
    main = loaded.raw_splits["train"]
    array_names = validation.match_names(main, fed) if loaded.by_name else validation.match_roles(main, specs)
    raw_splits, splits = loaded.raw_splits, dict[str, Split]()
    if loaded.get_labelled_splits and len(fed) > 1 and _has_labels(specs[fed[1]], main.arrays["target"]):
        raw_splits = loaded.get_labelled_splits()
    for name, raw in raw_splits.items():
        validation.match_names(raw, list(array_names.values()))
        raw = validation.add_batch_axis(raw, array_names, specs) if loaded.by_name else raw
        with inside("data"):
            splits[name] = Split(raw, np.arange(len(raw)), array_names, specs, Preprocessing())
    stored_shapes = {name: splits["train"].get_stored(name).shape[1:] for name in array_names}
    shapes = stored_shapes | {fed[0]: loaded.image_shape or stored_shapes[fed[0]]}
    axes = {name: list(shape) for name, shape in shapes.items() if len(shape) > 1}
    for split in splits.values():
        validation.validate_shapes(split, axes)
    get_hashes = cache(splits["train"].hash_rows)
    with inside("data"):
        splits, notes = _build_splits(source, splits, loaded, get_hashes, history)

    _validate_vocabulary(loaded.preprocessing.vocabulary, specs)
    for split in splits.values():
        for name in array_names:
            validation.validate_finite(split, name)
    fitted = _fit_preprocessing(source, loaded, splits, find_output_target(graph))
    fitted = replace(fitted, format=1) if history.is_legacy and not fitted.columns else replace(fitted, shapes=axes)
    splits = {name: replace(split, preprocessing=fitted) for name, split in splits.items()}
    for split in splits.values():
        for name in array_names:
            validation.validate_values(split, name)

    train = splits["train"]
    with inside("data"):
        augment = build_augmentation(specs, stored_shapes, loaded.image_shape, source.flip, source.crop)
    return Dataset(train, splits.get("validation"), splits.get("test"), fitted, augment, history, notes, get_hashes)


def _has_labels(spec: InputSpec, values: np.ndarray) -> bool:
    """Whether a table's numeric target holds labels, and not quantities or probabilities."""
    return bool(spec.classes or spec.is_one_hot(()) or (spec.binary and (values.min() < 0 or values.max() > 1)))


def _build_splits(
    source: Source,
    raw_splits: dict[str, Split],
    loaded: SourceData,
    get_hashes: Callable[[], RowHashes],
    history: History,
) -> tuple[dict[str, Split], list[str]]:
    """Return the splits, and the source's notes with those on rows that an earlier run trained on."""
    main, splits, notes = raw_splits["train"], {}, [*loaded.notes]
    for name, split in raw_splits.items():
        if name == "train" or not len(split) or (name == "test" and source.test == 0):
            continue
        if getattr(source, name):
            raise SpecError(f"the data has {name} rows of its own", f"remove `{name}`", name)
        if len(history.trained_keys) and not get_hashes().is_discrete:
            if (is_trained := np.isin(split.hash_rows().features, history.trained_keys)).all():
                raise SpecError(f"the run in `start_from` trained on all {name} rows", "give other rows")
            if is_trained.any():
                notes.append(f"left out {is_trained.sum():,} {name} rows that the run in `start_from` trained on")
            split = replace(split, rows=split.rows[~is_trained])
        splits[name] = split
    rows = loaded.rows or source.split_rows(main.raw, get_hashes, history)
    if any(len(rows[name]) < int(getattr(source, name) * len(main)) for name in rows if name != "train"):
        sizes = ", ".join(f"{len(indices):,} {name}" for name, indices in rows.items())
        notes.append(f"too few rows can be held out for the given fractions, so the splits have {sizes} rows")
    return splits | {name: replace(main, rows=indices) for name, indices in rows.items()}, notes


def _validate_vocabulary(vocabulary: list[str] | None, specs: Mapping[str, InputSpec]) -> None:
    for name, spec in specs.items():
        for size, key in ((spec.vocabulary, "the embedding's `vocabulary`"), (spec.classes, "the last `features`")):
            if vocabulary and 0 < size < len(vocabulary):
                cause = f"the text has {len(vocabulary)} different characters, but {key} is {size}"
                raise SpecError(cause, f"set it to {len(vocabulary)}", "inputs", name)


def _fit_preprocessing(
    source: Source, loaded: SourceData, splits: Mapping[str, Split], target: str | None
) -> Preprocessing:
    train, known = splits["train"], loaded.preprocessing
    features = next(iter(train.array_names))
    labels, scalings = {}, {}
    for name in train.array_names:
        spec = train.specs[name]
        if names := validation.fit_labels([train, *(split for split in splits.values() if split is not train)], name):
            labels[name] = names
        is_continuous = spec.dtype.kind == "f" and train.get_stored(name).dtype.kind != "U"
        is_requested = source.standardize if spec.for_output else source.standardize_target
        if is_requested and spec.binary and spec.for_output:
            cause = f"'{name}' is also a target that must stay in [0, 1]"
            raise SpecError(cause, "remove `standardize`, or use squared_error", "data", "standardize")
        if is_requested and is_continuous and not (spec.is_mask or validation.count_classes(train, name)):
            scalings[name] = _fit_scaling(train, name, loaded if name == features else None)
    if source.standardize_target and target not in scalings:
        raise SpecError("the target is not a quantity", "remove `standardize_target`", "data", "standardize_target")
    count = validation.count_classes(train, target) if target and target in train.array_names else 0
    names = known.class_names if count and target != features else None
    # A graph may have more outputs than the source has classes.
    names = names and [*names, *map(str, range(len(names), count))]
    return replace(known, labels=labels, scalings=scalings, target=target, class_names=names)


def _fit_scaling(train: Split, name: str, loaded: SourceData | None) -> Scaling:
    """Compute the mean and standard deviation of input `name` in one pass. `loaded` is None for a target."""
    stored = train.get_stored(name)
    is_grey_image = stored.ndim == 3 and stored.dtype == np.uint8 and loaded is not None and loaded.by_name
    width = 1 if is_grey_image or stored.ndim == 1 else stored.shape[-1]
    if any(train.specs[name].masks[0 if stored.ndim == 2 else -1 :]):
        width = 1
    if loaded and loaded.image_shape:
        width = loaded.image_shape[-1]
    count, offset, total, squares = 0, None, np.zeros(width), np.zeros(width)
    for values in train.iterate_valid_values(name):
        if values.size:
            values = values.reshape(-1, width).astype(np.float64, copy=False)
            # Shifting by one value avoids cancellation, and makes the sums of a constant exactly zero.
            offset = values[0].copy() if offset is None else offset
            values -= offset
            count += len(values)
            total += np.einsum("ij->j", values)
            squares += np.einsum("ij,ij->j", values, values)
    shift = total / max(count, 1)
    unit = (loaded and loaded.preprocessing.brightest) or 1
    mean = (shift + (0 if offset is None else offset)) / unit
    deviation = np.sqrt(np.maximum(squares / max(count, 1) - shift**2, 0)) / unit
    # The deviation of a constant column is rounding error, which must not be amplified.
    deviation[deviation <= 1e-14 * np.abs(mean) + np.finfo(train.specs[name].dtype).tiny] = 1
    if loaded and (columns := loaded.preprocessing.columns):
        # Standardizing would turn a rare category into an outlier.
        one_hot = np.repeat([column.levels is not None for column in columns], [column.width for column in columns])
        mean[one_hot], deviation[one_hot] = 0, 1
    return Scaling(mean.tolist(), deviation.tolist())
