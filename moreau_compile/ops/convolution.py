"""Convolution as a JAX primitive whose derivatives are as quick as it is.

XLA's own gradients of a convolution are twice as slow on CPU as matrix products over patches, and tens of times
slower inside a loop, where every training run and inner solver puts them. A convolution is one trilinear form of
images, a kernel and outputs. The primitive gives any one of the three from the other two, so it is its own transpose.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from moreau_compile.arrays import cast_to_varying, get_varying_axes
from moreau_compile.ops.patches import kernel_gradient_by_patches, output_by_patches
from moreau_compile.ops.windows import Window

IMAGES, KERNEL, OUTPUTS = PARTS = range(3)
FEW_CHANNELS = 4
_LAYOUT = ("NHWC", "HWIO", "NHWC")

_convolution = Primitive("moreau_convolution")


def convolve(window: Window, images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Return the convolution of a batch of images, at the matmul precision that is the default while tracing.

    Args:
        window: The kernel size, stride and padding.
        images: An array with axes (image, row, column, channel).
        kernel: An array with axes (row, column, channel, feature).
    """
    operands = cast_to_varying((images, kernel), get_varying_axes((images, kernel)))
    precision = jax.config.jax_default_matmul_precision
    return _convolution.bind(*operands, wanted=OUTPUTS, window=window, image=images.shape[1:3], precision=precision)


def _given(wanted: int) -> list[int]:
    return [part for part in PARTS if part != wanted]


def _shape(first: Any, second: Any, *, wanted: int, window: Window, image: tuple[int, int], **_: Any) -> Any:
    shapes = {
        IMAGES: lambda: (second.shape[0], *image, first.shape[2]),
        KERNEL: lambda: (*window.size, first.shape[-1], second.shape[-1]),
        OUTPUTS: lambda: (first.shape[0], *window.positions(image), second.shape[-1]),
    }
    # Both operands vary along the same `shard_map` axes, and so does the result.
    return first.update(shape=shapes[wanted](), weak_type=False)


def _by_xla(
    first: jax.Array, second: jax.Array, *, wanted: int, window: Window, image: tuple[int, int], precision: str | None
) -> jax.Array:
    pads = window.pads(image)

    def outputs(images: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            images, kernel, window.stride, pads, None, None, _LAYOUT, precision=precision
        )

    if wanted == OUTPUTS:
        return outputs(first, second)
    if wanted == KERNEL:
        kernel = jnp.zeros((*window.size, first.shape[-1], second.shape[-1]), first.dtype)
        return jax.linear_transpose(partial(outputs, first), cast_to_varying(kernel, get_varying_axes(first)))(second)[
            0
        ]
    # The barrier stops XLA from folding the swap into a layout that it has no quick code for.
    flipped = jax.lax.optimization_barrier(first[::-1, ::-1].swapaxes(2, 3))
    sides = zip(image, window.positions(image), window.size, window.stride, pads, strict=True)
    back = [(size - 1 - low, side + low - 1 - (count - 1) * stride) for side, count, size, stride, (low, _) in sides]
    return jax.lax.conv_general_dilated(
        second, flipped, (1, 1), back, window.stride, None, _LAYOUT, precision=precision
    )


def _on_cpu(first: jax.Array, second: jax.Array, *, wanted: int, window: Window, **settings: Any) -> jax.Array:
    # An exported function has a symbolic batch size, which cannot be cut into chunks.
    if wanted == OUTPUTS and first.shape[-1] <= FEW_CHANNELS and isinstance(first.shape[0], int):
        return output_by_patches(window, first, second)
    if wanted == KERNEL and isinstance(first.shape[0], int):
        return kernel_gradient_by_patches(window, first, second)
    return _by_xla(first, second, wanted=wanted, window=window, **settings)


def formulation(channels: int) -> str:
    """In words, what `convolve` runs on this machine for images with this many channels."""
    if jax.default_backend() != "cpu":
        return "XLA's convolutions"
    return f"the kernel's gradient{' and the output' * (channels <= FEW_CHANNELS)} from patches kept in the cache"


def _tangent(position: int, tangent: jax.Array, *operands: jax.Array, **settings: Any) -> jax.Array:
    return _convolution.bind(*operands[:position], tangent, *operands[position + 1 :], **settings)


def _transpose(cotangent: Any, *operands: Any, wanted: int, **settings: Any) -> list[Any]:
    parts = dict(zip(_given(wanted), operands, strict=True)) | {wanted: ad.instantiate_zeros(cotangent)}
    return [
        _convolution.bind(*(parts[other] for other in _given(part)), wanted=part, **settings)
        if ad.is_undefined_primal(parts[part])
        else None
        for part in _given(wanted)
    ]


def _batched(operands: Any, axes: Any, *, wanted: int, **settings: Any) -> tuple[jax.Array, int]:
    if wanted == KERNEL or axes[_given(wanted).index(KERNEL)] is not None:
        return jax.vmap(partial(_by_xla, wanted=wanted, **settings), tuple(axes))(*operands), 0
    # With one kernel, a batch of batches is one longer batch.
    position = 1 - _given(wanted).index(KERNEL)
    batches = jnp.moveaxis(operands[position], axes[position], 0)
    joined = _tangent(position, batches.reshape(-1, *batches.shape[2:]), *operands, wanted=wanted, **settings)
    return joined.reshape(*batches.shape[:2], *joined.shape[1:]), 0


_convolution.def_abstract_eval(_shape)
_convolution.def_impl(jax.jit(_convolution.bind, static_argnames=("wanted", "window", "image", "precision")))
ad.defjvp(_convolution, partial(_tangent, 0), partial(_tangent, 1))
ad.primitive_transposes[_convolution] = _transpose
batching.primitive_batchers[_convolution] = _batched
mlir.register_lowering(_convolution, mlir.lower_fun(_by_xla, multiple_results=False))
mlir.register_lowering(_convolution, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
