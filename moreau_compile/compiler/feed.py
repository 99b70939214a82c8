"""Checks the arguments of a call against the graph, and lays them out as the first values on the tape."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.arrays import keep, named_leaves
from moreau_compile.compiler.call import Tape
from moreau_compile.compiler.layout import KEY, ONCE, ROWS, Layout, note
from moreau_compile.errors import SpecError, suggest
from moreau_compile.ops.losses import aligned
from moreau_compile.ops.padding import with_stand_ins
from moreau_compile.structure import PyTree


def checked_weights(weights: PyTree, shapes: PyTree, dtype: str) -> PyTree:
    """The weights as arrays of the graph's dtype, once their names and shapes are known to be right."""
    given, wanted = named_leaves(weights), named_leaves(shapes)
    for name in sorted(given.keys() ^ wanted.keys()):
        cause = f"the weight '{name}' is {'missing' if name in wanted else 'not in the graph'}"
        raise SpecError(cause, "pass weights shaped like those of program.init")
    for name, leaf in wanted.items():
        if jnp.shape(given[name]) != leaf.shape:
            raise SpecError(f"the weight '{name}' has shape {jnp.shape(given[name])}", f"give it shape {leaf.shape}")
    return jax.tree.unflatten(jax.tree.structure(shapes), [jnp.asarray(given[name], dtype) for name in wanted])


def initial_buffers(layout: Layout) -> dict[str, PyTree]:
    """Inside a loop, each step has buffers of its own."""
    buffers = {}
    for step in layout.steps:
        if (own := step.op.initial_buffers(step.context)) is not None:
            lengths = tuple(loop.length for loop in step.loops)
            buffers[step.key] = jax.tree.map(
                lambda leaf, lengths=lengths: jnp.tile(leaf, lengths + (1,) * leaf.ndim), own
            )
    return buffers


def _inputs(layout: Layout, batch: Mapping[str, Any], needed: set[str]) -> dict[str, jax.Array]:
    if not isinstance(batch, Mapping):
        raise SpecError("the batch is not a mapping", f"pass a dict with the keys {list(layout.inputs)}")
    arrays = {}
    for name, kind in layout.inputs.items():
        if name not in batch:
            if name in needed:
                others = [key for key in batch if key not in layout.inputs]
                raise SpecError(f"the batch has no '{name}'", suggest(name, others) if others else "add it")
            continue
        array = jnp.asarray(batch[name])
        if array.ndim == 0 or len(array) == 0 or not aligned(array.shape[1:], kind.shape):
            cause = f"'{name}' has shape {array.shape} in the batch, but one example has shape {kind.shape}"
            raise SpecError(cause, "pass one or more examples along a first axis")
        if jnp.iscomplexobj(array):
            raise SpecError(f"'{name}' holds {array.dtype}", "pass its real and imaginary parts side by side")
        if kind.kind == "int" and jnp.issubdtype(array.dtype, jnp.floating):
            raise SpecError(f"'{name}' is declared int but holds {array.dtype}", "pass integers")
        arrays[name] = array.reshape(len(array), *kind.shape).astype(kind.dtype(layout.dtype))
    if len(sizes := {name: len(array) for name, array in arrays.items()}) > 1 and len(set(sizes.values())) > 1:
        raise SpecError(f"the inputs differ in their number of examples: {sizes}", "pass equally many of each")
    return arrays


def make_feed(
    layout: Layout, batch: Mapping[str, Any], needed: set[str], key: Any, buffers: Mapping[str, PyTree], mask: Any
) -> Tape:
    inputs = _inputs(layout, batch, needed)
    size = len(next(iter(inputs.values()))) if inputs else 1
    rows = jnp.ones(size, bool) if mask is None else jnp.asarray(mask) != 0
    if rows.shape != (size,):
        raise SpecError(f"the mask has shape {rows.shape}, for {size} examples", "give it one entry an example")
    if mask is not None:
        inputs = {name: with_stand_ins(rows, array) for name, array in inputs.items()}
    for name, kind in layout.inputs.items():
        if kind.mask in inputs and name in inputs:
            inputs[name] = keep(inputs[kind.mask] != 0, inputs[name])

    feed: Tape = {**inputs, ROWS: rows, ONCE: jnp.ones(1, bool), KEY: key}
    for name, own in buffers.items():
        axis = len(layout.loops_around(name))
        feed[note(name, "buffers")] = jax.tree.map(
            lambda x, axis=axis: jnp.repeat(jnp.expand_dims(x, axis), size, axis), own
        )
    return feed
