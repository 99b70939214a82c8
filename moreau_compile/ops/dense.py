"""The dense layer."""

import jax

from moreau_compile.masks.axes import Masks
from moreau_compile.ops.base import OPS, Context, Inputs
from moreau_compile.ops.layer import Layer
from moreau_compile.structure import PyTree


@OPS.add("dense")
class Dense(Layer):
    """activation(x·kernel + bias), on the last axis."""

    def check(self, context: Context) -> None:
        context.require(
            len(context.shape) > 0, "an input with at least one axis", "give the input a shape, such as [1]"
        )

    def kernels(self, key: jax.Array, context: Context) -> dict[str, jax.Array]:
        return {"kernel": self.init.draw(key, (context.shape[-1], self.features), context.dtype)}

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return (*context.masks[:-1], None)

    def product(self, weights: PyTree, inputs: Inputs) -> jax.Array:
        return inputs[0] @ weights["kernel"]

    def columns(self, inputs: Inputs) -> dict[str, jax.Array]:
        return {"kernel": inputs[0]}

    def kernel_of_input(self, position: int) -> str:
        return "kernel"
