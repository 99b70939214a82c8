"""Ops without weights that move, join or drop values."""

import math
import operator
from dataclasses import replace
from functools import reduce
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from pydantic import BeforeValidator

from moreau_compile.masks.axes import Masks, compute_validity, fill_padding
from moreau_compile.masks.indexing import index_array, index_masks, move_positions
from moreau_compile.masks.propagation import broadcast_masks, concatenate_masks, reshape_masks
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.settings import Count, Fraction, Integer, as_tuple
from moreau_compile.structure import PyTree, Structure

Integers = Annotated[tuple[Integer, ...], BeforeValidator(as_tuple)]


class Wiring(Op):
    takes_integers: ClassVar[bool] = True

    @property
    def structure(self) -> Structure:
        return Structure(wiring=True, affine_in_inputs=True)


@OPS.add("flatten")
class Flatten(Wiring):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return inputs[0].ravel()

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return reshape_masks(context.masks, context.shape, (context.types[0].size,))


@OPS.add("reshape")
class Reshape(Wiring):
    shape: Integers
    """One entry may be -1."""

    def check(self, context: Context) -> None:
        size, known = context.types[0].size, math.prod(side for side in self.shape if side != -1)
        sides_valid = all(side > 0 or side == -1 for side in self.shape) and self.shape.count(-1) < 2
        fits = sides_valid and (size % known == 0 if -1 in self.shape else size == known)
        context.require(fits, f"an input that fills shape {self.shape}", f"give a shape of {size} entries")

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return inputs[0].reshape(self.shape)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        inferred_size = context.types[0].size // abs(math.prod(self.shape))
        return reshape_masks(context.masks, context.shape, tuple(inferred_size if s == -1 else s for s in self.shape))


@OPS.add("transpose")
class Transpose(Wiring):
    axes: Integers | None = None
    """By default all axes are reversed."""

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return jnp.transpose(inputs[0], self.axes)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return context.masks[::-1] if self.axes is None else tuple(context.masks[axis] for axis in self.axes)


@OPS.add("slice")
class Slice(Wiring):
    """`start:stop:step` along one axis; or the one position `index`, which removes the axis."""

    start: Integer | None = None
    stop: Integer | None = None
    step: Count = 1
    index: Integer | None = None
    axis: Integer = -1

    def check(self, context: Context) -> None:
        rank = len(context.shape)
        context.require(-rank <= self.axis < rank, f"an axis {self.axis}", "choose another axis")
        side = context.shape[self.axis]
        ends = [end for end in (self.start, self.stop) if end is not None]
        if self.index is not None:
            context.require(not ends, "either an index or a range", "remove one of them")
            context.require(-side <= self.index < side, f"a position {self.index}", "choose another index")
        fits = all(abs(end) <= side for end in ends) and len(range(side)[self.start : self.stop]) > 0
        context.require(fits, f"the range {self.start}:{self.stop} on axis {self.axis}", "choose a range inside it")

    def _build_index(self, context: Context) -> tuple[slice | int, ...]:
        is_whole = (self.start or None, self.stop, self.step) == (None, None, 1)
        entry = slice(None) if is_whole else slice(self.start, self.stop, self.step)
        return (slice(None),) * (self.axis % len(context.shape)) + (entry if self.index is None else self.index,)

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return index_array(inputs[0], context.masks, context.mask_arrays, self._build_index(context))

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return index_masks(context.masks, self._build_index(context))


@OPS.add("concat")
class Concat(Wiring):
    """Joins along the last axis. A scalar counts as one entry."""

    arity: ClassVar[tuple[int, int | None]] = (1, None)

    def check(self, context: Context) -> None:
        fits = len({kind.shape[:-1] for kind in context.types}) == 1
        context.require(fits, "inputs that agree on every axis but the last", "reshape one of them")

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return jnp.concatenate([jnp.atleast_1d(part) for part in inputs], axis=-1)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return concatenate_masks([x.masks for x in context.types], [x.shape for x in context.types])


class _Merge(Op):
    arity: ClassVar[tuple[int, int | None]] = (2, None)

    def check(self, context: Context) -> None:
        fits = len({kind.shape for kind in context.types}) == 1
        context.require(fits, "inputs of one shape", "make the shapes equal, or broadcast them in an expr")

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return broadcast_masks([x.masks for x in context.types], [x.shape for x in context.types])


@OPS.add("add")
class Add(_Merge, Wiring):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return reduce(operator.add, inputs)


@OPS.add("multiply")
class Multiply(_Merge):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return reduce(operator.mul, inputs)


@OPS.add("dropout")
class Dropout(Wiring):
    """While training, zeroes each entry with `probability` and scales up the rest."""

    takes_integers: ClassVar[bool] = False
    probability: Fraction = 0.5

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        if not (context.training and self.probability):
            return inputs[0]
        draws = jax.random.uniform(context.key, inputs[0].shape, "float32")
        is_kept = draws >= self.probability
        if any(context.masks):
            # Each valid entry takes the draw that it would take without the padding. Unmasked last axes move whole.
            rank = 1 + max(axis for axis, mask in enumerate(context.masks) if mask)
            is_valid = compute_validity(context.masks[:rank], context.mask_arrays)
            indices = jnp.broadcast_to(jnp.asarray(is_valid), draws.shape[:rank]).cumsum() - 1
            is_kept = jnp.take(is_kept.reshape(len(indices), -1), indices, 0, mode="clip").reshape(draws.shape)
        return jnp.where(is_kept, inputs[0] / (1 - self.probability), 0)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return context.masks

    @property
    def structure(self) -> Structure:
        return replace(super().structure, random=self.probability > 0)


class MovePositions(Wiring):
    """Moves the valid entries of each masked axis, in order, to those that `masks` marks. The compiler inserts it.

    Along an axis that has no mask before or after, the entries keep their indices.
    """

    masks: Any

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        arrays = context.mask_arrays
        array = inputs[0] if any(self.masks) else fill_padding(inputs[0], context.masks, arrays)
        for axis, (source, target) in enumerate(zip(context.masks, self.masks, strict=True)):
            if source and target and source != target:
                array = move_positions(array, axis, source.compute_validity(arrays), target.compute_validity(arrays))
        return array
