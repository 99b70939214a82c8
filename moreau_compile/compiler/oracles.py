"""The oracles for the true Moreau gradient. Both minimise αF(w − y) + ‖y‖²/2 within the weights' bounds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from moreau_compile.arrays import divide, inner, norm
from moreau_compile.compiler.backward import Outcome, Weights
from moreau_compile.compiler.call import Tape
from moreau_compile.compiler.forward import forward, total_loss
from moreau_compile.compiler.layout import Layout
from moreau_compile.compiler.linear_solves import LINEAR_SOLVES, Linearisation, Solve, choose_linear_solve
from moreau_compile.compiler.plan import Plan
from moreau_compile.compiler.quadratic import arguments, quadratic_model
from moreau_compile.graph.method import Direct, Dual
from moreau_compile.rules import Block
from moreau_compile.rules.subproblem import ROUNDING_MARGIN, Family, Subproblem, pose
from moreau_compile.solvers import Iterate, Problem, Report, Solver, minimise
from moreau_compile.solvers.backtracking import backtrack
from moreau_compile.structure import PyTree

ACTIVE_SET_ITERATIONS = 30
ORACLE = "oracle"
"""The name of these oracles' report."""


def weight_bounds(layout: Layout, weights: Weights) -> tuple[PyTree, PyTree] | None:
    """The lowest and the highest allowed weights, if any are bounded."""
    if not any(layout.owners[key].bounds for key in weights):
        return None

    def side(which: int, unbounded: float) -> PyTree:
        limits = jax.tree.map(lambda leaf: jnp.full_like(leaf, unbounded), dict(weights))
        for key in weights:
            for name, interval in layout.owners[key].bounds.items():
                limits[key][name] = jnp.full_like(weights[key][name], interval[which])
        return limits

    return side(0, -jnp.inf), side(1, jnp.inf)


def moreau_gradient(
    oracle: Direct | Dual, plan: Plan, weights: Weights, tape: Tape, alpha: Any, scales: jax.Array | None = None
) -> Outcome:
    """Return the Moreau gradient of `alpha` times the objective at `weights`, whose forward pass left `tape`.

    With `scales`, one for each trained weight, flattened, the proximal term is ‖y / scales‖²/2.
    """
    layout = plan.layout
    trained = {key: own for key, own in weights.items() if layout.trains(key)}
    if not trained:
        return Outcome({}, {}, {})

    def rescale(operator: Callable[[Any, Any], Any], tree: Weights) -> Weights:
        return tree if scales is None else jax.tree.map(operator, tree, ravel_pytree(trained)[1](scales))

    def evaluate(moved: Weights) -> tuple[jax.Array, Tape]:
        return forward(layout, {**weights, **rescale(jnp.multiply, moved)}, tape, training=True)

    alpha, point = jnp.asarray(alpha, layout.dtype), rescale(jnp.divide, trained)
    bounds = weight_bounds(layout, trained)
    bounds = bounds and (rescale(jnp.divide, bounds[0]), rescale(jnp.divide, bounds[1]))
    if isinstance(oracle, Dual):
        linearise = _Linearise(oracle, plan, weights, point, evaluate, alpha, scales)
    if isinstance(oracle, Dual) and oracle.iterations == 1 and bounds is None:
        direction, report = _one_dual_iteration(linearise, tape)
    else:
        subproblem = pose(Block(lambda moved: evaluate(moved)[0], point, alpha), Family(inverts=False), bounds)
        if isinstance(oracle, Direct):
            position, report = oracle.minimise(subproblem.problem)
        else:
            solver = _GaussNewton(linearise, subproblem)
            position, report = minimise(subproblem.problem, solver, oracle.iterations, oracle.tol)
        direction = subproblem.direction(position)
    return Outcome(dict(rescale(jnp.multiply, direction)), {ORACLE: report}, {})


