"""Separates the parameters of Flax and Equinox modules from their other state, without importing either library."""

import sys
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.arrays import named_leaves


def _is_instance(value: Any, library: str, class_name: str) -> bool:
    """No instance can exist unless `library` is already imported."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], class_name))


def _is_float_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating)


def is_linen_method(function: Any) -> bool:
    """Return whether `function` is a method of a Flax Linen module, or a `partial` of one."""
    function = function.func if isinstance(function, partial) else function
    return _is_instance(getattr(function, "__self__", None), "flax.linen", "Module")


def find_nnx_variables(module: Any) -> dict[str, Any]:
    """Return the Flax NNX variable that holds each leaf of `module`, by the leaf's path. Other leaves are omitted."""
    is_variable = partial(_is_instance, library="flax.nnx", class_name="Variable")
    owners = [node for node in jax.tree.leaves(module, is_leaf=is_variable) for _ in jax.tree.leaves(node)]
    return {path: owner for path, owner in zip(named_leaves(module), owners, strict=True) if is_variable(owner)}


def find_nnx_parameters(module: Any) -> dict[str, Any]:
    """Return the entries of `find_nnx_variables` that are trainable."""
    return {path: node for path, node in find_nnx_variables(module).items() if _is_instance(node, "flax.nnx", "Param")}


def map_parameter_names(module: Any) -> dict[str, str]:
    """Return the name of the weight for each trainable leaf of `module`, by the leaf's path.

    Every float array trains, except in Flax NNX, where only a `Param` does. A `Param` that is reachable by several
    paths is one weight, named after the first.
    """
    variables, parameters = find_nnx_variables(module), find_nnx_parameters(module)
    is_nnx = _is_instance(module, "flax.nnx", "Module")
    names: dict[str, str] = {}
    first_paths: dict[tuple[int, int], str] = {}
    for path, leaf in named_leaves(module).items():
        if _is_float_array(leaf) and path in parameters:
            names[path] = first_paths.setdefault((id(parameters[path]), id(leaf)), path)
        elif _is_float_array(leaf) and not is_nnx and path not in variables:
            names[path] = path
    return names


def to_inference_mode(module: Any) -> Any:
    """Return a copy of an Equinox `module` with dropout disabled. Any other callable is returned unchanged."""
    return sys.modules["equinox"].nn.inference_mode(module) if _is_instance(module, "equinox", "Module") else module
