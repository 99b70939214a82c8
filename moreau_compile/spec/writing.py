"""A graph as the text of a spec that loads to the same graph."""

from collections.abc import Mapping
from typing import Any

import yaml

from moreau_compile.errors import SpecError, inside
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.node import Input
from moreau_compile.graph.scope import Placed, Scope
from moreau_compile.ops.pooling import Pool
from moreau_compile.settings import shown


def dumps(graph: Graph) -> str:
    """The spec with its blocks expanded, its overrides applied, every node named and every default left out."""
    try:
        return yaml.dump(written(graph), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
    except yaml.representer.RepresenterError as error:
        raise SpecError(f"a spec cannot hold {shown(error.args[-1])}", "use numbers, text and lists") from None


def written(graph: Graph) -> dict[str, Any]:
    """What `dumps` writes, as mappings, lists and scalars."""
    method = graph.method.written()
    late = {key: method.pop(key) for key in ("alpha", "oracle") if key in method}
    inputs = {
        name: Input(shape=kind.shape, dtype=kind.kind, mask=kind.mask).written() for name, kind in graph.given.items()
    }
    terms = [_declaration(graph, term, graph.last) for term in graph.terms.values()]
    if list(graph.terms) == ["objective"]:
        del terms[0]["name"]
    parts = {"nodes": _nodes(graph), "objective": terms[0] if len(terms) == 1 else terms}
    sections = {name: settings.written() for name, settings in graph.sections.items()}
    return method | ({"inputs": inputs} if inputs or "data" in sections else {}) | parts | late | sections


def _nodes(scope: Scope) -> list[dict[str, Any]]:
    previous = [next(iter(scope.given), None), *scope.listed]
    return [_declaration(scope, scope.placed[n], before) for n, before in zip(scope.listed, previous, strict=False)]


def _declaration(scope: Scope, placed: Placed, previous: str | None) -> dict[str, Any]:
    declaration = placed.declaration
    with inside(about=f"node '{placed.name}'"):
        entry: dict[str, Any] = declaration.written()
    if scope.with_inputs(declaration.model_copy(update={"inputs": None}), previous).inputs == declaration.inputs:
        del entry["from"]
    if isinstance(declaration.op, Pool) and len(placed.context.shape) == 2:
        # The default size is ambiguous on two axes, so it is written out.
        entry["size"] = list(declaration.op.size)
    return entry | ({"body": _nodes(placed.body)} if placed.body else {})


class _Dumper(yaml.SafeDumper):
    """Writes a mapping or a list on one line where it is short, as people do."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        short = len(str(mapping)) < 110 and "nodes" not in mapping
        return super().represent_mapping(tag, mapping, short)

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, Mapping) for item in sequence))
