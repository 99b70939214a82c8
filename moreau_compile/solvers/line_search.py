"""The guard of every iterative solver: a weak Wolfe line search that still works at the rounding level."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.arrays import select
from moreau_compile.solvers.problem import Iterate, Problem

MAX_TRIALS = 30
SUFFICIENT_DECREASE = 1e-4
FLAT_ENOUGH = 0.9
GROWTH = 4.0


class Search(NamedTuple):
    best: Iterate
    length: jax.Array
    """The step length that gave `best`; zero while no trial has made progress."""
    too_far: jax.Array
    next_length: jax.Array
    trials: jax.Array
    done: jax.Array


def line_search(problem: Problem, here: Iterate, step: jax.Array, may_lengthen: bool) -> tuple[Iterate, jax.Array]:
    """A point along `step` that is better than `here`, and its step length; or `here` and zero."""
    dtype = here.value.dtype
    slope = problem.inner(here.gradient, step)
    rounding = jnp.sqrt(jnp.finfo(dtype).eps) * jnp.abs(here.value) if problem.smooth else -1

    def try_next(search: Search) -> Search:
        length = search.next_length
        trial = problem.at(here.position + length * step)
        change = trial.value - here.value
        new_slope = problem.inner(trial.gradient, step)
        predicted = length * slope
        if problem.bounds is not None:
            predicted = jnp.minimum(problem.inner(here.gradient, trial.position - here.position), 0)
        # Near the minimiser the change is lost in rounding but the slopes are not: their mean stands in for it.
        falls = jnp.where(
            jnp.abs(change) <= rounding,
            (slope + new_slope) / 2 <= SUFFICIENT_DECREASE * slope,
            change <= SUFFICIENT_DECREASE * predicted,
        )
        escaped = falls & has_escaped(problem, trial)
        good = escaped | (falls & jnp.isfinite(new_slope))
        flat = new_slope >= FLAT_ENOUGH * slope if may_lengthen else True

        reached, too_far = jnp.where(good, length, search.length), jnp.where(good, search.too_far, length)
        parabola = jnp.where(
            jnp.abs(change) <= rounding, slope / (slope - new_slope), -length * slope / (2 * (change - length * slope))
        )
        shorter = length * jnp.clip(jnp.nan_to_num(parabola), 0.1, 0.5)
        longer = jnp.where(jnp.isinf(too_far), GROWTH * length, (reached + too_far) / 2)
        return Search(
            select(good, trial, search.best),
            reached,
            too_far,
            jnp.where(reached > 0, longer, shorter),
            search.trials + 1,
            escaped | (good & flat),
        )

    zero = jnp.zeros((), dtype)
    first = Search(here, zero, zero + jnp.inf, zero + 1, jnp.int32(0), ~(slope < 0))
    search = jax.lax.while_loop(lambda search: ~search.done & (search.trials < MAX_TRIALS), try_next, first)
    return search.best, search.length


def has_escaped(problem: Problem, here: Iterate) -> jax.Array:
    return (here.value == -jnp.inf) | (problem.norm(here.position) > problem.reach)
