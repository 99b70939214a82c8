"""Indices, slices and windows along a masked axis. Each counts an example's valid positions and skips its padding."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moreau_compile.errors import SpecError
from moreau_compile.masks.axes import (
    AxisMask,
    MaskArrays,
    Masks,
    Positions,
    fill_padding,
    get_source_sizes,
    list_sources,
    look_up,
    tabulate_counts,
)


def derive_positions(
    mask: AxisMask, size: int, count: Callable[[int], int], start: Callable[[int], int] | None = None
) -> AxisMask:
    """Return the mask of an axis that is computed from the valid positions of another.

    Args:
        mask: The mask of the other axis.
        size: The length of the new axis.
        count: The number of valid entries of the new axis, given that of the other.
        start: The index of the first of them, given the same. By default the padding stays on its side.
    """
    source, *others = list_sources([mask])
    if others:
        cause = f"it selects positions of an axis that combines the masks {source} and {others[0]}"
        raise SpecError(cause, "select them before the values are joined")
    lengths = tabulate_counts(mask).tolist()
    counts = [count(length) if length else 0 for length in lengths]
    if max(counts) > size:
        cause = f"it selects up to {max(counts)} positions of a short sequence but {size} of one without padding"
        raise SpecError(cause, "count both ends of the slice from the same end of the sequence")
    if start is not None:
        return Positions(source, size, tuple(counts), tuple(map(start, lengths)))
    if counts == list(range(size + 1)):
        return Positions(source, size)
    return mask if (counts, size) == (lengths, mask.size) else Positions(source, size, tuple(counts))


def resize_positions(mask: AxisMask, size: int) -> AxisMask | None:
    """Return the mask of an axis of `size` entries that has as much padding as `mask`.

    The result is None unless `mask` has as much padding as its mask input, which a stride or a reshape changes.
    """
    ((source, source_size), *_) = get_source_sizes([mask]).items()

    def derive_mask(size: int) -> AxisMask:
        return derive_positions(Positions(source, source_size), size, lambda count: max(count + size - source_size, 0))

    return derive_mask(size) if mask == derive_mask(mask.size) else None


def move_positions(
    array: jax.Array, axis: int, source: jax.Array, target: jax.Array, first: Any = 0, step: int = 1
) -> jax.Array:
    """Copy valid entries along one axis of one example to the valid entries of a new axis, with zeros elsewhere.

    Args:
        array: The value to copy from.
        axis: The axis to copy along.
        source: Which entries along `axis` are valid.
        target: Which entries of the new axis are valid.
        first: The rank among the valid entries of the first one to copy.
        step: The difference in rank from each copied entry to the next.
    """
    (valid_indices,) = jnp.nonzero(source, size=len(source))
    indices = jnp.take(valid_indices, first + step * (jnp.cumsum(target) - 1), mode="clip")
    is_valid = target.reshape([-1 if other == axis else 1 for other in range(array.ndim)])
    return jnp.where(is_valid, jnp.take(array, indices, axis, mode="clip"), jnp.zeros((), array.dtype))


def _expand_index(index: Any, rank: int) -> list[tuple[int | None, Any]]:
    """Return each entry of `index` with the axis that it reads, with `...` and trailing axes written out."""
    entries = list(index) if isinstance(index, tuple) else [index]
    entries += [] if ... in entries else [...]
    position, explicit_count = entries.index(...), sum(entry not in (None, ...) for entry in entries)
    entries[position : position + 1] = [slice(None)] * (rank - explicit_count)
    axes = iter(range(rank))
    return [(None if entry is None else next(axes), entry) for entry in entries]


def _slice_mask(mask: Any, entry: slice) -> Any:
    if entry == slice(None):
        return mask
    if not mask:
        return None
    return derive_positions(mask, len(range(mask.size)[entry]), lambda length: len(range(length)[entry]))


def index_masks(masks: Masks, index: Any) -> Masks:
    """Return the masks of a value after a constant NumPy `index` of integers, slices, None and `...`."""
    entries = [(axis, entry) for axis, entry in _expand_index(index, len(masks)) if not isinstance(entry, int)]
    return tuple(None if axis is None else _slice_mask(masks[axis], entry) for axis, entry in entries)


def index_array(array: jax.Array, masks: Masks, arrays: MaskArrays, index: Any) -> jax.Array:
    """Return `array[index]` for one example as if it had no padding. A position that it lacks reads as zero."""
    # JAX clamps an index that is out of range, where NumPy refuses it.
    np.broadcast_to(0, array.shape)[index]
    if not any(masks):
        return array[index]
    remaining = []
    for axis, entry in _expand_index(index, array.ndim):
        if axis is None or not masks[axis] or entry == slice(None):
            remaining.append(entry)
            continue
        mask = masks[axis]
        is_valid = mask.compute_validity(arrays)
        length = is_valid.sum()
        if isinstance(entry, int):
            rank = entry if entry >= 0 else length + entry
            array = move_positions(array, axis, is_valid, ((rank >= 0) & (rank < length))[None], rank)
        else:
            first = look_up([entry.indices(count)[0] for count in range(mask.size + 1)], length)
            target = _slice_mask(mask, entry).compute_validity(arrays)
            array = move_positions(array, axis, is_valid, target, first, entry.step or 1)
        remaining.append(0 if isinstance(entry, int) else slice(None))
    return fill_padding(array[tuple(remaining)], index_masks(masks, index), arrays)
