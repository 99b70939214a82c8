"""Objectives that compare each entry with a target, and their Moreau gradients in closed form.

An objective returns its value entry by entry. The compiler drops masked positions and sums the rest.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp

from moreau_compile.masks.axes import Masks
from moreau_compile.masks.propagation import unify_masks
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.settings import Positive
from moreau_compile.structure import PyTree, Structure


def aligned(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether two shapes differ at most by axes of length 1."""
    return [side for side in first if side != 1] == [side for side in second if side != 1]


class Loss(Op):
    """A convex function of a prediction and a target."""

    arity: ClassVar[tuple[int, int | None]] = (2, 2)
    takes_integers: ClassVar[bool] = True
    classifies: ClassVar[bool] = False

    def check(self, context: Context) -> None:
        remedy = "a target is never broadcast, so change the last node's size or the target's shape"
        context.require(self.target_fits(context), "a prediction and a target of one shape", remedy)

    def target_fits(self, context: Context) -> bool:
        return aligned(context.shape, context.types[1].shape)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        """The target's axes match the prediction's leading ones, apart from axes of length 1."""
        masks = list(context.masks)
        for target in context.types[1:]:
            is_prefix = target.shape == context.shape[: len(target.shape)]
            axes, target_axes = (
                [axis for axis, size in enumerate(shape) if size > 1 or is_prefix]
                for shape in (context.shape, target.shape)
            )
            for axis, target_axis in zip(axes, target_axes, strict=False):
                masks[axis] = unify_masks(masks[axis], target.masks[target_axis])
        return tuple(masks)

    def pair(self, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
        prediction, target = inputs
        return prediction, target.reshape(prediction.shape).astype(prediction.dtype)

    def correct(self, inputs: Inputs) -> jax.Array:
        """For a loss that `classifies`: whether each label is predicted."""
        raise NotImplementedError

    @property
    def structure(self) -> Structure:
        return Structure(proximal=True, convex=True)


class Regression(Loss):
    """A function of the prediction less the target. Without a target it is a penalty on the input's size."""

    arity: ClassVar[tuple[int, int | None]] = (1, 2)

    def target_fits(self, context: Context) -> bool:
        return len(context.types) == 1 or super().target_fits(context)

    def error(self, inputs: Inputs) -> jax.Array:
        return inputs[0] if len(inputs) == 1 else jnp.subtract(*self.pair(inputs))


@OPS.add("squared_error")
class SquaredError(Regression):
    """½‖x − target‖²."""

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return self.error(inputs) ** 2 / 2

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        return costate / (1 + costate) * self.error(inputs)


@OPS.add("absolute_error")
class AbsoluteError(Regression):
    """Σ|x − target|."""

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        # Unlike `abs`, this has slope zero at zero, so an exact fit gives a zero direction.
        return self.error(inputs) * jnp.sign(self.error(inputs))

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        return jnp.clip(self.error(inputs), -costate, costate)


@OPS.add("huber")
class Huber(Regression):
    """Half the squared error up to `delta`, and linear beyond."""

    delta: Positive = 1.0

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        error = self.error(inputs)
        return jnp.where(jnp.abs(error) <= self.delta, error**2 / 2, self.delta * (jnp.abs(error) - self.delta / 2))

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        return costate * jnp.clip(self.error(inputs) / (1 + costate), -self.delta, self.delta)


@OPS.add("hinge")
class Hinge(Loss):
    """Σ max(0, 1 − s·x), where s is 1 for a positive target and otherwise −1.

    With integer labels and one score a class, s is 1 at the label: one class against the rest.
    """

    classifies: ClassVar[bool] = True

    def target_fits(self, context: Context) -> bool:
        target = context.types[1]
        return super().target_fits(context) or (target.kind == "int" and aligned(context.shape[:-1], target.shape))

    def signs(self, inputs: Inputs) -> jax.Array:
        scores, target = inputs
        if target.size == scores.size:
            return jnp.where(self.pair(inputs)[1] > 0, 1, -1).astype(scores.dtype)
        return 2 * one_hot(target, scores) - 1

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return jax.nn.relu(1 - self.signs(inputs) * inputs[0])

    def moreau_gradient(self, inputs: Inputs, costate: jax.Array, context: Context) -> jax.Array:
        signs = self.signs(inputs)
        return -signs * jnp.clip(1 - signs * inputs[0], 0, costate)

    def correct(self, inputs: Inputs) -> jax.Array:
        scores, target = inputs
        if target.size == scores.size:
            return (scores > 0) == (self.signs(inputs) > 0)
        return scores.argmax(-1) == target.reshape(scores.shape[:-1])


def one_hot(labels: jax.Array, scores: jax.Array) -> jax.Array:
    """Shaped like `scores`. A label that is not one of the classes gives NaN, never a silent zero."""
    labels, classes = labels.reshape(*scores.shape[:-1], 1), scores.shape[-1]
    return jnp.where((labels >= 0) & (labels < classes), labels == jnp.arange(classes), jnp.nan).astype(scores.dtype)
