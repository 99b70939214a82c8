"""Reads a whole spec: the graph, and the sections that say how to run it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from moreau_compile.errors import SpecError
from moreau_compile.graph.existing_run import assume_existing_run
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.node import Input, Node, Term
from moreau_compile.spec.entry import Entry, refusal
from moreau_compile.spec.images import assume_images
from moreau_compile.spec.overrides import OVERRIDE
from moreau_compile.spec.reading import KEYS, read_spec
from moreau_compile.spec.text import MAX_BYTES
from moreau_compile.spec.writing import dumps
lazy from moreau_compile.data import infer_inputs
lazy from moreau_compile.data.images import holds_grey_images

__all__ = ["dumps", "load", "load_saved", "loads", "located"]


def load(path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> Graph:
    """The graph of a spec file. `overrides` maps dotted keys to values, as in `{"train.epochs": 2}`.

    Raises `SpecError`, with one line `file:line: cause; remedy` for every fault in the spec.
    """
    if "\n" in os.fspath(path):
        raise SpecError("load takes the path of a file, and this is text", "call loads")
    try:
        with open(path, "rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise refusal(os.fspath(path), f"cannot read the spec: {error.strerror}", "check the path") from None
    directory = Path(path).parent
    is_saved_run = Path(path).name == "spec.yaml" and (directory / "run.json").is_file()
    return read_spec(text, os.fspath(path), overrides or {}, partial(_anchored, directory), _infer_inputs, is_saved_run)


def load_saved(path: Path) -> Graph:
    """Return the graph of the spec in a run directory, without the checks that only a new run must pass."""
    with assume_existing_run():
        return load(path)


def loads(text: str, overrides: Mapping[str, Any] | None = None) -> Graph:
    """As `load`, from the spec's text. Paths in it are relative to the working folder."""
    if not isinstance(text, str | bytes):
        raise SpecError(f"loads takes the text of a spec, not a {type(text).__name__}", "call load for a file")
    return read_spec(text, "<spec>", overrides or {}, partial(_anchored, Path()), _infer_inputs)


@contextmanager
def located(graph: Graph) -> Iterator[None]:
    """Give their `file:line` to the faults raised in this block that have an address in the graph's spec."""
    try:
        yield
    except SpecError as error:
        faults = [graph.locate([f])[0] if f.address and f.address[0] in KEYS else f for f in error.faults]
        raise SpecError(faults=faults) from error.__cause__


def _anchored(folder: Path, settings: Any, entry: Entry) -> Any:
    """Paths in a spec are relative to the spec, and paths in an override to the working folder."""
    here = _with_absolute_paths(settings, Path.cwd())
    overridden = {key: value for key, value in here if entry.get(key).place.startswith(OVERRIDE)}
    return _with_absolute_paths(settings, folder.absolute()).model_copy(update=overridden)


def _with_absolute_paths(settings: Any, folder: Path) -> Any:
    if hasattr(settings, "resolve_paths"):
        return settings.resolve_paths(folder)
    paths = {key: folder / os.path.expanduser(value) for key, value in settings if isinstance(value, Path)}
    return settings.model_copy(update=paths)


def _infer_inputs(source: Any, nodes: Sequence[Node], terms: Sequence[Term]) -> tuple[Mapping[str, Input], bool]:
    inputs = infer_inputs(source, nodes, terms)
    name, first = next(iter(inputs.items()), ("", Input()))
    # The source is sampled again only if some node has an ambiguous window.
    is_ambiguous = len(first.shape) == 2 and any(assume_images(node) is not node for node in nodes)
    return inputs, is_ambiguous and holds_grey_images(source, name)
