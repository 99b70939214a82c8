"""A line search for when a gradient would cost more than the step itself."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from moreau_compile.solvers.line_search import MAX_TRIALS, SUFFICIENT_DECREASE


def backtrack(change: Callable[[jax.Array], jax.Array], slope: jax.Array) -> jax.Array:
    """The first of 1, 1/2, 1/4, … at which `change` is negative enough for this slope at zero; or zero."""

    def try_next(search: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        length = search[0] / 2
        return length, change(length) <= SUFFICIENT_DECREASE * length * slope

    first = (jnp.full_like(slope, 2), jnp.array(False))
    length, falls = jax.lax.while_loop(lambda search: ~search[1] & (search[0] > 0.25**MAX_TRIALS), try_next, first)
    return jnp.where(falls, length, 0)
