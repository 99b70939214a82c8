"""Changes to a spec by dotted keys, as `--set` makes them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moreau_compile.errors import Faults, SpecError, suggest
from moreau_compile.settings import shown
from moreau_compile.spec.entry import Entry, check_limits, refusal
from moreau_compile.spec.naming import names_of, op_of
from moreau_compile.spec.text import read_text

OVERRIDE = "--set "
"""How the place of an overridden entry begins."""

_NODE_LISTS = ("nodes", "body", "objective")
_RULE_BLOCKS = ("states", "weights", "running_cost")
_SHORT_FORMS = {
    **dict.fromkeys((*_RULE_BLOCKS, "rule"), "rule"),
    **dict.fromkeys((*_NODE_LISTS, "activation"), "op"),
    **dict.fromkeys(("oracle", "optimizer", "init", "bias_init", "recurrent_init"), "name"),
    "data": "source",
}
"""The key that a lone word stands for, under each key that takes one."""
_RIVALS = {("train", "epochs"): "steps", ("train", "steps"): "epochs"}
"""Keys that exclude each other, so that overriding one removes the other from the spec."""


def parse_override(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is YAML. Its scalars stay text, as they do in a spec."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals):
        raise refusal(OVERRIDE + text, "this is not an assignment", "write key=value, as in train.epochs=2")
    faults = Faults()
    entry = read_text(value, OVERRIDE + key, faults, numbered=False)
    faults.raise_any()
    return key, entry.plain()


def apply_overrides(spec: Entry, overrides: Mapping[str, Any], faults: Faults) -> Entry:
    for key, value in overrides.items():
        place, steps = f"{OVERRIDE}{key}", str(key).split(".")
        with faults.catch():
            check_limits(place, depth=len(steps))
            if not all(steps):
                raise refusal(place, "a part of this key is empty", "write names between single dots")
            try:
                spec = _Override(spec, Entry.of(value, place)).within(spec, steps, "", [*spec.get("inputs").mapping])
            except SpecError as error:
                raise SpecError(faults=Entry(None, place).locate(error.faults)) from None
    return spec


def apply_overrides_before_expansion(
    spec: Entry, overrides: Mapping[str, Any], faults: Faults
) -> tuple[Entry, dict[str, Any]]:
    """Return the changed spec, and the overrides of nodes that exist only once its blocks are expanded.

    Args:
        spec: A spec whose blocks are not expanded.
        overrides: Values by dotted key, in order. A node name with a slash is deferred, unless it names a block use.
        faults: Collects the errors.
    """
    deferred = {}
    for key, value in overrides.items():
        section, *steps = str(key).split(".")
        names = {step for step in steps if "/" in step and section == "nodes"}
        if names and not names.issubset(_list_block_uses(spec.get("nodes"), spec.get("blocks"))):
            deferred[key] = value
        else:
            spec = apply_overrides(spec, {key: value}, faults)
    return spec, deferred


def _list_block_uses(nodes: Entry, blocks: Entry) -> Iterator[str]:
    """Yield the names of the block uses among `nodes`, and of the scans whose bodies hold any."""
    block_names = {name.lower() for name in blocks.mapping}
    for node, name in zip(nodes.items, names_of(nodes.items, ()), strict=True):
        inner = list(_list_block_uses(node.get("body"), blocks))
        if inner or op_of(node) in block_names:
            yield from (name, *inner)


class _Override:
    def __init__(self, spec: Entry, value: Entry) -> None:
        self.spec, self.value = spec, value

    def within(self, entry: Entry, steps: Sequence[str], under: str, visible: list[str]) -> Entry:
        """A copy of `entry`, which lies under the key `under`, with the value at `steps`."""
        if not steps:
            return self.value
        step, rest = steps[0], steps[1:]
        if isinstance(entry.value, list):
            return self.within_list(entry, steps, under, visible)
        if under == "objective" and step in ("0", entry.get("name").text) and step not in entry.mapping:
            return self.within(entry, rest, "nodes", visible)
        entry = self.as_mapping(entry, under)
        body = entry.get("body").items
        if rest and step not in (*entry.mapping, "rules") and step in names_of(body, visible):
            step, rest = "body", steps
        if (rival := _RIVALS.get((under, step))) and not entry.get(rival).place.startswith(OVERRIDE):
            entry = Entry({key: part for key, part in entry.mapping.items() if key != rival}, entry.place)
        child = entry.mapping.get(step)
        if child is None and under == "rules" and step in _RULE_BLOCKS:
            # One setting of a node's rule changes the rule that the node has by default.
            child = self.spec.get("rules").mapping.get(step)
        return entry.having({step: self.within(child or Entry(None, self.value.place), rest, step, visible)})

    def as_mapping(self, entry: Entry, under: str) -> Entry:
        if isinstance(entry.value, dict):
            return entry
        if entry.value is None or under not in _SHORT_FORMS:
            return Entry({}, self.value.place)
        is_scale = under.endswith("init") and not entry.text.isidentifier()
        return Entry({"scale" if is_scale else _SHORT_FORMS[under]: entry}, entry.place)

    def within_list(self, entry: Entry, steps: Sequence[str], under: str, visible: list[str]) -> Entry:
        items, step = list(entry.items), steps[0]
        names = names_of(items, visible, "objective" * (under == "objective")) if under in _NODE_LISTS else []
        positions = {str(position): position for position in range(-len(items), len(items))}
        position = names.index(step) if step in names else positions.get(step)
        if position is None and under == "objective" and len(items) == 1:
            return Entry([self.within(items[0], steps, under, visible)], entry.place)
        if position is None and names and not step.lstrip("-").isdigit():
            raise SpecError(f"nothing in `{under}` is named {shown(step)}", suggest(step, names))
        if position is None:
            raise SpecError(f"`{under}` has no position {shown(step)}", f"count from 0 to {len(items) - 1}")
        inner = "nodes" if names else ""
        items[position] = self.within(items[position], steps[1:], inner, visible + names[:position])
        return Entry(items, entry.place)
