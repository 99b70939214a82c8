"""YAML text to entries. No value is constructed: scalars stay text, and each setting reads its own."""

from dataclasses import replace
from typing import Any

import yaml

from moreau_compile.errors import Fault, Faults
from moreau_compile.settings import shown
from moreau_compile.spec.entry import MAX_DEPTH, Entry, check_limits, refusal

MAX_BYTES = 8_000_000

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_STANDARD + name for name in ("str", "int", "float", "bool", "seq", "map")}
_NULLS = ("", "~", "null", "Null", "NULL")


def read_text(text: str | bytes, source: str, faults: Faults, numbered: bool = True) -> Entry:
    """Faults that leave the rest readable go to `faults`; others are raised. Places are `source:line`."""
    return _Reader(source, faults, numbered).read(text if isinstance(text, bytes) else text.encode(errors="replace"))


class _Reader:
    def __init__(self, source: str, faults: Faults, numbered: bool) -> None:
        self.source, self.faults, self.numbered = source, faults, numbered
        self.converted: dict[yaml.Node, Entry | None] = {}
        self.merged = 0

    def at(self, line: int) -> str:
        return f"{self.source}:{line + 1}" if self.numbered else self.source

    def note(self, node: yaml.Node, cause: str, remedy: str) -> None:
        self.faults.add(Fault(cause, remedy, place=self.at(node.start_mark.line)))

    def read(self, data: bytes) -> Entry:
        if len(data) > MAX_BYTES:
            cause = f"the spec is past the limit of {MAX_BYTES // 10**6} MB"
            raise refusal(self.at(0), cause, "use blocks for repeated nodes, and keep data in a file of its own")
        try:
            self.measure(data)
            root = yaml.compose(data, _Loader)
        except yaml.reader.ReaderError as error:
            line = data[: error.position].count(b"\n")
            raise refusal(self.at(line), f"this is not plain text: {error.reason}", "save it as UTF-8") from None
        except yaml.MarkedYAMLError as error:
            raise self.syntax_error(error, data) from None
        return Entry(None, self.at(0)) if root is None else self.entry(root)

    def measure(self, data: bytes) -> None:
        """The C composer recurses without a limit, so the parser, which does not recurse, goes first."""
        depth = 0
        for size, event in enumerate(yaml.parse(data, _Loader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if size % 1024 == 0 or isinstance(event, yaml.CollectionStartEvent):
                # A value takes at most three events: its key, its start and its end.
                check_limits(self.at(event.start_mark.line if event.start_mark else 0), size // 3, depth)

    def syntax_error(self, error: yaml.MarkedYAMLError, data: bytes) -> Exception:
        context, problem = error.context or "", error.problem or ""
        # An unclosed bracket or quote is noticed lines after the one to mend.
        unclosed = any(word in context for word in ("flow", "quoted", "simple key"))
        mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
        place = self.at(line := mark.line if mark else 0)
        if "nesting depth" in problem:
            # Newer releases of libyaml have a limit of their own, which their look-ahead can meet before ours.
            check_limits(place, depth=MAX_DEPTH + 1)
        remedies = {
            "undefined alias": "define it earlier with &name, or put the value in quotes",
            "an alias": "quote an expression that holds [ ] or , and any value that starts with *",
            "anchor": "give each anchor its own name, and quote a value that starts with * or &",
            "single document": "keep one spec in a file",
            "escape": "write backslashes inside single quotes",
            "quoted": "close the quotes",
            "flow": "close each bracket, separate items with commas, and quote an expression that holds [ ] or ,",
            "tab": "indent with spaces",
            "cannot start": "indent with spaces, not tabs, and quote a value that starts with @, % or `",
        }
        usual = "line up the indentation, put a space after each key's colon, and quote a value that holds : or [ ]"
        remedy = next((remedy for word, remedy in remedies.items() if word in context + problem), usual)
        # A no-break space makes its line a scalar, which fails only on the next one.
        near = data.decode(errors="ignore").splitlines()[max(line - 1, 0) : line + 1]
        if any("\xa0" in text.partition("#")[0] for text in near):
            remedy = "replace the no-break space (U+00A0) on this line, or the one before, with a plain space"
        elif any(text.startswith("```") for text in near):
            remedy = "remove the lines of ``` around the spec"
        cause = ", ".join(filter(None, [context, problem])).replace("; ", ", ")
        return refusal(place, f"this is not valid YAML: {cause}", remedy)

    def entry(self, node: yaml.Node) -> Entry:
        place = self.at(node.start_mark.line)
        if node.tag not in _PLAIN_TAGS:
            cause = f"the tag {shown(node.tag.replace(_STANDARD, '!!'))} is not allowed"
            raise refusal(place, cause, "remove it: a spec holds only plain values and never runs code")
        if isinstance(node, yaml.ScalarNode):
            return Entry(None if not node.style and node.value in _NULLS else node.value, place)
        if node not in self.converted:
            self.converted[node] = None
            value = self.mapping(node) if isinstance(node, yaml.MappingNode) else self.sequence(node)
            self.converted[node] = Entry(value, place)
        if (entry := self.converted[node]) is None:
            raise refusal(place, "this value holds an alias of itself", "remove the alias; a loop is a scan")
        return entry

    def sequence(self, node: yaml.Node) -> list[Entry]:
        pairs = self.rejoined(node, [(None, item) for item in node.value])
        return [self.entry(item) for _, item in pairs]

    def mapping(self, node: yaml.Node) -> dict[str, Entry]:
        own: dict[str, Entry] = {}
        lines: dict[str, int] = {}
        for key, value in self.rejoined(node, node.value):
            self.entry(key)
            if not isinstance(key, yaml.ScalarNode):
                self.note(key, "this key is a list or a mapping", "write a name before the colon, or quote the value")
            elif key.value in lines:
                both = f"on lines {lines[key.value]} and {key.start_mark.line + 1}"
                self.note(key, f"the key {shown(key.value)} is given twice, {both}", "remove one of them")
            else:
                lines[key.value] = key.start_mark.line + 1
                own[key.value] = replace(self.entry(value), place=self.at(key.start_mark.line))
        return self.with_merges(own)

    def with_merges(self, own: dict[str, Entry]) -> dict[str, Entry]:
        """A local key wins over a merged one, and an earlier merged mapping over a later one."""
        if (merge := own.pop("<<", None)) is None:
            return own
        merged: dict[str, Entry] = {}
        for base in merge.listed:
            if not isinstance(base.value, dict):
                raise refusal(merge.place, "<< merges only mappings", "write <<: *name, where &name marks a mapping")
            self.merged += base.size
            check_limits(merge.place, self.merged)
            merged |= {key: entry for key, entry in base.mapping.items() if key not in merged}
        return merged | own

    def rejoined(self, node: Any, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Report each value that YAML split at a comma, and mend it so that no other fault follows from it."""
        if not node.flow_style:
            return pairs
        mended: list[tuple[Any, Any]] = []
        for key, value in pairs:
            before = _bare_text(mended[-1][1]) if mended else ""
            rest = _bare_text(value) if key is None else _bare_text(key) if value.value == "" else ""
            if rest and before.count("(") > before.count(")"):
                whole = f"{before}, {rest}"
                if whole.count("(") <= whole.count(")"):
                    self.note(mended[-1][1], f"YAML splits {whole[:80]} at its comma", f'quote it: "{whole[:80]}"')
            elif key is not None and rest[:1].isdigit() and before[-1:].isdigit():
                whole = f"{before}.{rest}"
                remedy = "write a decimal point, no thousands separator, and a list in [ ]"
                self.note(key, f"YAML splits {before[:80]},{rest[:80]} at its comma", remedy)
                whole = before + rest if len(rest) == 3 and before != "0" else whole
            else:
                mended.append((key, value))
                continue
            first_key, first = mended.pop()
            mended.append((first_key, yaml.ScalarNode(first.tag, whole, first.start_mark, first.end_mark)))
        return mended


def _bare_text(node: yaml.Node) -> str:
    """A scalar written without quotes. One too long to be an expression is left alone."""
    return node.value if isinstance(node, yaml.ScalarNode) and not node.style and len(node.value) < 1000 else ""
