"""Expands each use of a block into ordinary nodes named `use/inner`.

A block's own nodes are expanded first, under their short names, and then renamed as a whole.
"""

from collections.abc import Sequence

from moreau_compile.errors import Fault, Faults, SpecError, nearest
from moreau_compile.graph.node import Options, Refused
from moreau_compile.graph.scan import CARRY
from moreau_compile.ops import OPS
from moreau_compile.settings import as_mapping, count, read_name
from moreau_compile.spec.entry import Entry, check_limits, refusal
from moreau_compile.spec.naming import as_node, names_of, op_of
from moreau_compile.spec.parameters import Block, arguments_of, filled
from moreau_compile.spec.renaming import renamed, with_sources

MAX_NODES = 10_000
MAX_NESTING = 16


class _PastLimit(Exception):
    """Carries a refusal past the gathering of faults, because going on would only meet it again."""


def expand_blocks(spec: Entry, faults: Faults) -> Entry:
    """The spec with no use of a block left in it, and with a name on every node."""
    expander = _Expander(spec.get("blocks"), faults)
    if not spec.get("nodes").items:
        return spec
    try:
        nodes, ends, last = expander.expand(spec.get("nodes"), list(spec.get("inputs").mapping) or ["input"], ())
    except _PastLimit as stop:
        raise stop.args[0] from None
    changed = {"nodes": Entry(nodes, spec.get("nodes").place)}
    if ends and (terms := spec.get("objective").listed):
        terms = [renamed(with_sources(term, last), ends) for term in terms]
        changed["objective"] = Entry(terms, spec.get("objective").place)
    return spec.having(changed)


class _Expander:
    def __init__(self, blocks: Entry, faults: Faults) -> None:
        self.faults, self.node_count, self.size = faults, 0, 0
        self.blocks: dict[str, tuple[Entry, Block] | None] = {}
        """None for a block that was refused."""
        with faults.catch("blocks"):
            as_mapping({} if blocks.value is None else blocks.plain())
        for name, entry in blocks.mapping.items():
            taken = name.lower() in OPS or name.lower() in self.blocks
            self.blocks[name.lower()] = None
            with faults.catch("blocks", name):
                if taken:
                    raise SpecError(f"an op or a block is already named '{name}'", "rename this block")
                self.blocks[read_name(name).lower()] = entry, Block.read(entry.plain())

    def expand(
        self, listed: Entry, given: Sequence[str], within: tuple[str, ...], inputs: Sequence[str] = ()
    ) -> tuple[list[Entry], dict[str, str], str]:
        """The nodes, the node that each use's name stands for, and the name that the last was listed under.

        `given` holds the names from outside, of which the first node reads the first. `within` holds the blocks
        and scans around the list, and `inputs` the inputs of the nearest block.
        """
        nodes = [as_node(node) for node in listed.items]
        self.charge(listed.place, sum(op_of(node) not in self.blocks for node in nodes), 0, len(within))
        names = names_of(nodes, given)
        uses = {name: op_of(node) for name, node in zip(names, nodes, strict=True) if op_of(node) in self.blocks}
        expanded: list[Entry] = []
        ends: dict[str, str] = {}
        for position, (name, node, previous) in enumerate(zip(names, nodes, [given[0], *names], strict=False)):
            if op_of(node) in self.blocks:
                members = [_refused(name, node)]
                with self.faults.catch():
                    if names.count(name) > 1 or name in given:
                        raise refusal(node.place, f"the name '{name}' is used twice", "rename one of them")
                    members = self.use(node, name, previous, uses, within)
                ends[name] = members[-1].get("name").text
                expanded += members
                continue
            if inputs or previous in uses:
                node = with_sources(node, previous, inputs)
            if node.get("body").items:
                body, *_ = self.expand(node.get("body"), [CARRY, *given, *names[:position]], (*within, ""), inputs)
                node = node.having({"body": Entry(body, node.get("body").place)})
            expanded.append(self.named(node, name))
        return [renamed(node, ends) for node in expanded] if ends else expanded, ends, names[-1]

    def named(self, node: Entry, name: str) -> Entry:
        op = op_of(node)
        if self.blocks and op not in OPS and (meant := nearest(op, [*OPS, *self.blocks])) in self.blocks:
            self.faults.add(Fault(f"unknown op '{op}'", f"did you mean '{meant}'?", place=node.get("op").place))
            return _refused(name, node)
        unnamed = node.mapping and node.get("name").value is None
        return node.having({"name": Entry(name, node.place)}) if unnamed else node

    def use(self, use: Entry, name: str, previous: str, uses: dict[str, str], within: tuple[str, ...]) -> list[Entry]:
        kind = op_of(use)
        if (definition := self.blocks[kind]) is None:
            return [_refused(name, use)]
        if kind in within:
            path = " → ".join(filter(None, (*within[within.index(kind) :], kind)))
            raise refusal(use.place, f"a block uses itself: {path}", "give the use a `repeat`, or write a scan")
        entry, block = definition
        self.charge(use.place, 0, entry.size, len(within))
        template = filled(entry.get("nodes"), arguments_of(use, entry))
        sources = use.get("from").listed or [Entry(previous, use.place)]
        suffixes = _checked_repeats(use, name, block, uses)
        members: list[Entry] = []
        for suffix in suffixes:
            self.charge(use.place, 0, template.size, len(within))
            nodes, *_ = self.expand(template, block.inputs, (*within, kind), block.inputs)
            if "from" in use.mapping and not members and not nodes[0].mapping.keys() & {"from", "carry_shape"}:
                nodes[0] = nodes[0].having({"from": Entry(block.inputs[0], use.get("from").place)})
            short = [node.get("name").text for node in nodes]
            if clash := next((node for node in nodes if node.get("name").text in block.inputs), None):
                raise refusal(clash.place, "this node has the name of the block's input", "rename it")
            names: dict[str, str | Entry] = {inner: f"{name}{suffix}/{inner}" for inner in short}
            names |= zip(block.inputs, sources, strict=True)
            for inner, node in zip(short, nodes, strict=True):
                node = _inheriting(renamed(node, names), use, f"{suffix}/{inner}")
                members.append(node.having({"name": Entry(names[inner], node.get("name").place)}))
            sources = [members[-1].get("name"), *sources[1:]]
        return members

    def charge(self, place: str, nodes: int, size: int, nesting: int) -> None:
        self.node_count, self.size = self.node_count + nodes, self.size + size
        try:
            check_limits(place, self.size)
            if self.node_count > MAX_NODES or nesting > MAX_NESTING:
                limit = f"{MAX_NESTING} nested blocks and scans" if nesting > MAX_NESTING else f"{MAX_NODES:,} nodes"
                raise refusal(place, f"the graph is past the limit of {limit}", "use one scan for repeated layers")
        except SpecError as error:
            raise _PastLimit(error) from None


