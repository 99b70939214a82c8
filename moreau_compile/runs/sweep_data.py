"""Refuses to resume a sweep whose data has changed."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.loading import load_saved
from moreau_compile.runs import folder as files
from moreau_compile.runs.changes import compute_data_key


def validate_data_unchanged(run_directories: Iterable[Path], variants: Iterable[tuple[Graph, str]]) -> None:
    """Raise `SpecError` if data that saved runs were trained on has been replaced by other data.

    Data from another file, or with other settings, makes a new variant and is accepted.

    Args:
        run_directories: The sweep's existing run directories.
        variants: Each graph of the resumed sweep that has data, with that data's current fingerprint.
    """
    current: dict[str, dict[str, Graph]] = defaultdict(dict)
    for graph, fingerprint in variants:
        current[compute_data_key(graph)][fingerprint] = graph
    saved: dict[str, dict[str, Path]] = defaultdict(dict)
    for directory in run_directories:
        # A damaged run is reported only if the sweep needs it.
        with suppress(SpecError):
            if "data" in (manifest := files.read_manifest(directory)):
                key = manifest.get("data_key") or compute_data_key(load_saved(directory / files.SPEC))
                saved[key][manifest["data"]] = directory
    for key, graphs in current.items():
        added, removed = sorted(graphs.keys() - saved[key].keys()), sorted(saved[key].keys() - graphs.keys())
        if added and removed:
            source = graphs[added[0]].sections["data"]
            paths = filter(None, (getattr(source, name) for name in getattr(source, "paths", ())))
            cause = (
                f"the sweep cannot be resumed, because the data in {' or '.join(paths) or 'the `data` section'} "
                f"changed since {saved[key][removed[0]]} ran (fingerprint {removed[0]} → {added[0]})"
            )
            raise SpecError(cause, "restore the data, or begin a new sweep in another directory")
