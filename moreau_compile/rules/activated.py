"""`mbp` and `ibp` through activation(P − Ay), iterated in the space of the layer's outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.rules.builtin import IterativeRule
from moreau_compile.rules.elementwise import change_along, value_and_slope
from moreau_compile.solvers import Report
from moreau_compile.solvers.separate_cg import Entries, KernelProblems, separate_cg

Function = Callable[[jax.Array], jax.Array]


def solve_activated(
    rule: IterativeRule,
    activation: Function,
    preactivation: jax.Array,
    costate: jax.Array,
    kernel: Function,
    axis: int,
    shares: Any = 1.0,
) -> tuple[jax.Array, Report]:
    """The Z for which the direction is Aᵀ(shares·Z). A mixes entries along `axis`, and `kernel` applies AAᵀ·shares.

    A named solver takes the very steps that it would take on y. `auto` gives each problem steps of its own.
    """
    family, apart = rule.family, rule.chooses_solver
    unit = jnp.max(jnp.abs(costate), axis if apart else None, keepdims=True)
    unit = jnp.where(unit == 0, 1, unit)
    stride, costate = family.scale * unit, costate / unit

    # The gradient of `mbp` never reads Δ, so with a guard that knows the rounding a plain difference will do.
    rough, output = apart and not family.inverts, activation(preactivation)

    def entries(image: jax.Array) -> Entries:
        moved = preactivation - stride * image
        change = activation(moved) - output if rough else change_along(activation, preactivation, stride * image)
        change *= 1 / stride
        slope, bend = value_and_slope(lambda at: value_and_slope(activation, at)[1], moved)
        if not family.inverts:
            return Entries(costate * change, costate * slope, costate * bend * stride)
        misfit = costate + change
        return Entries(change * (costate + change / 2), misfit * slope, slope**2 + misfit * bend * stride)

    problems = KernelProblems(
        entries, kernel, jnp.zeros_like(costate), family.ridge, axis, shares, convexity=rule.convexity
    )
    if rough:
        magnitude = problems.total(jnp.abs(costate) * (jnp.abs(output) + jnp.abs(preactivation)))
        problems = replace(problems, rounding=jnp.finfo(costate.dtype).eps * magnitude / stride)
    if apart:
        position, report = separate_cg(problems, rule.iterations, rule.tol)
    else:
        (position, _), report = rule.minimise(problems.joined())
    return unit * position, report


def gram_pays(side: int, other: int, vectors: int, iterations: int) -> bool:
    """Whether forming the side × side matrix AAᵀ is cheaper than two products with A in each iteration."""
    products = vectors * min(iterations, 10)
    return side < other and side * (other + products) < 2 * other * products
