"""A second attempt at a problem whose minimiser lies on kinks, where the smooth solvers stall."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide, largest, matmul, select
from moreau_compile.solvers.loop import Solver, minimise
from moreau_compile.solvers.problem import Iterate, Problem, Report

LARGEST_DENSE = 128
BFGS_ITERATIONS_PER_UNKNOWN = 40
SIGN_STEPS = 300

Memory = tuple[Iterate, jax.Array]


class _DenseBFGS(Solver):
    """With its whole history, BFGS learns a kink in any direction as a huge curvature, and slides along it."""

    def init(self, problem: Problem, iterations: int) -> Memory:
        start = problem.start()
        return start, jnp.eye(start.position.size, dtype=start.position.dtype)

    def propose(self, problem: Problem, here: Iterate, memory: Memory) -> tuple[jax.Array, Memory]:
        # The inverse Hessian is kept as a factor times its transpose, so that rounding cannot make it indefinite.
        last, factor = memory
        move, turn = here.position - last.position, here.gradient - last.gradient
        curvature, old_gradient = problem.inner(move, turn), matmul(last.gradient, factor)
        axis = divide(-old_gradient, problem.norm(old_gradient))
        change = axis / jnp.sqrt(curvature) - matmul(turn, factor) / curvature
        factor = jnp.where(curvature > 0, factor + jnp.outer(move, change), factor)
        return -matmul(factor, matmul(here.gradient, factor)), (here, factor)


def _sign_steps(problem: Problem, start: Iterate, steps: jax.Array) -> Iterate:
    """Rprop. Each entry has a step of its own, halved when its slope turns, so it closes in on its own kink."""

    def advance(_: jax.Array, state: tuple[Iterate, jax.Array, jax.Array]) -> tuple[Iterate, jax.Array, jax.Array]:
        here, last_signs, lengths = state
        signs = jnp.sign(here.gradient)
        turned = signs * last_signs < 0
        lengths = lengths * jnp.where(turned, 0.5, jnp.where(signs * last_signs > 0, 1.2, 1))
        return problem.at(here.position - lengths * signs), jnp.where(turned, 0, signs), lengths

    lengths = jnp.full_like(start.position, (largest(start.position) + largest(problem.gradient_at_zero)) / 20)
    return jax.lax.fori_loop(0, steps, advance, (start, jnp.zeros_like(lengths), lengths))[0]


def _better(problem: Problem, best: Iterate, other: Iterate) -> Iterate:
    """The lower of the two. Where rounding hides which that is, `other` wins unless it is far steeper."""
    rounding = 8 * jnp.finfo(best.value.dtype).eps * jnp.abs(best.value)
    as_flat = problem.norm(other.gradient) <= 10 * problem.norm(best.gradient)
    return select(other.value < best.value + jnp.where(as_flat, rounding, -rounding), other, best)


def past_kinks(problem: Problem, position: jax.Array, report: Report, stalled: jax.Array) -> tuple[jax.Array, Report]:
    """A point no worse than `position`: exact if each kink involves one entry, and close for any in a small problem.

    Unless the first solver `stalled` the loops take no steps. A `cond` would take them all under `vmap`.
    """
    best, iterations = problem.at(position), report.iterations + SIGN_STEPS
    if position.size <= LARGEST_DENSE:
        allowed: Any = jnp.where(stalled, BFGS_ITERATIONS_PER_UNKNOWN * (position.size + 2), 0)
        found, spent = minimise(replace(problem, smooth=False), _DenseBFGS(), allowed)
        best, iterations = _better(problem, best, problem.at(found)), iterations + spent.iterations
    best = _better(problem, best, _sign_steps(problem, best, jnp.where(stalled, SIGN_STEPS, 0)))
    residual = divide(problem.norm(best.gradient), problem.norm(problem.gradient_at_zero))
    finished = best.position, report._replace(iterations=iterations, residual=residual)
    return select(stalled, finished, (position, report))
