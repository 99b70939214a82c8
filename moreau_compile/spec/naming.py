"""The names that a list of nodes will get, known before any of them is read."""

from collections.abc import Iterable, Sequence

from moreau_compile.errors import nearest
from moreau_compile.graph.ordering import fill_names
from moreau_compile.spec.entry import Entry


def op_of(node: Entry) -> str:
    return (node.text or node.get("op").text).strip().lower()


def as_node(node: Entry) -> Entry:
    """A node that is written as its op alone, as a mapping."""
    return Entry({"op": node}, node.place) if node.text else node


def names_of(nodes: Sequence[Entry], visible: Iterable[str], stem: str = "") -> list[str]:
    stems = [stem or op_of(node).replace(".", "_") or "node" for node in nodes]
    return fill_names([_given_name(node) for node in nodes], stems, visible)


def _given_name(node: Entry) -> str | None:
    """A misspelt `name` key still names its node, so that those who read the node are not refused as well."""
    misspelt = (key for key in node.mapping if sorted(key.lower()) == sorted("name") or nearest(key, ["name"], 0.85))
    return node.get("name" if "name" in node.mapping else next(misspelt, "name")).text or None
