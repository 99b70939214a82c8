"""The graph that the arguments of `mc.run` describe."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from moreau_compile.data import Arrays, Source
from moreau_compile.errors import Faults, SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.loading import dumps, load, loads
from moreau_compile.settings import Settings
from moreau_compile.spec.entry import Entry
from moreau_compile.spec.overrides import apply_overrides
from moreau_compile.spec.sections import SECTIONS, reader_of
from moreau_compile.spec.text import MAX_BYTES, read_text


def graph_of(spec: str | os.PathLike[str] | Graph, overrides: Mapping[str, Any], data: Any) -> Graph:
    """A graph that is passed in stays as it is."""
    if not isinstance(spec, str | os.PathLike | Graph):
        raise SpecError(
            f"run needs a spec file or a graph, not {type(spec).__name__}", "pass a path, or mc.loads(text)"
        )
    if data is not None:
        if not isinstance(data, Mapping):
            raise SpecError(f"data is a {type(data).__name__}", "pass a dict of arrays, named like the inputs")
        # How to split and prepare the data holds for these arrays as it did for the source that they replace.
        kept = {key: value for key, value in _data_section(spec).items() if key in Source.model_fields}
        overrides = {"data": kept | {"source": "arrays", "values": data}, **overrides}
    if not isinstance(spec, Graph):
        return load(spec, overrides)
    of_model = {key: value for key, value in overrides.items() if key.partition(".")[0] not in SECTIONS}
    graph = loads(dumps(spec), of_model) if of_model else copy.copy(spec)
    graph.sections = _changed(spec.sections, {key: overrides[key] for key in overrides if key not in of_model})
    return graph


def _data_section(spec: str | os.PathLike[str] | Graph) -> dict[str, Any]:
    if isinstance(spec, Graph):
        return dict(spec.sections.get("data") or ())
    # `load` is about to report whatever is wrong with the file.
    with suppress(OSError, ValueError), open(spec, "rb") as file:
        section = read_text(file.read(MAX_BYTES + 1), os.fspath(spec), Faults()).get("data")
        return {key: entry.plain() for key, entry in section.mapping.items()}
    return {}


def _changed(sections: Mapping[str, Settings], overrides: Mapping[str, Any]) -> dict[str, Settings]:
    """The sections alone, so that this also serves a graph that no spec can hold."""
    written = {name: settings.written() for name, settings in sections.items()}
    if isinstance(source := sections.get("data"), Arrays):
        written["data"] = {"source": "arrays", **dict(source)}
    faults, changed = Faults(), dict(sections)
    entry = apply_overrides(Entry.of(written, "the graph"), overrides, faults)
    for name in dict.fromkeys(key.partition(".")[0] for key in overrides):
        with faults.catch(name):
            settings = reader_of(name).read(entry.get(name).plain())
            changed[name] = settings.resolve_paths(Path()) if isinstance(settings, Source) else settings
    faults.raise_any()
    return changed
