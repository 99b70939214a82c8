"""Weights and buffers as safetensors files, with keys such as `hidden.kernel`."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from moreau_compile.arrays import named_leaves
from moreau_compile.errors import SpecError
from moreau_compile.runs.checksums import compute_tensor_checksum
from moreau_compile.runs.folder import BUFFERS, WEIGHTS, intact, verify_file
from moreau_compile.structure import PyTree

_CHECKSUM_KEY = "moreau_compile.crc32"
"""In the file's metadata, so that a copy outside the run directory is verified too."""


def serialize_weights(weights: PyTree, buffers: PyTree) -> dict[str, bytes]:
    """Return the contents of weights.safetensors and, if there are any `buffers`, of buffers.safetensors, by name."""
    contents = {}
    for name, tree in ((BUFFERS, buffers), (WEIGHTS, weights)):
        # safetensors writes an array's raw memory and ignores its strides.
        tensors = {key: np.asarray(leaf, order="C") for key, leaf in named_leaves(tree).items()}
        if tensors or name == WEIGHTS:
            contents[name] = safetensors.numpy.save(tensors, {_CHECKSUM_KEY: compute_tensor_checksum(tensors)})
    return contents


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Read a safetensors file, and verify the checksum in its metadata if it has one."""
    # Unlike `safetensors.numpy.load`, this reads bfloat16.
    with (
        intact(path, "restore it from a copy, or use other weights"),
        safetensors.safe_open(path, "numpy", backend="pread") as file,
    ):
        try:
            tensors = file.get_tensors()
        except AttributeError:
            dtypes = ", ".join(sorted({file.get_slice(name).get_dtype() for name in file.offset_keys()}))
            cause = f"{path} has the dtypes {dtypes}, and floats of under 16 bits cannot be read"
            raise SpecError(cause, "convert it to bfloat16, float16 or float32") from None
        expected = (file.metadata() or {}).get(_CHECKSUM_KEY)
        if expected is not None and expected != compute_tensor_checksum(tensors):
            raise ValueError("its tensors do not match the checksum in its metadata")
    return tensors


def replace_leaves(template: PyTree, tensors: Mapping[str, np.ndarray], path: Path, hint: str) -> PyTree:
    """Return `template` with each leaf that `tensors` names replaced, and cast to the leaf's dtype.

    Args:
        template: A tree of arrays or of `jax.ShapeDtypeStruct`.
        tensors: The saved arrays by dotted name.
        path: The file that they come from, for error messages.
        hint: The remedy for a shape that differs.
    """
    leaves = named_leaves(template)
    for name, leaf in leaves.items():
        if name in tensors:
            if tensors[name].shape != leaf.shape:
                raise SpecError(f"'{name}' has shape {tensors[name].shape} in {path}, expected {leaf.shape}", hint)
            leaves[name] = tensors[name].astype(leaf.dtype, copy=False)
    return jax.tree.unflatten(jax.tree.structure(template), list(leaves.values()))


def load_weights(directory: Path, weights: PyTree, buffers: PyTree) -> tuple[PyTree, PyTree]:
    """Return the verified weights and buffers of the run in `directory`, structured as `weights` and `buffers`."""
    return _load_tree(directory, WEIGHTS, weights), buffers and _load_tree(directory, BUFFERS, buffers)


def _load_tree(directory: Path, name: str, template: PyTree) -> PyTree:
    verify_file(directory, name)
    tensors, hint = read_tensors(path := directory / name), "use the spec that the run was trained with"
    if missing := [key for key in named_leaves(template) if key not in tensors]:
        raise SpecError(f"{path} has no '{missing[0]}'", hint)
    if unused := sorted(tensors.keys() - named_leaves(template).keys()):
        raise SpecError(f"{path} has '{unused[0]}', which this graph does not have", hint)
    return replace_leaves(template, tensors, path, hint)
