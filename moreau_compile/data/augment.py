"""Random flips and crops of images and of the inputs on their grid, on the device and inside the training step."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.data.input_specs import InputSpec
from moreau_compile.errors import SpecError
from moreau_compile.masks.axes import list_sources

Augment = Callable[[Mapping[str, Any], jax.Array], dict[str, Any]]
Shape = tuple[int, ...]


def _find_grids(
    specs: Mapping[str, InputSpec], stored: Mapping[str, Shape], grid: Shape, crop: int
) -> dict[str, Shape]:
    """Return the height and width of each input that moves with the image, which is the first of `stored`."""
    (image, *others), (height, width) = stored, grid
    grids = {image: grid}
    for name in others:
        shapes = [stored[name]] if specs[name].is_one_hot(stored[name]) else [specs[name].shape, stored[name]]
        sides = max(([side for side in shape if side > 1] for shape in shapes), key=len)
        if name in list_sources(specs[image].masks[:1]) and specs[image].shape[:2] == grid:
            grids[name] = (height, 1)
        elif any(shape[:2] == grid for shape in shapes) or stored[name] == stored[image]:
            grids[name] = grid
        elif sides[1:] and sides[0] * width == sides[1] * height and not (crop and sides[0] % height):
            grids[name] = tuple(sides[:2])
        elif sides[1:] or (sides and sides[0] % (height * width) == 0):
            cause = f"the input '{name}' of shape {shapes[0]} cannot move with the {height}×{width} image '{image}'"
            hint = f"if it is per-pixel, give it the shape [{height}, {width}, …]; or remove `flip` and `crop`"
            raise SpecError(cause, hint, "crop" if crop else "flip")
    return grids


def build_augmentation(
    specs: Mapping[str, InputSpec], stored: Mapping[str, Shape], image_shape: Shape, flip: bool, crop: int
) -> Augment | None:
    """Return a function of a batch and a random key that flips and shifts each row, or None if neither is enabled.

    Args:
        specs: The graph's inputs.
        stored: The stored shape of one row of each fed input, with the image first.
        image_shape: The image's shape if the source declares one, otherwise empty.
        flip: Whether to mirror rows left to right with probability 1/2.
        crop: The maximum shift in pixels.
    """
    if not (flip or crop):
        return None
    image = next(iter(stored))
    shape = next((shape for shape in (image_shape, specs[image].shape, stored[image]) if len(shape) in (2, 3)), None)
    if shape is None:
        hint = "declare its shape as [height, width] or [height, width, channels]"
        raise SpecError(f"the input '{image}' is not an image", hint, "flip" if flip else "crop")
    height, width = shape[:2]
    if crop >= min(height, width):
        cause = f"a crop of {crop} can miss an image of {height}×{width} altogether"
        raise SpecError(cause, "give the largest shift in pixels, such as 4", "crop")
    grids = _find_grids(specs, stored, (height, width), crop)

    def transform_row(grid: Shape, row: jax.Array, key: jax.Array) -> jax.Array:
        (flip_key, crop_key), pixels = jax.random.split(key), row.reshape(*grid, -1)
        if flip:
            pixels = jnp.where(jax.random.bernoulli(flip_key, jnp.float32(0.5)), pixels[:, ::-1], pixels)
        if crop:
            scales = (grid[0] // height, grid[1] // width, 0)
            offsets = (*jax.random.randint(crop_key, (2,), 0, 2 * crop + 1, jnp.int32), jnp.int32(0))
            # Zeros would invent a target or a class for the border. Mirroring pairs every pixel with its own target.
            padded = jnp.pad(pixels, [(crop * n,) * 2 for n in scales], "symmetric" if len(grids) > 1 else "constant")
            pixels = jax.lax.dynamic_slice(padded, [i * n for i, n in zip(offsets, scales, strict=True)], pixels.shape)
        return pixels.reshape(row.shape)

    def augment(batch: Mapping[str, Any], key: jax.Array) -> dict[str, Any]:
        # A row's draw depends on its position alone, so neither padding nor sharding the batch changes it.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(len(batch[image])))
        moved = {name: jax.vmap(partial(transform_row, grid))(batch[name], keys) for name, grid in grids.items()}
        return {**batch, **moved}

    return augment
