"""A full-batch problem, solved in one compiled loop."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import select
from moreau_compile.compiler.lowering import Arguments
from moreau_compile.structure import PyTree
from moreau_compile.training.step import DIVERGED, RUNNING, STATUSES, Numbers, State, Stepper


class Solution(NamedTuple):
    weights: PyTree
    """After a failure, the last weights whose cost was finite."""
    cost: jax.Array
    steps: jax.Array
    alpha: jax.Array
    """Where `alpha: auto` ended. Pass it on with the weights for a warm start."""
    code: jax.Array
    """The status as its position in `STATUSES`, for use under `jit`."""

    @property
    def status(self) -> str:
        return STATUSES[int(self.code)]


def solve(stepper: Stepper, given: Arguments, numbers: Numbers) -> Solution:
    def unfinished(loop: tuple[State, PyTree, jax.Array]) -> jax.Array:
        state, _, code = loop
        return (code == RUNNING) & (state.step < numbers.steps)

    def advance(loop: tuple[State, PyTree, jax.Array]) -> tuple[State, PyTree, jax.Array]:
        state, good, _ = loop
        key = None if given.key is None else jax.random.fold_in(given.key, state.step)
        new, progress = stepper.step(state, given.batch, numbers, key, given.mask)
        return new, select(jnp.isfinite(progress.loss), state.weights, good), stepper.code(progress)

    first = stepper.init(given.weights, numbers, given.buffers)
    last, good, code = jax.lax.while_loop(unfinished, advance, (first, first.weights, jnp.int32(RUNNING)))

    def cost_of(weights: PyTree) -> jax.Array:
        return stepper.lowering.evaluate(given._replace(weights=weights), training=True)[0]

    cost = cost_of(last.weights)
    weights, code = select(jnp.isfinite(cost), (last.weights, code), (good, jnp.maximum(code, DIVERGED)))
    return Solution(
        weights, jax.lax.cond(jnp.isfinite(cost), lambda: cost, lambda: cost_of(good)), last.step, last.alpha, code
    )
