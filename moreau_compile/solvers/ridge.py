"""Ridge regression, factored on the smaller side of the design matrix.

An ill-conditioned problem is solved in float64 whatever its dtype. No float32 factorization is enough: its rounding
turns the null space of a repeated row or column into a small singular direction, which the inverse amplifies.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.arrays import matmul
from moreau_compile.solvers.cholesky import inverse_factor
from moreau_compile.solvers.fallback import solve_with_fallback

MAX_FACTOR_ITERATIONS = 6
MAX_FLOAT64_CONDITION = 1e10
MAX_FLOAT64_COLUMNS = 256
REFINEMENT_STEPS = 3

type BlockSum = Callable[[Callable[[jax.Array, jax.Array], jax.Array]], jax.Array]
"""Sums `function(design_block, target_block)` over blocks of rows, so that the design need not fit in memory."""


@jax.jit
def ridge(design: jax.Array, targets: jax.Array, damping: jax.Array | float) -> jax.Array:
    """Return argmin_Y ‖design·Y − targets‖² + damping·‖Y‖².

    Args:
        design: A matrix. Scale `damping` instead of it, since rounding its entries can raise its rank.
        targets: A matrix with the same number of rows.
        damping: A positive scalar.
    """
    is_wide = design.shape[0] < design.shape[1]
    tall = design.T if is_wide else design
    inverse, condition = invert_gram(matmul(tall.T, tall), damping)
    chain = [design.T, inverse, targets] if is_wide else [inverse, design.T, targets]
    # With few unknowns the error does not average out, and the fallback is cheap, so the test is stricter.
    return solve_with_fallback(
        is_well_conditioned(condition * max(1, 16 / len(inverse))),
        lambda: jnp.linalg.multi_dot(chain, precision="highest"),
        lambda: solve_in_float64(design, targets, damping),
    )


def invert_gram(gram: jax.Array, damping: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """Return the inverse of `gram` + `damping`·I and a condition estimate; NaN if that is not positive definite.

    Args:
        gram: A symmetric matrix.
        damping: A scalar.
    """
    damped = gram + damping * jnp.eye(len(gram), dtype=gram.dtype)
    factor = inverse_factor(damped)
    inverse = matmul(factor.T, factor)
    return inverse, _estimate_condition(damped, inverse)


def is_well_conditioned(condition: jax.Array) -> jax.Array:
    """Return whether an inverse has kept about half of the digits of its dtype.

    Args:
        condition: The estimate from `invert_gram`. NaN gives false.
    """
    return condition * jnp.sqrt(jnp.finfo(condition.dtype).eps) < 4


def solve_in_float64(design: jax.Array, targets: jax.Array, damping: jax.Array | float) -> jax.Array:
    """Solve the problem of `ridge` in float64, with iterative refinement, and round the result to `design.dtype`.

    Args:
        design: A matrix of any rank and condition number.
        targets: A matrix with the same number of rows.
        damping: A positive scalar.
    """
    shape, dtype = (design.shape[1], targets.shape[1]), design.dtype
    if design.shape[0] >= design.shape[1]:
        return solve_blocks_in_float64(lambda function: function(design, targets), jnp.zeros(shape, dtype), damping)
    with jax.enable_x64(True):
        design, damping = jnp.asarray(design, "float64"), jnp.asarray(damping, "float64")
        factor, step_count = _compute_factor(lambda function: function(design.T, targets), len(design), damping, dtype)
        # XLA reserves a branch's memory even if it never runs, so only a few columns are in float64 at a time.
        width = min(shape[1], MAX_FLOAT64_COLUMNS)

        def solve_columns(block_index: jax.Array, result: jax.Array) -> jax.Array:
            columns = jax.lax.dynamic_slice_in_dim(targets, block_index * width, width, axis=1).astype("float64")

            # The solution is accumulated apart from the dual variable, because designᵀ·dual cancels.
            def refine(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                solution, dual = state
                residual = _subtract_product(columns - damping * dual, design, solution, index)
                step = matmul(factor.T, matmul(factor, residual))
                return solution + matmul(design.T, step), dual + step

            initial = jnp.zeros((shape[0], width), "float64"), jnp.zeros_like(columns)
            solution = jax.lax.fori_loop(0, step_count, refine, initial)[0].astype(dtype)
            return jax.lax.dynamic_update_slice_in_dim(result, solution, block_index * width, axis=1)

        # Both slices clamp their start, so the last block overlaps the one before it.
        return jax.lax.fori_loop(0, math.ceil(shape[1] / width), solve_columns, jnp.zeros(shape, dtype))


def solve_blocks_in_float64(sum_blocks: BlockSum, template: jax.Array, damping: jax.Array | float) -> jax.Array:
    """Like `solve_in_float64`, for a design with more rows than columns that is given in blocks of rows.

    Args:
        sum_blocks: The reduction over the blocks of the design and the targets.
        template: An array with the shape and dtype of the result.
        damping: A positive scalar.
    """
    with jax.enable_x64(True):
        damping = jnp.asarray(damping, "float64")
        factor, step_count = _compute_factor(sum_blocks, len(template), damping, template.dtype)

        def refine(index: jax.Array, solution: jax.Array) -> jax.Array:
            gradient = sum_blocks(
                lambda design, targets: matmul(design.T, _subtract_product(targets, design, solution, index))
            )
            return solution + matmul(factor.T, matmul(factor, gradient - damping * solution))

        initial = jnp.zeros(template.shape, "float64")
        return jax.lax.fori_loop(0, step_count, refine, initial).astype(template.dtype)


def _subtract_product(targets: jax.Array, design: jax.Array, solution: jax.Array, step: jax.Array) -> jax.Array:
    """Return `targets` − `design`·`solution`, without the product at step 0, where `solution` is zero."""
    return jax.lax.cond(step == 0, lambda: targets.astype(solution.dtype), lambda: targets - matmul(design, solution))


def _compute_factor(sum_blocks: BlockSum, size: int, damping: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Return the F for which FᵀF inverts designᵀ·design + `damping`·I, and the refinement steps that `dtype` needs.

    This is repeated Cholesky QR: each iteration factors the Gram matrix of design·Fᵀ, which is better conditioned
    than the last. It needs only products, where LAPACK's QR would gather every row from the other devices.
    """

    def should_continue(state: tuple[jax.Array, ...]) -> jax.Array:
        _, condition, iteration = state
        return (condition > MAX_FLOAT64_CONDITION) & (iteration < MAX_FACTOR_ITERATIONS)

    def run_iteration(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        factor, _, iteration = state

        def compute_gram(design: jax.Array, _: jax.Array) -> jax.Array:
            preconditioned = jax.lax.cond(
                iteration == 0, lambda: design.astype(factor.dtype), lambda: matmul(design, factor.T)
            )
            return matmul(preconditioned.T, preconditioned)

        gram = sum_blocks(compute_gram) + damping * matmul(factor, factor.T)
        correction = _compute_shifted_factor(gram)
        return matmul(correction, factor), _estimate_condition(gram, matmul(correction.T, correction)), iteration + 1

    initial: tuple[jax.Array, ...] = (jnp.eye(size, dtype="float64"), jnp.float64(jnp.inf), jnp.int32(0))
    factor, _, iteration_count = jax.lax.while_loop(should_continue, run_iteration, initial)
    return factor, jnp.where((iteration_count > 1) | (dtype == factor.dtype), REFINEMENT_STEPS, 1)


def _compute_shifted_factor(gram: jax.Array) -> jax.Array:
    """Return the inverse Cholesky factor of `gram`, with its diagonal raised if rounding has made it indefinite."""
    eps = jnp.finfo(gram.dtype).eps

    def try_shift(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        shift = state[1]
        return inverse_factor(gram + shift * jnp.diag(jnp.diag(gram))), jnp.maximum(8 * shift, 8 * eps)

    initial = (jnp.full_like(gram, jnp.nan), jnp.zeros((), gram.dtype))
    return jax.lax.while_loop(lambda state: ~jnp.isfinite(state[0][-1, -1]) & (state[1] < 1), try_shift, initial)[0]


def _estimate_condition(gram: jax.Array, inverse: jax.Array) -> jax.Array:
    """Estimate the condition number of `gram` at unit diagonal, since column scaling costs Cholesky no accuracy."""
    root = jnp.sqrt(jnp.diag(gram))
    scale = root[:, None] * root
    return jnp.linalg.norm(gram / scale) * jnp.linalg.norm(inverse * scale) / len(gram) ** 0.5
