"""A linear-quadratic control problem, solved in time linear in its horizon."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import matmul

SMALL = 8


class Stages(NamedTuple):
    """For each step, with v the state followed by the control: the next state is `dynamics`·v, and the step
    costs `slopes`·v + vᵀ·`curvatures`·v/2."""

    dynamics: jax.Array
    slopes: jax.Array
    curvatures: jax.Array


def riccati(stages: Stages, final_slope: jax.Array, final_curvature: jax.Array) -> jax.Array:
    """The controls that minimise the total cost from the state zero."""
    states = len(final_slope)

    # Slopes are the first column of each matrix, which folds a step into a few fused kernels.
    def backward(to_go: jax.Array, stage: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step, cost = stage
        # Rounding would otherwise build up an asymmetry that grows with the dynamics.
        curvature = (to_go[:, 1:] + to_go[:, 1:].T) / 2
        total = cost + _product(step.T, jnp.concatenate([to_go[:, :1], _product(curvature, step)], axis=1))
        coupling = total[states:, : states + 1]
        gain = -_solve(total[states:, states + 1 :], coupling)
        return total[:states, : states + 1] + _product(coupling[:, 1:].T, gain), gain

    costs = jnp.concatenate([stages.slopes[..., None], stages.curvatures], axis=-1)
    at_end = jnp.column_stack([final_slope, final_curvature])
    _, gains = jax.lax.scan(backward, at_end, (stages.dynamics, costs), reverse=True)

    def forward(state: jax.Array, stage: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step, gain = stage
        control = gain[:, :1] + _product(gain[:, 1:], state)
        return _product(step, jnp.concatenate([state, control])), control[:, 0]

    return jax.lax.scan(forward, jnp.zeros((states, 1), final_slope.dtype), (stages.dynamics, gains))[1]


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Tiny products fuse with their neighbours when they are written as sums."""
    return jnp.sum(left[:, :, None] * right, axis=1) if len(right) <= SMALL else matmul(left, right)


def _solve(matrix: jax.Array, right_side: jax.Array) -> jax.Array:
    if len(matrix) == 1:
        return right_side / matrix
    return jax.scipy.linalg.solve(matrix, right_side, assume_a="pos")
