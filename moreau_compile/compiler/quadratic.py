"""The objective h as a function of its terms' arguments, and its convex quadratic model, for the `dual` oracle."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from moreau_compile.arrays import keep, matmul, norm
from moreau_compile.compiler.call import Call, Tape
from moreau_compile.compiler.forward import row_share
from moreau_compile.compiler.layout import Step
from moreau_compile.compiler.plan import Plan

LARGEST_REPAIR = 256
"""A term with more arguments than this an example keeps its curvature; the solve stops at any that is negative."""

Arguments = list[jax.Array]
"""For each term, a row of its arguments for every step and example."""


class Quadratic(NamedTuple):
    slopes: Arguments
    curvatures: list[Callable[[jax.Array], jax.Array]]

    def bend(self, moves: Arguments) -> Arguments:
        return [curvature(move) for curvature, move in zip(self.curvatures, moves, strict=True)]


def active_terms(plan: Plan) -> list[Step]:
    return [term for term in plan.layout.terms if term.key in plan.active]


def moving_inputs(plan: Plan, term: Step, inputs: Tape) -> dict[str, jax.Array]:
    return {key: inputs[key] for key in term.inputs if key in plan.active}


def _items(plan: Plan, term: Step, tape: Tape) -> Call:
    """The term's calls, with all steps and examples along one axis."""
    call = Call.over_loops(term, plan.layout, tape, training=True)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(term.loops) + 1 :]), call)


def _flat(plan: Plan, item: Call) -> tuple[jax.Array, Callable[[jax.Array], Tape]]:
    return ravel_pytree(moving_inputs(plan, item.step, item.inputs))


def arguments(plan: Plan, tape: Tape) -> Arguments:
    return [_items(plan, term, tape).each(lambda item: _flat(plan, item)[0]) for term in active_terms(plan)]


def compute_argument_sensitivity(plan: Plan, tape: Tape, precision: float) -> jax.Array:
    """Return the change of h for each unit of relative rounding error in the terms' arguments.

    The slopes are taken a relative distance `precision` from the arguments, so they do not vanish at a minimiser.
    """
    changes = [jnp.zeros((), plan.layout.dtype)]
    for term, at in zip(active_terms(plan), arguments(plan, tape), strict=True):
        items = _items(plan, term, tape)
        slopes = items.each(jax.grad(partial(_evaluate_term, plan), 1), at * (1 + precision))
        changes.append(row_share(plan.layout, term, tape) * keep(items.rows, slopes * at))
    return norm(changes)


def _evaluate_term(plan: Plan, item: Call, flat: jax.Array) -> jax.Array:
    return item.with_inputs(_flat(plan, item)[1](flat)).output({})


def quadratic_model(plan: Plan, tape: Tape, alpha: jax.Array) -> Quadratic:
    """The model of αh at the tape's values."""
    models = [
        _term_model(plan, term, tape, alpha, at)
        for term, at in zip(active_terms(plan), arguments(plan, tape), strict=True)
    ]
    return Quadratic([slope for slope, _ in models], [curvature for _, curvature in models])


def _term_model(
    plan: Plan, term: Step, tape: Tape, alpha: jax.Array, at: jax.Array
) -> tuple[jax.Array, Callable[[jax.Array], jax.Array]]:
    items, share = _items(plan, term, tape), alpha * row_share(plan.layout, term, tape)

    def value(item: Call, flat: jax.Array) -> jax.Array:
        return share * _evaluate_term(plan, item, flat)

    slope, curvature = jax.linearize(lambda rows: keep(items.rows, items.each(jax.grad(value, 1), rows)), at)
    convex = term.op.structure.convex and plan.active.isdisjoint(term.inputs[1:])
    if convex or at.shape[1] > LARGEST_REPAIR:
        return slope, curvature
    repaired = _without_negative_curvature(keep(items.rows, items.each(jax.hessian(value, 1), at)))
    return slope, lambda moves: jnp.sum(repaired * moves[:, None, :], axis=-1)


def _without_negative_curvature(hessians: jax.Array) -> jax.Array:
    """Each matrix with its negative eigenvalues set to zero, which takes in the cross terms."""

    def repair() -> jax.Array:
        values, vectors = jnp.linalg.eigh(hessians)
        return matmul(vectors * jnp.maximum(values, 0)[:, None, :], vectors.mT)

    # Most costs are sums of squares, whose dominant diagonal proves that there is nothing to remove.
    dominant = jnp.all(2 * jnp.diagonal(hessians, axis1=1, axis2=2) >= jnp.abs(hessians).sum(-1))
    return jax.lax.cond(dominant, lambda: hessians, repair)
