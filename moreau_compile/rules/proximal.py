"""`ibp` through a convex φ whose Moreau gradient is known.

Its minimiser satisfies γy = ∇φ(z − y)·(λ + Δ), so it is the Moreau gradient for the co-state μ = (λ + Δ)/γ. That
leaves one increasing equation in μ for each output, and φ's kinks do it no harm.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from moreau_compile.rules.subproblem import accurate
from moreau_compile.solvers.scalar import bracketed_newton

Function = Callable[[jax.Array], jax.Array]


def inverse_by_moreau_gradients(
    function: Function, moreau_gradient: Function, point: jax.Array, costate: jax.Array, damping: jax.Array | float
) -> jax.Array:
    """No two outputs of `function` may read the same entry of `point`."""
    ones = jnp.ones_like(costate)
    before, pull_back = jax.vjp(function, point)
    sizes = jnp.copysign(jnp.where(jnp.isfinite(point), point, 0), pull_back(ones)[0])
    magnitude = jnp.abs(before) + jax.jvp(function, (point,), (sizes,))[1]

    def equation(pull: jax.Array) -> tuple[jax.Array, jax.Array]:
        move, rate = jax.jvp(moreau_gradient, (pull,), (ones,))
        after, slope = jax.jvp(function, (point - move,), (rate,))
        change = accurate(after - before, jax.jvp(function, (point - move / 2,), (-move,))[1], magnitude)
        return damping * pull - costate - change, damping + slope

    limit = costate / damping
    return moreau_gradient(bracketed_newton(equation, jnp.minimum(limit, 0), jnp.maximum(limit, 0), limit)[0])
