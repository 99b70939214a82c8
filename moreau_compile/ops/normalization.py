"""Batch norm and layer norm. Both end with a `scale` and a `bias` for each entry of the last axis."""

import math
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp

from moreau_compile.masks.axes import Masks, compute_validity
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.settings import Fraction, Positive
from moreau_compile.structure import EXAMPLES, PyTree, Structure


class Norm(Op):
    epsilon: Positive = 1e-5

    def moments(self, x: jax.Array, context: Context) -> dict[str, jax.Array]:
        raise NotImplementedError

    def check(self, context: Context) -> None:
        context.require(len(context.shape) > 0, "an input with at least one axis")

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return context.masks

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        ones = jnp.ones(context.shape[-1], context.dtype)
        return {"scale": ones, "bias": jnp.zeros_like(ones)}

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        moments = self.moments(inputs[0], context)
        normal = (inputs[0] - moments["mean"]) * jax.lax.rsqrt(moments["variance"] + self.epsilon)
        return normal * weights["scale"] + weights["bias"]


@OPS.add("layer_norm")
class LayerNorm(Norm):
    def moments(self, x: jax.Array, context: Context) -> dict[str, jax.Array]:
        counted = context.counted_entries
        return {"mean": x.mean(-1, keepdims=True, where=counted), "variance": x.var(-1, keepdims=True, where=counted)}

    @property
    def structure(self) -> Structure:
        return Structure(affine_in_weights=True)


@OPS.add("batch_norm")
class BatchNorm(Norm):
    """Training uses the moments of the batch's real rows and positions; evaluation their running averages.

    A `frozen` node uses the running averages in training too, and does not update them.
    """

    momentum: Fraction = 0.9
    _is_frozen: bool = False

    def freeze(self) -> Self:
        frozen = self.model_copy()
        frozen._is_frozen = True
        return frozen

    def moments(self, x: jax.Array, context: Context) -> dict[str, jax.Array]:
        if self._is_frozen or not context.training:
            return context.buffers
        positions = compute_validity(context.masks, context.mask_arrays)
        is_valid = context.real if positions is None else context.real & positions
        entries = jax.lax.psum(jnp.mean(is_valid, dtype=x.dtype), EXAMPLES) * math.prod(x.shape[:-1])

        def average(values: jax.Array) -> jax.Array:
            total = jnp.where(is_valid, values, 0).sum(range(x.ndim - 1))
            return jax.lax.psum(total, EXAMPLES) / jnp.maximum(entries, 1)

        mean = average(x)
        return {"mean": mean, "variance": average((x - mean) ** 2)}

    def check(self, context: Context) -> None:
        super().check(context)
        remedy = "give the sequence a last axis of channels, as a reshape to [-1, 1] does"
        context.require(not context.masks[-1], "a last axis of channels, and not of positions", remedy)

    def initial_buffers(self, context: Context) -> PyTree:
        ones = jnp.ones(context.shape[-1], context.dtype)
        return {"mean": jnp.zeros_like(ones), "variance": ones}

    def next_buffers(self, inputs: Inputs, context: Context) -> PyTree:
        if self._is_frozen:
            return context.buffers
        moments = self.moments(inputs[0], context)
        updated = jax.tree.map(lambda old, new: new + self.momentum * (old - new), context.buffers, moments)
        # A step of a loop may lie past the end of every sequence in the batch, and then has no moments.
        has_rows = jax.lax.psum(jnp.asarray(context.real, jnp.int32), EXAMPLES) > 0
        return jax.tree.map(partial(jnp.where, has_rows), updated, context.buffers)

    @property
    def structure(self) -> Structure:
        return Structure(affine_in_weights=True, couples_examples=not self._is_frozen)
