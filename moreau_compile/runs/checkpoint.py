"""A position as one file. The archive has a checksum for each array, so damage cannot pass unseen."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moreau_compile.arrays import named_leaves
from moreau_compile.errors import SpecError
from moreau_compile.runs.files import replacing
from moreau_compile.runs.folder import intact
from moreau_compile.runs.migration import migrate_checkpoint
from moreau_compile.structure import PyTree
from moreau_compile.training.position import Best, Position, is_key
from moreau_compile.training.step import State

_PLAIN = ("ceiling", "status", "seconds", "misses")


@dataclass(frozen=True)
class Checkpoint:
    position: Position
    records: int
    """How many lines of metrics.jsonl lead up to it."""
    records_checksum: int | None
    """The CRC-32 of those lines. Release 0.1.0 stored none."""


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    position, best = checkpoint.position, checkpoint.position.best
    notes = {name: getattr(position, name) for name in _PLAIN}
    notes |= {"records": checkpoint.records, "best": best and [best.step, best.value]}
    notes["records_checksum"] = checkpoint.records_checksum
    leaves = named_leaves({"state": position.state, "best": best and [best.weights, best.buffers]})
    arrays: Any = {name: jax.random.key_data(leaf) if is_key(leaf) else leaf for name, leaf in leaves.items()}
    with replacing(path) as file:
        np.savez(file, notes=json.dumps(notes), unlogged=position.unlogged, **arrays)


def load_checkpoint(path: Path, like: State) -> Checkpoint:
    with intact(path, "restore it from a copy, or delete it to resume from the first step"):
        with np.load(path, allow_pickle=False) as archive:
            # NumPy reads only as much of a member as its header declares, which may stop short of the CRC check.
            if damaged_member := archive.zip.testzip():
                raise ValueError(f"'{damaged_member}' does not match its checksum")
            arrays = dict(archive)
        notes = json.loads(arrays.pop("notes").item())
        unlogged = arrays.pop("unlogged")
        template = {"state": like, "best": notes["best"] and [like.weights, like.buffers]}
        leaves = named_leaves(template)
        arrays = migrate_checkpoint(arrays, leaves)
        for name in sorted(leaves.keys() ^ arrays.keys()):
            raise SpecError(f"{path} and this run differ in '{name}'", "resume it with the model and optimizer it had")
        restored = [_restored(path, name, arrays[name], leaf) for name, leaf in leaves.items()]
        saved = jax.tree.unflatten(jax.tree.structure(template), restored)
        best = notes["best"] and Best(*saved["best"], *notes["best"])
        position = Position(saved["state"], unlogged=unlogged, best=best, **{name: notes[name] for name in _PLAIN})
        return Checkpoint(position, notes["records"], notes.get("records_checksum"))


def _restored(path: Path, name: str, array: np.ndarray, like: PyTree) -> PyTree:
    if is_key(like):
        return jax.random.wrap_key_data(jax.device_put(array))
    # NumPy stores a type that it does not know, such as bfloat16, as bare bytes.
    array = array.view(like.dtype) if array.dtype.kind == "V" else array
    if (array.shape, array.dtype) != (like.shape, like.dtype):
        cause = f"'{name}' is {array.dtype}{list(array.shape)} in {path}, but {like.dtype}{list(like.shape)} here"
        raise SpecError(cause, "resume it with the model and optimizer it had")
    return array
