"""Scales of the weights from Hessian-vector products of the cost. A scale is the inverse square root of a curvature.

A weight that the cost does not depend on, such as a bias before batch norm, has derivatives of pure rounding error.
Each product is therefore repeated with a multiple of its argument, and is ignored unless both results agree.
"""

from collections.abc import Callable
from contextlib import suppress

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, subjaxprs
from jax.extend.core.primitives import custom_lin_p

from moreau_compile.arrays import divide, largest, norm
from moreau_compile.compiler.call import Tape

GradientJVP = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps a vector v and a scalar t to Hv + tg, for the cost's Hessian H and gradient g."""

MULTIPLIER = 0.618
"""Far from any ratio of small integers, so that multiplying by it changes every rounding error."""
NOISE_TOLERANCE = 0.01
EQUILIBRATION_ROUNDS = 8
MIN_ROW_NORM = 0.03


def make_probe(like: jax.Array, seed: jax.Array | int = 0) -> jax.Array:
    """Return fixed pseudo-random signs, which compile faster than a random generator."""
    indices = jnp.arange(like.size, dtype=like.dtype)
    return jnp.where(jnp.sin(indices * (indices + seed)) < 0, -1, 1).astype(like.dtype)


def linearize_gradient(
    compute_cost: Callable[[jax.Array], tuple[jax.Array, Tape]], point: jax.Array, scales: jax.Array
) -> tuple[jax.Array, GradientJVP, tuple[jax.Array, Tape]]:
    """Return the gradient at `point`, its linearisation, and the result of `compute_cost` there.

    Args:
        compute_cost: Maps flat weights to the cost and the tape.
        point: The flat weights.
        scales: Their previous scales, which set the step of finite differences if the cost has no second derivative.
    """

    def compute_gradient(at: jax.Array, factor: jax.Array) -> tuple[jax.Array, tuple[jax.Array, Tape]]:
        cost, vjp, tape = jax.vjp(compute_cost, at, has_aux=True)
        return vjp(factor)[0], (cost, tape)

    one = jnp.ones((), point.dtype)
    # User code may have a reverse-mode first derivative only, as `odeint` and a `custom_vjp` around a callback do.
    with suppress(NotImplementedError, TypeError, ValueError):
        gradient, jvp, auxiliary = jax.linearize(compute_gradient, point, one, has_aux=True)
        if not _has_custom_vjp_tangent(jax.make_jaxpr(jvp)(point, one).jaxpr):
            return gradient, jvp, auxiliary
    gradient, (cost, tape) = compute_gradient(point, one)
    # The first scales are all 1, so the distance at which a linear cost would reach zero also limits the step.
    distances = jnp.fmin(scales * jnp.sqrt(jnp.abs(cost)), jnp.abs(cost / gradient))
    max_steps = jnp.sqrt(jnp.finfo(point.dtype).eps) * (jnp.abs(point) + distances)

    def estimate_jvp(vector: jax.Array, factor: jax.Array) -> jax.Array:
        inverse_step = largest(divide(vector, max_steps))
        moved = compute_gradient(point + divide(vector, inverse_step), one)[0]
        return (moved - gradient) * inverse_step + factor * gradient

    return gradient, estimate_jvp, (cost, tape)


def _has_custom_vjp_tangent(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` applies the tangent map of a `custom_vjp`, which JAX traces but refuses to compile."""
    is_applied = any(equation.primitive is custom_lin_p for equation in jaxpr.eqns)
    return is_applied or any(map(_has_custom_vjp_tangent, subjaxprs(jaxpr)))


def measure_group_scales(
    jvp: GradientJVP, cost: jax.Array, gradient: jax.Array, is_free: jax.Array, groups: jax.Array, group_count: int
) -> jax.Array:
    """Return for each weight the scale of its group.

    Args:
        jvp: The linearised gradient.
        cost: The cost at the point of linearisation.
        gradient: Its flattened gradient.
        is_free: Which weights no bound holds. The others count only in a group that has no free weight.
        groups: The index of each weight's group.
        group_count: The number of groups.
    """
    probe = make_probe(gradient)

    def select_members(group: jax.Array) -> jax.Array:
        return (groups == group) & (is_free | ~jnp.any((groups == group) & is_free))

    def add_product(index: jax.Array, products: jax.Array) -> jax.Array:
        """Rows 0 and 1 collect both products of each group. The last index repeats the gradient, in row 2."""
        is_member, is_last = select_members(index // 2), index == 2 * group_count
        multiplier, row = jnp.where(index % 2, 1, MULTIPLIER).astype(cost.dtype), jnp.where(is_last, 2, index % 2)
        product = jvp(multiplier * probe * is_member, multiplier * is_last) / multiplier
        return jnp.where((jnp.arange(3)[:, None] == row) & (is_member | is_last), product, products)

    products = jax.lax.fori_loop(0, 2 * group_count + 1, add_product, jnp.zeros((3, probe.size), cost.dtype))
    rows = jnp.stack([products[1], gradient, products[1] - products[0], gradient - products[2]])

    def measure_inverse_scale(group: jax.Array) -> jax.Array:
        is_member = select_members(group)
        norms, errors = jax.vmap(norm)(jnp.where(is_member, rows, 0)).reshape(2, 2)
        curvature, slope = jnp.where(errors <= NOISE_TOLERANCE * norms, norms, 0)
        curvature /= jnp.sqrt(is_member.sum(dtype=cost.dtype))
        # Where the cost is nearly linear, the step at which it would reach zero sets the scale.
        return jnp.maximum(jnp.sqrt(curvature), slope / jnp.sqrt(jnp.where(cost == 0, 1, 2 * jnp.abs(cost))))

    inverse_scales = jax.lax.map(measure_inverse_scale, jnp.arange(group_count))
    inverse_scales = jnp.where(jnp.isfinite(inverse_scales), inverse_scales, 0)
    # A group that does not affect the cost yet takes the smallest scale, until the next analysis.
    fallback = jnp.where(inverse_scales.any(), inverse_scales.max(), 1)
    return 1 / jnp.where(inverse_scales > 0, inverse_scales, fallback)[groups]


def equilibrate_scales(jvp: GradientJVP, scales: jax.Array, is_free: jax.Array) -> jax.Array:
    """Return `scales` raised for each free weight whose row of the scaled Hessian is below `MIN_ROW_NORM`."""
    multipliers = jnp.array([1, MULTIPLIER], scales.dtype)

    def run_round(index: jax.Array, scales: jax.Array) -> jax.Array:
        vector = scales * make_probe(scales, index) * is_free
        product, repeated = jax.lax.map(lambda factor: jvp(factor * vector, 0 * factor) / factor, multipliers)
        is_resolved = is_free & (jnp.abs(product - repeated) < NOISE_TOLERANCE * jnp.abs(product))
        return scales / jnp.sqrt(jnp.where(is_resolved, jnp.minimum(scales * jnp.abs(product) / MIN_ROW_NORM, 1), 1))

    return jax.lax.fori_loop(0, EQUILIBRATION_ROUNDS, run_round, scales)
