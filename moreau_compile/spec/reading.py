"""Entries to a graph. Whatever is refused gets a stand-in, so that one pass finds every fault and no echo of one."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from moreau_compile.errors import Fault, Faults, SpecError, nearest, suggest
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.method import Method, read_constants
from moreau_compile.graph.node import Input, Node, Refused, Term, as_nodes
from moreau_compile.settings import as_mapping, read_name, shown, using_constants
from moreau_compile.spec.blocks import expand_blocks
from moreau_compile.spec.entry import Entry
from moreau_compile.spec.images import assume_images
from moreau_compile.spec.overrides import apply_overrides, apply_overrides_before_expansion
from moreau_compile.spec.sections import SECTIONS, reader_of
from moreau_compile.spec.text import read_text

KEYS = (*Method.model_fields, "inputs", "blocks", "nodes", "objective", *SECTIONS)
SPARE = "x-"
"""Top-level keys that begin so are ignored. They can hold anchors."""
_COPY = re.compile(r"node '[^']*/[^']*': |(?<=')[^' ]*/")
"""The parts of a cause that differ between the copies of a block."""

Adjust = Callable[[Any, Entry], Any]
"""Takes a section's settings and its entry, and gives the settings to keep."""
InferInputs = Callable[[Any, Sequence[Node], Sequence[Term]], tuple[Mapping[str, Input], bool]]
"""Takes the source, the nodes and the terms. Returns the inputs, and whether the first is an image with two axes."""


def read_spec(
    text: str | bytes,
    source: str,
    overrides: Mapping[str, Any],
    adjust: Adjust,
    infer: InferInputs,
    is_saved_run: bool = False,
) -> Graph:
    reader = _Reader(source, is_saved_run)
    try:
        graph = reader.read(text, overrides, adjust, infer)
    except SpecError as error:
        reader.faults.found += error.faults
    if reader.faults.found:
        raise SpecError(faults=reader.report())
    return graph


