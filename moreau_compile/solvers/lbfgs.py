"""Limited-memory BFGS. Unlike optax's it takes the problem's inner product and skips pairs that curve down."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import divide
from moreau_compile.solvers.loop import SOLVERS, Solver
from moreau_compile.solvers.problem import Iterate, Problem

HISTORY = 10


class Memory(NamedTuple):
    """A ring of the latest changes in position and in gradient."""

    last: Iterate
    moves: jax.Array
    turns: jax.Array
    inverse_curvatures: jax.Array
    scale: jax.Array
    seen: jax.Array


@SOLVERS.add("lbfgs")
class LBFGS(Solver):
    def init(self, problem: Problem, iterations: int) -> Memory:
        start, size = problem.start(), min(HISTORY, iterations)
        ring = jnp.zeros((size, *start.position.shape), start.position.dtype)
        return Memory(start, ring, ring, jnp.zeros(size, ring.dtype), jnp.ones((), ring.dtype), jnp.int32(0))

    def propose(self, problem: Problem, here: Iterate, memory: Memory) -> tuple[jax.Array, Memory]:
        memory = _remember(problem, here, memory)
        size = len(memory.moves)
        # The first entry, from before any step, is empty.
        stored = jnp.minimum(memory.seen - 1, size)

        def newest_first(age: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            vector, shares = state
            slot = (memory.seen - 1 - age) % size
            share = memory.inverse_curvatures[slot] * problem.inner(memory.moves[slot], vector)
            return vector - share * memory.turns[slot], shares.at[slot].set(share)

        vector, shares = jax.lax.fori_loop(0, stored, newest_first, (-here.gradient, 0 * memory.inverse_curvatures))

        def oldest_first(rank: jax.Array, vector: jax.Array) -> jax.Array:
            slot = (memory.seen - stored + rank) % size
            share = memory.inverse_curvatures[slot] * problem.inner(memory.turns[slot], vector)
            return vector + (shares[slot] - share) * memory.moves[slot]

        return jax.lax.fori_loop(0, stored, oldest_first, memory.scale * vector), memory


def _remember(problem: Problem, here: Iterate, memory: Memory) -> Memory:
    move, turn = here.position - memory.last.position, here.gradient - memory.last.gradient
    curvature, turn_squared = problem.inner(move, turn), problem.inner(turn, turn)
    useful = curvature > jnp.finfo(move.dtype).eps * problem.norm(move) * jnp.sqrt(turn_squared)
    slot = memory.seen % len(memory.moves)
    return Memory(
        here,
        memory.moves.at[slot].set(move),
        memory.turns.at[slot].set(turn),
        memory.inverse_curvatures.at[slot].set(jnp.where(useful, 1 / curvature, 0)),
        jnp.where(useful, divide(curvature, turn_squared), memory.scale),
        memory.seen + 1,
    )
