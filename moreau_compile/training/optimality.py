"""A first-order optimality test, and a scale for each weight, that do not depend on the units of weights or cost.

The test is the Newton decrement gᵀH⁻¹g/2: the decrease of the cost that its quadratic model still predicts.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from moreau_compile.arrays import divide, inner, largest
from moreau_compile.compiler.call import Tape
from moreau_compile.compiler.forward import forward
from moreau_compile.compiler.layout import ROWS, Step
from moreau_compile.compiler.lowering import Arguments, Lowering
from moreau_compile.compiler.oracles import weight_bounds
from moreau_compile.compiler.quadratic import compute_argument_sensitivity
from moreau_compile.graph.method import Backprop
from moreau_compile.rules import GBP
from moreau_compile.structure import PyTree
from moreau_compile.training.curvature import equilibrate_scales, linearize_gradient, make_probe, measure_group_scales
from moreau_compile.training.updates import count_stacked_axes, select_trained

ROUNDING_ULPS = 8
"""The assumed rounding error of a weight, of a term's argument and of the cost, in units of the dtype's epsilon."""
MAX_CG_ITERATIONS = 50
MAX_GROUPS = {"backprop": 16, "direct": 256, "dual": 256}
"""By oracle. Each group costs two Hessian-vector products, which is little beside a step of `direct` or `dual`."""


class Analysis(NamedTuple):
    weights: PyTree
    """The analysed weights. One that the gradient moves off its bound lies just inside that bound.

    Where rounding could explain the decrement but a trial step lowered the cost, they include that step.
    """
    scales: jax.Array
    """For each trained weight, flattened, the inverse square root of the cost's curvature in it."""
    is_converged: jax.Array
    is_concave: jax.Array
    """Whether the cost curves downward along its gradient."""


