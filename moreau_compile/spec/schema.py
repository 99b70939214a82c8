"""The JSON Schema of a spec, made from the settings classes and the registries, so that plugins appear in it.

It describes a spec as an editor parses it: `1e-3` and `1/500` may arrive as text, and `010` as a number. Each
fragment's `title` says in words what it accepts, for the reference.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from moreau_compile.graph.method import Method
from moreau_compile.graph.node import Input, Node, Options, Term
from moreau_compile.ops.base import OPS
from moreau_compile.ops.initializers import Weight
from moreau_compile.settings import Count, Named, Names, Registry, Settings, as_tuple, plain
from moreau_compile.spec.parameters import Block
from moreau_compile.spec.reading import SPARE
from moreau_compile.spec.sections import SECTIONS, reader_of

Schema = dict[str, Any]

_SCALAR = ["string", "number", "boolean"]


def json_schema() -> Schema:
    return _Builder().spec()


class _Builder:
    def __init__(self) -> None:
        self.definitions: dict[str, Schema] = {}

    def spec(self) -> Schema:
        term = self.of(Term)
        keys = self.fields(Method) | {
            "inputs": _mapping(self.of(Input | None)) | {"description": "Left out, they are inferred from `data`."},
            "blocks": _mapping(self.of(Block)),
            "nodes": {"type": "array", "minItems": 1, "items": self.of(Node), "title": "list of nodes"},
            "objective": _one_or_list(term),
            **{name: self.of(reader_of(name)) for name in SECTIONS},
        }
        required = ["nodes", "objective"]
        # A section that holds only comments is null.
        keys = {key: schema if key in required else _nullable(schema) for key, schema in keys.items()}
        return {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "title": "A moreau-compile spec",
            **_object(keys, required),
            "patternProperties": {f"^{SPARE}": {}},
            "$defs": self.definitions,
        }

    def of(self, kind: Any, marks: Sequence[Any] = ()) -> Schema:
        """The schema of a field's type. `marks` are its validators."""
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Annotated:
            return self.of(arguments[0], [*marks, *arguments[1:]])
        readers = [mark.func for mark in marks if hasattr(mark, "func")]
        if marked := next((reader for reader in readers if hasattr(reader, "allowed")), None):
            if options := list(marked.options):
                return _word(options) if not marked.allowed else _any_of([_word(options), _number(marked.allowed)])
            return _number(marked.allowed)
        if origin in (Union, UnionType):
            schema = _any_of([self.of(part, marks) for part in arguments if part is not NoneType])
            return _nullable(schema) if NoneType in arguments else schema
        if origin is Literal:
            return _word(arguments)
        if origin in (tuple, list):
            item = self.of(arguments[0])
            listed = {"type": "array", "items": item, "title": f"list, each {item['title']}"}
            return _one_or_list(item) if readers and arguments[0] is not Node else listed
        if origin is dict:
            return _mapping(self.of(arguments[1]))
        if isinstance(kind, Registry) or (isinstance(kind, type) and issubclass(kind, Settings)):
            return self.reference(kind)
        if kind is bool:
            return {"anyOf": [{"type": "boolean"}, _word(["yes", "no", "on", "off"])], "title": "true or false"}
        if kind in (int, float):
            return _number("a whole number" if kind is int else "a number")
        if isinstance(kind, type) and kind is not Any:
            return {"type": _SCALAR + ["array"] * any(r is not as_tuple for r in readers), "title": "text"}
        return {"title": "a number or a list" if readers else "any value"}

    def reference(self, kind: Any) -> Schema:
        name = kind.noun if isinstance(kind, Registry) else kind.__name__.lower()
        if name not in self.definitions:
            self.definitions[name] = {}
            self.definitions[name] = self.definition(kind)
        return {"$ref": f"#/$defs/{name}", "title": f"`{name}`"}

    def definition(self, kind: Any) -> Schema:
        if isinstance(kind, Registry):
            return self.named(kind, kind)
        if issubclass(kind, Named):
            return self.named(
                kind.registry, {k: member for k, member in kind.registry.items() if issubclass(member, kind)}
            )
        if kind in (Node, Term):
            return self.declaration(kind)
        extra = kind.model_config.get("extra") == "allow"
        schema = _object(self.fields(kind), _required(kind), extra) | _described(kind)
        # A class that reads its own entry takes a short form too.
        if kind.read.__func__ is not vars(Settings)["read"].__func__:
            schema["type"] = ["object", "array", *_SCALAR]
        elif kind is Weight:
            schema["type"] = ["object", "null"]
        return schema

    def named(self, registry: Registry[Any], members: dict[str, Any], beside: Schema | None = None) -> Schema:
        """A name alone, or a mapping of the name, that member's settings and the keys `beside` them."""
        cases = []
        for name, member in members.items():
            keys = dict.fromkeys([registry.key, *(beside or ())], True) | self.fields(member)
            chosen = {"properties": {registry.key: _word([name])}, "required": [registry.key], "type": "object"}
            cases.append({"if": chosen, "then": _object(keys, _required(member)) | _described(member), "title": name})
        bare = _word([name for name, member in members.items() if not _required(member)])
        keys = {registry.key: _word(members)} | (beside or {})
        mapping = _object(keys, [registry.key], extra=True) | {"allOf": cases}
        return {"anyOf": [bare, mapping, *[_word(["none", "linear"])] * (registry is OPS and not beside)]}

    def declaration(self, kind: type[Settings]) -> Schema:
        beside = self.fields(kind, skip=("op", "inherited"))
        schema = self.named(OPS, OPS, beside) | _described(kind)
        if kind is Node:
            # Any other op may be a block, whose parameters are further keys.
            keys = {"op": {"type": "string"}, "name": self.of(str), "from": self.of(Names), "repeat": self.of(Count)}
            use = _object(keys | self.fields(Options), ["op"], extra=True)
            other = {"not": {"anyOf": [_word(OPS), _object({"op": _word(OPS)}, ["op"], extra=True)]}}
            schema["anyOf"].append(use | other | {"type": ["object", "string"]})
        return schema

    def fields(self, kind: type[Settings], skip: Sequence[str] = ()) -> Schema:
        notes = {name: note for base in reversed(kind.__mro__) for name, note in _field_notes(base).items()}
        return {
            field.alias or name: self.of(field.annotation, field.metadata)
            | ({"description": note} if (note := field.description or notes.get(name)) else {})
            | _default(field)
            for name, field in kind.model_fields.items()
            if name not in skip
        }


