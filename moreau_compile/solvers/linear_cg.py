"""Conjugate gradients for a symmetric linear system that is given only as a product."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile import arrays
from moreau_compile.arrays import divide
from moreau_compile.solvers.loop import default_tolerance
from moreau_compile.solvers.problem import ERROR_BOUND_FACTOR, Report, compute_reference_norm


class _State(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    residual_squared: jax.Array
    iterations: jax.Array
    convex: jax.Array


def linear_cg(
    product: Callable[[jax.Array], jax.Array],
    right_side: jax.Array,
    iterations: int,
    tol: float | None = None,
    inner: Callable[[jax.Array, jax.Array], jax.Array] = arrays.inner,
    convexity: Any = None,
) -> tuple[jax.Array, Report]:
    """Solve from zero, stopping before any direction of negative curvature.

    Args:
        product: Multiplies a vector by the matrix.
        right_side: The right-hand side.
        iterations: The maximum iteration count.
        tol: The relative tolerance on the residual; by default that of the dtype.
        inner: The inner product in which the matrix is symmetric.
        convexity: A lower bound on the eigenvalues, used as `Problem.convexity` is.
    """
    unit = arrays.largest(right_side)
    target = divide(right_side, unit)
    first_squared = inner(target, target)
    tolerance = default_tolerance(target.dtype) if tol is None else tol

    def compute_squared_scale(state: _State, factor: float) -> jax.Array:
        if convexity is None:
            return first_squared
        ridge_gradient = factor * convexity * state.solution
        return compute_reference_norm(first_squared, inner(ridge_gradient, ridge_gradient))

    def unfinished(state: _State) -> jax.Array:
        threshold = tolerance**2 * compute_squared_scale(state, ERROR_BOUND_FACTOR)
        return state.convex & (state.iterations < iterations) & (state.residual_squared > threshold)

    def advance(state: _State) -> _State:
        image = product(state.direction)
        curvature = inner(state.direction, image)
        length = jnp.where(curvature > 0, divide(state.residual_squared, curvature), 0)
        residual = state.residual - length * image
        squared = inner(residual, residual)
        direction = residual + divide(squared, state.residual_squared) * state.direction
        solution = state.solution + length * state.direction
        return _State(solution, residual, direction, squared, state.iterations + 1, curvature > 0)

    first = _State(jnp.zeros_like(target), target, target, first_squared, jnp.int32(0), jnp.array(True))
    last = jax.lax.while_loop(unfinished, advance, first)
    # The recurrence's residual drifts below the true one, so the report measures it afresh.
    left_over = target - product(last.solution)
    residual = jnp.sqrt(divide(inner(left_over, left_over), compute_squared_scale(last, 1)))
    return unit * last.solution, Report.of(last.iterations, residual)
