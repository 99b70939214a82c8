"""Newton's method, with each step found by conjugate gradients that stop at negative curvature."""

import jax

from moreau_compile.solvers.linear_cg import linear_cg
from moreau_compile.solvers.loop import SOLVERS, Solver
from moreau_compile.solvers.problem import Iterate, Problem
from moreau_compile.structure import PyTree

INNER_ITERATIONS = 100


@SOLVERS.add("newton")
class Newton(Solver):
    def propose(self, problem: Problem, here: Iterate, memory: PyTree) -> tuple[jax.Array, PyTree]:
        step, _ = linear_cg(problem.hessian(here), -here.gradient, INNER_ITERATIONS, inner=problem.inner)
        return step, memory
