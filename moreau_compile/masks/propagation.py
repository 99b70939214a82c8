"""The masks of the result of a broadcast, a reshape or a concatenation, from those of its operands."""

import math
from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import Any

from moreau_compile.errors import SpecError
from moreau_compile.masks.axes import Concatenation, Masks, Product, Unbound, format_masks

Shape = tuple[int, ...]


def unify_masks(*masks: Any) -> Any:
    """Return the one mask of axes that are aligned entry by entry. An unmasked axis takes the others' mask."""
    distinct = list(dict.fromkeys(filter(None, masks)))
    if len(distinct) > 1:
        raise SpecError(
            f"it aligns an axis with the mask {distinct[0]} and one with the mask {distinct[1]}, so their valid "
            "positions differ",
            "choose one with `mask`, or slice both values to the same positions",
        )
    unbound = [mask for mask in masks if isinstance(mask, Unbound)]
    for mask in unbound:
        if any(other is not mask for other in masks):
            mask.matches.add(distinct[0] if distinct else None)
    return next(iter(distinct + unbound), None)


def broadcast_masks(masks: Sequence[Masks], shapes: Sequence[Shape]) -> Masks:
    """Return the masks of the result of broadcasting values that have these `masks` and `shapes`."""
    operands = [list(zip(*operand, strict=True))[::-1] for operand in zip(masks, shapes, strict=True)]
    result = []
    for column in zip_longest(*operands):
        axes = [axis for axis in column if axis is not None]
        size = max(size for _, size in axes)
        result.append(unify_masks(*(mask for mask, axis_size in axes if axis_size == size)))
    return tuple(result[::-1])


def reshape_masks(masks: Masks, shape: Shape, new_shape: Shape) -> Masks:
    """Return the masks after a reshape from `shape` to `new_shape`, which must not split a masked axis."""
    if not any(masks):
        labels = [mask for mask, size in zip(masks, shape, strict=True) if size > 1]
        is_squeeze = [size for size in shape if size > 1] == [size for size in new_shape if size > 1]
        return tuple(labels.pop(0) if is_squeeze and size > 1 else None for size in new_shape)
    factors: list[Any] = []
    for mask, size in zip(masks, shape, strict=True):
        factors += mask.parts if isinstance(mask, Product) else [mask or size]
    factors = [factor for factor in _merge_integers(factors, math.prod) if factor != 1]
    result = []
    for axis, size in enumerate(new_shape):
        parts = []
        while factors and (size > 1 or (getattr(factors[0], "size", 0) == 1 and _takes_unit(new_shape, axis))):
            factor = factors.pop(0)
            if isinstance(factor, int) and factor > size and factor % size == 0:
                factors.insert(0, factor // size)
                factor = size
            size, remainder = divmod(size, getattr(factor, "size", factor))
            if remainder:
                raise SpecError(
                    f"reshaping {shape} with the masks {format_masks(masks)} to {new_shape} splits the positions",
                    "keep the masked axis whole, or group positions with a pooling or conv node",
                )
            parts.append(factor)
        is_masked = not all(isinstance(part, int) for part in parts)
        result.append(None if not is_masked else parts[0] if len(parts) == 1 else Product(tuple(parts)))
    return tuple(result)


def _takes_unit(shape: Shape, axis: int) -> bool:
    """Whether `axis` takes a masked factor of size 1, which a following axis of size 1 would otherwise take."""
    return shape[axis] == 1 or shape[axis + 1 : axis + 2] != (1,)


def _merge_integers(parts: Sequence[Any], combine: Any) -> list[Any]:
    groups = groupby(parts, lambda part: isinstance(part, int))
    return [part for is_integer, group in groups for part in ([combine(group)] if is_integer else group)]


def concatenate_masks(masks: Sequence[Masks], shapes: Sequence[Shape]) -> Masks:
    """Return the masks after a concatenation along the last axis, in which a scalar counts as one entry."""
    masks, shapes = [operand or (None,) for operand in masks], [shape or (1,) for shape in shapes]
    leading = broadcast_masks([operand[:-1] for operand in masks], [shape[:-1] for shape in shapes])
    if not any(operand[-1] for operand in masks):
        return (*leading, None)
    parts = _merge_integers([operand[-1] or shape[-1] for operand, shape in zip(masks, shapes, strict=True)], sum)
    return (*leading, parts[0] if len(parts) == 1 else Concatenation(tuple(parts)))
