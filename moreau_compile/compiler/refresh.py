"""`refresh: N`: the inverse of a layer's damped Gram matrix, estimated from several batches and kept for N steps."""

import math

import jax
import jax.numpy as jnp

from moreau_compile.arrays import matmul
from moreau_compile.compiler.layer_weights import gram, solve_ill_conditioned
from moreau_compile.compiler.sites import Site
from moreau_compile.compiler.strategy import Answer
from moreau_compile.compiler.uses import Task
from moreau_compile.solvers.fallback import solve_with_fallback
from moreau_compile.solvers.ridge import invert_gram
from moreau_compile.structure import PyTree

ROWS_FOR_EACH_COLUMN = 4
"""With fewer, the estimate misses directions that later batches have, and their steps come out far too long."""
MAX_ROUNDING_ERROR = 3e-3
"""The limit on the condition estimate times the machine epsilon. Above it the stored inverse is zero, and each
step until the next renewal is solved exactly on its own batch."""


def batches_sampled(rows: int, columns: int, period: int) -> int:
    return min(max(math.ceil(ROWS_FOR_EACH_COLUMN * columns / rows), 2), period)


def nothing_kept(site: Site) -> PyTree:
    shape, dtype = (site.columns,) * 2, site.step.context.dtype
    return {"gram": jnp.zeros(shape, dtype), "inverse": jnp.zeros(shape, dtype), "age": jnp.int32(0)}


def next_kept(task: Task) -> PyTree:
    age, period = task.kept["age"], task.rule.refresh
    batches = batches_sampled(len(task.costates), len(task.kept["gram"]), period)
    # The first steps change the layer's inputs most, so there the inverse is renewed at doubling intervals.
    early = (age < period) & (age & (age - 1) == 0)
    renews = early | (age < batches) | (age % period == 0)
    samples = renews | (-age % period < batches)
    share = 1 / jnp.minimum(age + 1, batches).astype(task.row_share.dtype)

    def invert(estimate: jax.Array) -> jax.Array:
        inverse, condition = invert_gram(estimate, task.rule.damping)
        return jnp.where(condition * jnp.finfo(inverse.dtype).eps < MAX_ROUNDING_ERROR, inverse, 0)

    estimate = jax.lax.cond(
        samples, lambda old: (1 - share) * old + share * gram(task), lambda old: old, task.kept["gram"]
    )
    inverse = jax.lax.cond(renews, lambda _: invert(estimate), lambda old: old, task.kept["inverse"])
    return {"gram": estimate, "inverse": inverse, "age": age + 1}


def by_kept_inverse(task: Task) -> Answer:
    inverse, costates = task.kept["inverse"], task.costates
    if len(costates) < costates.shape[1]:
        left, right = matmul(task.design, inverse).T, task.shares * costates
    else:
        left, right = inverse, task.stack(task.gradient())
    solution = solve_with_fallback(inverse[0, 0] > 0, lambda: matmul(left, right), lambda: solve_ill_conditioned(task))
    return task.unstack(solution), None


def refresh_cost(site: Site) -> float:
    rows, columns, features, period = site.positions, site.columns, site.step.type.shape[-1], site.rule.refresh  # type: ignore[attr-defined]
    upkeep = (batches_sampled(rows, columns, period) * rows + 2 * columns) / period
    return 1 + columns * (min(rows, features) + upkeep) / (rows * features)
