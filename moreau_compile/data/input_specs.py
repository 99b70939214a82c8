"""The shape, dtype and role that a graph expects of each input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

import networkx as nx
import numpy as np

from moreau_compile.graph.graph import Graph
from moreau_compile.graph.scope import Placed, Scope
from moreau_compile.masks.axes import Masks, list_sources
from moreau_compile.ops.embedding import Embedding
from moreau_compile.ops.losses import Loss, aligned


@dataclass(frozen=True)
class InputSpec:
    shape: tuple[int, ...]
    dtype: np.dtype
    masks: Masks = ()
    """The mask of each axis. The padding may hold anything."""
    is_read: bool = True
    is_mask: bool = False
    is_target: bool = False
    for_output: bool = True
    """Whether the graph's output depends on it, so that prediction needs it too."""
    classes: int = 0
    """For a classifier's target: the number of scores that a label picks from."""
    binary: bool = False
    """For a classifier's target: whether each score has its own binary label."""
    vocabulary: int = 0
    """For ids: the number of rows in the embedding that reads them."""

    @property
    def is_fed(self) -> bool:
        """False for an input that nothing reads, such as an autoencoder's label."""
        return self.is_read or self.is_mask

    def is_one_hot(self, stored: tuple[int, ...]) -> bool:
        """Whether rows of shape `stored` are labels to be one-hot encoded."""
        vector = self.is_target and not self.for_output and bool(self.shape) and self.shape[-1] > 1
        return vector and not self.classes and aligned(stored, self.shape[:-1])

    def accepts(self, stored: tuple[int, ...]) -> bool:
        """Whether rows of shape `stored` reshape unambiguously to the input's shape."""
        either_is_flat = any(sum(side > 1 for side in shape) < 2 for shape in (stored, self.shape))
        reshapes = aligned(stored, self.shape) or (either_is_flat and prod(stored) == prod(self.shape))
        return reshapes or self.is_one_hot(stored)


def _iterate_nodes(scope: Scope) -> Iterator[Placed]:
    for node in scope.placed.values():
        yield node
        yield from _iterate_nodes(node.body) if node.body else ()


def build_input_specs(graph: Graph) -> dict[str, InputSpec]:
    """Return the spec of each input by name, with the features first."""
    nodes, terms = list(_iterate_nodes(graph)), list(graph.terms.values())
    masks = {value_type.mask for value_type in graph.given.values()} | {
        name for x in nodes + terms for name in x.mask_sources
    }
    upstream = nx.ancestors(graph.digraph, graph.last)
    upstream |= {value_type.mask for name, value_type in graph.given.items() if name in upstream}
    specs = {}
    for name, value_type in graph.given.items():
        readers = [node for node in nodes + terms if name in node.reads]
        losses = [term for term in terms if name in term.reads[1:]]
        classifier = next((t for t in losses if isinstance(op := t.declaration.op, Loss) and op.classifies), None)
        binary = classifier is not None and aligned(classifier.context.shape, value_type.shape)
        embeddings = [op for node in readers if isinstance(op := node.declaration.op, Embedding)]
        specs[name] = InputSpec(
            value_type.shape,
            np.dtype(value_type.dtype(graph.method.dtype)),
            masks=value_type.masks if value_type.mask else _find_common_masks(graph, name),
            is_read=bool(readers),
            is_mask=name in masks,
            is_target=bool(losses),
            for_output=name in upstream,
            classes=classifier.context.shape[-1] if classifier and not binary else 0,
            binary=binary,
            vocabulary=min((op.vocabulary for op in embeddings), default=0),
        )
    return dict(sorted(specs.items(), key=lambda item: item[1].is_mask or not item[1].for_output))


def _list_read_masks(scope: Scope, nodes: Iterable[Placed], name: str) -> Iterator[Masks]:
    """Yield the masks under which each of `nodes`, or of the nodes in their bodies, reads the input `name`."""
    for node in nodes:
        if (home := scope.home_of(name)) and not home.parent:
            yield from (x.masks for read, x in zip(node.reads, node.context.types, strict=False) if read == name)
        if node.body:
            yield from _list_read_masks(node.body, node.body.placed.values(), name)


def _find_common_masks(graph: Graph, name: str) -> Masks:
    """Return the masks that cover an axis of the input `name` in every node that reads it."""
    readings = _list_read_masks(graph, [*graph.placed.values(), *graph.terms.values()], name)
    return tuple(
        masks[0] if len(set(masks)) == 1 and name not in list_sources(masks) else None
        for masks in zip(*readings, strict=True)
    )


def find_output_target(graph: Graph) -> str | None:
    """Return the input that the graph's output, or else its first term with a target, is compared with."""
    terms = sorted(graph.terms.values(), key=lambda term: term.reads[0] != graph.last)
    return next((name for term in terms for name in term.reads[1:] if name in graph.given), None)
