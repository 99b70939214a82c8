"""Many scalar equations at once, by Newton steps that never leave a bracket."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

MAX_ITERATIONS = 80


class _State(NamedTuple):
    root: jax.Array
    low: jax.Array
    high: jax.Array
    last_step: jax.Array
    step_before: jax.Array
    done: jax.Array
    iterations: jax.Array


def bracketed_newton(
    equation: Callable[[jax.Array], tuple[jax.Array, jax.Array]], low: jax.Array, high: jax.Array, start: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Where each entry of `equation` crosses zero upwards between `low` and `high`, and the iterations taken.

    `equation` returns its value and its derivative.
    """
    eps = jnp.finfo(start.dtype).eps

    def advance(state: _State) -> _State:
        value, slope = equation(state.root)
        low, high = jnp.where(value < 0, state.root, state.low), jnp.where(value > 0, state.root, state.high)
        newton = jnp.where(value == 0, 0, -value / slope)
        inside = (value == 0) | ((slope > 0) & (state.root + newton >= low) & (state.root + newton <= high))
        # Convergence is quadratic, so a Newton step of relative size √ε leaves an error of ε.
        settled = inside & (jnp.abs(newton) <= jnp.sqrt(eps) / 8 * jnp.abs(state.root))
        trusted = settled | (inside & (2 * jnp.abs(newton) <= jnp.abs(state.step_before)))
        step = jnp.where(state.done, 0, jnp.where(trusted, newton, (low + high) / 2 - state.root))
        done = state.done | settled | ~(high - low > 4 * eps * jnp.abs(state.root)) | jnp.isnan(value)
        return _State(state.root + step, low, high, step, state.last_step, done, state.iterations + 1)

    width = 2 * (high - low)
    first = _State(start, low, high, width, width, jnp.zeros(start.shape, bool), jnp.int32(0))
    last = jax.lax.while_loop(lambda state: ~state.done.all() & (state.iterations < MAX_ITERATIONS), advance, first)
    return last.root, last.iterations


def wright_omega(argument: jax.Array) -> jax.Array:
    """The w for which w + log w equals `argument`."""
    soft = jax.nn.softplus(argument)
    # Winitzki's estimate of Lambert's W is within 2%, and each Newton step squares the error.
    omega = soft * (1 - jnp.log1p(soft) / (2 + soft))
    for _ in range(3 if jnp.finfo(argument.dtype).bits > 32 else 2):
        omega = omega + omega / (1 + omega) * (argument - omega - jnp.log(omega))
    return jnp.where(argument < -40, jnp.exp(argument), omega)
