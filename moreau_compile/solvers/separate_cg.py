"""Conjugate gradients on many small problems at once, each of the form Σ c(Ay) + ridge·‖y‖²/2.

Iterates are kept as y = AᵀZ together with their images U = KZ, where K = AAᵀ. An iteration then costs one product
with K, and its line search none.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide
from moreau_compile.solvers.loop import default_tolerance
from moreau_compile.solvers.problem import ERROR_BOUND_FACTOR, Problem, Report, compute_reference_norm

LEAST_CURVATURE = 0.5
"""Relative to the ridge's. It bounds the step where c curves downwards."""


class Entries(NamedTuple):
    """c, −c′ and c″ at every entry of an image."""

    value: jax.Array
    pull: jax.Array
    curvature: jax.Array


@dataclass(frozen=True)
class KernelProblems:
    """Sums along `axis` are weighted by `shares`, and each position on the other axis is a problem of its own."""

    entries: Callable[[jax.Array], Entries]
    kernel: Callable[[jax.Array], jax.Array]
    zero: jax.Array
    ridge: Any
    axis: int
    shares: Any = 1.0
    rounding: Any = 0.0
    """How far each problem's sum of values may be off."""
    convexity: Any = None
    """As in `Problem`."""

    def total(self, terms: jax.Array) -> jax.Array:
        return jnp.sum(self.shares * terms, self.axis, keepdims=True)

    def joined(self) -> Problem:
        """All of them as one problem for any solver. A position is Z stacked on U, and so is a gradient."""

        def inner(left: jax.Array, right: jax.Array) -> jax.Array:
            return jnp.sum(self.shares * left[0] * right[1])

        def value_and_gradient(position: jax.Array) -> tuple[jax.Array, jax.Array]:
            at = self.entries(position[1])
            gradient = self.ridge * position[0] - at.pull
            value = jnp.sum(self.shares * at.value) + self.ridge * inner(position, position) / 2
            return value, jnp.stack([gradient, self.kernel(gradient)])

        gradient_at_zero = value_and_gradient(jnp.stack([self.zero] * 2))[1]
        return Problem(value_and_gradient, gradient_at_zero, inner, convexity=self.convexity)


class _State(NamedTuple):
    position: jax.Array
    image: jax.Array
    direction: jax.Array
    direction_image: jax.Array
    gradient_image: jax.Array
    value: jax.Array
    gradient_squared: jax.Array
    direction_squared: jax.Array
    position_squared: jax.Array
    length: jax.Array
    """Of the next step to try."""
    trust: jax.Array
    iterations: jax.Array


def separate_cg(problems: KernelProblems, iterations: int, tol: float | None) -> tuple[jax.Array, Report]:
    """Z, no worse than zero in any problem. A step that would raise a problem's value is skipped and shortened."""
    total, ridge, zero = problems.total, problems.ridge, problems.zero
    eps = jnp.finfo(zero.dtype).eps

    def aim(state: _State) -> _State:
        """Choose the next direction by Polak–Ribière, and its length by Newton's rule."""
        at = problems.entries(state.image)
        gradient = ridge * state.position - at.pull
        gradient_image = problems.kernel(gradient)
        squared, overlap = total(gradient * gradient_image), total(gradient * state.gradient_image)
        along_last = total(gradient * state.direction_image)
        momentum = jnp.maximum(divide(squared - overlap, state.gradient_squared), 0)
        momentum = jnp.where(momentum * along_last < squared, momentum, 0)
        direction = momentum * state.direction - gradient
        image = momentum * state.direction_image - gradient_image
        size = squared + momentum * (momentum * state.direction_squared - 2 * along_last)
        curvature = jnp.maximum(ridge * size + total(at.curvature * image**2), LEAST_CURVATURE * ridge * size)
        length = state.trust * divide(squared - momentum * along_last, curvature)
        return state._replace(
            direction=direction,
            direction_image=image,
            gradient_image=gradient_image,
            gradient_squared=squared,
            direction_squared=size,
            position_squared=total(state.position * state.image),
            length=length,
        )

    def move(state: _State, moving: jax.Array) -> _State:
        def after(length: jax.Array) -> tuple[jax.Array, jax.Array]:
            return state.position + length * state.direction, state.image + length * state.direction_image

        position, image = after(state.length)
        value = total(problems.entries(image).value + ridge * position * image / 2)
        # Near the minimiser the change is lost in rounding, and Newton's step is right.
        falls = moving & (value <= state.value + jnp.sqrt(eps) * jnp.abs(state.value) + problems.rounding)
        position, image = after(jnp.where(falls, state.length, 0))
        trust = jnp.where(falls, jnp.minimum(2 * state.trust, 1), state.trust / 4)
        value = jnp.where(falls, value, state.value)
        return state._replace(position=position, image=image, value=value, trust=trust, iterations=state.iterations + 1)

    each = jnp.zeros_like(total(zero))
    first = aim(_State(zero, zero, zero, zero, zero, each, each, each, each, each, each + 1, jnp.int32(0)))
    tolerance = default_tolerance(zero.dtype) if tol is None else tol

    def compute_squared_scale(state: _State, factor: float) -> jax.Array:
        if problems.convexity is None:
            return first.gradient_squared
        return compute_reference_norm(
            first.gradient_squared, (factor * problems.convexity) ** 2 * state.position_squared
        )

    def moving(state: _State) -> jax.Array:
        threshold = tolerance**2 * compute_squared_scale(state, ERROR_BOUND_FACTOR)
        return (state.gradient_squared > threshold) & (state.trust > eps)

    def unfinished(state: _State) -> jax.Array:
        return moving(state).any() & (state.iterations < iterations)

    last = jax.lax.while_loop(unfinished, lambda state: aim(move(state, moving(state))), first)
    residual = jnp.sqrt(jnp.max(divide(jnp.abs(last.gradient_squared), compute_squared_scale(last, 1))))
    return jnp.where(jnp.isfinite(first.gradient_squared), last.position, jnp.nan), Report.of(last.iterations, residual)
