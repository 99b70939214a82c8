"""The mask of one axis: a static description from which each example's valid entries are computed."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MaskArrays = Mapping[str, Any]
"""The boolean mask inputs by name, as JAX or NumPy arrays. The last axis holds the positions, after any batch axes."""


@dataclass(frozen=True)
class Positions:
    """An axis whose entries are the positions of the mask input `source`, or are computed from them.

    With `counts`, an example with n valid positions in `source` has `counts[n]` consecutive valid entries. They
    begin at `starts[n]`, or without `starts` as near as possible to the first valid position of `source`.
    """

    source: str
    size: int
    counts: tuple[int, ...] | None = field(default=None, repr=False)
    starts: tuple[int, ...] | None = field(default=None, repr=False)

    def compute_validity(self, arrays: MaskArrays) -> Any:
        source = arrays[self.source]
        if self.counts is None:
            return source
        namespace, length = source.__array_namespace__(), source.sum(-1, keepdims=True)
        count = look_up(self.counts, length)
        start = namespace.minimum(source.argmax(-1, keepdims=True), self.size - count)
        offsets = np.arange(self.size, dtype=np.int32) - (
            start if self.starts is None else look_up(self.starts, length)
        )
        return (offsets >= 0) & (offsets < count)

    def __str__(self) -> str:
        return self.source if self.counts is None else f"{self.source}→{self.size}"


@dataclass(frozen=True)
class Product:
    """An axis that a reshape merged from `parts`, outermost first. An integer is an axis without padding."""

    parts: tuple[Part, ...]

    @property
    def size(self) -> int:
        return math.prod(map(get_size, self.parts))

    def compute_validity(self, arrays: MaskArrays) -> Any:
        return reduce(
            lambda outer, inner: (outer[..., None] & inner[..., None, :]).reshape(*outer.shape[:-1], -1),
            _compute_part_validities(self, arrays),
        )

    def __str__(self) -> str:
        return "×".join(f"({part})" if isinstance(part, Concatenation) else str(part) for part in self.parts)


@dataclass(frozen=True)
class Concatenation:
    """An axis that holds `parts` one after another. An integer is a segment without padding."""

    parts: tuple[Part, ...]

    @property
    def size(self) -> int:
        return sum(map(get_size, self.parts))

    def compute_validity(self, arrays: MaskArrays) -> Any:
        validities = _compute_part_validities(self, arrays)
        return validities[0].__array_namespace__().concatenate(validities, axis=-1)

    def __str__(self) -> str:
        return "+".join(map(str, self.parts))


AxisMask = Positions | Product | Concatenation
Part = AxisMask | int


@dataclass(eq=False)
class Unbound:
    """Labels an unmasked axis of an input while a node is analysed, to record the axes that it is aligned with."""

    matches: set[AxisMask | None] = field(default_factory=set)

    def __bool__(self) -> bool:
        return False


Masks = tuple[Any, ...]
"""For each axis of a value its `AxisMask`, or a false value: None or an `Unbound`."""


def get_size(part: Part) -> int:
    return part if isinstance(part, int) else part.size


def look_up(table: Sequence[int], index: Any) -> jax.Array:
    return index.__array_namespace__().asarray(np.array(table, np.int32))[index]


def get_source_sizes(masks: Sequence[Any]) -> dict[str, int]:
    """Return the length of each mask input that `masks` are computed from, by name."""
    sizes = {}
    for mask in masks:
        if isinstance(mask, Positions):
            sizes[mask.source] = mask.size if mask.counts is None else len(mask.counts) - 1
        sizes |= get_source_sizes(getattr(mask, "parts", ()))
    return sizes


def list_sources(masks: Sequence[Any]) -> list[str]:
    """Return the names of the mask inputs that `masks` are computed from."""
    return list(get_source_sizes(masks))


def tabulate_counts(part: Part) -> Any:
    """Return the number of valid entries of `part` for each valid length of its one mask input, from 0."""
    if isinstance(part, int):
        return part
    if isinstance(part, Positions):
        return np.arange(part.size + 1) if part.counts is None else np.array(part.counts)
    return (math.prod if isinstance(part, Product) else sum)(tabulate_counts(inner) for inner in part.parts)


def _compute_part_validities(mask: Product | Concatenation, arrays: MaskArrays) -> list[Any]:
    source = arrays[list_sources([mask])[0]]
    ones = source.__array_namespace__().ones
    return [
        ones((*source.shape[:-1], part), bool) if isinstance(part, int) else part.compute_validity(arrays)
        for part in mask.parts
    ]


def compute_validity(masks: Masks, arrays: MaskArrays) -> jax.Array | None:
    """Return which entries of a value are not padding, or None if it has no masked axis.

    Args:
        masks: The mask of each axis of the value.
        arrays: The mask inputs. Their batch axes lead the result, whose other axes broadcast against the value.
    """
    validities = [
        mask.compute_validity(arrays)[..., *(slice(None) if other == axis else None for other in range(len(masks)))]
        for axis, mask in enumerate(masks)
        if mask
    ]
    return reduce(operator.and_, validities) if validities else None


def fill_padding(array: jax.Array, masks: Masks, arrays: MaskArrays, fill: float = 0) -> jax.Array:
    """Return `array` with `fill` in every entry that `masks` marks as padding."""
    is_valid = compute_validity(masks, arrays)
    return array if is_valid is None else jnp.where(is_valid, array, jnp.asarray(fill).astype(array.dtype))


def keep_axes(masks: Masks, *axes: int) -> Masks:
    """Return `masks` with None on every axis that is not in `axes`. An axis that is out of range is ignored."""
    return tuple(mask if axis in axes or axis - len(masks) in axes else None for axis, mask in enumerate(masks))


def format_masks(masks: Masks) -> str:
    """Return text such as `(m, -)`, or an empty string if no axis is masked."""
    return f"({', '.join(str(mask or '-') for mask in masks)})" if any(masks) else ""