def _checked_repeats(use: Entry, name: str, block: Block, uses: dict[str, str]) -> list[str]:
    """What each repeat adds to the use's name. The use's other keys are checked here, once for all its nodes."""
    faults, repeats = Faults(), 1
    with faults.catch("repeat", about="repeat"):
        repeats = count(use.get("repeat").plain()) if "repeat" in use.mapping else 1
        if repeats > MAX_NODES:
            raise SpecError(f"{repeats} is past the limit of {MAX_NODES:,} nodes", "use one scan for repeated layers")
    with faults.catch("name"):
        read_name(use.get("name").plain() or name)
    with faults.catch():
        tie = Options(**{key: use.get(key).plain() for key in Options.model_fields if key in use.mapping}).tie
        if tie is not None and (tie == name or uses.get(tie) != uses[name]):
            raise SpecError(f"'{tie}' is not another use of this block", "name one in the same list of nodes", "tie")
    sources = use.get("from").listed
    if (len(sources) or 1) != len(block.inputs) or not all(source.text for source in sources):
        faults.add(Fault(f"the block reads {', '.join(block.inputs)}", "give one name for each in `from`", ("from",)))
    if faults.found:
        raise SpecError(faults=use.locate(faults.found))
    return [f"/{number + 1}" for number in range(repeats)] if "repeat" in use.mapping else [""]


def _inheriting(node: Entry, use: Entry, suffix: str) -> Entry:
    """The node with the use's options, below any that an inner use gave it."""
    offered = {key: use.get(key) for key in Options.model_fields if use.get(key).value is not None}
    if not offered:
        return node
    if "tie" in offered:
        offered["tie"] = Entry(offered["tie"].text + suffix, offered["tie"].place)
    inner = node.get("inherited")
    rules = use.get("rules").having(inner.get("rules").mapping)
    return node.having({"inherited": Entry(offered | inner.mapping | {"rules": rules}, use.place)})


def _refused(name: str, node: Entry) -> Entry:
    return Entry.of({"name": name}, node.place).having({"op": Entry(Refused(), node.place)})
