"""Rewrites the names by which nodes and terms read each other."""

import re
from collections.abc import Mapping, Sequence

from moreau_compile.graph.scan import CARRY
from moreau_compile.spec.entry import Entry, refusal
from moreau_compile.spec.naming import op_of


def mentions(node: Entry, name: str) -> bool:
    """Whether the node is an `expr` whose expression holds this name."""
    return op_of(node) == "expr" and name in re.findall(r"\w+", " ".join(e.text for e in node.get("expr").listed))


def with_sources(node: Entry, previous: str, others: Sequence[str] = ()) -> Entry:
    """An `expr` may name the node before it, or one of `others`, without `from`. Renaming needs them listed."""
    named = [name for name in (previous, *others) if mentions(node, name)]
    if not named:
        return node
    given = node.get("from")
    sources = [Entry(previous, node.place)] if given.value is None else given.listed
    sources = sources + [Entry(n, node.place) for n in others if n in named and all(n != s.text for s in sources)]
    return node.having({"from": Entry(sources, given.place)})


def renamed(node: Entry, names: Mapping[str, str | Entry], hidden: frozenset[str] = frozenset()) -> Entry:
    """The node reading `names[name]` wherever it read `name`. `hidden` holds the names of the bodies around it."""

    def changes(source: Entry) -> bool:
        return source.text in names and source.text not in hidden

    def new(source: Entry) -> Entry:
        if source.items:
            return Entry([new(item) for item in source.items], source.place)
        if not changes(source):
            return source
        target = names[source.text]
        target = target if isinstance(target, Entry) else Entry(target, source.place)
        if target.text in hidden:
            cause = f"'{source.text}' stands for '{target.text}', which means something else in this scan"
            raise refusal(source.place, cause, "give the node outside the scan another name")
        return target

    changed = {key: new(entry) for key, entry in node.mapping.items() if key in ("from", "along", "target", "tie")}
    sources = node.get("from").listed
    if op_of(node) == "expr" and any(map(changes, sources)):
        given = node.get("names").listed
        short = [Entry(source.text.rpartition(".")[2], source.place) for source in sources[len(given) :]]
        changed["names"] = Entry(given + short, node.place)
    if node.get("inherited").mapping:
        changed["inherited"] = renamed(node.get("inherited"), names, hidden)
    if body := node.get("body").items:
        own = hidden | {CARRY, *(inner.get("name").text for inner in body)}
        changed["body"] = Entry([renamed(inner, names, own) for inner in body], node.get("body").place)
    return node.having(changed) if changed else node
