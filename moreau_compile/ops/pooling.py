"""Pooling over windows of an image or a sequence, or over all positions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moreau_compile.masks.axes import Masks, compute_validity, fill_padding
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.ops.window_masks import WindowOp
from moreau_compile.ops.windows import Padding, Pair, ScalarSize, Size, Window, validate_size
from moreau_compile.structure import PyTree, Structure

_POOLING = Structure(wiring=True)
SMALL_WINDOW = 16
"""Up to this many entries, comparing them one by one is far quicker than a reduction."""


def _entries(x: jax.Array, axes: tuple[int, ...]) -> list[jax.Array] | None:
    """An array for each place in the window that these axes span, or None if it has many."""
    groups = jnp.moveaxis(x, axes, range(len(axes)))
    sides = groups.shape[: len(axes)]
    return [groups[place] for place in np.ndindex(*sides)] if math.prod(sides) <= SMALL_WINDOW else None


def _contest(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The maximum over some axes, and the rank of the first entry that reaches it."""
    if (entries := _entries(x, axes)) is None:
        return x.max(axes), jax.lax.collapse(jnp.moveaxis(x, axes, range(len(axes))), 0, len(axes)).argmax(0)
    best, *others = entries
    winner = jnp.zeros(best.shape, jnp.int8)
    for rank, entry in enumerate(others, 1):
        best, winner = jnp.maximum(best, entry), jnp.where(entry > best, rank, winner)
    return best, winner


