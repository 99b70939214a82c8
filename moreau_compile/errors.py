"""The errors that users see. Each says where, why and what to do."""

import difflib
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

Address = tuple[str | int, ...]
"""The keys and list positions that lead from the top of a spec to one of its entries."""


@dataclass(frozen=True)
class Fault:
    """One thing wrong with a spec, its data or a call."""

    cause: str
    remedy: str
    address: Address = ()
    place: str = ""

    def __str__(self) -> str:
        return f"{self.place + ': ' if self.place else ''}{self.cause}; {self.remedy}"


class MoreauError(Exception):
    """The base of every error that this package raises on purpose."""


class SpecError(MoreauError, ValueError):
    """Bad input: a spec, a graph, data or the arguments of a call. `faults` lists everything found."""

    def __init__(self, cause: str = "", remedy: str = "", *address: str | int, faults: Iterable[Fault] = ()) -> None:
        self.faults = tuple(dict.fromkeys(faults)) or (Fault(cause, remedy, address),)
        super().__init__("\n".join(map(str, self.faults)))


class RunError(MoreauError):
    """A run that began and could not go on: it diverged, or a subproblem had no minimiser."""


@contextmanager
def inside(*address: str | int, about: str = "") -> Iterator[None]:
    """Put the faults raised in this block under `address`, and open their causes with `about`."""
    try:
        yield
    except SpecError as error:
        opening = f"{about}: " if about else ""
        moved = [replace(f, cause=opening + f.cause, address=(*address, *f.address)) for f in error.faults]
        raise SpecError(faults=moved) from error.__cause__


MAX_FAULTS = 50


class Faults:
    """Gathers faults, so that one pass over a spec reports all of them."""

    def __init__(self) -> None:
        self.found: list[Fault] = []

    @contextmanager
    def catch(self, *address: str | int, about: str = "") -> Iterator[None]:
        try:
            with inside(*address, about=about):
                yield
        except SpecError as error:
            self.add(*error.faults)

    def add(self, *faults: Fault) -> None:
        """Past `MAX_FAULTS` all are raised at once, so that input which is wrong throughout is refused quickly."""
        self.found = list(dict.fromkeys([*self.found, *faults]))
        if len(self.found) >= MAX_FAULTS:
            self.found = self.found[:MAX_FAULTS]
            self.raise_any()

    def raise_any(self) -> None:
        if self.found:
            raise SpecError(faults=self.found)


def nearest(name: object, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that `name` is most likely a misspelling of, if any."""
    names = {candidate.lower(): candidate for candidate in known}
    return next(
        (names[match] for match in difflib.get_close_matches(str(name)[:200].lower(), names, 1, likeness)), None
    )


def suggest(name: object, known: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest known one, or else the list of them."""
    listed = sorted(set(known) - {str(name)})
    if meant := nearest(name, listed):
        return f"did you mean '{meant}'?"
    return f"use one of: {', '.join(listed[:60])}{', …' * (len(listed) > 60)}" if listed else "remove it"


def retype(text: str) -> str | None:
    """The remedy for text that holds a look-alike from a web page or a word processor, such as a no-break space."""
    odd = next((c for c in text if not c.isascii() and unicodedata.category(c)[0] in "ZPS"), None)
    return odd and f"retype the {unicodedata.name(odd).lower()} (U+{ord(odd):04X}) as a plain character"


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to serve as a cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
