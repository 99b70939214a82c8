"""Learned vectors for tokens and for positions."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from moreau_compile.masks.axes import Masks
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.ops.initializers import AnyInit, Init
from moreau_compile.settings import Count
from moreau_compile.structure import PyTree, Structure


@OPS.add("embedding")
class Embedding(Op):
    """Looks up each id's row of `table`. An id outside the vocabulary gives NaN, never another row."""

    takes_integers: ClassVar[bool] = True
    vocabulary: Count
    features: Count
    init: AnyInit = Init(name="normal")

    def check(self, context: Context) -> None:
        context.require(context.types[0].kind == "int", "integer ids", "declare the input with `dtype: int`")

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        return {"table": self.init.draw(key, (self.vocabulary, self.features), context.dtype)}

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return weights["table"].at[inputs[0]].get(mode="fill", fill_value=jnp.nan, wrap_negative_indices=False)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return (*context.masks, None)

    @property
    def structure(self) -> Structure:
        return Structure(affine_in_weights=True, selects_weights=True)


@OPS.add("position")
class Position(Op):
    """Adds `table`, which has the input's shape: one learned vector for each position."""

    init: AnyInit = Init(name="normal", scale=0.1)

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        return {"table": self.init.draw(key, context.shape, context.dtype)}

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return inputs[0] + weights["table"]

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return context.masks

    @property
    def structure(self) -> Structure:
        return Structure(affine_in_inputs=True, affine_in_weights=True, selects_weights=True)
