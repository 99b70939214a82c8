"""The one subproblem of some weights, over all of the places that use them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.compiler.call import Call
from moreau_compile.masks.axes import compute_validity
from moreau_compile.rules import Block
from moreau_compile.structure import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Use:
    """One step's calls and co-states, with a leading axis for each loop in `axes` and then the batch axis."""

    call: Call
    costate: jax.Array
    axes: tuple[Any, ...] = field(metadata={"static": True})
    """For each loop, the `vmap` axes of the weights."""

    def over_loops(self, function: Callable[[PyTree, Call], PyTree], weights: PyTree = None) -> PyTree:
        for axes in reversed(self.axes):
            function = jax.vmap(function, (None if weights is None else axes, 0))
        return function(weights, self.call)

    def each(self, function: Callable[[Call], PyTree]) -> PyTree:
        """`function` of the call of every step and example."""
        return self.over_loops(lambda _, call: call.each(function))

    def shares(self, row_share: jax.Array) -> jax.Array:
        """How much each position of the output counts, in a shape that broadcasts against it."""
        rows = jnp.expand_dims(self.call.rows, range(self.call.rows.ndim, self.costate.ndim))
        positions = compute_validity(self.call.step.type.masks, self.call.mask_arrays)
        return row_share * (rows if positions is None else rows & positions)


@dataclass(frozen=True)
class Task:
    rule: Any
    weights: PyTree
    uses: list[Use]
    row_share: jax.Array
    kept: PyTree = None
    """What the strategy keeps from step to step."""

    @property
    def block(self) -> Block:
        def function(weights: PyTree) -> list[jax.Array]:
            return [use.over_loops(lambda own, call: call.outputs(own), weights) for use in self.uses]

        shares = [use.shares(self.row_share) for use in self.uses]
        return Block(function, self.weights, [use.costate for use in self.uses], shares)

    def gradient(self) -> PyTree:
        """`gbp`. Padding carries a zero co-state, so the share is applied last and the states' pass is reused."""
        uses = [Use(*use.call.through_activation(use.costate), use.axes) for use in self.uses]
        summed = replace(replace(self, uses=uses).block, shares=None).gradient()
        return jax.tree.map(lambda leaf: self.row_share * leaf, summed)

    # The rest are for layers, whose weights stack into one matrix with a column for each feature.

    @property
    def shares(self) -> jax.Array:
        """A column with each position's share."""
        return as_rows(jnp.broadcast_to(use.shares(self.row_share), (*use.costate.shape[:-1], 1)) for use in self.uses)

    @property
    def costates(self) -> jax.Array:
        return as_rows(use.costate for use in self.uses)

    @property
    def design(self) -> jax.Array:
        """What the stacked weights multiply at each position."""
        parts = [use.each(lambda example: example.layer.design(example.arguments)) for use in self.uses]
        return as_rows(jnp.concatenate([part[name] for name in stacking_order(part)], axis=-1) for part in parts)

    def stack(self, weights: PyTree) -> jax.Array:
        return as_rows(weights[name] for name in stacking_order(weights))

    def unstack(self, matrix: jax.Array) -> PyTree:
        names = stacking_order(self.weights)
        return dict(zip(names, from_rows(matrix, [self.weights[name] for name in names]), strict=True))


def stacking_order(weights: PyTree) -> list[str]:
    """The bias comes last."""
    return sorted(weights, reverse=True)


def as_rows(arrays: Iterable[jax.Array]) -> jax.Array:
    return jnp.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def from_rows(matrix: jax.Array, like: list[jax.Array]) -> list[jax.Array]:
    parts, first = [], 0
    for array in like:
        last = first + math.prod(array.shape[:-1])
        parts.append(matrix[first:last].reshape(array.shape))
        first = last
    return parts
