"""A graph's first weights."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter

import jax
import numpy as np

from moreau_compile.errors import SpecError
from moreau_compile.graph.scope import Placed
from moreau_compile.ops.function import Function
from moreau_compile.ops.modules import find_nnx_parameters
from moreau_compile.structure import PyTree


def initial_weights(nodes: list[Placed], key: jax.Array, dtype: str) -> PyTree:
    """A node's key comes from its name, so adding a node changes no other node's start."""
    owners = [node for node in nodes if node.has_weights and not node.declaration.tie]
    _validate_parameter_sharing(owners)
    # XLA takes minutes to compile hundreds of separate draws, so like nodes draw in one loop. Shape inference
    # gives one and the same `weights` to nodes with equal ops and inputs.
    alike: dict[int, list[Placed]] = {}
    for node in owners:
        alike.setdefault(id(node if node.body else node.weights), []).append(node)
    weights = {}
    for group in alike.values():
        draw = partial(_of_node, group[0], key, dtype)
        numbers = np.array([zlib.crc32(node.name.encode()) for node in group], np.uint32)
        if len(group) == 1:
            weights[group[0].name] = draw(numbers[0])
            continue
        stacked = jax.lax.map(draw, numbers)
        weights |= {node.name: jax.tree.map(itemgetter(place), stacked) for place, node in enumerate(group)}
    return {node.name: weights[node.name] for node in owners}


def _iterate_function_nodes(nodes: Iterable[Placed]) -> Iterator[Placed]:
    for node in nodes:
        if node.body and not node.declaration.tie:
            yield from _iterate_function_nodes(node.body.placed.values())
        elif isinstance(node.declaration.op, Function) and not node.declaration.tie:
            yield node


def _validate_parameter_sharing(nodes: list[Placed]) -> None:
    """Each node copies its module's parameters, so an NNX `Param` in two nodes would be trained as two."""
    owners: dict[int, Placed] = {}
    for node in _iterate_function_nodes(nodes):
        for path, parameter in find_nnx_parameters(node.declaration.op.apply).items():
            if (owner := owners.setdefault(id(parameter), node)) is not node:
                cause = f"nodes '{owner.name}' and '{node.name}' share the NNX parameter '{path}'"
                remedy = f"put both uses in one module, pass tie='{owner.name}' for equal modules, or use nnx.clone"
                raise SpecError(cause, remedy)


def _of_node(node: Placed, key: jax.Array, dtype: str, number: jax.typing.ArrayLike) -> PyTree:
    op, key = node.declaration.op, jax.random.fold_in(key, number)
    if node.body is None:
        return op.initial_weights(key, replace(node.context, dtype=dtype))
    body = list(node.body.placed.values())
    if op.shared:
        return initial_weights(body, key, dtype)
    return jax.vmap(lambda own: initial_weights(body, own, dtype))(jax.random.split(key, node.length))
