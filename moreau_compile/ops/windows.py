"""The geometry of a window that slides over an image or a sequence, shared by convolution and pooling."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from pydantic import BeforeValidator, ValidatorFunctionWrapHandler, WrapValidator

from moreau_compile.errors import SpecError
from moreau_compile.ops.base import Context
from moreau_compile.settings import Count, as_tuple, pick, read_number


class ScalarSize(tuple[int, ...]):
    """A window size that was written as one number: a square on an image, and ambiguous on an input with two axes."""


def _read_sides(entry: Any) -> tuple[Any, ...]:
    if len(sides := as_tuple(entry)) not in (1, 2):
        raise SpecError(f"{len(sides)} numbers are given", "give one, or [height, width]")
    return sides


def _read_pair(entry: Any) -> tuple[Any, ...]:
    return (_read_sides(entry) * 2)[:2]


def _read_size(entry: Any, validate: ValidatorFunctionWrapHandler) -> tuple[int, ...]:
    sides = validate(_read_sides(entry))
    return sides if isinstance(entry, list | tuple) else ScalarSize(sides * 2)


def _read_padding(entry: Any) -> str | int:
    if isinstance(entry, str) and entry.isalpha():
        return pick(entry, ("same", "valid"), "padding")
    if not (0 <= (width := read_number(entry)) < 2**16 and width == int(width)):
        raise SpecError(f"{entry} is out of range", "use same, valid or a whole number from 0 to 65535")
    return int(width)


Pair = Annotated[tuple[Count, Count], BeforeValidator(_read_pair)]
Size = Annotated[tuple[Count, ...], WrapValidator(_read_size)]
Padding = Annotated[str | int, BeforeValidator(_read_padding)]


class Window(NamedTuple):
    size: tuple[int, int]
    stride: tuple[int, int]
    padding: str | int
    is_sequence: bool = False
    """Whether the input has shape (length, channels). It is then handled as an image of width 1."""

    @classmethod
    def from_settings(cls, size: tuple[int, ...], stride: tuple[int, ...], padding: str | int) -> Window:
        """Return the window of an op, whose `size` has one entry for a sequence and two for an image."""
        if len(size) == 1:
            return cls((size[0], 1), (stride[0], 1), padding, is_sequence=True)
        return cls((size[0], size[1]), (stride[0], stride[1]), padding)

    def to_image(self, values: jax.Array) -> jax.Array:
        """Return one example with the axes (height, width, channels)."""
        return values[:, None] if self.is_sequence else with_channels(values)

    def from_image(self, image: jax.Array) -> jax.Array:
        """Remove the width axis that `to_image` gave a sequence."""
        return image[:, 0] if self.is_sequence else image

    def pads(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        if isinstance(self.padding, int):
            return [(self.padding, self.padding), (0, 0) if self.is_sequence else (self.padding, self.padding)]
        return list(jax.lax.padtype_to_pads(shape[:2], self.size, self.stride, self.padding.upper()))

    def positions(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        sides = zip(shape, self.pads(shape), self.size, self.stride, strict=False)
        return tuple((side + sum(pad) - size) // stride + 1 for side, pad, size, stride in sides)

    def check(self, context: Context) -> None:
        if self.is_sequence:
            remedy = f"for an image, give the size as [{self.size[0]}, {self.size[0]}]"
            context.require(len(context.shape) == 2, "a sequence of shape (length, channels)", remedy)
        context.require(len(context.shape) in (2, 3), "an image of shape (height, width, channels)")
        expected = f"an input no smaller than its window {self.size[: 1 if self.is_sequence else 2]}"
        context.require(min(self.positions(context.shape)) > 0, expected, "pad it, or use a smaller window")

    def patches(self, image: jax.Array) -> jax.Array:
        """Each window's entries, in the order (row, column, channel)."""
        padded = jnp.pad(image, [*self.pads(image.shape), (0, 0)])
        (rows, columns), (down, across) = self.positions(image.shape), self.stride
        offsets = [(top, left) for top in range(self.size[0]) for left in range(self.size[1])]
        return jnp.concatenate([padded[top::down, left::across][:rows, :columns] for top, left in offsets], axis=-1)


def validate_size(key: str, size: tuple[int, ...], stride: tuple[int, ...], context: Context) -> None:
    """Raise `SpecError` unless it is clear whether a window slides over a sequence or an image.

    Args:
        key: The name of the op's size setting, for the message.
        size: The value of that setting.
        stride: The op's stride.
        context: The op's input.
    """
    if isinstance(size, ScalarSize) and len(context.shape) == 2:
        cause = f"`{key}: {size[0]}` is ambiguous, because {context.describe()} may be a sequence or an image"
        remedy = f"write `{key}: [{size[0]}]` for (length, channels), or `{key}: {list(size)}` for (height, width)"
        raise SpecError(cause, remedy, key)
    if len(size) == 1 and stride[0] != stride[-1]:
        raise SpecError(f"the stride {list(stride)} has two axes, but `{key}` has one", "give one number", "stride")


def with_channels(image: jax.Array) -> jax.Array:
    """An image of shape (height, width) has one channel."""
    return image if image.ndim == 3 else image[..., None]
