"""Release 0.1.0 trained every collection of a Linen module, so its runs hold them among their weights."""

from pathlib import Path

import numpy as np

from moreau_compile.arrays import named_leaves
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.node import Node
from moreau_compile.graph.scan import Scan
from moreau_compile.ops.function import Function
from moreau_compile.runs import folder as files
from moreau_compile.runs.weights import read_tensors


def restore_trained_collections(graph: Graph, directory: Path) -> Graph:
    """Return `graph`, or a copy that trains every collection of its Linen modules if the run in `directory` did."""
    nodes = [graph.placed[name].declaration for name in graph.listed]
    restored_nodes = [*map(_train_all_collections, nodes)]
    if all(node is restored for node, restored in zip(nodes, restored_nodes, strict=True)):
        return graph
    if not (saved_names := _list_saved_weights(directory)) > named_leaves(graph.weight_shapes()).keys():
        return graph
    restored = Graph(**dict(graph.method))
    restored.sections, restored.allows_probabilities = graph.sections, graph.allows_probabilities
    for name, value_type in graph.given.items():
        restored.give(name, value_type)
    restored.extend(restored_nodes)
    for term in graph.terms.values():
        restored.add_term(term.declaration)
    return restored if named_leaves(restored.weight_shapes()).keys() == saved_names else graph


def _train_all_collections(node: Node) -> Node:
    op = node.op
    if isinstance(op, Function) and op.is_linen:
        op = Function(**dict(op) | {"trains_all_collections": True})
    elif isinstance(op, Scan):
        body = tuple(map(_train_all_collections, op.body))
        op = op if all(a is b for a, b in zip(body, op.body, strict=True)) else op.model_copy(update={"body": body})
    return node if op is node.op else node.model_copy(update={"op": op})


def _list_saved_weights(directory: Path) -> set[str]:
    if (directory / files.WEIGHTS).exists():
        return {*read_tensors(directory / files.WEIGHTS)}
    if not (path := directory / files.CHECKPOINT).exists():
        return set()
    with files.intact(path), np.load(path, allow_pickle=False) as archive:
        return {name.removeprefix("state.weights.") for name in archive if name.startswith("state.weights.")}
