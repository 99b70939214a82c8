"""`mbp` and `ibp` through an elementwise φ, where each entry is a scalar problem of its own."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide
from moreau_compile.rules.subproblem import Family, accurate
from moreau_compile.solvers import Report
from moreau_compile.solvers.scalar import bracketed_newton
from moreau_compile.structure import PiecewiseLinear, Smooth


def _cost(family: Family, costate: jax.Array, change: jax.Array, move: jax.Array) -> jax.Array:
    return change * (costate + family.inverts * change / 2) + family.ridge * move**2 / 2


def piecewise_linear(shape: PiecewiseLinear, family: Family, point: jax.Array, costate: jax.Array) -> jax.Array:
    """The global minimiser: the best of each piece's own minimiser, and on a tie the smaller."""
    costate = family.scale * costate
    edges = (-math.inf, *shape.kinks, math.inf)
    pieces = list(zip(edges, edges[1:], shape.slopes, strict=False))
    best, lowest = jnp.zeros_like(point), jnp.full_like(point, jnp.inf)
    for low, high, slope in pieces:
        # On this piece Δ(y) = offset − slope·y. The offset is exactly zero where the point lies on it already.
        entry = jnp.clip(point, low, high)
        offset = sum((other - slope) * (jnp.clip(entry, a, b) - jnp.clip(point, a, b)) for a, b, other in pieces)
        free = slope * (costate + family.inverts * offset) / (family.ridge + family.inverts * slope**2)
        move = jnp.clip(free, point - high, point - low)
        cost = _cost(family, costate, offset - slope * move, move)
        better = ~(cost >= lowest) | ((cost == lowest) & (jnp.abs(move) < jnp.abs(best)))
        best, lowest = jnp.where(better, move, best), jnp.where(better, cost, lowest)
    return best / family.scale


def value_and_slope(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.jvp(function, (point,), (jnp.ones_like(point),))


def change_along(function: Callable[[jax.Array], jax.Array], point: jax.Array, move: jax.Array) -> jax.Array:
    """Δ(move) of an elementwise function, without cancellation."""
    before = function(point)
    _, slope = value_and_slope(function, point - move / 2)
    return accurate(function(point - move) - before, -slope * move, jnp.abs(before) + jnp.abs(slope * point))


def smooth(shape: Smooth, family: Family, point: jax.Array, costate: jax.Array) -> tuple[jax.Array, Report]:
    """Bracketed Newton steps from zero, and from the other basins too if any problem may not be convex."""
    costate = family.scale * costate
    limit = jnp.abs(costate) * shape.max_slope / family.ridge

    def stationarity(move: jax.Array) -> tuple[jax.Array, jax.Array]:
        slope, bend = value_and_slope(lambda at: value_and_slope(shape.function, at)[1], point - move)
        pull = costate + change_along(shape.function, point, move) if family.inverts else costate
        return family.ridge * move - pull * slope, family.ridge + pull * bend + family.inverts * slope**2

    def cost(move: jax.Array) -> jax.Array:
        return _cost(family, costate, change_along(shape.function, point, move), move)

    descend = partial(bracketed_newton, stationarity, -limit, limit)
    convex = jnp.all(jnp.abs(costate) < family.ridge / shape.max_curvature)
    starts = (lambda: 0 * limit, lambda: jnp.clip(point, -limit, limit), lambda: limit, lambda: -limit)

    def try_start(index: jax.Array, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        best, spent = found
        move, iterations = descend(jax.lax.switch(index, starts))
        better = jax.lax.cond(convex, lambda: jnp.ones(move.shape, bool), lambda: ~(cost(move) > cost(best)))
        return jnp.where(better, move, best), spent + iterations

    move, iterations = jax.lax.fori_loop(0, jnp.where(convex, 1, len(starts)), try_start, (0 * limit, jnp.int32(0)))
    residual = divide(jnp.max(jnp.abs(stationarity(move)[0])), jnp.max(jnp.abs(costate)))
    return move / family.scale, Report.of(iterations, residual)
