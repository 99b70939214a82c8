"""Multi-head self-attention."""

import jax
import jax.numpy as jnp

from moreau_compile.masks.axes import Masks
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.ops.initializers import AnyInit, Init
from moreau_compile.settings import Count
from moreau_compile.structure import PyTree

_PROJECTIONS = ("query", "key", "value", "output")


@OPS.add("attention")
class Attention(Op):
    """Self-attention over a sequence of shape (positions, features). No position attends to a masked one."""

    heads: Count = 1
    causal: bool = True
    project: bool = True
    """If false the node has no weights, and reads queries, keys and values side by side on the last axis.
    Dense nodes before and after it then hold the projections, where `ibp` has a closed form."""
    init: AnyInit = Init(name="lecun_normal")

    def check(self, context: Context) -> None:
        context.require(len(context.shape) == 2, "a sequence of shape (positions, features)")
        parts = self.heads * (1 if self.project else 3)
        context.require(
            context.shape[1] % parts == 0, f"a multiple of {parts} features", "change heads or the features"
        )

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        keys = zip(_PROJECTIONS, jax.random.split(key, len(_PROJECTIONS)), strict=True)
        square = context.shape[1:] * 2
        return {name: self.init.draw(own, square, context.dtype) for name, own in keys} if self.project else {}

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        remedy = "transpose the positions to the first axis, or map the last axis to features with a dense node"
        context.require(not context.masks[1], "a last axis of features", remedy)
        return context.masks[0], None

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        (x,) = inputs
        parts = [x @ weights[name] for name in _PROJECTIONS[:3]] if self.project else jnp.split(x, 3, axis=-1)
        queries, keys, values = (part.reshape(len(x), self.heads, -1) for part in parts)
        scores = jnp.einsum("qhd,khd->hqk", queries, keys) / queries.shape[-1] ** 0.5
        visible = jnp.tri(len(x), dtype=bool) if self.causal else jnp.ones((len(x), len(x)), bool)
        if context.mask is not None:
            # A masked position still sees itself, so that no row of the softmax is empty.
            visible &= context.mask | jnp.eye(len(x), dtype=bool)
        shares = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
        mixed = jnp.einsum("hqk,khd->qhd", shares, values).reshape(len(x), -1)
        return mixed @ weights["output"] if self.project else mixed