@dataclass(frozen=True)
class OptimalityTest:
    lowering: Lowering

    @cached_property
    def has_scaled_steps(self) -> bool:
        """Whether a step can use a scale for each weight. The subproblems of `mbp` and `ibp` have their own norm."""
        rules = [site.rule for site, _ in self.lowering.plan(1).choices]
        return not isinstance(self.lowering.method.oracle, Backprop) or all(isinstance(rule, GBP) for rule in rules)

    @cached_property
    def _unit_shapes(self) -> dict[str, PyTree]:
        """For each trained weight, the shape of the entries that may differ in unit. The steps of a loop do not."""
        layout = self.lowering.layout
        trained = select_trained(layout, self.lowering.shapes)
        steps = {step.weights_key: step for step in layout.steps if not step.reads_weight}
        return {
            key: jax.tree.map_with_path(partial(_drop_stacked_axes, steps.get(key)), trained[key]) for key in trained
        }

    @property
    def _has_array_groups(self) -> bool:
        return _count_entries(self._unit_shapes) > MAX_GROUPS[self.lowering.method.oracle.label]

    @cached_property
    def _group_shapes(self) -> dict[str, PyTree]:
        shapes = self._unit_shapes
        return jax.tree.map(lambda leaf: leaf.update(shape=()), shapes) if self._has_array_groups else shapes

    @property
    def group_count(self) -> int:
        """The number of distinct scales: one for each entry if the entries are few, and otherwise for each array."""
        return _count_entries(self._group_shapes)

    def make_unit_scales(self) -> jax.Array:
        layout = self.lowering.layout
        return jnp.ones(_count_entries(select_trained(layout, self.lowering.shapes)), layout.dtype)

    def _make_group_indices(self, trained: Mapping[str, PyTree]) -> jax.Array:
        indices, offset = [], 0
        for group, leaf in zip(jax.tree.leaves(self._group_shapes), jax.tree.leaves(trained), strict=True):
            indices.append(jnp.tile(jnp.arange(offset, offset + group.size), leaf.size // group.size))
            offset += group.size
        return jnp.concatenate(indices)

    def estimate_rounding_error(self, cost: jax.Array, tape: Tape, weights: PyTree, scales: jax.Array) -> jax.Array:
        """Return the change of `cost` that rounding it, its terms' arguments in `tape`, and `weights` can cause."""
        precision = ROUNDING_ULPS * float(jnp.finfo(cost.dtype).eps)
        point = ravel_pytree(select_trained(self.lowering.layout, weights))[0]
        sensitivity = compute_argument_sensitivity(self.lowering.plan(len(tape[ROWS])), tape, precision)
        return precision * (jnp.abs(cost) + sensitivity) + jnp.sum(divide(precision * point, scales) ** 2) / 2

    def analyse(self, arguments: Arguments, scales: jax.Array, tol: jax.Array) -> Analysis:
        """Measure the curvature at `arguments.weights`, and test them for convergence.

        Args:
            arguments: The weights and the whole batch.
            scales: The scales of the previous analysis, or ones. They set how far inside its bound a weight is tested.
            tol: The predicted decrease, as a fraction of the cost, below which the weights have converged.
        """
        layout = self.lowering.layout
        if not self.lowering.plan(1).weights:
            return Analysis(arguments.weights, scales, jnp.array(True), jnp.array(False))
        weights, feed = self.lowering.prepare(arguments, layout.stages, training=True)
        trained = select_trained(layout, arguments.weights)
        point, unflatten = ravel_pytree(trained)
        epsilon = float(jnp.finfo(point.dtype).eps)
        bounds = weight_bounds(layout, trained)
        lower, upper = [ravel_pytree(side)[0] for side in bounds] if bounds else (-jnp.inf, jnp.inf)
        # On a bound the derivative may be infinite or undefined, as for sqrt(c) at 0, so it is taken just inside.
        offset = epsilon * jnp.where(point == 0, jnp.minimum(scales, upper - lower), jnp.abs(point))
        interior = jnp.where(point <= lower, lower + offset, jnp.where(point >= upper, upper - offset, point))
        interior = jnp.clip(interior, lower, upper) if bounds else point

        def compute_cost(at: jax.Array) -> tuple[jax.Array, Tape]:
            return forward(layout, weights | unflatten(at), feed, training=True)

        gradient, jvp, (cost, tape) = linearize_gradient(compute_cost, interior, scales)
        # The bound that a descent step would reach. Rounding in a step can leave a weight an ulp short of it.
        distance = jnp.abs(jnp.where(gradient > 0, lower, upper) - point)
        is_free = distance > 4 * offset
        rates = {key: optax.tree.full_like(trained[key], layout.owners[key].rate) for key in trained}
        is_free &= ravel_pytree(rates)[0] != 0
        groups = self._make_group_indices(trained)
        group_scales = measure_group_scales(jvp, cost, gradient, is_free, groups, self.group_count)
        scales = equilibrate_scales(jvp, group_scales, is_free) if self._has_array_groups else group_scales
        # A weight that only approaches its bound is held once a step would cross it and nothing is left to gain.
        slope = jnp.abs(gradient)
        is_free &= (distance > slope * scales * scales) | ~(slope * distance <= epsilon * jnp.abs(cost))
        threshold = (tol + ROUNDING_ULPS * epsilon) * jnp.abs(cost)
        max_decrement = threshold + self.estimate_rounding_error(cost, tape, arguments.weights, scales)
        free_scales = jnp.where(is_free, scales, 0)
        newton = _solve_newton_system(
            lambda vector: free_scales * jvp(free_scales * vector, jnp.zeros_like(cost)),
            free_scales * gradient,
            make_probe(point) * is_free,
            max_decrement,
        )
        # The rounding error is an upper bound, and that of one weight does not excuse another. A trial step decides.
        trial = jnp.clip(unclipped := interior - free_scales * newton.step / 4, lower, upper)
        decrease, is_near = cost - compute_cost(trial)[0], newton.decrement <= max_decrement
        # A cost such as 1 + cos(x) cancels inside its term, so it may be constant over a step that should lower it.
        is_constant = (decrease == 0) & jnp.isfinite(newton.decrement) & jnp.all(trial == unclipped)
        is_converged = (newton.decrement <= threshold) | is_constant | (is_near & ~(decrease > threshold / 4))
        point = jnp.where(is_free, jnp.where(is_near & (decrease > 0), trial, interior), point)
        scales = group_scales if self.has_scaled_steps else jnp.full_like(scales, group_scales.min())
        is_concave = jnp.isinf(newton.decrement) & (newton.iteration == 1)
        return Analysis(layout.nested(weights | unflatten(point)), scales, is_converged, is_concave)


def _count_entries(shapes: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def _drop_stacked_axes(
    step: Step | None, path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct
) -> jax.ShapeDtypeStruct:
    return leaf.update(shape=leaf.shape[count_stacked_axes(step, path) :]) if step else leaf


class _CGState(NamedTuple):
    step: jax.Array
    decrement: jax.Array
    """Infinite where the Hessian has negative curvature."""
    residual: jax.Array
    direction: jax.Array
    iteration: jax.Array


def _solve_newton_system(
    hvp: Callable[[jax.Array], jax.Array], gradient: jax.Array, probe: jax.Array, max_decrement: jax.Array
) -> _CGState:
    """Run conjugate gradients on a Hessian whose diagonal is about 1, until the decrement exceeds `max_decrement`.

    The decrement grows with each iteration, so a point that is far from converged costs one product.
    At a zero `gradient` the iteration only searches for negative curvature, starting from `probe`.
    """
    epsilon, unit = float(jnp.finfo(gradient.dtype).eps), largest(gradient)
    start = jnp.where(unit == 0, probe, divide(gradient, unit))

    def should_continue(state: _CGState) -> jax.Array:
        is_unsolved = inner(state.residual, state.residual) > epsilon * inner(start, start)
        return is_unsolved & (state.decrement <= max_decrement) & (state.iteration < MAX_CG_ITERATIONS)

    def run_iteration(state: _CGState) -> _CGState:
        product = hvp(state.direction)
        squared_residual = inner(state.residual, state.residual)
        squared_length = inner(state.direction, state.direction)
        curvature = inner(state.direction, product) / squared_length
        # Along a flat direction of a singular Hessian, rounding gives the curvature either sign.
        step_size = squared_residual / squared_length / jnp.maximum(jnp.abs(curvature), epsilon)
        residual = jnp.where(curvature > epsilon, state.residual - step_size * product, 0)
        decrement = state.decrement + unit * step_size * squared_residual * unit / 2
        return _CGState(
            state.step + unit * step_size * state.direction,
            jnp.where(curvature >= -math.sqrt(epsilon), decrement, jnp.inf),
            residual,
            residual + inner(residual, residual) / squared_residual * state.direction,
            state.iteration + 1,
        )

    first = _CGState(jnp.zeros_like(start), 0 * unit, start, start, jnp.int32(0))
    return jax.lax.while_loop(should_continue, run_iteration, first)
