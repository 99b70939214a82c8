"""What a sweep compares: each spec under every combination of the varied values."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from moreau_compile.compiler.lowering import Lowering
from moreau_compile.errors import Faults, SpecError, inside
from moreau_compile.graph.graph import Graph
from moreau_compile.runs.folder import intact
from moreau_compile.runs.given import graph_of
from moreau_compile.runs.start_from import list_source_files
from moreau_compile.settings import count
from moreau_compile.spec.entry import Entry, refusal
from moreau_compile.spec.overrides import OVERRIDE, parse_override
from moreau_compile.spec.writing import written
from moreau_compile.training.course import train_of

SpecLike = str | os.PathLike[str] | Graph
VARY = "--vary "
MOST_CELLS = 10_000


@dataclass(frozen=True, eq=False)
class Variant:
    labels: dict[str, str]
    graph: Graph

    def digest(self, *more: Any) -> str:
        """The same for the same settings, however the sweep names them and wherever the data lies."""
        try:
            settings = written(self.graph)
            for key in getattr(self.graph.sections.get("data"), "paths", ()):
                settings["data"].pop(key, None)
        # A graph that holds code has no spec.
        except SpecError:
            settings = self.labels | {name: section.written() for name, section in self.graph.sections.items()}
            settings |= Lowering(self.graph, shortcuts=True).settings
        if start := train_of(self.graph).start_from:
            for path in list_source_files(start):
                with intact(path, "name the weights of a finished run"), path.open("rb") as file:
                    more += (hashlib.file_digest(file, "sha256").hexdigest(),)
        return hashlib.sha256(json.dumps([settings, more], default=str).encode()).hexdigest()[:10]


def parse_vary(texts: Sequence[str]) -> dict[str, list[Any]]:
    """Each text is `key=a,b`. The values are the items of a YAML list, so a comma inside brackets splits nothing."""
    vary: dict[str, list[Any]] = {}
    for text in texts:
        key, equals, values = (part.strip() for part in text.partition("="))
        if not (key and equals):
            raise refusal(VARY + text, "this has no key or no values", "write key=a,b, as in alpha=0.1,1")
        if key in vary:
            raise refusal(VARY + key, "this key is varied twice", "list all of its values in one --vary")
        with _as_varied([key]):
            vary[key] = parse_override(f"{key}=[{values}]")[1]
    return vary


@contextmanager
def _as_varied(keys: Iterable[str]) -> Iterator[None]:
    """A varied value is applied as an override, but its faults should name the option that gave it."""
    places = {OVERRIDE + key: VARY + key for key in keys}
    try:
        yield
    except SpecError as error:
        raise SpecError(faults=[replace(f, place=places.get(f.place, f.place)) for f in error.faults]) from None


def _label(value: Any) -> str:
    """A value as `--set` would take it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_label(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_label, value)) + "]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _labelled(key: str, values: Any) -> dict[str, Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (values := list(values)):
        raise refusal(VARY + key, "this needs a list of values", "give one or more")
    by_label = {_label(Entry.of(value, VARY + key).plain()): value for value in values}
    if len(by_label) < len(values):
        raise refusal(VARY + key, "a value is given twice", "write decimals with a point, and each value once")
    return by_label


def _spec_names(specs: Sequence[SpecLike]) -> list[str]:
    """The shortest of the stems, the paths and the numbered paths that tells them apart."""
    paths = [spec.method.name if isinstance(spec, Graph) else str(spec) for spec in specs]
    numbered = [f"{path} ({place})" for place, path in enumerate(paths, 1)]
    return next(names for names in ([Path(p).stem for p in paths], paths, numbered) if len(set(names)) == len(specs))


def variants_of(
    specs: SpecLike | Sequence[SpecLike],
    vary: Mapping[str, Iterable[Any]],
    seeds: int,
    overrides: Mapping[str, Any],
    data: Mapping[str, Any] | None = None,
) -> list[Variant]:
    """Raises with the faults of all of them."""
    specs = list(specs) if isinstance(specs, list | tuple) else [specs]  # type: ignore[list-item]
    if not specs:
        raise SpecError("there is nothing to sweep", "give at least one spec")
    with inside(about="seeds"):
        seeds = count(seeds)
    if seeds > 1 and "train.seed" in vary:
        raise SpecError("both --seeds and --vary set train.seed", "keep one of them")
    axes = {key: _labelled(key, values) for key, values in vary.items()}
    if (cells := len(specs) * seeds * math.prod(map(len, axes.values()))) > MOST_CELLS:
        raise SpecError(f"that is {cells:,} runs, past the limit of {MOST_CELLS:,}", "vary fewer values at a time")

    variants, faults = [], Faults()
    for name, spec in zip(_spec_names(specs), specs, strict=True):
        for chosen in product(*axes.values()):
            labels = dict(zip(axes, chosen, strict=True))
            # Overrides apply in order, so a varied key wins over a fixed one.
            changes = {key: value for key, value in overrides.items() if key not in axes}
            changes |= {key: axes[key][label] for key, label in labels.items()}
            with faults.catch(), _as_varied(axes):
                named = {"spec": name} if len(specs) > 1 or not axes else {}
                variants.append(Variant(named | labels, graph_of(spec, changes, data)))
    faults.raise_any()
    return variants
