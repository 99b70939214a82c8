"""The ways to compute a weights rule, in the order that the planner tries them."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.compiler import layer_weights, refresh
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
from moreau_compile.compiler.uses import Task, Use
from moreau_compile.ops.conv import Conv
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.normalization import Norm
from moreau_compile.ops.recurrent import GatedCell
from moreau_compile.rules import IBP, MBP
from moreau_compile.rules.affine import solve_by_cg, solve_exactly, solve_undeclared
from moreau_compile.structure import PyTree

FEWEST_ALIKE = 4
"""Fewer layers than this compile quickly enough apart, and are spared the copies into one array."""


def solve_all(tasks: list[tuple[Strategy, Task]]) -> list[Answer]:
    groups: dict[Any, list[int]] = {}
    for position, (strategy, task) in enumerate(tasks):
        joins = strategy.solve_alike and not any(0 in use.axes for use in task.uses)
        shapes = [leaf.shape for leaf in jax.tree.leaves((task.weights, [use.costate for use in task.uses]))]
        groups.setdefault((strategy, *shapes) if joins else position, []).append(position)
    answers: dict[int, Answer] = {}
    for group in groups.values():
        together = tasks[group[0]][0].solve_alike
        with tasks[group[0]][0].use_precision():
            if together and len(group) >= FEWEST_ALIKE:
                answers |= zip(group, together([tasks[position][1] for position in group]), strict=True)
            else:
                answers |= {position: _solve_apart(*tasks[position]) for position in group}
    return [answers[position] for position in range(len(tasks))]


def _solve_apart(strategy: Strategy, task: Task) -> Answer:
    """Weights that belong to one step of a loop are a subproblem of their own."""
    if strategy.solve is _gradient or not all(0 in use.axes for use in task.uses):
        return strategy.solve(task)
    loops = [use.axes.index(0) for use in task.uses]
    by_step = [
        replace(jax.tree.map(lambda leaf, loop=loop: jnp.moveaxis(leaf, loop, 0), use), axes=_without(use.axes, loop))
        for use, loop in zip(task.uses, loops, strict=True)
    ]

    def one_step(own: tuple[PyTree, list[Use]]) -> Answer:
        return _solve_apart(strategy, replace(task, weights=own[0], uses=own[1]))

    return jax.vmap(one_step)((task.weights, by_step))


def _without(entries: tuple[Any, ...], position: int) -> tuple[Any, ...]:
    return entries[:position] + entries[position + 1 :]


def _gradient(task: Task) -> Answer:
    return task.gradient(), None


def _diagonal(task: Task) -> Answer:
    block = task.block
    counts = replace(block, costate=[jnp.ones_like(costate) for costate in block.costate]).gradient()
    return jax.tree.map(lambda pulled, count: pulled / (count + task.rule.damping), task.gradient(), counts), None


def _is_affine(site: Site, rule: Any) -> bool:
    return is_auto(site, rule) and all(step.op.structure.affine_in_weights for step in site.steps)


def _is_regression(site: Site, layer: type[Layer] = Layer) -> bool:
    return _is_affine(site, IBP) and all(isinstance(step.op, layer) for step in site.steps)


def _is_shared(site: Site) -> bool:
    """Whether every step of the loops around the site uses the same weights."""
    return all(axes is None for step in site.steps for axes in step.weight_axes)


def _is_refreshed(site: Site) -> bool:
    return _is_regression(site) and _is_shared(site) and getattr(site.rule, "refresh", None) is not None


def _is_narrow_cell(site: Site) -> bool:
    """After the loop a cell's gates must be computed again. That pays only for a wide cell on a small batch, where
    adding to the whole gradient at each step costs more."""
    step = site.step
    alone = len(site.steps) == 1 and step.loops and _is_shared(site)
    narrow = step.type.size <= 64 + 16 * site.batch_size
    return bool(is_gbp(site) and alone and narrow and isinstance(step.op, GatedCell))


def _is_activated(site: Site) -> bool:
    activations = {getattr(step.op, "activation", None) for step in site.steps}
    layers = all(isinstance(step.op, Layer) for step in site.steps)
    return type(site.rule) in (MBP, IBP) and layers and len(activations) == 1 and None not in activations


def _shifted_gram_cost(site: Site) -> float:
    op = site.step.op
    assert isinstance(op, Conv)
    leading = site.columns * min(op.stride[0] / op.kernel_size[0], 1)
    return 1 + leading / op.features + 2 * site.columns**2 / (site.positions * op.features)


WEIGHTS = (
    Strategy(
        "gradient",
        "gbp on a narrow cell is summed in the loop, where it shares the states' reverse pass",
        _is_narrow_cell,
        lambda task: (jax.tree.map(lambda leaf: task.row_share * leaf, task.kept), None),
        sums_in_loop=True,
    ),
    Strategy("gradient", "gbp is one reverse pass", is_gbp, _gradient, shortcut=False),
    Strategy("gradient", "mbp has no effect: φ is affine, so it is gbp", lambda site: _is_affine(site, MBP), _gradient),
    Strategy(
        "kept inverse",
        "as asked: the inverse Gram matrix of several batches serves many steps",
        _is_refreshed,
        refresh.by_kept_inverse,
        refresh.refresh_cost,
        shortcut=False,
        first_kept=refresh.nothing_kept,
        next_kept=refresh.next_kept,
    ),
    Strategy(
        "shifted Gram",
        "φ is affine, and the Gram matrix of its patches is made of shifted copies of a few blocks",
        lambda site: _is_regression(site, Conv) and site.positions > 2 * site.columns,
        layer_weights.by_gram,
        _shifted_gram_cost,
    ),
    Strategy(
        "ridge regression",
        "φ is affine: factor the smaller Gram matrix, in float64 if it is ill-conditioned",
        _is_regression,
        layer_weights.by_design,
        lambda site: ridge_cost(site.positions, site.columns, site.step.type.shape[-1]),
        solve_alike=layer_weights.by_designs,
    ),
    Strategy(
        "closed form",
        "the Gram matrix is diagonal: it counts each weight's uses",
        lambda site: _is_affine(site, IBP) and all(step.op.structure.selects_weights for step in site.steps),
        _diagonal,
        lambda site: 2.0,
    ),
    Strategy(
        "linear cg",
        "φ is affine, so ibp is one linear system, which is solved directly if cg does not converge",
        lambda site: _is_affine(site, IBP) and not all(isinstance(step.op, Norm) for step in site.steps),
        lambda task: solve_exactly(task.rule, task.block),
        iteration_cost(2),
        iterates=True,
    ),
    Strategy(
        "linear cg",
        "φ is affine, so ibp is one linear system",
        lambda site: _is_affine(site, IBP),
        lambda task: solve_by_cg(task.rule, task.block, is_normalized=True),
        iteration_cost(2),
        iterates=True,
    ),
    Strategy(
        activated_name,
        "φ is a product and then an activation, so the iteration runs in the batch's space",
        _is_activated,
        layer_weights.in_batch_space,
        lambda site: activated_cost(site, site.positions, site.columns, site.step.type.shape[-1]),
        iterates=True,
    ),
    Strategy(
        solver_name,
        "the generic solve, which is slow; one linear system instead if tracing shows that φ is affine",
        lambda site: is_auto(site, IBP),
        lambda task: solve_undeclared(task.rule, task.block),
        generic_cost,
        iterates=True,
    ),
    Strategy(
        solver_name,
        "the generic solve, which is slow: no shortcut fits this φ, rule and solver",
        lambda site: True,
        lambda task: task.rule.solve(task.block),
        generic_cost,
        iterates=True,
        shortcut=False,
    ),
)
