"""The one guarded loop that every iterative solver runs on."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide
from moreau_compile.settings import Registry
from moreau_compile.solvers.line_search import has_escaped, line_search
from moreau_compile.solvers.problem import ERROR_BOUND_FACTOR, Iterate, Problem, Report, compute_reference_norm
from moreau_compile.structure import PyTree


class Solver:
    """Proposes steps. The loop searches along them, keeps to the bounds, stops and reports."""

    may_lengthen: ClassVar[bool] = True

    def init(self, problem: Problem, iterations: int) -> PyTree:
        """The solver's memory before the first step."""
        return ()

    def propose(self, problem: Problem, here: Iterate, memory: PyTree) -> tuple[jax.Array, PyTree]:
        """A downhill step from `here`, at the length to try first, and the new memory."""
        raise NotImplementedError


SOLVERS: Registry[Solver] = Registry("solver", "solver")


class _State(NamedTuple):
    here: Iterate
    memory: PyTree
    iterations: jax.Array
    length: jax.Array


def default_tolerance(dtype: Any) -> float:
    return 1e-10 if jnp.finfo(dtype).bits > 32 else 1e-5


def minimise(problem: Problem, solver: Solver, iterations: int, tol: float | None = None) -> tuple[jax.Array, Report]:
    """A point no worse than zero; or NaN, where there is no minimiser or the problem is not finite."""
    start = problem.start()
    first_norm = problem.norm(start.gradient)
    tolerance = default_tolerance(first_norm.dtype) if tol is None else tol

    def compute_scale(iterate: Iterate, factor: float) -> jax.Array:
        if problem.convexity is None:
            return first_norm
        return compute_reference_norm(first_norm, factor * problem.convexity * problem.norm(iterate.position))

    def unfinished(state: _State) -> jax.Array:
        moving = (state.length > 0) & ~has_escaped(problem, state.here)
        threshold = tolerance * compute_scale(state.here, ERROR_BOUND_FACTOR)
        return moving & (state.iterations < iterations) & (problem.norm(state.here.gradient) > threshold)

    def advance(state: _State) -> _State:
        step, memory = solver.propose(problem, state.here, state.memory)
        if problem.bounds is not None:
            step = jnp.where(problem.held(state.here) | problem.blocked(state.here.position, step), 0, step)
        step = jnp.where(problem.inner(step, state.here.gradient) < 0, step, -state.here.gradient)
        here, length = line_search(problem, state.here, step, solver.may_lengthen)
        return _State(here, memory, state.iterations + 1, length)

    first = _State(start, solver.init(problem, iterations), jnp.int32(0), jnp.ones_like(first_norm))
    last = jax.lax.while_loop(unfinished, advance, first)
    unbounded = has_escaped(problem, last.here)
    residual = divide(problem.norm(last.here.gradient), compute_scale(last.here, 1))
    answer = jnp.where(unbounded | ~jnp.isfinite(first_norm), jnp.nan, last.here.position)
    return answer, Report.of(last.iterations, residual, unbounded, last.length < 1)