def _object(keys: Schema, required: Sequence[str], extra: bool = False) -> Schema:
    return {"type": "object", "properties": keys, "required": list(required), "additionalProperties": extra}


def _mapping(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value, "title": f"mapping of names, each to {value['title']}"}


def _one_or_list(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}], "title": f"{item['title']}, or a list of them"}


def _any_of(parts: list[Schema]) -> Schema:
    return parts[0] if len(parts) == 1 else {"anyOf": parts, "title": " or ".join(part["title"] for part in parts)}


def _nullable(schema: Schema) -> Schema:
    notes = {key: schema[key] for key in ("title", "description", "default") if key in schema}
    return {"anyOf": [{key: schema[key] for key in schema if key not in notes}, {"type": "null"}]} | notes


def _number(allowed: str) -> Schema:
    return {"type": ["number", "string"], "title": allowed}


def _word(options: Iterable[Any]) -> Schema:
    """The enum lets an editor complete the word, and the pattern accepts it in any letter case."""
    words = [str(option) for option in options]
    pattern = "|".join("".join(f"[{c}{c.upper()}]" if c.islower() else re.sub(r"\W", ".", c) for c in w) for w in words)
    title = ", ".join(f"`{word}`" for word in words)
    return {"type": "string", "anyOf": [{"enum": words}, {"pattern": f"^({pattern})$"}], "title": title}


def _required(kind: type[Settings]) -> list[str]:
    return [field.alias or name for name, field in kind.model_fields.items() if field.is_required()]


def _default(field: FieldInfo) -> Schema:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    return {} if default is None or plain(default) in ([], {}) else {"default": plain(default)}


def _described(kind: type) -> Schema:
    return {"description": inspect.cleandoc(kind.__doc__)} if kind.__doc__ else {}


@cache
def _field_notes(kind: type) -> dict[str, str]:
    """The docstring under each field. Pydantic can read these too, but at a cost to every import."""
    try:
        source = ast.parse(textwrap.dedent(inspect.getsource(kind)) if issubclass(kind, Settings) else "")
    except OSError, TypeError, SyntaxError:
        return {}
    body = [statement for part in source.body if isinstance(part, ast.ClassDef) for statement in part.body]
    notes = {}
    for pair in pairwise(body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(note))):
                notes[name] = " ".join(note.split())
    return notes
