"""Writes docs/spec-reference.md from the schema: `python -m moreau_compile.spec.reference [FILE]`."""

import re
import sys
from pathlib import Path

import yaml

from moreau_compile.expressions.syntax import FUNCTIONS
from moreau_compile.settings import count
from moreau_compile.spec.schema import Schema, json_schema

_OPENING = """# Spec reference

Every key of a spec. [The spec language](spec.md) explains how they fit together. This page is generated from the
settings classes by `python -m moreau_compile.spec.reference`. A value in `code` that has a heading below takes the
keys under that heading. Keys in bold are required. A count is a whole number from 1 to 2,147,483,647."""

_FIRST = ("input", "node", "term", "rules", "rule", "oracle", "block")


def reference() -> str:
    schema = json_schema()
    definitions = schema["$defs"]
    parts = [_OPENING, "## The top level", _table(schema)]
    for name in [*_FIRST, *(name for name in definitions if name not in _FIRST)]:
        definition = definitions[name]
        parts += [f"## {name}", definition.get("description", "")]
        if "anyOf" not in definition:
            parts.append(_table(definition))
        elif name in ("node", "term"):
            parts += ["It also takes the keys of [its op](#ops).", _table(definition["anyOf"][1], without="op")]
        elif name == "activation":
            parts.append(f"`none`, or one of these [ops](#ops): {definition['anyOf'][0]['title']}.")
        else:
            parts += _members(definition)
    functions = ", ".join(f"`{name}`" for name in sorted(FUNCTIONS))
    parts += ["## Ops", *_members(definitions["node"]), "## Functions in expressions", functions]
    return "\n\n".join(filter(None, parts)) + "\n"


def _members(definition: Schema) -> list[str]:
    """The keys that all members share, and then each member's own."""
    cases = definition["anyOf"][1]["allOf"]
    keys = [case["then"]["properties"] for case in cases]
    shared = {key: value for key, value in keys[0].items() if all(other.get(key) == value for other in keys)}
    chooser = cases[0]["if"]["required"][0]
    parts = [f"Choose one with `{chooser}`, or write its name alone.", _table({"properties": shared, "required": []})]
    sections: dict[tuple[str, str], list[str]] = {}
    for case, own in zip(cases, keys, strict=True):
        table = _table(case["then"] | {"properties": {key: own[key] for key in own if key not in shared}})
        sections.setdefault((case["then"].get("description", ""), table), []).append(case["title"])
    for (description, table), names in sections.items():
        parts += [f"### {', '.join(names)}", description, table or "No keys of its own." * (not description)]
    return parts


def _table(schema: Schema, without: str = "") -> str:
    rows = []
    for key, value in schema["properties"].items():
        if value is not True and key != without:
            written = yaml.safe_dump([value["default"]], default_flow_style=True)[1:-2] if "default" in value else ""
            name = f"**`{key}`**" if key in schema["required"] else f"`{key}`"
            cells = (
                name,
                value["title"].replace(vars(count)["allowed"], "a count"),
                written and f"`{written}`",
                value.get("description", ""),
            )
            rows.append("| " + " | ".join(re.sub(r"\|", r"\\|", cell) for cell in cells) + " |")
    return "\n".join(["| key | value | default | notes |", "|---|---|---|---|", *rows]) if rows else ""


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else "docs/spec-reference.md").write_text(reference(), encoding="utf-8")