def _is_winner(x: jax.Array, axes: tuple[int, ...], winner: jax.Array) -> jax.Array:
    window = [side if axis in axes else 1 for axis, side in enumerate(x.shape)]
    return jnp.expand_dims(winner, axes) == np.arange(math.prod(window), dtype=winner.dtype).reshape(window)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _largest(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return _contest(x, axes)[0]


@_largest.defjvp
def _largest_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The first largest entry takes the whole derivative.

    JAX's own rule looks for entries equal to the maximum. That takes two more passes, and finds none if XLA
    computes the entries again with other rounding.
    """
    (x,), (tangent,) = primals, tangents
    return _largest(x, axes), jnp.where(_is_winner(x, axes, _contest(x, axes)[1]), tangent, 0).sum(axes)


def _exclude_padding(x: jax.Array, context: Context) -> jax.Array:
    """Return `x` with −∞ in its padding. An example that is all padding keeps its zeros."""
    is_valid = compute_validity(context.masks, context.mask_arrays)
    return x if is_valid is None else jnp.where(is_valid, x, jnp.where(is_valid.any(), -jnp.inf, 0).astype(x.dtype))


class Pool(WindowOp):
    size: Size = ScalarSize((2, 2))
    """`[height, width]` for an image, `[length]` for a sequence, or one number for a square on three axes."""
    stride: Pair | None = None
    """By default the size."""
    padding: Padding = "valid"

    @property
    def window(self) -> Window:
        return Window.from_settings(self.size, self.stride or self.size, self.padding)

    @property
    def tiles(self) -> bool:
        """Whether the windows lie side by side, so that a reshape brings each together."""
        return self.window.stride == self.window.size

    def check(self, context: Context) -> None:
        validate_size("size", self.size, self.stride or self.size, context)
        self.window.check(context)
        covered = isinstance(self.padding, str) or self.padding < min(self.size)
        context.require(covered, "padding smaller than its window", "use less padding")

    def tiled(self, image: jax.Array) -> jax.Array:
        """The image with axes (window row, row within, window column, column within, channel), padded with −∞."""
        image = self.window.to_image(image)
        (rows, columns), (height, width) = self.window.positions(image.shape), self.window.size
        padded = jnp.pad(image, [*self.window.pads(image.shape), (0, 0)], constant_values=-jnp.inf)
        return padded[: rows * height, : columns * width].reshape(rows, height, columns, width, -1)

    def slide(self, image: jax.Array, empty: float, combine: Callable[[Any, Any], jax.Array]) -> jax.Array:
        window = self.window
        pads = [*window.pads(image.shape), (0, 0)]
        return jax.lax.reduce_window(image, empty, combine, (*window.size, 1), (*window.stride, 1), pads)


@OPS.add("max_pool")
class MaxPool(Pool):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        image = _exclude_padding(inputs[0], context)
        if self.tiles:
            return self.window.from_image(_largest(self.tiled(image), (1, 3)))
        return self.window.from_image(self.slide(self.window.to_image(image), -jnp.inf, jax.lax.max))

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        groups, put_back = jax.vjp(lambda x: self.tiled(_exclude_padding(x, context)), inputs[0])
        return put_back(moreau_gradient_of_max(groups, (1, 3), self.window.to_image(costate)))[0]

    @property
    def structure(self) -> Structure:
        return replace(_POOLING, proximal=self.tiles, convex=self.tiles)


@OPS.add("avg_pool")
class AvgPool(Pool):
    """Padding is left out of each average."""

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        image = self.window.to_image(inputs[0])
        if self.tiles and not (np.any(self.window.pads(image.shape)) or any(context.masks)):
            return self.window.from_image(self.tiled(inputs[0]).mean((1, 3)))
        if any(context.masks):
            is_valid = fill_padding(jnp.ones_like(inputs[0]), context.masks, context.mask_arrays)
            counts = jnp.maximum(self.slide(self.window.to_image(is_valid), 0.0, jax.lax.add), 1)
        else:
            counts = self.slide(jnp.ones_like(image[..., :1]), 0.0, jax.lax.add)
        return self.window.from_image(self.slide(image, 0.0, jax.lax.add) / counts)

    @property
    def structure(self) -> Structure:
        return replace(_POOLING, affine_in_inputs=True)


class GlobalPool(Op):
    """Pools each channel over all unmasked positions of an image or a sequence."""

    def check(self, context: Context) -> None:
        context.require(len(context.shape) > 1, "an input of shape (positions…, channels)")

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return context.masks[-1:]


@OPS.add("global_avg_pool")
class GlobalAvgPool(GlobalPool):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        mean = inputs[0].mean(range(inputs[0].ndim - 1))
        is_valid = compute_validity(context.masks[:-1], context.mask_arrays)
        return mean if is_valid is None else mean * is_valid.size / jnp.maximum(is_valid.sum(dtype=mean.dtype), 1)

    @property
    def structure(self) -> Structure:
        return replace(_POOLING, affine_in_inputs=True)


@OPS.add("global_max_pool")
class GlobalMaxPool(GlobalPool):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return _largest(self._groups(inputs[0], context), (1,))

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        groups, put_back = jax.vjp(lambda x: self._groups(x, context), inputs[0])
        return put_back(moreau_gradient_of_max(groups, (1,), costate))[0]

    @staticmethod
    def _groups(x: jax.Array, context: Context) -> jax.Array:
        return _exclude_padding(x, context).reshape(-1, x.shape[-1]).T

    @property
    def structure(self) -> Structure:
        return replace(_POOLING, proximal=True, convex=True)


def moreau_gradient_of_max(x: jax.Array, axes: tuple[int, ...], costate: jax.Array) -> jax.Array:
    """A positive co-state shaves the top entries down to one level; a negative one lifts the largest alone."""
    top, winner = _contest(x, axes)
    # Depths below the largest entry are exact, so a tiny co-state is not lost in them.
    depths = jnp.expand_dims(top, axes) - x
    level, costate = (jnp.expand_dims(part, axes) for part in (_level(depths, axes, costate), costate))
    return jnp.where(costate > 0, jnp.maximum(level - depths, 0), jnp.where(_is_winner(x, axes, winner), costate, 0))


def _level(depths: jax.Array, axes: tuple[int, ...], volume: jax.Array) -> jax.Array:
    """The depth above which the entries hold this volume. Sorting them would take many times as long."""
    entries = _entries(depths, axes)

    def spread(over: jax.Array) -> jax.Array:
        """Where the volume would end if just the entries down to `over` shared it. That is never too shallow."""
        if entries is None:
            shared = depths <= jnp.expand_dims(over, axes)
            return (volume + jnp.where(shared, depths, 0).sum(axes)) / shared.sum(axes, volume.dtype)
        total = sum((jnp.where(entry <= over, entry, 0) for entry in entries), volume)
        return total / sum((entry <= over).astype(volume.dtype) for entry in entries)

    if entries is not None:
        return reduce(jnp.minimum, map(spread, entries))
    volume = jnp.maximum(volume, 0)
    return jax.lax.while_loop(
        lambda levels: jnp.any(levels[0] < levels[1]),
        lambda levels: (jnp.minimum(spread(levels[0]), levels[0]), levels[0]),
        (volume, jnp.full_like(volume, jnp.inf)),
    )[0]
