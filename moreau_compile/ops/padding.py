"""What goes into the rows and positions that only pad an array."""

import jax
import jax.numpy as jnp

from moreau_compile.arrays import keep, lead
from moreau_compile.masks.axes import MaskArrays, Masks


def _entry(array: jax.Array, index: jax.Array) -> jax.Array:
    if jax.device_count() == 1:
        return array[index]
    # Indexing an axis that is split over devices gathers all of it, where this sum sends one entry.
    return keep(jnp.arange(len(array)) == index, array).sum(0, dtype=array.dtype)


def with_stand_ins(real: jax.Array, array: jax.Array) -> jax.Array:
    """`array` with a real entry in place of each one along its first axis that is not `real`.

    Padding counts for nothing, but nothing times the slope of log or 1/x at zero is still NaN.
    """
    # With no real entry at all, a half lies inside the domain of nearly every function.
    stand_in = jnp.where(real.any(), _entry(array, real.argmax()), jnp.asarray(0.5).astype(array.dtype))
    return jnp.where(lead(real, array), array, jax.lax.stop_gradient(stand_in))


def pad_with_copies(array: jax.Array, masks: Masks, arrays: MaskArrays) -> jax.Array:
    """Return one example's `array` with copies of valid entries in the padding of every axis in `masks`."""
    for axis, mask in enumerate(masks):
        if mask:
            array = with_stand_ins(mask.compute_validity(arrays), array.swapaxes(0, axis)).swapaxes(0, axis)
    return array
