"""Convolution over an image or a sequence, channels last."""

import jax

from moreau_compile.masks.axes import Masks
from moreau_compile.ops.base import OPS, Context, Inputs
from moreau_compile.ops.convolution import convolve
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.window_masks import WindowOp
from moreau_compile.ops.windows import Padding, Pair, Size, Window, validate_size
from moreau_compile.structure import PyTree


@OPS.add("conv")
class Conv(Layer, WindowOp):
    """Its `kernel` has shape (height, width, in, out) on an image, and (length, in, out) on a sequence."""

    kernel_size: Size
    """`[height, width]` for an image, `[length]` for a sequence, or one number for a square on three axes."""
    stride: Pair = (1, 1)
    padding: Padding = "same"

    @property
    def window(self) -> Window:
        return Window.from_settings(self.kernel_size, self.stride, self.padding)

    def check(self, context: Context) -> None:
        validate_size("kernel_size", self.kernel_size, self.stride, context)
        self.window.check(context)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return (*super().propagate_masks(weights, context)[:-1], None)

    def kernels(self, key: jax.Array, context: Context) -> dict[str, jax.Array]:
        channels = context.shape[len(self.kernel_size) :] or (1,)
        return {"kernel": self.init.draw(key, (*self.kernel_size, *channels, self.features), context.dtype)}

    def product(self, weights: PyTree, inputs: Inputs) -> jax.Array:
        window, kernel = self.window, weights["kernel"]
        kernel = kernel[:, None] if window.is_sequence else kernel
        return window.from_image(convolve(window, window.to_image(inputs[0])[None], kernel)[0])

    def columns(self, inputs: Inputs) -> dict[str, jax.Array]:
        return {"kernel": self.window.from_image(self.window.patches(self.window.to_image(inputs[0])))}
