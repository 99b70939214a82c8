"""The base of every settings class, and the kinds of value that a setting can hold.

The spec reader leaves every scalar as text and each field reads its own. That is why `1e-3` is a number,
`010` is ten and a node may be named `on`.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from moreau_compile.errors import MAX_FAULTS, Fault, SpecError, suggest
from moreau_compile.expressions.syntax import constant_value

_constants: ContextVar[Mapping[str, Any]] = ContextVar("constants")


@contextmanager
def using_constants(constants: Mapping[str, Any]) -> Iterator[None]:
    """Let the numbers read in this block name these constants."""
    token = _constants.set(constants)
    try:
        yield
    finally:
        _constants.reset(token)


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass

    class _SettingsClass(ModelMetaclass):
        """Stops type checkers from deriving a signature from the fields, which accept more than they hold."""

else:
    _SettingsClass = type(BaseModel)


class Settings(BaseModel, metaclass=_SettingsClass):
    """Checked, immutable settings. Bad values raise `SpecError`, in Python as in a spec."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", populate_by_name=True, arbitrary_types_allowed=True, defer_build=True
    )
    sibling_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that share a mapping with these settings in a spec, to suggest for a misspelt key."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SpecError(faults=_faults(type(self), error)) from None

    @classmethod
    def list_keys(cls) -> list[str]:
        """Return the keys of the fields, as a spec spells them."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def read(cls, entry: Any) -> Self:
        """Build the settings from their entry in a spec."""
        return entry if isinstance(entry, cls) else cls(**as_mapping(entry))

    def written(self) -> Any:
        """The entry of a spec that `read` turns back into these settings. Defaults are left out."""
        fields = type(self).model_fields
        changed = {
            field.alias or name: getattr(self, name)
            for name, field in fields.items()
            if getattr(self, name) != field.get_default(call_default_factory=True)
        }
        return plain(changed | (self.model_extra or {}))


def plain(value: Any) -> Any:
    """The value with only mappings, lists and scalars in it."""
    if isinstance(value, Settings):
        return value.written()
    if isinstance(value, Mapping):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _faults(model: type[Settings], error: ValidationError) -> list[Fault]:
    details = error.errors()[:MAX_FAULTS]
    # A sibling key that arrives here is misplaced, not misspelt.
    unknown = {
        key: suggest(key, [*model.list_keys(), *(() if key in model.sibling_keys else model.sibling_keys)])
        for key in (detail["loc"][0] for detail in details if detail["type"] == "extra_forbidden")
    }
    faults = []
    for detail in details:
        address = detail["loc"]
        key = next((part for part in reversed(address) if isinstance(part, str)), "")
        nested = detail.get("ctx", {}).get("error")
        if isinstance(nested, SpecError):
            for fault in nested.faults:
                cause = f"{key}: {fault.cause}" if key and not fault.address else fault.cause
                faults.append(Fault(cause, fault.remedy, (*address, *fault.address)))
        elif detail["type"] == "extra_forbidden":
            faults.append(Fault(f"unknown key '{key}'", unknown[key], address))
        elif detail["type"] != "missing":
            expected = detail["msg"].replace("Input should be", "use").replace("valid ", "")
            expected = expected.replace("tuple", "list").replace("dictionary", "mapping").split(" or instance")[0]
            expected = "use true or false" if detail["type"].startswith("bool") else expected
            faults.append(Fault(f"{key}: {shown(detail['input'])} does not fit", expected, address))
        elif f"did you mean '{key}'?" not in unknown.values():
            faults.append(Fault(f"'{key}' is missing", "add it", address))
    return faults


def shown(value: Any) -> str:
    """A user's value as it appears in a message."""
    text = "an empty value" if value is None else repr(value)
    return text if len(text) <= 60 else text[:59] + "…"


