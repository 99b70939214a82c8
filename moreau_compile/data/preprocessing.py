"""The schema and statistics that training fits, which a run stores and applies to later data."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from moreau_compile.errors import SpecError, first_line

FORMAT = 2
"""Raise this when older releases would misread the JSON, and go on reading every earlier one."""


@dataclass(frozen=True)
class Scaling:
    """A mean and a deviation for each feature or channel, which is the last axis."""

    mean: list[float]
    deviation: list[float]

    def apply(self, values: np.ndarray) -> np.ndarray:
        flat = values.reshape(-1, len(self.mean)) - np.asarray(self.mean, values.dtype)
        flat /= np.asarray(self.deviation, values.dtype)
        return flat.reshape(values.shape)

    def invert(self, values: np.ndarray) -> np.ndarray:
        return (values.reshape(-1, len(self.mean)) * self.deviation + self.mean).reshape(values.shape)


@dataclass(frozen=True)
class Column:
    """A column of a table's schema: a number, or else one 0-or-1 entry for each of `levels`."""

    name: str
    levels: list[str] | None = None
    spare_levels: list[str] = field(default_factory=list)
    """Categories that occur only in held-out rows. They are encoded as zeros."""
    fill: float | None = None
    """Replaces a missing cell, which is otherwise an error."""
    decimal: str | None = None
    has_thousands: bool = False
    currency: str | None = None
    unit: str | None = None
    """Of a duration."""

    @property
    def width(self) -> int:
        return 1 if self.levels is None else len(self.levels)


@dataclass(frozen=True)
class Preprocessing:
    scalings: dict[str, Scaling] = field(default_factory=dict)
    """By input."""
    labels: dict[str, list[str]] = field(default_factory=dict)
    """By input, the label of each class index, unless the labels are class indices."""
    target: str | None = None
    """The input that the graph's output is compared with."""
    class_names: list[str] | None = None
    """The source's own names for its class indices."""
    brightest: int | None = None
    """For images, the stored value that becomes 1."""
    vocabulary: list[str] | None = None
    columns: list[Column] = field(default_factory=list)
    id_columns: list[str] = field(default_factory=list)
    target_columns: list[str] = field(default_factory=list)
    decimal: str | None = None
    """In format 1, the decimal mark of all columns."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """By input, the shape of a stored row that has several axes."""
    format: int = FORMAT

    def get_schema(self) -> list[Column]:
        return [replace(column, decimal=column.decimal or self.decimal) for column in self.columns]

    @property
    def classes(self) -> list[str] | None:
        """The name of each class in the order of the outputs, or None where classes are just their indices."""
        return self.labels.get(str(self.target)) or self.class_names

    def restore(self, outputs: Any) -> np.ndarray:
        """Return the graph's `outputs` in the target's original units."""
        scaling = self.scalings.get(str(self.target))
        return scaling.invert(np.asarray(outputs)) if scaling else np.asarray(outputs)

    def to_json(self) -> str:
        """Return JSON text without the empty entries."""
        entries: dict[str, Any] = {"format": self.format} | {key: value for key, value in asdict(self).items() if value}
        for column in entries.get("columns", ()):
            for key in [key for key in ("decimal", "has_thousands", "currency", "unit") if not column[key]]:
                del column[key]
        return json.dumps(entries, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any]) -> Self:
        try:
            saved = dict(text if isinstance(text, Mapping) else json.loads(text))
            if (version := saved["format"]) <= FORMAT:
                saved["scalings"] = {name: Scaling(**entry) for name, entry in saved.get("scalings", {}).items()}
                saved["columns"] = [Column(**entry) for entry in saved.get("columns", ())]
                return cls(**saved)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            cause = f"the saved preprocessing is damaged: {first_line(error)}"
            raise SpecError(cause, "restore it from a copy, or train again") from error
        raise SpecError(f"the saved preprocessing has the newer format {version}", "upgrade moreau-compile")
