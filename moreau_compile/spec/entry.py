"""A spec as a tree in which every value remembers where it was written."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from moreau_compile.errors import Address, Fault, SpecError
from moreau_compile.settings import Settings

MAX_DEPTH = 64
MAX_VALUES = 500_000
CHARACTERS_PER_VALUE = 32
"""Long text counts as several values, so that copies of it are limited too."""


def refusal(place: str, cause: str, remedy: str) -> SpecError:
    return SpecError(faults=[Fault(cause, remedy, place=place)])


def check_limits(place: str, size: int = 0, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise refusal(place, f"the spec nests past the limit of {MAX_DEPTH} levels", "flatten it")
    if size > MAX_VALUES:
        cause = f"the spec grows past the limit of {MAX_VALUES:,} values"
        raise refusal(place, cause, "use fewer nested aliases and repeats, and keep data in a file of its own")


@dataclass(frozen=True, eq=False)
class Entry:
    """Never changed in place, so an alias can share it. `size` and `depth` count shared parts at each use."""

    value: Any
    """A dict or a list of entries, or else a scalar: text, None, or a Python value given as an override."""
    place: str
    size: int = field(init=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        parts = self.value.values() if self.mapping else self.items
        text = len(self.text) + sum(map(len, self.mapping))
        object.__setattr__(self, "size", 1 + text // CHARACTERS_PER_VALUE + sum(part.size for part in parts))
        object.__setattr__(self, "depth", max((1 + part.depth for part in parts), default=0))
        check_limits(self.place, self.size, self.depth)

    @classmethod
    def of(cls, value: Any, place: str, depth: int = 0) -> Entry:
        """The tree of a Python value, all at one place."""
        check_limits(place, depth=depth)
        value = value.written() if isinstance(value, Settings) else value
        if isinstance(value, Mapping):
            return cls({str(key): cls.of(part, place, depth + 1) for key, part in value.items()}, place)
        if isinstance(value, list | tuple):
            return cls([cls.of(part, place, depth + 1) for part in value], place)
        return cls(os.fspath(value) if isinstance(value, os.PathLike) else value, place)

    @property
    def mapping(self) -> dict[str, Entry]:
        return self.value if isinstance(self.value, dict) else {}

    @property
    def items(self) -> list[Entry]:
        return self.value if isinstance(self.value, list) else []

    @property
    def text(self) -> str:
        return self.value if isinstance(self.value, str) else ""

    @property
    def listed(self) -> list[Entry]:
        """The items of a list, where one item may be written without its brackets."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]

    def get(self, key: str) -> Entry:
        """The entry under a key; one that is left out is null."""
        return self.mapping.get(key) or Entry(None, self.place)

    def having(self, entries: Mapping[str, Entry]) -> Entry:
        return Entry(self.mapping | dict(entries), self.place)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: part.plain() for key, part in self.value.items()}
        return [part.plain() for part in self.value] if isinstance(self.value, list) else self.value

    def nearest(self, address: Address) -> Entry:
        """The entry at an address, or else the last one on the way there."""
        entry = self
        for step in address:
            if isinstance(step, int):
                found = next(iter(entry.listed[step:]), None)
            else:
                found = entry.mapping.get(step) or next((i for i in entry.items if i.get("name").text == step), None)
            if found is None:
                break
            entry = found
        return entry

    def locate(self, faults: Iterable[Fault]) -> list[Fault]:
        """The faults, each with the place of its address unless it has one already."""
        return [fault if fault.place else replace(fault, place=self.nearest(fault.address).place) for fault in faults]
