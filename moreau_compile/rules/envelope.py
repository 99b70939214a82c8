"""The Moreau gradient and envelope of any scalar JAX function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.errors import RunError, SpecError, inside
from moreau_compile.rules.base import Block
from moreau_compile.rules.builtin import Iteration
from moreau_compile.rules.subproblem import Family, pose
from moreau_compile.settings import non_negative
from moreau_compile.solvers import Problem, Report
from moreau_compile.solvers.kinks import past_kinks
from moreau_compile.solvers.loop import default_tolerance
from moreau_compile.structure import PyTree

DEFAULT_ITERATIONS = 500


def _finished(problem: Problem, position: jax.Array, report: Report, tol: float | None) -> tuple[jax.Array, Report]:
    """A proximal point usually lies on the kinks of its function, if that has any."""
    stalled = (report.residual > (default_tolerance(position.dtype) if tol is None else tol)) & ~report.unbounded
    may_have_stalled = isinstance(stalled, jax.core.Tracer) or stalled
    return past_kinks(problem, position, report, stalled) if may_have_stalled else (position, report)


def moreau_grad(
    function: Callable[..., Any], alpha: Any = 1.0, *, with_report: bool = False, **solver: Any
) -> Callable[..., PyTree]:
    """Like `jax.grad`, but the result computes argmin_y α·function(x − y, …) + ‖y‖²/2.

    `x` is any pytree, and x − y is its proximal point. `alpha` may be traced. `solver`, `iterations`, `tol` and
    `step_size` are as on a rule. With `with_report` the result is a pair, ending in the solver's `Report`.
    A subproblem with no minimiser raises `RunError`, or gives NaN under a JAX transformation. Put the
    result under `jax.jit` to call it repeatedly: otherwise each call compiles its loops again.

    The function may have kinks. Unless `solver` or `iterations` is given, a solve that stalls on them goes on with
    methods that are exact where each kink involves one entry, as in the L1 norm, and accurate to about half of the
    digits for other kinks among up to 128 entries. Beyond that the answer may be several percent off.
    """
    iteration = Iteration(**{"iterations": DEFAULT_ITERATIONS} | solver)
    if not isinstance(alpha, jax.Array):
        with inside(about="alpha"):
            alpha = non_negative(alpha)

    def gradient(x: PyTree, *args: Any, **kwargs: Any) -> PyTree:
        point = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, 0.0)), x)
        value = jax.eval_shape(lambda at: function(at, *args, **kwargs), point)
        if getattr(value, "shape", None) != ():
            raise SpecError(f"the function returns {value}, not a scalar", "return one number, such as a sum")
        block = Block(lambda at: function(at, *args, **kwargs), point, jnp.asarray(alpha, value.dtype))
        subproblem = pose(block, Family(inverts=False))
        position, report = iteration.minimise(subproblem.problem)
        if iteration.solver == "auto" and "iterations" not in solver:
            position, report = _finished(subproblem.problem, position, report, iteration.tol)
        direction = subproblem.direction(position)
        if with_report:
            return direction, report
        if not isinstance(report.unbounded, jax.core.Tracer) and report.unbounded:
            raise RunError("α·function(x − y) + ‖y‖²/2 has no minimiser; use a smaller alpha")
        return direction

    return gradient


def moreau_envelope(function: Callable[..., Any], alpha: Any = 1.0, **solver: Any) -> Callable[..., jax.Array]:
    """The result computes min_y α·function(x − y, …) + ‖y‖²/2, and `jax.grad` of it is `moreau_grad`."""
    gradient = moreau_grad(function, jax.lax.stop_gradient(alpha) if isinstance(alpha, jax.Array) else alpha, **solver)

    def envelope(x: PyTree, *args: Any, **kwargs: Any) -> jax.Array:
        fixed = jax.lax.stop_gradient(x)
        move = jax.lax.stop_gradient(gradient(fixed, *args, **kwargs))
        # The proximal point is held still, by Danskin's theorem; x − fixed is zero but carries the derivative.
        gaps = jax.tree.map(lambda y, live, held: jnp.sum((y + (live - held)) ** 2), move, x, fixed)
        proximal_point = jax.tree.map(jnp.subtract, fixed, move)
        return alpha * function(proximal_point, *args, **kwargs) + sum(jax.tree.leaves(gaps)) / 2

    return envelope
