"""A convolution's products as matrix products over a few images at a time, whose patches stay in the cache.

Neighbouring outputs share most of their patch, so a row of the matrix may serve a tile of two of them.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import cast_to_varying, get_varying_axes, matmul
from moreau_compile.ops.windows import Window

CHUNK_ENTRIES = 2**20
THIN = 32
"""With no more columns than this, a product waits for memory and not for arithmetic."""


class Tiling(NamedTuple):
    window: Window
    shape: tuple[int, ...]
    """Of one image."""
    tile: int

    @classmethod
    def of(cls, window: Window, shape: tuple[int, ...], thin: bool) -> Tiling:
        overlaps = window.size[1] >= 3 * window.stride[1] and window.positions(shape)[1] % 2 == 0
        return cls(window, shape, 2 if thin and overlaps else 1)

    @property
    def span(self) -> int:
        """How many columns of the image one tile reads."""
        return self.window.size[1] + (self.tile - 1) * self.window.stride[1]

    def place(self, output: int) -> slice:
        """The columns of a tile that one of its outputs reads."""
        first = output * self.window.stride[1]
        return slice(first, first + self.window.size[1])

    def strips(self, rows: jax.Array) -> jax.Array:
        """Some rows of images, with axes (image, row, tile, the tile's columns and channels)."""
        channels, step = self.shape[2], self.tile * self.window.stride[1]
        left, right = self.window.pads(self.shape)[1]
        rows = jnp.pad(rows.reshape(*rows.shape[:2], -1), ((0, 0), (0, 0), (left * channels, right * channels)))
        firsts = range(0, self.window.positions(self.shape)[1] // self.tile * step, step)
        return jnp.stack([rows[..., first * channels : (first + self.span) * channels] for first in firsts], axis=2)

    def patches(self, images: jax.Array) -> jax.Array:
        """A matrix with one row for each tile, in the order (row, column, channel)."""
        strips = self.strips(jnp.pad(images, ((0, 0), self.window.pads(self.shape)[0], (0, 0), (0, 0))))
        rows, down = self.window.positions(self.shape)[0], self.window.stride[0]
        joined = jnp.concatenate([strips[:, top::down][:, :rows] for top in range(self.window.size[0])], axis=-1)
        return joined.reshape(-1, joined.shape[-1])

    def chunked(self, *batches: jax.Array) -> list[jax.Array]:
        """With axes (image within a chunk, chunk). A chunk takes images from all over, so every device has a share."""
        count = len(batches[0])
        entries = (
            math.prod(self.window.positions(self.shape)) // self.tile * self.window.size[0] * self.span * self.shape[2]
        )
        devices = math.gcd(count, jax.device_count())
        most = min(max(CHUNK_ENTRIES // entries, 1), count // devices)
        size = devices * next(size for size in range(most, 0, -1) if count // devices % size == 0)
        return [batch.reshape(size, count // size, *batch.shape[1:]) for batch in batches]

    def total(self, function: Callable[..., jax.Array], *batches: jax.Array) -> jax.Array:
        """The sum of `function` over the chunks."""
        chunks = self.chunked(*batches)

        def of_chunk(index: jax.Array | int) -> jax.Array:
            return function(*(jax.lax.dynamic_index_in_dim(batch, index, 1, keepdims=False) for batch in chunks))

        if chunks[0].shape[1] == 1:
            return of_chunk(0)
        result_type = jax.eval_shape(of_chunk, 0)
        zero = cast_to_varying(jnp.zeros(result_type.shape, result_type.dtype), get_varying_axes(batches))
        return jax.lax.fori_loop(0, chunks[0].shape[1], lambda index, total: total + of_chunk(index), zero)


def output_by_patches(window: Window, images: jax.Array, kernel: jax.Array) -> jax.Array:
    features = kernel.shape[-1]
    tiling = Tiling.of(window, images.shape[1:], features <= THIN)
    places = map(tiling.place, range(tiling.tile))
    banded = [jnp.pad(kernel, ((0, 0), (at.start, tiling.span - at.stop), (0, 0), (0, 0))) for at in places]
    matrix = jnp.concatenate(banded, axis=-1).reshape(-1, tiling.tile * features)
    (chunks,) = tiling.chunked(images)
    shape = (*window.positions(images.shape[1:]), features)

    def fill(index: jax.Array, outputs: jax.Array) -> jax.Array:
        product = tiling.patches(chunks[:, index]) @ matrix
        return jax.lax.dynamic_update_index_in_dim(outputs, product.reshape(-1, *shape), index, 1)

    empty = cast_to_varying(jnp.empty((*chunks.shape[:2], *shape), images.dtype), get_varying_axes(images))
    return jax.lax.fori_loop(0, chunks.shape[1], fill, empty).reshape(-1, *shape)


def kernel_gradient_by_patches(window: Window, images: jax.Array, costates: jax.Array) -> jax.Array:
    features = costates.shape[-1]
    tiling = Tiling.of(window, images.shape[1:], features <= THIN)

    def of_chunk(images: jax.Array, costates: jax.Array) -> jax.Array:
        return costates.reshape(-1, tiling.tile * features).T @ tiling.patches(images)

    banded = tiling.total(of_chunk, images, costates).reshape(tiling.tile, features, window.size[0], tiling.span, -1)
    return jnp.moveaxis(sum(banded[output, :, :, tiling.place(output)] for output in range(tiling.tile)), 0, -1)


def patch_moments(window: Window, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Gram matrix of all patches, and their sum.

    Moving both kernel rows of a block down by the stride drops the first output row from its sum and adds one
    after the last. So only the leading block rows take a pass over the images.
    """
    tiling = Tiling.of(window, images.shape[1:], thin=True)
    height, down, last = window.size[0], window.stride[0], window.positions(images.shape[1:])[0]
    leading, width = min(down, height), tiling.span * images.shape[-1]

    def leading_rows(images: jax.Array) -> jax.Array:
        patches = tiling.patches(images)
        return matmul(jnp.concatenate([patches[:, : leading * width], jnp.ones_like(patches[:, :1])], 1).T, patches)

    def border(row: int) -> jax.Array:
        # Rows of padding add nothing, so they are left out of the product.
        above = window.pads(tiling.shape)[0][0]
        first, stop = max(above - row * down, 0), min(above + images.shape[1] - row * down, height - down)
        size = (height - down) * width
        if first >= stop:
            return jnp.zeros((size, size), images.dtype)
        strips = tiling.strips(images[:, row * down - above + first : row * down - above + stop])
        edge = strips.swapaxes(1, 2).reshape(-1, (stop - first) * width)
        return jnp.pad(matmul(edge.T, edge), (first * width, size - stop * width))

    found = tiling.total(leading_rows, images)
    rows, sums = list(found[:-1].reshape(leading, width, -1)), found[-1]
    if height > down:
        shift = (border(last) - border(0)).reshape(height - down, width, -1)
        for top in range(down, height):
            moved = rows[top - down][:, : shift.shape[-1]] + shift[top - down]
            rows.append(jnp.pad(moved, ((0, 0), (down * width, 0))))
    upper = jnp.triu(jnp.concatenate(rows))
    gram = (upper + jnp.triu(upper, 1).T).reshape((height, tiling.span, images.shape[-1]) * 2)
    places = [tiling.place(output) for output in range(tiling.tile)]
    total = reduce(jnp.add, (sums.reshape(gram.shape[:3])[:, at].ravel() for at in places))
    return reduce(jnp.add, (gram[:, at, :, :, at].reshape(len(total), -1) for at in places)), total
