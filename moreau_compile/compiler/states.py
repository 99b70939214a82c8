"""The ways to compute a states rule, in the order that the planner tries them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.arrays import keep, lead, matmul
from moreau_compile.compiler.call import Call
from moreau_compile.compiler.sites import Site
from moreau_compile.compiler.strategy import (
    Answer,
    Strategy,
    activated_cost,
    activated_name,
    generic_cost,
    is_auto,
    is_gbp,
    iteration_cost,
    ridge_cost,
    solver_name,
)
from moreau_compile.compiler.uses import as_rows
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.losses import Loss
from moreau_compile.rules import IBP, MBP, Block, elementwise
from moreau_compile.rules.activated import gram_pays, solve_activated
from moreau_compile.rules.affine import solve_by_cg, solve_exactly, solve_undeclared
from moreau_compile.rules.proximal import inverse_by_moreau_gradients
from moreau_compile.solvers.ridge import ridge
from moreau_compile.structure import PiecewiseLinear, PyTree, Smooth


@dataclass(frozen=True)
class Task:
    """One batch's states subproblems at one site. The answer maps each of the block's inputs to its co-state."""

    site: Site
    rule: Any
    weights: PyTree
    call: Any = None
    costate: Any = None
    prepared: PyTree = None
    live: dict[str, jax.Array] = field(default_factory=dict)
    """For each late input, whether it depends on a weight yet."""

    def block(self, call: Call, costate: jax.Array, batched: bool) -> Block:
        def function(inputs: dict[str, jax.Array]) -> jax.Array:
            held = {
                key: jnp.where(lead(live, inputs[key]), inputs[key], call.inputs[key])
                for key, live in self.live.items()
            }
            moved = call.with_inputs(inputs | held)
            return moved.outputs(self.weights) if batched else moved.output(self.weights)

        shares = lead(call.rows, costate).astype(costate.dtype) if batched else None
        return Block(function, {key: call.inputs[key] for key in self.site.inputs}, costate, shares)

    def by_blocks(self, solve: Any) -> Answer:
        """Each example has its own subproblem, unless the op couples them."""
        if self.site.step.op.structure.couples_examples:
            return solve(self.block(self.call, self.costate, batched=True))

        def one(call: Call, costate: jax.Array, live: dict[str, jax.Array]) -> Answer:
            return solve(replace(self, live=live).block(call, costate, batched=False))

        return self.call.each(one, self.costate, self.live)

    def only(self, costate: jax.Array) -> dict[str, jax.Array]:
        return {self.site.inputs[0]: costate}


def _gradient(task: Task) -> Answer:
    call, costate = task.call.through_activation(task.costate)
    block = task.block(call, costate, batched=True)
    # Padding rows already carry a zero co-state.
    return replace(block, shares=None).gradient(), None


def _kernel_name(site: Site) -> str | None:
    """The kernel that multiplies the block. With a masked last axis, only some of its rows do, and there is none."""
    op, index = site.step.op, site.step.inputs.index(site.inputs[0])
    is_masked = any(site.step.context.types[index].masks[-1:])
    return op.kernel_of_input(index) if isinstance(op, Layer) and not is_masked else None


def _ridge_matrix(task: Task) -> jax.Array:
    kernel = task.weights[_kernel_name(task.site)]
    return ridge(kernel.T, jnp.eye(kernel.shape[1], dtype=kernel.dtype), task.rule.damping).T


def _ridge_inverse(task: Task) -> Answer:
    costates = task.costate.reshape(-1, task.costate.shape[-1])
    if task.prepared is None:
        moves = ridge(task.weights[_kernel_name(task.site)].T, costates.T, task.rule.damping).T
    else:
        moves = matmul(costates, task.prepared)
    return task.only(moves.reshape(task.call.inputs[task.site.inputs[0]].shape)), None


def _factored(task: Task) -> Answer:
    if task.call.preactivation is None:
        return _ridge_inverse(task)
    _, slope = elementwise.value_and_slope(task.call.step.op.activation, task.call.preactivation)
    return _ridge_inverse(replace(task, costate=task.costate * slope / (slope**2 + task.rule.epsilon)))


def _input_width(site: Site) -> int:
    return (site.step.context.types[site.step.inputs.index(site.inputs[0])].shape[-1:] or (1,))[0]


def _ridge_inverse_cost(site: Site) -> float:
    return ridge_cost(site.step.type.shape[-1], _input_width(site), site.positions)


def _kernel_gram(task: Task) -> jax.Array | None:
    kernel = task.weights[_kernel_name(task.site)]
    pays = gram_pays(kernel.shape[1], len(kernel), task.site.positions, task.rule.iterations)
    return matmul(kernel.T, kernel) if pays else None


def _in_output_space(task: Task) -> Answer:
    kernel = task.weights[_kernel_name(task.site)]
    gram = _kernel_gram(task) if task.prepared is None else task.prepared

    def product(rows: jax.Array) -> jax.Array:
        return matmul(matmul(rows, kernel.T), kernel) if gram is None else matmul(rows, gram)

    def solve(before: jax.Array, costate: jax.Array) -> Answer:
        return solve_activated(
            task.rule, task.call.step.op.activation, as_rows([before]), as_rows([costate]), product, 1
        )

    position, report = (solve if is_auto(task.site) else jax.vmap(solve))(task.call.preactivation, task.costate)
    return task.only(matmul(position, kernel.T).reshape(task.call.inputs[task.site.inputs[0]].shape)), report


def _entries(task: Task) -> tuple[Any, Any, jax.Array, jax.Array]:
    point = task.call.each(lambda example: example.arguments[0])
    return task.site.step.op.structure.elementwise, task.rule.family, point, task.costate


def _piecewise(task: Task) -> Answer:
    return task.only(elementwise.piecewise_linear(*_entries(task))), None


def _smooth(task: Task) -> Answer:
    move, report = elementwise.smooth(*_entries(task))
    return task.only(move), report


def _proximal(task: Task) -> Answer:
    step, family, (key,) = task.site.step, task.rule.family, task.site.inputs

    def one(example: Call, costate: jax.Array) -> jax.Array:
        def moreau_gradient(pull: jax.Array) -> jax.Array:
            if step.coefficient is not None:
                pull = example.cleared(jnp.broadcast_to(step.coefficient * pull, step.type.shape))
            return step.op.moreau_gradient(example.arguments, pull, example.context)

        def function(point: jax.Array) -> jax.Array:
            return example.with_inputs({key: point}).output(task.weights)

        if family.inverts:
            move = inverse_by_moreau_gradients(function, moreau_gradient, example.inputs[key], costate, family.ridge)
        else:
            move = moreau_gradient(family.scale * costate) / family.scale
        return keep(example.rows, move)

    return task.only(task.call.each(one, task.costate)), None


def _is_elementwise(site: Site, shape: type) -> bool:
    return is_auto(site) and isinstance(site.step.op.structure.elementwise, shape) and site.step.coefficient is None


def _is_affine(site: Site, rule: Any) -> bool:
    return is_auto(site, rule) and site.step.op.structure.affine_in_inputs


def _has_direct_fallback(site: Site) -> bool:
    """Data movement is well-conditioned and a convolution's matrix is too large, so neither compiles a fallback."""
    op = site.step.op
    return not (isinstance(op, Layer) or op.structure.wiring or op.structure.selects_weights)


