"""`train.start_from`: initial weights and running statistics from a run directory or a safetensors file."""

from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from moreau_compile.arrays import named_leaves
from moreau_compile.compiler.feed import initial_buffers
from moreau_compile.compiler.layout import Layout
from moreau_compile.compiler.lowering import Lowering
from moreau_compile.errors import SpecError, inside
from moreau_compile.runs import folder as files
from moreau_compile.runs.weights import read_tensors, replace_leaves
from moreau_compile.structure import PyTree


class InitialValues(NamedTuple):
    weights: PyTree
    buffers: PyTree
    warnings: list[str]
    """One message for the keys that the files lack, and one for the keys that the graph lacks."""


def list_source_files(path: Path) -> list[Path]:
    """Return the files that `start_from: path` reads, weights first, after verifying them against their run."""
    weights_path = path / files.WEIGHTS if path.is_dir() else path
    if weights_path.name != files.WEIGHTS:
        return [weights_path]
    paths = [weights_path, weights_path.with_name(files.BUFFERS)]
    if run_directory := find_run_directory(weights_path):
        # After a resume that did not finish, the weights are still those of the previous end.
        if path.is_dir() and path.resolve() == run_directory and weights_path.exists():
            has_summary = (path / files.SUMMARY).exists()
            if not has_summary or files.read_summary(path)["status"] not in files.FINISHED:
                cause = f"the run in {path} was resumed and has not finished, so its weights are from an earlier step"
                raise SpecError(cause, f"finish it with --resume, or set start_from to {weights_path}")
        for file in paths:
            files.verify_file(run_directory, (file.parent.resolve() / file.name).relative_to(run_directory).as_posix())
    return [file for file in paths if file == weights_path or file.exists()]


def find_run_directory(weights_path: Path) -> Path | None:
    """Return the resolved run directory that holds `weights_path`, directly or under best/."""
    directory = weights_path.parent.resolve()
    candidates = (directory, directory.parent) if directory.name == files.BEST else (directory,)
    return next((candidate for candidate in candidates if files.has_manifest(candidate)), None)


def load_initial_values(path: Path, layout: Layout, weights: PyTree, buffers: PyTree) -> InitialValues:
    """Replace freshly initialised weights and running statistics with the saved ones of the same names.

    Args:
        path: A run directory, its best/ directory, or a safetensors file.
        layout: The graph's layout, which says which nodes are frozen and which have running statistics.
        weights: The fresh weights. `jax.ShapeDtypeStruct` leaves suffice to validate `path`.
        buffers: The fresh buffers. Those that are not running statistics, such as preconditioners, stay fresh.

    Raises:
        SpecError: A file is damaged, a shape differs, a value is not finite, or a frozen node has no saved values.
    """
    paths = list_source_files(path)
    values = weights, {key: buffers[key] for key in initial_buffers(layout)}
    leaves = named_leaves(values[0]) | named_leaves(values[1])
    saved_names: set[str] = set()
    # The weights file comes last, so its statistics take precedence over those of buffers.safetensors.
    for file in reversed(paths):
        tensors = read_tensors(file)
        for name in sorted(tensors.keys() & leaves.keys()):
            tensors[name] = _cast_tensor(tensors[name], leaves[name].dtype, f"'{name}' in {file}")
        hint = "rename the node to initialise it afresh"
        values = replace_leaves(values[0], tensors, file, hint), replace_leaves(values[1], tensors, file, hint)
        saved_names |= tensors.keys()

    missing, unused = [name for name in leaves if name not in saved_names], sorted(saved_names - leaves.keys())
    if saved_names.isdisjoint(named_leaves(weights)):
        cause = f"{paths[0]} has none of this graph's weights, only {', '.join(sorted(saved_names)) or 'a header'}"
        raise SpecError(cause, "give the nodes the names that they had")
    frozen_names = _list_frozen_names(layout, *values)
    if missing_frozen := [name for name in missing if name in frozen_names]:
        cause = f"{paths[0]} has no {', '.join(missing_frozen)}, so a frozen node would keep its initial values"
        cause += f" (unused keys: {', '.join(unused)})" if unused else ""
        raise SpecError(cause, "give the node the name that it has in the file, or remove its `frozen`")
    warnings = []
    if missing:
        warnings.append(f"{path} has no {', '.join(missing)}, so those are initialised afresh")
    if unused:
        warnings.append(f"unused keys in {path}, which this graph does not have: {', '.join(unused)}")
    return InitialValues(values[0], buffers | values[1], warnings)


def validate_initial_values(path: Path, lowering: Lowering) -> list[str]:
    """Raise `SpecError` if the graph of `lowering` cannot start from `path`, and return the warnings."""
    with inside("train", "start_from"):
        return load_initial_values(path, lowering.layout, lowering.shapes, initial_buffers(lowering.layout)).warnings


def _cast_tensor(tensor: np.ndarray, dtype: jax.typing.DTypeLike, description: str) -> np.ndarray:
    if np.iscomplexobj(tensor):
        raise SpecError(f"{description} is complex, expected {np.dtype(dtype)}", "save real values")
    with np.errstate(over="ignore", invalid="ignore"):
        tensor = tensor.astype(dtype, copy=False)
    if not np.isfinite(tensor).all():
        raise SpecError(f"{description} is not finite in {tensor.dtype}", "start from other weights")
    return tensor


def _list_frozen_names(layout: Layout, weights: PyTree, statistics: dict[str, PyTree]) -> set[str]:
    """Return the dotted names of the weights and running statistics of frozen nodes."""
    frozen_weights = {key: tree for key, tree in layout.by_owner(weights).items() if not layout.trains(key)}
    frozen_steps = {step.key for step in layout.steps if step.weights_key in frozen_weights}
    frozen_statistics = {key: tree for key, tree in statistics.items() if key in frozen_steps}
    return {*named_leaves(frozen_weights), *named_leaves(frozen_statistics)}