def as_mapping(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise SpecError(f"{shown(entry)} is not a mapping", "write it as {key: value, …}")
    return {str(key): value for key, value in entry.items()}


def as_tuple(entry: Any) -> tuple[Any, ...]:
    """A list, where one item may be written without its brackets."""
    return tuple(entry) if isinstance(entry, list | tuple) else (entry,)


def read_number(entry: Any) -> float:
    """A number, or the value of a constant expression such as `1/500`. It may be infinite or NaN."""
    if isinstance(entry, str):
        text = entry.strip().lower().replace(".inf", "inf").replace(".nan", "nan")
        try:
            # Whole numbers stay exact, however long: a seed is one.
            return int(text) if text.isdigit() and len(text) < 20 else float(text)
        except ValueError:
            if re.fullmatch(r"-?[\d.]+,[\d,. ]+", text):
                remedy = "write a decimal point, no thousands separator, and a list in [ ]"
                raise SpecError(f"{shown(entry)} is not a number", remedy) from None
            return constant_value(entry, _constants.get({}))
    if isinstance(entry, bool) or getattr(entry, "shape", ()) != () or not hasattr(entry, "__float__"):
        raise SpecError(f"{shown(entry)} is not a number", "write one, such as 0.5, 1e-3 or 1/500")
    return entry if isinstance(entry, int) else float(entry)


def ranged(allowed: str, accepts: Callable[[float], bool], kind: type = float) -> Callable[[Any], Any]:
    """A reader of finite numbers that names the allowed range when it refuses one."""

    def read(entry: Any) -> Any:
        value = read_number(entry)
        if not (abs(value) < 1e300 and accepts(value) and kind(value) == value):
            raise SpecError(f"{entry} is out of range", f"use {allowed}")
        return kind(value)

    return described(read, allowed)


def described(read: Callable[[Any], Any], allowed: str, options: Iterable[str] = ()) -> Callable[[Any], Any]:
    """The reader, marked with what it accepts, for the schema and the reference."""
    vars(read).update(allowed=allowed, options=options)
    return read


def choice(*options: str) -> BeforeValidator:
    """A validator for one of some words, in any letter case."""
    return BeforeValidator(described(lambda entry: pick(entry, options, "choice"), "", options))


def pick(entry: Any, options: Mapping[str, Any] | tuple[str, ...], noun: str) -> str:
    word = str(entry).strip().lower()
    if word not in options:
        raise SpecError(f"unknown {noun} {shown(entry)}", suggest(entry, options))
    return word


def read_numbers(entry: Any) -> Any:
    """One finite number, or evenly nested lists of them, as nested tuples."""
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    if not isinstance(entry, list | tuple):
        if not math.isfinite(value := read_number(entry)):
            raise SpecError(f"{entry} is out of range", "use a finite number")
        return float(value)
    rows = tuple(map(read_numbers, entry))
    if len({np.shape(row) for row in rows}) > 1:
        raise SpecError("the rows of this list differ in length", "give every row the same length")
    return rows


def read_name(entry: Any) -> str:
    if not isinstance(entry, str) or not entry.strip() or "." in entry:
        raise SpecError(f"{shown(entry)} cannot be a name", "use any text without a dot, which separates names")
    return entry


LARGEST_COUNT = 2**31 - 1

non_negative = ranged("a finite number that is at least 0", lambda x: x >= 0)
_positive = ranged("a finite number greater than 0", lambda x: x > 0)
_fraction = ranged("a number that is at least 0 and less than 1", lambda x: 0 <= x < 1)
count = ranged(f"a whole number from 1 to {LARGEST_COUNT}", lambda x: 1 <= x <= LARGEST_COUNT, int)
_natural = ranged(f"a whole number from 0 to {2**32 - 1}", lambda x: 0 <= x < 2**32, int)

Real = Annotated[float, BeforeValidator(ranged("a finite number", lambda _: True))]
Positive = Annotated[float, BeforeValidator(_positive)]
NonNegative = Annotated[float, BeforeValidator(non_negative)]
Fraction = Annotated[float, BeforeValidator(_fraction)]
Integer = Annotated[int, BeforeValidator(ranged("a whole number", lambda x: abs(x) <= LARGEST_COUNT, int))]
Count = Annotated[int, BeforeValidator(count)]
Natural = Annotated[int, BeforeValidator(_natural)]
Shape = Annotated[tuple[Count, ...], BeforeValidator(as_tuple)]
Numbers = Annotated[Any, BeforeValidator(read_numbers)]
Name = Annotated[str, BeforeValidator(read_name)]
Names = Annotated[tuple[str, ...], BeforeValidator(as_tuple)]


class Registry[Member](dict[str, type[Member]]):
    """The classes that a spec may name under one key, such as the ops under `op`."""

    def __init__(self, noun: str, key: str) -> None:
        super().__init__()
        self.noun, self.key = noun, key

    def add(self, name: str) -> Callable[[Any], Any]:
        """A class decorator that lets specs name the class."""

        def enter(member: Any) -> Any:
            taken = self.get(name.lower())
            # A notebook cell or a plugin that runs twice defines the same class twice.
            if taken and (taken.__module__, taken.__qualname__) != (member.__module__, member.__qualname__):
                raise SpecError(f"the {self.noun} '{name}' is already registered", "choose another name")
            self[name.lower()] = member
            return member

        return enter

    def name_of(self, member: object) -> str | None:
        return next((name for name, kind in self.items() if kind is type(member)), None)

    def read(self, entry: Any) -> Member:
        """An instance from its name, or from a mapping of its name and settings. Instances pass through."""
        if isinstance(entry, Settings):
            return entry  # type: ignore[return-value]
        values = {self.key: entry} if isinstance(entry, str) else as_mapping(entry)
        if self.key not in values:
            raise SpecError(
                f"'{self.key}' is missing", f"add it to name the {self.noun}, and {suggest('', self)}", self.key
            )
        name = values.pop(self.key)
        if (kind := self.get(str(name).strip().lower())) is None:
            raise SpecError(f"unknown {self.noun} {shown(name)}", suggest(name, self), self.key)
        return kind(**values)


def _evaluate_texts(value: Any, texts: list[Any]) -> Any:
    """Return `value` with each string that is in `texts` replaced by its number."""
    if isinstance(value, Mapping):
        return {key: _evaluate_texts(entry, texts) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_evaluate_texts(entry, texts) for entry in value]
    return read_number(value) if isinstance(value, str) and value in texts else value


class Named(Settings):
    """Settings whose class is chosen by name from a registry."""

    registry: ClassVar[Registry[Any]]

    @field_validator("*", mode="wrap")
    @classmethod
    def _evaluate_expressions(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Let a plugin's plain `int` and `float` fields accept `1/2` and constants, at any depth."""
        try:
            return validate(value)
        except ValidationError as error:
            texts = [detail["input"] for detail in error.errors() if detail["type"] in ("int_parsing", "float_parsing")]
            if not texts:
                raise
        return validate(_evaluate_texts(value, texts))

    @property
    def label(self) -> str:
        return self.registry.name_of(self) or type(self).__name__

    def written(self) -> Any:
        if (name := self.registry.name_of(self)) is None:
            raise SpecError(
                f"the {self.registry.noun} {type(self).__name__} has no name that a spec could use",
                "define it as a class and name it with mc.register",
            )
        settings = super().written()
        return {self.registry.key: name} | settings if settings else name
