"""Gives a list of nodes their names, and an order in which each follows what it reads."""

from collections.abc import Collection, Iterable, Sequence

import networkx as nx

from moreau_compile.errors import Fault, Faults, suggest
from moreau_compile.graph.node import Node
from moreau_compile.graph.scan import CARRY, Scan


def fill_names(given: Sequence[str | None], stems: Sequence[str], visible: Iterable[str]) -> list[str]:
    """The given names, with a fresh one from its stem for each that is missing: `dense`, then `dense_2`."""
    taken, counts, names = {*visible, *given}, dict.fromkeys(stems, 1), []
    for name, stem in zip(given, stems, strict=True):
        while not name:
            candidate = stem if counts[stem] == 1 else f"{stem}_{counts[stem]}"
            name = None if candidate in taken else candidate
            counts[stem] += 1
        names.append(name)
        taken.add(name)
    return names


def fresh_name(stem: str, taken: Iterable[str]) -> str:
    return fill_names([None], [stem], taken)[0]


def with_names(nodes: Sequence[Node], visible: Collection[str]) -> list[Node]:
    """The nodes, with each that has no name called after its op, in the bodies of scans too."""
    names = fill_names([node.name for node in nodes], [node.op.label.lower() for node in nodes], visible)
    named = []
    for position, (name, node) in enumerate(zip(names, nodes, strict=True)):
        op = node.op
        if isinstance(op, Scan):
            op = op.model_copy(update={"body": tuple(with_names(op.body, [CARRY, *visible, *names[:position]]))})
        named.append(node.model_copy(update={"name": name, "op": op}))
    return named


def dependency_order(nodes: Sequence[Node], visible: Collection[str], faults: Faults) -> list[tuple[int, set[str]]]:
    """Each node's position and the names that it needs, as near to the listed order as their reading allows.

    A node that names nothing known, or lies on a cycle, is left out, and its fault goes to `faults`.
    """
    positions = {str(node.name): position for position, node in reversed(list(enumerate(nodes)))}
    order: nx.DiGraph = nx.DiGraph()
    needs, lost = [], set()
    for position, node in enumerate(nodes):
        sources = node.sources | ({node.tied_to: ("tie",)} if node.tied_to else {})
        for name, address in sources.items():
            if name not in positions and name not in visible:
                lost.add(position)
                # Within a block, nodes know each other by their short names.
                prefix = "".join(str(node.name).rpartition("/")[:2])
                others = [other.removeprefix(prefix) for other in (*visible, *positions) if other != node.name]
                remedy = suggest(name, others) if others else "declare it under `inputs`"
                faults.add(Fault(f"node '{node.name}': nothing is named '{name}'", remedy, (position, *address)))
        needs.append({*sources, *(node.op.outer_names() if isinstance(node.op, Scan) else ())})
        order.add_node(position)
        # A node that takes an earlier name is refused, or hides it, when it is added; that is no cycle.
        earlier = [name for name in needs[-1] if name in positions and not (name == node.name and name in visible)]
        order.add_edges_from((positions[name], position) for name in earlier)
    for knot in sorted(nx.strongly_connected_components(order), key=min):
        if len(knot) > 1 or order.has_edge(min(knot), min(knot)):
            cycle = [source for source, _ in nx.find_cycle(order.subgraph(knot), min(knot))]
            path = " → ".join(f"'{nodes[position].name}'" for position in (*cycle[:20], cycle[0]))
            faults.add(
                Fault(f"the nodes form a cycle: {path}", "change a `from`; a loop is a scan", (min(cycle), "from"))
            )
            lost |= knot
    order.remove_nodes_from(lost)
    return [(position, needs[position]) for position in nx.lexicographical_topological_sort(order)]
