"""`mbp` and `ibp` on the weights of a layer, which is activation(design · weights)."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import jax
import jax.numpy as jnp

from moreau_compile.arrays import keep, matmul
from moreau_compile.compiler.strategy import Answer
from moreau_compile.compiler.uses import Task, Use, as_rows, from_rows
from moreau_compile.ops.conv import Conv
from moreau_compile.ops.patches import patch_moments
from moreau_compile.rules.activated import gram_pays, solve_activated
from moreau_compile.solvers.fallback import solve_with_fallback
from moreau_compile.solvers.ridge import (
    invert_gram,
    is_well_conditioned,
    ridge,
    solve_blocks_in_float64,
    solve_in_float64,
)

Product = Callable[[jax.Array], jax.Array]


def _build_regression(task: Task) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the arguments of `ridge`. All valid rows have one sample weight, so it divides the damping."""
    is_valid = task.shares[:, 0] > 0
    return keep(is_valid, task.design), keep(is_valid, task.costates), task.rule.damping / task.row_share


def by_design(task: Task) -> Answer:
    return task.unstack(ridge(*_build_regression(task))), None


def by_designs(tasks: list[Task]) -> list[Answer]:
    """Layers of one shape take turns in one loop, so a deep chain compiles one solve and not one for each."""
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *map(_build_regression, tasks))
    solutions = jax.lax.map(lambda problem: ridge(*problem), stacked)
    return [(task.unstack(solution), None) for task, solution in zip(tasks, solutions, strict=True)]


def by_gram(task: Task) -> Answer:
    inverse, condition = invert_gram(gram(task), task.rule.damping)
    right_side = task.stack(task.gradient())
    solution = solve_with_fallback(
        is_well_conditioned(condition), lambda: matmul(inverse, right_side), lambda: solve_ill_conditioned(task)
    )
    return task.unstack(solution), None


def solve_ill_conditioned(task: Task) -> jax.Array:
    """Return the stacked `ibp` direction, computed in float64.

    Args:
        task: The subproblem of a layer without an activation. The patches of a convolution are formed for one
            example at a time, unless there are fewer of them than columns.
    """
    template = task.stack(task.weights)
    if len(task.costates) < len(template) or not isinstance(task.uses[0].call.step.op, Conv):
        return solve_in_float64(*_build_regression(task))

    def sum_examples(function: Callable[[jax.Array, jax.Array], jax.Array], use: Use) -> jax.Array:
        def evaluate(index: jax.Array | int) -> jax.Array:
            example = jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, index, 1, len(use.axes)), use)
            return function(*_build_regression(replace(task, uses=[example]))[:2])

        zero = jnp.zeros_like(jax.eval_shape(evaluate, 0))
        return jax.lax.fori_loop(0, use.call.rows.shape[-1], lambda index, total: total + evaluate(index), zero)

    def sum_blocks(function: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        return reduce(jnp.add, (sum_examples(function, use) for use in task.uses))

    return solve_blocks_in_float64(sum_blocks, template, task.rule.damping / task.row_share)


def gram(task: Task) -> jax.Array:
    """designᵀ·shares·design."""
    parts = [_gram_of_use(replace(task, uses=[use]), use) for use in task.uses]
    return sum(parts[1:], parts[0])


def _gram_of_use(task: Task, use: Use) -> jax.Array:
    op = use.call.step.op
    if not isinstance(op, Conv) or any(use.call.step.type.masks):
        design = jnp.sqrt(task.shares) * task.design
        return matmul(design.T, design)
    images = use.each(lambda example: keep(example.rows, op.window.to_image(example.arguments[0])))
    products, sums = (
        task.row_share * part for part in patch_moments(op.window, images.reshape(-1, *images.shape[-3:]))
    )
    return jnp.block([[products, sums[:, None]], [sums, task.shares.sum()]]) if op.bias else products


def _products(task: Task) -> tuple[Product, Product]:
    """The products with the design and with designᵀ·shares, through the layer's own code."""
    linear = [replace(use, call=use.call.with_op(use.call.layer.linear_part())) for use in task.uses]
    block = replace(task, uses=linear).block

    def push(stacked: jax.Array) -> jax.Array:
        return as_rows(block.function(task.unstack(stacked)))

    def pull(rows: jax.Array) -> jax.Array:
        return task.stack(replace(block, costate=from_rows(rows, block.costate)).gradient())

    return push, pull


def in_batch_space(task: Task) -> Answer:
    push, pull = _products(task)
    op, costates, kernel = task.uses[0].call.layer, task.costates, None
    assert op.activation
    if gram_pays(len(costates), len(task.stack(task.weights)), op.features, task.rule.iterations):
        design = task.design
        kernel = matmul(design, design.T) * task.shares.T

    def product(rows: jax.Array) -> jax.Array:
        return push(pull(rows)) if kernel is None else matmul(kernel, rows)

    before = as_rows(use.call.preactivation for use in task.uses if use.call.preactivation is not None)
    position, report = solve_activated(task.rule, op.activation, before, costates, product, 0, task.shares)
    return task.unstack(pull(position)), report
