"""Nonlinear conjugate gradients (Polak–Ribière). On a quadratic its iterates are those of the linear method."""

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide
from moreau_compile.solvers.loop import SOLVERS, Solver
from moreau_compile.solvers.problem import Iterate, Problem

Memory = tuple[jax.Array, jax.Array]


@SOLVERS.add("cg")
class ConjugateGradients(Solver):
    def init(self, problem: Problem, iterations: int) -> Memory:
        zero = jnp.zeros_like(problem.gradient_at_zero)
        return zero, zero

    def propose(self, problem: Problem, here: Iterate, memory: Memory) -> tuple[jax.Array, Memory]:
        last_direction, last_gradient = memory
        gradient = here.gradient
        momentum = divide(
            problem.inner(gradient, gradient - last_gradient), problem.inner(last_gradient, last_gradient)
        )
        direction = jnp.maximum(momentum, 0) * last_direction - gradient
        direction = jnp.where(problem.inner(direction, gradient) < 0, direction, -gradient)
        curvature = problem.inner(direction, problem.hessian(here)(direction))
        length = jnp.where(curvature > 0, divide(-problem.inner(direction, gradient), curvature), 1)
        return length * direction, (direction, gradient)
