"""Layers: a matrix product with a bias, then perhaps an activation. Dense nodes, convolutions and plain cells."""

from typing import Self

import jax
import jax.numpy as jnp

from moreau_compile.ops.activations import OptionalActivation
from moreau_compile.ops.base import Context, Inputs, Op
from moreau_compile.ops.initializers import AnyInit, Init
from moreau_compile.settings import Count
from moreau_compile.structure import PyTree, Structure


class Layer(Op):
    """activation(design · weights), where each weight, as a matrix, has `features` columns."""

    features: Count
    bias: bool = True
    activation: OptionalActivation = None
    init: AnyInit = Init(name="lecun_normal")
    bias_init: AnyInit = Init(name="zeros")

    def product(self, weights: PyTree, inputs: Inputs) -> jax.Array:
        """The output before the bias and the activation."""
        raise NotImplementedError

    def columns(self, inputs: Inputs) -> dict[str, jax.Array]:
        """For each kernel, the values that it multiplies at each position of the output, along the last axis."""
        raise NotImplementedError

    def kernels(self, key: jax.Array, context: Context) -> dict[str, jax.Array]:
        raise NotImplementedError

    def kernel_of_input(self, position: int) -> str | None:
        """The kernel that multiplies this input's last axis, if the layer does no more than that to it."""
        return None

    def design(self, inputs: Inputs) -> dict[str, jax.Array]:
        columns = self.columns(inputs)
        ones = jnp.ones_like(columns["kernel"][..., :1])
        return columns | {"bias": ones} if self.bias else columns

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        kernel_key, bias_key = jax.random.split(key)
        bias = {"bias": self.bias_init.draw(bias_key, (self.features,), context.dtype)} if self.bias else {}
        return self.kernels(kernel_key, context) | bias

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        output = self.product(weights, inputs)
        output = output + weights["bias"] if self.bias else output
        return output if self.activation is None else self.activation(output)

    def linear_part(self) -> Self:
        return self.model_copy(update={"activation": None})

    @property
    def structure(self) -> Structure:
        return Structure(affine_in_inputs=self.activation is None, affine_in_weights=self.activation is None)
