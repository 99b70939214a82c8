"""What differs between a saved run and the one that would resume it, and whether it can go on all the same."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from moreau_compile.errors import SpecError
from moreau_compile.graph.graph import Graph
from moreau_compile.loading import load_saved
from moreau_compile.runs.checksums import compute_json_checksum
from moreau_compile.runs.folder import SPEC, checksum
from moreau_compile.settings import shown
from moreau_compile.spec.writing import written
from moreau_compile.training.course import optimizer_of, train_of
from moreau_compile.training.skeleton import model_skeleton
from moreau_compile.training.trainer import Trainer
from moreau_compile.training.user_code import toolchain


def identity(graph: Graph, trainer: Trainer) -> dict[str, Any]:
    """What must stay the same from the first step to the last, besides the model."""
    train = train_of(graph)
    return {
        "data": trainer.dataset and trainer.dataset.fingerprint,
        "train.seed": train.seed,
        "train.batch_size": trainer.batches.size,
        "train.monitor": train.monitor,
        "optimizer.name": optimizer_of(graph).name,
        "code": trainer.code,
    }


def manifest_of(graph: Graph, trainer: Trainer) -> dict[str, Any]:
    """The identity, and what it takes to judge it and the saved preprocessing later."""
    fitted = trainer.dataset and checksum(trainer.dataset.preprocessing.to_json())
    entries = identity(graph, trainer) | {"toolchain": trainer.code and toolchain(), "preprocessing": fitted}
    entries["data_key"] = trainer.dataset and compute_data_key(graph)
    return {key: value for key, value in entries.items() if value is not None}


def applied_changes(folder: Path, saved: Mapping[str, Any], graph: Graph, trainer: Trainer) -> list[str]:
    """The differences, a line each. `saved` is the run's manifest. Raises if any of them cannot be applied."""
    own = manifest_of(graph, trainer)
    # Without a spec to compare, the fitted values show whether the data is prepared in another way.
    keys = [*identity(graph, trainer), "toolchain", *["preprocessing"] * (not (folder / SPEC).exists())]
    differing = [key for key in keys if own.get(key) != saved.get(key)]
    before, after = ({key: side[key] for key in differing if key in side} for side in (saved, own))
    # An upgrade traces the same code differently, and must not strand a run.
    is_upgraded = "toolchain" in before and "toolchain" in after
    refused = [key for key in differing if key != "toolchain" and not (key == "code" and is_upgraded)]
    if (folder / SPEC).exists():
        earlier = load_saved(folder / SPEC)
        refused += ["the model"] * (model_skeleton(earlier) != model_skeleton(graph))
        refused += ["the preprocessing"] * (preparation(earlier) != preparation(graph))
        before, after = dict(_flat(written(earlier))) | before, dict(_flat(written(graph))) | after
    changes = _describe_differences(before, after)
    if refused:
        named = ["a plugin or a Python function" if key == "code" else key for key in refused]
        cause = f"{folder} cannot be resumed, because {' and '.join(named)} changed ({', '.join(changes)})"
        raise SpecError(cause, "undo that, or begin a new run in another folder")
    return changes


def preparation(graph: Graph) -> dict[str, Any]:
    """The `data` section without where the values come from, which the fingerprint covers."""
    source = graph.sections.get("data")
    places = (*getattr(source, "paths", ()), "values", "omitted")
    return {key: value for key, value in source or () if key not in places}


def compute_data_key(graph: Graph) -> str:
    """Return a digest of what selects the graph's data. Under one key, another fingerprint means changed data.

    Files count by name alone, so that a project can be moved.
    """
    source, start_from = graph.sections["data"], train_of(graph).start_from
    file_names = [Path(getattr(source, key) or "").name for key in getattr(source, "paths", ())]
    defaults = type(source).model_fields
    settings = {key: repr(value) for key, value in preparation(graph).items() if value != defaults[key].default}
    return compute_json_checksum(
        [
            type(source).__name__,
            file_names,
            sorted(settings.items()),
            sorted(graph.given),
            start_from and start_from.name,
        ]
    )


def list_setting_changes(directory: Path, graph: Graph) -> list[str]:
    """Return a line for each setting outside `data` in which the spec in `directory` differs from `graph`."""
    if not (directory / SPEC).exists():
        return []
    saved, current = (written(side) | {"data": None} for side in (load_saved(directory / SPEC), graph))
    return _describe_differences(dict(_flat(saved)), dict(_flat(current)))


def _describe_differences(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return [f"{key}: {_shown(before, key)} → {_shown(after, key)}" for key in keys]


def _shown(entries: Mapping[str, Any], key: str) -> str:
    return shown(entries[key]) if key in entries else "(not given)"


def _flat(entry: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """A spec's values under the dotted keys that `--set` takes."""
    if isinstance(entry, list) and entry and all(isinstance(item, Mapping) for item in entry):
        entry = {item.get("name", position): item for position, item in enumerate(entry)}
    if isinstance(entry, Mapping):
        for name, inner in entry.items():
            yield from _flat(inner, f"{key}.{name}" if key else name)
    else:
        yield key, entry