class _Reader:
    def __init__(self, source: str, is_saved_run: bool) -> None:
        self.faults = Faults()
        self.spec = Entry(None, f"{source}:1")
        self.source, self.is_saved_run = source, is_saved_run
        self.reads_images = False
        self.refused: set[str] = set()
        """The inputs and nodes that could not be read or placed."""
        self.refused_constants: set[str] = set()

    def read(self, text: str | bytes, overrides: Mapping[str, Any], adjust: Adjust, infer: InferInputs) -> Graph:
        self.spec = read_text(text, self.source, self.faults)
        if not self.spec.mapping:
            cause = "the spec is empty" if not self.spec.value else "this is not a spec"
            raise SpecError(cause, "write a mapping with `nodes` and `objective`, or start from `moreau-compile init`")
        self.spec, deferred = apply_overrides_before_expansion(self.spec, overrides, self.faults)
        self.spec = self.with_known_keys()
        constants = self.constants()
        with using_constants(constants):
            self.spec = expand_blocks(self.spec, self.faults)
            self.spec = apply_overrides(self.spec, deferred, self.faults)
            graph = Graph(constants=constants, **self.method())
            for name in filter(self.has, SECTIONS):
                with self.faults.catch(name):
                    entry = self.spec.get(name)
                    graph.sections[name] = adjust(reader_of(name).read(entry.plain()), entry)
            nodes, terms = self.nodes(), self.terms()
            inputs = self.inputs() if self.has("inputs") else self.inferred(graph, nodes, terms, infer)
        if self.reads_images or self.is_saved_run:
            # Release 0.1 took every input with two axes for an image, and saved no default pooling size.
            nodes = [assume_images(node, defaults_only=not self.reads_images) for node in nodes]
        self.build(graph, inputs, nodes, terms)
        graph.locate = self.spec.locate
        return graph

    def has(self, key: str) -> bool:
        return self.spec.get(key).value is not None

    def with_known_keys(self) -> Entry:
        """A misspelt section is reported, and then read as what it was meant to be."""
        known = {key: entry for key, entry in self.spec.mapping.items() if key in KEYS}
        for key, entry in self.spec.mapping.items():
            if key not in KEYS and not key.startswith(SPARE):
                self.faults.add(Fault(f"unknown key {shown(key)}", suggest(key, KEYS), place=entry.place))
                if meant := nearest(key, KEYS, 0.75):
                    known.setdefault(meant, entry)
        return Entry(known, self.spec.place)

    def constants(self) -> dict[str, Any]:
        constants: dict[str, Any] = {}
        with self.faults.catch("constants"):
            read_constants(self.spec.get("constants").plain(), constants)
        self.refused_constants = self.spec.get("constants").mapping.keys() - constants.keys()
        return constants

    def method(self) -> dict[str, Any]:
        settings = {}
        for key in filter(self.has, Method.model_fields.keys() - {"constants"}):
            with self.faults.catch():
                settings[key] = getattr(Method(**{key: self.spec.get(key).plain()}), key)
        return settings

    def inputs(self) -> dict[str, Input] | None:
        """None if not even their names are known."""
        entries, inputs = None, {}
        with self.faults.catch("inputs"):
            entries = as_mapping(self.spec.get("inputs").plain())
        for name, entry in (entries or {}).items():
            with self.faults.catch("inputs", name):
                inputs[name] = Input()
                self.refused.add(name)
                inputs[read_name(name)] = Input.read({} if entry is None else entry)
                self.refused.remove(name)
        return None if entries is None else inputs

    def inferred(
        self, graph: Graph, nodes: list[Node], terms: dict[int, Term], infer: InferInputs
    ) -> Mapping[str, Input] | None:
        if not self.has("data"):
            return {}
        whole = len(terms) == len(self.spec.get("objective").listed) and not self.refused
        if "data" in graph.sections and nodes and terms and whole:
            with self.faults.catch():
                inputs, self.reads_images = infer(graph.sections["data"], nodes, list(terms.values()))
                return inputs
        return None

    def nodes(self) -> list[Node]:
        listed, nodes = self.spec.get("nodes"), []
        with self.faults.catch("nodes"):
            if not self.has("nodes"):
                raise SpecError("'nodes' is missing", "list them, as in nodes: [{op: dense, features: 10}]")
            as_nodes(listed.value)
        for position, entry in enumerate(listed.items):
            name = entry.get("name").text or f"node {position + 1}"
            nodes.append(Node(Refused()).model_copy(update={"name": name}))
            with self.faults.catch("nodes", position):
                nodes[-1] = Node.read(entry.plain())
            if isinstance(nodes[-1].op, Refused):
                self.refused.add(name)
        return nodes

    def terms(self) -> dict[int, Term]:
        terms = {}
        if not (listed := self.spec.get("objective").listed):
            remedy = "add one, as in objective: {op: squared_error, target: y}"
            self.faults.add(Fault("'objective' is missing", remedy, ("objective",)))
        for position, entry in enumerate(listed):
            with self.faults.catch("objective", position):
                terms[position] = Term.read(entry.plain())
        return terms

    def build(
        self, graph: Graph, inputs: Mapping[str, Input] | None, nodes: list[Node], terms: dict[int, Term]
    ) -> None:
        if inputs is None or not nodes:
            return
        for name, declared in inputs.items():
            graph.give(name, declared.type)
        for name, declared in inputs.items():
            if declared.mask is not None:
                self.refused.add(name)
                with self.faults.catch("inputs", name, "mask"):
                    if declared.mask == name or declared.mask not in self.refused:
                        graph.check_mask(declared.mask, [declared.type])
                        self.refused.remove(name)
        with self.faults.catch("nodes"):
            graph.extend(nodes, self.refused)
        self.refused |= {str(node.name) for node in nodes} - graph.placed.keys()
        for position, term in terms.items():
            term = graph.with_inputs(term, nodes[-1].name)
            if not self.refused.intersection(name.partition(".")[0] for name in term.mentions):
                with self.faults.catch("objective", position):
                    graph.add_term(term)
        if not self.faults.found:
            graph.check(nodes)

    def report(self) -> list[Fault]:
        """The faults in the order of their lines. One in a block is told once, however often the block is used."""
        told: dict[tuple[str, str], Fault] = {}
        for fault in self.spec.locate(self.faults.found):
            words = re.findall(r"\w+", self.spec.nearest(fault.address).text)
            echo = fault.remedy == Refused.remedy or self.refused_constants.intersection(words) - {*fault.address}
            if not echo:
                told.setdefault((fault.place, _COPY.sub("", fault.cause)), fault)
        faults = list(told.values()) or self.spec.locate(self.faults.found)
        return sorted(faults, key=lambda fault: (len(fault.place) * fault.place[-1].isdigit(), fault.place))
