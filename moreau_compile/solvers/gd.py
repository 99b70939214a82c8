"""Gradient descent: guarded with Barzilai–Borwein steps, or the paper's literal loop with a fixed step."""

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide
from moreau_compile.solvers.loop import SOLVERS, Solver
from moreau_compile.solvers.problem import Iterate, Problem, Report


@SOLVERS.add("gd")
class GradientDescent(Solver):
    def init(self, problem: Problem, iterations: int) -> Iterate:
        return problem.start()

    def propose(self, problem: Problem, here: Iterate, memory: Iterate) -> tuple[jax.Array, Iterate]:
        moved, turned = here.position - memory.position, here.gradient - memory.gradient
        length = divide(problem.inner(moved, turned), problem.inner(turned, turned))
        return -jnp.where(length > 0, length, 1) * here.gradient, here


def fixed_steps(problem: Problem, step_size: float, iterations: int, tol: float | None) -> tuple[jax.Array, Report]:
    """Unguarded steps of one size. Only an explicit `tol` ends them early."""
    start = problem.start()
    first_norm = problem.norm(start.gradient)

    def unfinished(state: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
        _, gradient, taken = state
        return (taken < iterations - 1) & (True if tol is None else problem.norm(gradient) > tol * first_norm)

    def advance(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        position, gradient, taken = state
        here = problem.at(position - step_size * gradient)
        return here.position, here.gradient, taken + 1

    # The last step stands outside the loop, so its gradient costs nothing unless the residual is read.
    position, gradient, taken = advance(jax.lax.while_loop(unfinished, advance, (*start[::2], jnp.int32(0))))
    return position, Report.of(taken, divide(problem.norm(gradient), first_norm))