@dataclass(frozen=True)
class _Linearise:
    oracle: Dual
    plan: Plan
    weights: Weights
    trained: Weights
    evaluate: Callable[[Weights], tuple[jax.Array, Tape]]
    alpha: jax.Array
    scales: jax.Array | None

    def at(self, centre: jax.Array, tape: Tape | None = None) -> tuple[Linearisation, Solve]:
        """f linearised at w − `centre`, with h's convex model there, and the solve for that problem."""
        flat, unflatten = ravel_pytree(self.trained)
        point = flat - centre
        with jax.default_matmul_precision("highest"):
            _, push = jax.linearize(lambda at: arguments(self.plan, self.evaluate(unflatten(at))[1]), point)
            tape = tape or self.evaluate(unflatten(point))[1]
            model = quadratic_model(self.plan, tape, self.alpha)
            scales = jnp.ones_like(point) if self.scales is None else self.scales
            weights = {**self.weights, **unflatten(scales * point)}
            at = Linearisation(self.plan, weights, tape, point, scales, unflatten, push, model)
            return at, LINEAR_SOLVES[choose_linear_solve(self.plan, self.oracle.linear_solver, point.size)[0]](at)


def _one_dual_iteration(linearise: _Linearise, tape: Tape) -> tuple[Weights, Report]:
    """The default, in as few passes as it can take: it reuses the tape, and backtracks on values alone."""
    zero = jnp.zeros_like(ravel_pytree(linearise.trained)[0])
    at, solve = linearise.at(zero, tape)
    move, before = solve(at.model.slopes, zero, zero + 1), total_loss(at.plan.layout, tape)

    def cost(position: jax.Array) -> jax.Array:
        return linearise.alpha * linearise.evaluate(at.unflatten(at.point + position))[0]

    # The model is convex, so the subproblem falls along the move at least as steeply as ‖move‖².
    squared, start = inner(move, move), linearise.alpha * before
    rounding = ROUNDING_MARGIN * jnp.finfo(zero.dtype).eps * jnp.abs(start)
    length = backtrack(lambda length: cost(length * move) - start + length**2 * squared / 2 - rounding, -squared)
    # Nothing but the residual needs a gradient, so it costs nothing unless the report is read.
    residual = divide(norm(jax.grad(cost)(length * move) + length * move), norm(at.pull(at.model.slopes)))
    return at.unflatten(-length * move), Report.of(1, residual, shortened=length < 1)


@dataclass(frozen=True)
class _GaussNewton(Solver):
    """Linearise f at w − y, take h's convex model, keep the ridge centred on w, and solve."""

    may_lengthen: ClassVar[bool] = False

    linearise: _Linearise
    subproblem: Subproblem

    def propose(self, problem: Problem, here: Iterate, memory: PyTree) -> tuple[jax.Array, PyTree]:
        centre, unit = ravel_pytree(self.subproblem.direction(here.position))[0], self.subproblem.unit
        at, solve = self.linearise.at(centre)
        if problem.bounds is None:
            return -solve(at.model.slopes, centre, jnp.ones_like(centre)) / unit, memory
        low, high = (side - here.position for side in problem.bounds)
        return _within_bounds(at, solve, centre, unit, (low, high)), memory


def _within_bounds(
    at: Linearisation, solve: Solve, centre: jax.Array, unit: jax.Array, bounds: tuple[jax.Array, jax.Array]
) -> jax.Array:
    """The minimiser of the model over a box, by projected Newton steps. Like a solver's step, it is −d/unit."""

    def slopes_after(move: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        pushed = at.push(move)
        return pushed, jax.tree.map(jnp.add, at.model.slopes, at.model.bend(pushed))

    def value_and_gradient(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        pushed, slopes = slopes_after(-unit * step)
        parts = zip(pushed, at.model.slopes, slopes, strict=True)
        value = sum(inner(change / unit, (before + after) / unit) / 2 for change, before, after in parts)
        return value + inner(step, step / 2 + centre / unit), step + (centre - at.pull(slopes)) / unit

    class ProjectedNewton(Solver):
        may_lengthen = False

        def propose(self, problem: Problem, here: Iterate, memory: PyTree) -> tuple[jax.Array, PyTree]:
            move, free = -unit * here.position, (~problem.held(here)).astype(unit.dtype)
            return -solve(slopes_after(move)[1], centre - move, free) / unit, memory

    problem = Problem(value_and_gradient, (centre - at.pull(at.model.slopes)) / unit, bounds=bounds)
    return minimise(problem, ProjectedNewton(), ACTIVE_SET_ITERATIONS)[0]
