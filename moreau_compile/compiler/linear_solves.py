"""The three ways to solve the linearised problem of one `dual` iteration.

Each finds the move d, zero outside `free`, that minimises slopesᵀJd + (Jd)ᵀH(Jd)/2 + ‖d − centre‖²/2.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from moreau_compile.arrays import matmul
from moreau_compile.compiler.call import Tape
from moreau_compile.compiler.forward import run
from moreau_compile.compiler.layout import Loop, Step
from moreau_compile.compiler.plan import Plan
from moreau_compile.compiler.quadratic import Arguments, Quadratic, active_terms, moving_inputs
from moreau_compile.errors import SpecError
from moreau_compile.solvers.linear_cg import linear_cg
from moreau_compile.solvers.riccati import Stages, riccati
from moreau_compile.structure import PyTree

TINY_OUTPUT = 8
SMALL_SYSTEM = 64
LARGEST_JACOBIAN = 2**24
CG_ITERATIONS = 500

Solve = Callable[[Arguments, jax.Array, jax.Array], jax.Array]


@dataclass(frozen=True)
class Linearisation:
    """The graph f, from flat trainable weights to the terms' arguments, and h's model, at one point."""

    plan: Plan
    weights: dict[str, PyTree]
    tape: Tape
    point: jax.Array
    scales: jax.Array
    """The trainable weights, flattened, are `scales` times `point`."""
    unflatten: Callable[[jax.Array], dict[str, PyTree]]
    push: Callable[[jax.Array], Arguments]
    model: Quadratic

    def pull(self, slopes: Arguments) -> jax.Array:
        return jax.linear_transpose(self.push, self.point)(slopes)[0]


def by_cg(at: Linearisation) -> Solve:
    def solve(slopes: Arguments, centre: jax.Array, free: jax.Array) -> jax.Array:
        def product(move: jax.Array) -> jax.Array:
            return move + free * at.pull(at.model.bend(at.push(move)))

        return linear_cg(product, free * (centre - at.pull(slopes)), CG_ITERATIONS)[0]

    return solve


def by_dense_system(at: Linearisation) -> Solve:
    """One unknown for each argument of the terms, or for each weight if those are fewer."""
    flat_slopes, split = ravel_pytree(at.model.slopes)
    few_arguments = flat_slopes.size < at.point.size
    identity = jnp.eye(min(flat_slopes.size, at.point.size), dtype=at.point.dtype)
    if few_arguments:
        whole = jax.vmap(lambda row: at.pull(split(row)))(identity)
    else:
        whole = jax.vmap(lambda column: ravel_pytree(at.push(column))[0], out_axes=1)(identity)

    def bend(move: jax.Array) -> jax.Array:
        return ravel_pytree(at.model.bend(split(move)))[0]

    def solve(slopes: Arguments, centre: jax.Array, free: jax.Array) -> jax.Array:
        jacobian, centre, slope = whole * free, centre * free, ravel_pytree(slopes)[0]
        if few_arguments:
            system = identity + jax.vmap(bend, 1, 1)(matmul(jacobian, jacobian.T))
            return centre - matmul(jnp.linalg.solve(system, slope + bend(matmul(jacobian, centre))), jacobian)
        system = identity + matmul(jacobian.T, jax.vmap(bend, 1, 1)(jacobian))
        return jnp.linalg.solve(system, centre - matmul(slope, jacobian))

    return solve


def trajectory(plan: Plan) -> Loop | None:
    """The loop to sweep, if the problem is one trajectory with per-step weights and per-step costs."""
    layout = plan.layout
    trained = [step for step in layout.steps if layout.trains(step.weights_key)]
    if plan.batch_size != 1 or not trained or not trained[0].loops:
        return None
    loop = trained[0].loops[0]
    per_step = all(step.loops[:1] == (loop,) and step.weight_axes[0] == 0 for step in trained)
    costs_fit = all(term.loops in ((), (loop,)) for term in active_terms(plan))
    plain = not (loop.mask or loop.reverse or any(step.op.structure.random for step in layout.steps))
    read_whole = loop.emits_all and any(not term.loops for term in active_terms(plan))
    return loop if per_step and costs_fit and plain and not read_whole else None


def by_riccati(at: Linearisation) -> Solve:
    plan, layout, loop = at.plan, at.plan.layout, trajectory(at.plan)
    assert loop is not None
    terms = active_terms(plan)
    running, final = [t for t in terms if t.loops], [t for t in terms if not t.loops]
    last = at.tape[loop.result][-1]

    def flat_arguments(group: list[Step], values: Tape) -> Arguments:
        return [ravel_pytree(moving_inputs(plan, term, values))[0] for term in group]

    def stage(current: Tape, changed: dict[str, PyTree]) -> Any:
        both, unflatten = ravel_pytree((current[loop.carry], {k: w for k, w in changed.items() if layout.trains(k)}))

        def advance(both: jax.Array) -> tuple[jax.Array, Arguments]:
            carry, controls = unflatten(both)
            given = at.tape | current | {loop.carry: carry}
            values = given | run(layout, loop.body, loop.at_step(at.weights, changed | controls), given, True)
            return values[loop.result].ravel(), flat_arguments(running, values)

        return jax.jacfwd(advance)(both)

    def finish(state: jax.Array) -> Arguments:
        given, after = at.tape | {loop.key: state.reshape(last.shape)}, layout.stages[layout.stages.index(loop) + 1 :]
        return flat_arguments(final, given | run(layout, after, at.weights, given, True)) if final else []

    dynamics, in_steps = jax.vmap(stage)(layout.inside(loop, at.tape), loop.changing(at.weights))
    at_end = [jacobian[None] for jacobian in jax.jacfwd(finish)(last.ravel())]
    jacobians = dict(zip(running + final, in_steps + at_end, strict=True))
    curvatures = {
        term: jnp.sum(jacobians[term][..., None] * jax.vmap(bend, 2, 2)(jacobians[term])[:, :, None], axis=1)
        for term, bend in zip(terms, at.model.curvatures, strict=True)
    }
    states = last.size

    def by_step(flat: jax.Array) -> jax.Array:
        return jnp.pad(jax.vmap(lambda own: ravel_pytree(own)[0])(at.unflatten(flat)), ((0, 0), (states, 0)))

    def solve(slopes: Arguments, centre: jax.Array, free: jax.Array) -> jax.Array:
        pulled = {
            term: jnp.sum(jacobians[term] * slope[..., None], 1) for term, slope in zip(terms, slopes, strict=True)
        }
        is_control = jnp.arange(dynamics.shape[-1]) >= states
        moves = jnp.where(is_control, by_step(free * at.scales), 1)
        stages = Stages(
            dynamics * moves[:, None],
            moves * sum(pulled[term] for term in running) - by_step(free * centre),
            moves[:, None] * moves[..., None] * sum(curvatures[term] for term in running) + jnp.diag(is_control),
        )
        final_slope = sum((pulled[term][0] for term in final), jnp.zeros(states, last.dtype))
        final_curvature = sum((curvatures[term][0] for term in final), jnp.zeros((states, states), last.dtype))
        controls = riccati(stages, final_slope, final_curvature)
        return jax.linear_transpose(by_step, centre)(jnp.pad(controls, ((0, 0), (states, 0))))[0]

    return solve


LINEAR_SOLVES = {"dense": by_dense_system, "riccati": by_riccati, "cg": by_cg}


def choose_linear_solve(plan: Plan, asked: str, weights: int) -> tuple[str, str]:
    """The solve for a problem with this many trainable weights, and the reason for it."""
    size = 0
    for term in active_terms(plan):
        kinds = moving_inputs(plan, term, dict(zip(term.inputs, term.context.types, strict=True)))
        rows = (1 if term.once else plan.batch_size) * math.prod(loop.length for loop in term.loops)
        size += rows * sum(kind.size for kind in kinds.values())
    if asked == "riccati" and not trajectory(plan):
        cause = "a Riccati sweep needs one trajectory with per-step weights and per-step costs"
        raise SpecError(cause, "use `linear_solver: auto`", "oracle", "linear_solver")
    if asked != "auto":
        return asked, "as asked"
    loop = trajectory(plan)
    if loop and size > TINY_OUTPUT and weights <= SMALL_SYSTEM * loop.length:
        return "riccati", "one trajectory with per-step weights and costs: linear in the horizon"
    if min(size, weights) <= SMALL_SYSTEM and size * weights <= LARGEST_JACOBIAN:
        return "dense", f"a system of only {min(size, weights)} unknowns"
    return "cg", "many outputs and many weights: no matrix is formed"
