"""A block's definition, and the filling in of its `$parameters`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from moreau_compile.errors import Fault, Faults, SpecError, suggest
from moreau_compile.graph.node import Options, as_nodes
from moreau_compile.settings import Name, Names, Settings
from moreau_compile.spec.entry import CHARACTERS_PER_VALUE, Entry, check_limits, refusal

USE_KEYS = ("op", "name", "from", "repeat", *Options.model_fields)

_PARAMETER = re.compile(r"\$(\w+)")


class Block(Settings):
    """A list of nodes that a node can use as its `op`."""

    nodes: Annotated[tuple[Any, ...], BeforeValidator(as_nodes)]
    parameters: dict[Name, Any] = {}  # noqa: RUF012
    """Each with its default, or empty if every use must give it. The nodes write it as `$name`."""
    inputs: Names = ("input",)
    """The names by which the nodes read what the use has in `from`."""

    @model_validator(mode="after")
    def _names_are_free(self) -> Self:
        for name in self.parameters:
            if name in USE_KEYS or not name.isidentifier():
                remedy = f"use a word other than {', '.join(USE_KEYS)}"
                raise SpecError(f"'{name}' cannot be a parameter", remedy, "parameters", name)
        if not self.inputs or len(set(self.inputs)) < len(self.inputs):
            raise SpecError("a block needs inputs with different names", "list one or more", "inputs")
        return self


def arguments_of(use: Entry, block: Entry) -> dict[str, Entry]:
    """The value of each parameter. A default may name the parameters before it."""
    parameters, faults = block.get("parameters").mapping, Faults()
    unknown = {key: suggest(key, [*parameters, *USE_KEYS]) for key in use.mapping.keys() - {*parameters, *USE_KEYS}}
    for key, remedy in sorted(unknown.items()):
        faults.add(Fault(f"the block has no parameter '{key}'", remedy, place=use.get(key).place))
    for name, default in parameters.items():
        if default.value is None and name not in use.mapping and f"did you mean '{name}'?" not in unknown.values():
            faults.add(Fault(f"the block's parameter '{name}' is missing", "add it", place=use.place))
    faults.raise_any()
    arguments: dict[str, Entry] = {}
    for name, default in parameters.items():
        arguments[name] = use.mapping.get(name) or filled(default, arguments)
    return arguments


def filled(entry: Entry, arguments: Mapping[str, Entry]) -> Entry:
    """`$name` alone becomes the argument, whatever its kind; within longer text the argument is bracketed."""
    if entry.mapping:
        return Entry({key: filled(part, arguments) for key, part in entry.mapping.items()}, entry.place)
    if entry.items:
        return Entry([filled(part, arguments) for part in entry.items], entry.place)
    if not (names := _PARAMETER.findall(entry.text)):
        return entry
    for name in names:
        if name not in arguments:
            remedy = suggest(name, arguments) if arguments else "declare it under `parameters`"
            raise refusal(entry.place, f"the block has no parameter '{name}'", remedy)
    if _PARAMETER.fullmatch(entry.text):
        return arguments[names[0]]
    texts = {name: _as_text(arguments[name]) for name in set(names)}
    check_limits(entry.place, sum(len(texts[name]) for name in names) // CHARACTERS_PER_VALUE)
    return Entry(_PARAMETER.sub(lambda match: texts[match[1]], entry.text), entry.place)


def _as_text(argument: Entry) -> str:
    if argument.items:
        return f"[{', '.join(map(_as_text, argument.items))}]"
    text = str(argument.plain())
    return text if re.fullmatch(r"[\w.]+", text) else f"({text})"
