"""`ibp` through an affine φ that is given only as a function: the linear system (JᵀJ + γI)y = Jᵀλ."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr

from moreau_compile.arrays import largest
from moreau_compile.rules.base import Block
from moreau_compile.rules.builtin import IBP
from moreau_compile.solvers import Report
from moreau_compile.solvers.fallback import solve_with_fallback
from moreau_compile.solvers.least_squares import has_converged, solve_least_squares
from moreau_compile.solvers.linear_cg import linear_cg
from moreau_compile.structure import PyTree


def solve_by_cg(rule: IBP, block: Block, is_normalized: bool = False) -> tuple[PyTree, Report]:
    """Solve the system by conjugate gradients.

    Args:
        rule: The damping and the iteration settings.
        block: A block whose function is affine.
        is_normalized: The Jacobian's columns have similar norms, so the residual relative to the right side is
            reliable. The bound from the damping alone would be dominated by rounding in float32.
    """
    point, unflatten = ravel_pytree(block.point)
    _, jvp = jax.linearize(lambda flat: block.function(unflatten(flat)), point)
    vjp = jax.linear_transpose(jvp, point)

    def apply_gram(vector: jax.Array) -> jax.Array:
        return vjp(block.weighted(jvp(vector)))[0] + rule.damping * vector

    right_side = vjp(block.weighted(block.costate))[0]
    convexity = None if is_normalized else rule.convexity
    solution, report = linear_cg(apply_gram, right_side, rule.iterations, rule.tol, convexity=convexity)
    return unflatten(solution), report


def solve_exactly(rule: IBP, block: Block) -> tuple[PyTree, Report]:
    """Solve the system by conjugate gradients, and again by `solve_least_squares` if those do not converge.

    Args:
        rule: The damping and the iteration settings. A rule that stops early on purpose gets no second solve.
        block: A block whose function is affine.
    """
    direction, report = solve_by_cg(rule, block)
    if not rule.runs_to_convergence:
        return direction, report

    def solve_again() -> tuple[PyTree, jax.Array]:
        point, unflatten = ravel_pytree(block.point)
        _, jvp = jax.linearize(lambda flat: ravel_pytree(block.function(unflatten(flat)))[0], point)
        sample_weights = ravel_pytree(block.weighted(jax.tree.map(jnp.ones_like, block.costate)))[0]
        # Equal sample weights become exactly 1, so that scaling does not round the design.
        unit = largest(sample_weights)
        roots = jnp.sqrt(sample_weights / unit)
        feature_count, axis_choices = _find_feature_axes(block)

        def stack(axes: tuple[int, ...], flat: jax.Array) -> jax.Array:
            leaves = zip(jax.tree.leaves(unflatten(flat)), axes, strict=True)
            return jnp.concatenate([jnp.moveaxis(leaf, axis, -1).reshape(-1, feature_count) for leaf, axis in leaves])

        targets, stackings = roots * ravel_pytree(block.costate)[0], [partial(stack, axes) for axes in axis_choices]
        flat, residual = solve_least_squares(lambda y: roots * jvp(y), point, targets, rule.damping / unit, stackings)
        return unflatten(flat), residual

    is_accurate = has_converged(report.residual)
    direction, residual = solve_with_fallback(is_accurate, lambda: (direction, report.residual), solve_again)
    return direction, report._replace(residual=residual)


def solve_undeclared(rule: IBP, block: Block) -> tuple[PyTree, Report]:
    """Use `solve_exactly` if the traced Jacobian does not depend on the point, and otherwise the generic solver.

    Args:
        rule: The damping and the iteration settings.
        block: A block whose op does not declare itself affine.
    """
    traced = jax.make_jaxpr(lambda *primal_and_tangent: jax.jvp(block.function, *primal_and_tangent)[1])
    jaxpr = traced((block.point,), (block.point,)).jaxpr
    leaf_count = len(jax.tree.leaves(block.point))
    is_input_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    return rule.solve(block) if any(is_input_used[-2 * leaf_count : -leaf_count]) else solve_exactly(rule, block)


def _find_feature_axes(block: Block) -> tuple[int, list[tuple[int, ...]]]:
    """Return the length of the output's last axis, and candidates for the matching axis of each leaf of the point."""
    feature_count, *others = {(1, *leaf.shape)[-1] for leaf in jax.tree.leaves(block.costate)}
    matches = [
        [axis for axis, length in enumerate(leaf.shape) if length == feature_count]
        for leaf in jax.tree.leaves(block.point)
    ]
    if others or feature_count == 1 or not all(matches):
        return feature_count, []
    return feature_count, list(dict.fromkeys(tuple(axes[end] for axes in matches) for end in (-1, 0)))
