"""Masks through convolution and pooling, whose windows slide over each example's valid positions."""

import math
from dataclasses import replace
from typing import Any

from moreau_compile.masks.axes import Masks
from moreau_compile.masks.indexing import derive_positions
from moreau_compile.ops.base import Context, Op
from moreau_compile.ops.windows import Window
from moreau_compile.structure import PyTree, ValueType


class WindowOp(Op):
    """An op that slides a `window` over the leading axes of its input."""

    @property
    def window(self) -> Window:
        raise NotImplementedError

    def _list_sliding_axes(self, context: Context) -> list[int]:
        """Return the masked axes on which an output reads anything but the input at its own position."""
        window = self.window
        return [
            axis
            for axis in range(1 if window.is_sequence else 2)
            if context.masks[axis]
            and (window.size[axis], window.stride[axis], *window.pads((1, 1))[axis]) != (1, 1, 0, 0)
        ]

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        """Return the masks of the window positions and of the channels, which are kept as pooling keeps them."""
        window, rank = self.window, 2 if self.window.is_sequence else 3
        masks: list[Any] = [*context.masks, None][:rank]

        def derive_mask(axis: int) -> Any:
            def count_windows(length: int) -> int:
                return max(window.positions((length, length))[axis], 0)

            is_packed = getattr(masks[axis], "starts", None) is not None
            size = count_windows(context.shape[axis])
            return derive_positions(masks[axis], size, count_windows, (lambda _: 0) if is_packed else None)

        sliding_axes = self._list_sliding_axes(context)
        return tuple(derive_mask(axis) if axis in sliding_axes else mask or None for axis, mask in enumerate(masks))

    def pack_inputs(self, context: Context) -> tuple[ValueType, ...] | None:
        """Place the valid positions where the windows meet them as they would meet the unpadded sequence.

        With `padding: same` and a stride, the leading padding depends on the length. It is least at a multiple of the
        stride, so the packed axis has such a length, and the sequence is offset by the difference.
        """
        window, shape, masks = self.window, list(context.shape), list(context.masks)

        def pack_axis(axis: int) -> None:
            if window.padding == "same":
                shape[axis] = math.ceil(shape[axis] / window.stride[axis]) * window.stride[axis]

            def get_leading_padding(length: int) -> int:
                return window.pads((length, length))[axis][0]

            least = get_leading_padding(shape[axis])
            masks[axis] = derive_positions(masks[axis], shape[axis], int, lambda n: get_leading_padding(n) - least)

        if not (sliding_axes := self._list_sliding_axes(context)):
            return None
        for axis in sliding_axes:
            pack_axis(axis)
        return (replace(context.types[0], shape=tuple(shape), masks=tuple(masks)),)
