"""Selects the weights that `muon` orthogonalises. All other weights get Adam."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

import jax
import networkx as nx
from optax.contrib import MuonDimensionNumbers

from moreau_compile.compiler.layout import Layout, Loop, Stage, Step
from moreau_compile.ops.attention import Attention
from moreau_compile.structure import PyTree
from moreau_compile.training.updates import count_stacked_axes

KERNEL_NAMES = ("kernel", "input_kernel")


def find_hidden_kernels(layout: Layout, shapes: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Return the tree of trained weights, with the matrix axes of each hidden kernel and None for every other leaf.

    Args:
        layout: The graph. A kernel is in an output layer if it gives its node's last axis and no kernel is downstream.
        shapes: The shapes of all weights by owner, with one leading axis for each scan that stacks them.
    """
    kernel_steps = [
        step
        for step in layout.steps
        if step.weights_key
        and not step.reads_weight
        and any(_is_kernel(step, *item) for item in jax.tree.leaves_with_path(shapes[step.weights_key]))
    ]
    reverse_flow = nx.DiGraph(_list_dependencies(layout.stages))
    hidden_values = set(chain(*nx.bfs_layers(reverse_flow, [key for step in kernel_steps for key in step.inputs])))
    result = {key: jax.tree.map(lambda _: None, shapes[key]) for key in shapes}
    # Output layers come last, so that a kernel which is tied to one gets Adam.
    for step in sorted(kernel_steps, key=lambda step: step.key not in hidden_values):
        key = str(step.weights_key)
        result[key] = jax.tree.map_with_path(partial(_get_matrix_axes, step, step.key in hidden_values), shapes[key])
    return {key: axes for key, axes in result.items() if layout.trains(key)}


def _is_kernel(step: Step, path: jax.tree_util.KeyPath, shape: jax.ShapeDtypeStruct) -> bool:
    is_named_kernel = jax.tree_util.keystr(path, simple=True, separator=".").rpartition(".")[2] in KERNEL_NAMES
    return (is_named_kernel or isinstance(step.op, Attention)) and shape.ndim >= count_stacked_axes(step, path) + 2


def _get_matrix_axes(
    step: Step, is_hidden: bool, path: jax.tree_util.KeyPath, shape: jax.ShapeDtypeStruct
) -> MuonDimensionNumbers | None:
    if not _is_kernel(step, path, shape) or (not is_hidden and shape.shape[-1:] == step.type.shape[-1:]):
        return None
    return MuonDimensionNumbers(tuple(range(count_stacked_axes(step, path), shape.ndim - 1)), shape.ndim - 1)


def _list_dependencies(stages: Sequence[Stage]) -> Iterator[tuple[str, str]]:
    """Yield the key of each value with the key of each value that it reads."""
    for stage in stages:
        if isinstance(stage, Loop):
            yield from [(stage.carry, stage.start), (stage.carry, stage.result), (stage.key, stage.result)]
            yield from stage.along.items()
            yield from _list_dependencies(stage.body)
        else:
            yield from ((stage.key, key) for key in stage.inputs)