def _is_proximal(site: Site, rule: Any) -> bool:
    first, *others = site.step.inputs
    # A loss's closed form needs λ ≥ 0, which is certain only where it is a term of the objective.
    known = site.step.op.structure.proximal and not (isinstance(site.step.op, Loss) and site.step.coefficient is None)
    return is_auto(site, rule) and known and site.inputs == (first,) and first not in others


STATES = (
    Strategy("gradient", "gbp is one reverse pass", is_gbp, _gradient, shortcut=False),
    Strategy(
        "factored",
        "as asked: invert the activation, then the kernel",
        lambda site: getattr(site.rule, "solver", "") == "factored" and _kernel_name(site),
        _factored,
        _ridge_inverse_cost,
        shortcut=False,
        prepare=_ridge_matrix,
    ),
    Strategy("gradient", "mbp has no effect: φ is affine, so it is gbp", lambda site: _is_affine(site, MBP), _gradient),
    Strategy(
        "ridge inverse",
        "φ is affine, so one factor of the kernel serves the whole batch",
        lambda site: _is_affine(site, IBP) and _kernel_name(site),
        _ridge_inverse,
        _ridge_inverse_cost,
        prepare=_ridge_matrix,
    ),
    Strategy(
        "linear cg",
        "φ is affine, so ibp is one linear system, which is solved directly if cg does not converge",
        lambda site: _is_affine(site, IBP) and _has_direct_fallback(site),
        lambda task: task.by_blocks(partial(solve_exactly, task.rule)),
        iteration_cost(2),
        iterates=True,
    ),
    Strategy(
        "linear cg",
        "φ is affine, so ibp is one linear system",
        lambda site: _is_affine(site, IBP),
        lambda task: task.by_blocks(partial(solve_by_cg, task.rule)),
        iteration_cost(2),
        iterates=True,
    ),
    Strategy(
        "closed form",
        "φ is elementwise and piecewise linear",
        lambda site: _is_elementwise(site, PiecewiseLinear),
        _piecewise,
        lambda site: 4.0,
    ),
    Strategy(
        "bracketed newton",
        "φ is elementwise, so each entry is a scalar problem",
        lambda site: _is_elementwise(site, Smooth),
        _smooth,
        lambda site: 10.0,
    ),
    Strategy(
        "closed form", "φ has a known proximal map", lambda site: _is_proximal(site, MBP), _proximal, lambda site: 4.0
    ),
    Strategy(
        "bracketed newton",
        "φ is convex with a known proximal map, so each output is a scalar problem",
        lambda site: _is_proximal(site, IBP) and site.step.op.structure.convex,
        _proximal,
        lambda site: 30.0,
    ),
    Strategy(
        activated_name,
        "φ is a product and then an activation, so the iteration runs in the output's space",
        lambda site: type(site.rule) in (MBP, IBP) and _kernel_name(site) and getattr(site.step.op, "activation", None),
        _in_output_space,
        lambda site: activated_cost(site, site.step.type.shape[-1], _input_width(site), site.positions),
        iterates=True,
        prepare=_kernel_gram,
    ),
    Strategy(
        solver_name,
        "the generic solve, which is slow; one linear system instead if tracing shows that φ is affine",
        lambda site: is_auto(site, IBP),
        lambda task: task.by_blocks(partial(solve_undeclared, task.rule)),
        generic_cost,
        iterates=True,
    ),
    Strategy(
        solver_name,
        "the generic solve, which is slow: no shortcut fits this φ, rule and solver",
        lambda site: True,
        lambda task: task.by_blocks(task.rule.solve),
        generic_cost,
        iterates=True,
        shortcut=False,
    ),
)
