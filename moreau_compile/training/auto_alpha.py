"""How `alpha: auto` chooses the next α from the outcome of a step."""

import jax
import jax.numpy as jnp

from moreau_compile.solvers import Report

ALPHA_RANGE = (1e-20, 1e20)
SHRINK_FACTOR = 0.25
GRADIENT_GROWTH, LINEAR_GROWTH, PROXIMAL_GROWTH = 1.5, 3, 30


def limit_alpha(alpha: jax.Array, scale_ratios: jax.Array, is_concave: jax.Array) -> jax.Array:
    """Return `alpha` lowered, though not below 1, so that new scales or a concave cost cause no long step.

    Args:
        alpha: The α that was chosen for the old scales.
        scale_ratios: Each weight's old scale divided by its new one.
        is_concave: Whether the cost is concave along its gradient. Its convex model then puts no limit on a step.
    """
    factor = jnp.where(is_concave, 0, jnp.min(scale_ratios, initial=1) ** 2)
    return jnp.minimum(alpha, jnp.maximum(alpha * factor, 1))


def compute_next_alpha(
    alpha: jax.Array, is_accepted: jax.Array, change: jax.Array, previous_change: jax.Array, oracle: Report | None
) -> jax.Array:
    """Return the α of the next step.

    Args:
        alpha: The α of this step.
        is_accepted: Whether the step did not raise the cost.
        change: The absolute change of the cost, less its rounding error.
        previous_change: The same for the step before.
        oracle: The report of `direct` or `dual`. A proximal step tolerates a far larger α than a gradient step does,
            and reports when its line search had to shorten it.
    """
    if oracle is None:
        # A decrease that grows in proportion to α shows that the cost is still linear over the step.
        growth = jnp.where(change > 0.9 * GRADIENT_GROWTH * previous_change, LINEAR_GROWTH, GRADIENT_GROWTH)
        unresolved_factor = jnp.asarray(LINEAR_GROWTH)
    else:
        growth = jnp.where(oracle.shortened, 1, PROXIMAL_GROWTH)
        unresolved_factor = jnp.where(oracle.shortened, SHRINK_FACTOR, PROXIMAL_GROWTH)
    # A change within the rounding error means that the step was too small to judge, not that it was too large.
    factor = jnp.where(change <= 0, unresolved_factor, jnp.where(is_accepted, growth, SHRINK_FACTOR))
    return jnp.clip(alpha * factor, *ALPHA_RANGE).astype(alpha.dtype)
