"""Ridge regression for a linear map that is given only as a function, when conjugate gradients have not converged."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide, matmul, norm
from moreau_compile.solvers.fallback import solve_with_fallback
from moreau_compile.solvers.linear_cg import linear_cg
from moreau_compile.solvers.loop import default_tolerance
from moreau_compile.solvers.problem import ERROR_BOUND_FACTOR, compute_reference_norm
from moreau_compile.solvers.ridge import solve_in_float64

MAX_DESIGN_ENTRIES = 2**24
MAX_CHEAP_SOLVE_COST = 2**28
PROBE_COUNT = 16
PRECONDITIONED_ITERATIONS = 2000

type LinearMap = Callable[[jax.Array], jax.Array]
type Solution = tuple[jax.Array, jax.Array]
"""A flat minimizer and its residual, as in `Report`. The residual of a direct solve is zero."""


def has_converged(residual: jax.Array) -> jax.Array:
    """Return whether `residual` meets the default error bound, with a factor of 2 for rounding in its measurement."""
    return residual <= 2 * ERROR_BOUND_FACTOR * default_tolerance(residual.dtype)


def solve_least_squares(
    apply: LinearMap, template: jax.Array, targets: jax.Array, damping: jax.Array, stackings: Sequence[LinearMap]
) -> Solution:
    """Minimize ‖apply(y) − targets‖² + damping·‖y‖², by a direct solve or by Jacobi-preconditioned CG.

    Args:
        apply: A linear map from flat vectors to flat vectors.
        template: An array with the shape and dtype of y.
        targets: A flat vector.
        damping: A positive scalar.
        stackings: Permutations of y into a matrix Y for which `apply` may be design·Y, as in a dense layer. That
            design is much smaller than the matrix of `apply`. Each candidate is verified at run time.
    """

    def solve_stacked(stack: LinearMap, fallback: Callable[[], Solution]) -> Solution:
        stacked = stack(template)
        stacked_targets = targets.reshape(-1, stacked.shape[1])
        if len(stacked) * len(stacked_targets) > MAX_DESIGN_ENTRIES:
            return fallback()
        unstack = _transpose(stack, template)

        def apply_stacked(matrix: jax.Array) -> jax.Array:
            return apply(unstack(matrix)).reshape(stacked_targets.shape)

        if len(stacked) <= len(stacked_targets):
            design = _compute_design(apply_stacked, stacked)
        else:
            design = _compute_design(_transpose(apply_stacked, stacked), stacked_targets).T

        def solve() -> Solution:
            return unstack(solve_in_float64(design, stacked_targets, damping)), jnp.zeros((), template.dtype)

        if stacked.shape[1] == 1:
            return solve()
        return solve_with_fallback(_matches_design(apply_stacked, stacked, design), solve, fallback)

    def solve_unstructured() -> Solution:
        solve_flat = partial(solve_stacked, lambda vector: vector[:, None])
        iterate = partial(_solve_preconditioned, apply, template, targets, damping)
        if template.size * targets.size * min(template.size, targets.size) <= MAX_CHEAP_SOLVE_COST:
            return solve_flat(iterate)
        result = iterate()
        return solve_with_fallback(has_converged(result[1]), lambda: result, lambda: solve_flat(lambda: result))

    solve: Callable[[], Solution] = solve_unstructured
    for stack in reversed(stackings):
        solve = partial(solve_stacked, stack, solve)
    return solve()


def _transpose(apply: LinearMap, template: jax.Array) -> LinearMap:
    # Unlike `jax.linear_transpose`, `jax.vjp` accepts a map that contains a loop.
    vjp = jax.vjp(apply, template)[1]
    return lambda cotangent: vjp(cotangent)[0]


def _compute_design(apply: LinearMap, template: jax.Array) -> jax.Array:
    """Return the design, assuming that `apply(Y)` is design·Y. Each call yields one design column per column of Y."""
    column_count, block_size = template.shape

    def compute_block(start: jax.Array) -> jax.Array:
        return apply(jax.nn.one_hot(start + jnp.arange(block_size), column_count, dtype=template.dtype, axis=0))

    blocks = jax.lax.map(compute_block, jnp.arange(0, column_count, block_size))
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1)[:, :column_count]


def _matches_design(apply: LinearMap, template: jax.Array, design: jax.Array) -> jax.Array:
    """Compare `apply` with `design` on a random matrix, scaled so that no large column hides a small one."""
    scales = jnp.abs(design).max(0)[:, None]
    probe = jax.random.normal(jax.random.key(0), template.shape, template.dtype) / jnp.where(scales > 0, scales, 1)
    tolerance = 64 * jnp.finfo(design.dtype).eps * matmul(jnp.abs(design), jnp.abs(probe))
    return jnp.all(jnp.abs(apply(probe) - matmul(design, probe)) <= tolerance)


def _solve_preconditioned(apply: LinearMap, template: jax.Array, targets: jax.Array, damping: jax.Array) -> Solution:
    """Run conjugate gradients with the Gram matrix scaled to unit diagonal, which is estimated from random probes."""
    apply_transpose = _transpose(apply, template)

    def add_probe(index: jax.Array, total: jax.Array) -> jax.Array:
        return total + apply_transpose(jax.random.rademacher(jax.random.key(index), targets.shape, targets.dtype)) ** 2

    def apply_gram(vector: jax.Array) -> jax.Array:
        return apply_transpose(apply(vector)) + damping * vector

    diagonal = jax.lax.fori_loop(0, PROBE_COUNT, add_probe, jnp.zeros_like(template)) / PROBE_COUNT
    scales, right_side = jax.lax.rsqrt(diagonal + damping), apply_transpose(targets)
    tol = float(jnp.finfo(template.dtype).eps)
    scaled, _ = linear_cg(
        lambda y: scales * apply_gram(scales * y), scales * right_side, PRECONDITIONED_ITERATIONS, tol
    )
    solution = scales * scaled
    reference_norm = compute_reference_norm(norm(right_side), damping * norm(solution))
    return solution, divide(norm(right_side - apply_gram(solution)), reference_norm)
