"""The subproblem of `mbp` and `ibp`, posed for a solver so that it stays accurate for any size of co-state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from moreau_compile.arrays import divide, inner, largest, norm
from moreau_compile.rules.base import Block
from moreau_compile.solvers import Problem
from moreau_compile.structure import PyTree

ROUNDING_MARGIN = 8
REACH = 1e6

Evaluate = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


class Family(NamedTuple):
    """min_u λᵀD + κ‖D‖²/2 + ridge·‖u‖²/2, where D = Δ(scale·u)/scale and κ is 1 if it `inverts`, else 0."""

    inverts: bool
    ridge: Any = 1.0
    scale: Any = 1.0


@dataclass(frozen=True)
class Subproblem:
    """A solver's problem, whose positions are directions flattened and measured in `unit`."""

    problem: Problem
    unit: jax.Array
    direction: Callable[[jax.Array], PyTree]


def accurate(measured: jax.Array, estimated: jax.Array, magnitude: jax.Array) -> jax.Array:
    """A difference of two numbers of the given `magnitude`.

    The measured difference cancels for a short move, and an estimate from slopes is wrong for a long one.
    Wherever the two agree to within rounding, the estimate is as good or far better.
    """
    rounding = ROUNDING_MARGIN * jnp.finfo(measured.dtype).eps * magnitude
    return jnp.where(jnp.abs(measured - estimated) <= rounding, estimated, measured)


def pose(block: Block, family: Family, bounds: tuple[PyTree, PyTree] | None = None) -> Subproblem:
    """The subproblem of `block`. With `bounds`, the point less the direction must stay between them."""
    block = block.precise()
    point, unflatten = ravel_pytree(block.point)
    limits = bounds and [ravel_pytree(side)[0] for side in bounds]
    # The search begins at the nearest allowed point, while the ridge stays centred on the point itself.
    start = jnp.clip(point, *limits) if limits else point
    output, pull_back = jax.vjp(lambda flat: block.function(unflatten(flat)), start)
    (gradient,) = pull_back(block.weighted(block.costate))
    unit = working_unit(largest([gradient, point - start] if limits else gradient), block.costate)
    costate, gradient = jax.tree.map(lambda leaf: leaf / unit, (block.costate, gradient))
    scaled = Block(lambda flat: block.function(unflatten(flat)), start, costate, block.shares)
    stride = family.scale * unit
    data_term = _misfit(scaled, output, stride) if family.inverts else _tilt(scaled, output, gradient, stride)
    head_start = (point - start) / stride if limits else 0.0

    def value_and_gradient(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, pulled = data_term(position)
        ridge = family.ridge * inner(position, position / 2 + head_start)
        return value + ridge, family.ridge * (position + head_start) - pulled

    problem = Problem(
        value_and_gradient,
        family.ridge * head_start - gradient,
        bounds=((start - limits[1]) / stride, (start - limits[0]) / stride) if limits else None,
        reach=reach(family, gradient + head_start, costate),
    )
    return Subproblem(problem, unit, lambda position: unflatten(unit * (position + head_start)))


def working_unit(gradient_size: jax.Array, costate: PyTree) -> jax.Array:
    """The size of the answer, roughly. In this unit nothing underflows, however small the co-state."""
    unit = jnp.maximum(gradient_size, 1e-12 * largest(costate))
    return jnp.where(unit == 0, 1, unit)


def reach(family: Family, gradient: jax.Array, costate: PyTree) -> jax.Array | float:
    """Descending this far takes a φ that is a million times steeper than where it started: it has run away."""
    return jnp.inf if family.inverts else REACH * jnp.maximum(norm(gradient), norm(costate))


def _total(function: Callable[..., jax.Array], *trees: PyTree) -> Any:
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(jax.tree.map(function, *trees)))


def _tilt(block: Block, output: PyTree, gradient: jax.Array, stride: jax.Array) -> Evaluate:
    """λᵀD and Jᵀλ. The trapezoid rule on the two gradients estimates the value at no extra cost."""
    costate = block.weighted(block.costate)
    magnitude = _total(lambda weight, entry: jnp.abs(weight * entry), costate, output)
    magnitude += inner(jnp.abs(gradient), jnp.abs(block.point) + 1)

    def evaluate(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved, pull_back = jax.vjp(block.function, block.point - stride * position)
        (pulled,) = pull_back(costate)
        measured = _total(lambda weight, new, old: weight * (new - old), costate, moved, output) / stride
        return accurate(measured, -inner(gradient + pulled, position) / 2, magnitude / stride), pulled

    return evaluate


def _misfit(block: Block, output: PyTree, stride: jax.Array) -> Evaluate:
    """λᵀD + ‖D‖²/2 and Jᵀ(λ + D). The slope at the midpoint estimates D."""
    point_size = largest(block.point) + 1

    def evaluate(position: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved, pull_back = jax.vjp(block.function, block.point - stride * position)
        _, estimate = jax.jvp(block.function, (block.point - stride * position / 2,), (-position,))
        # Rounding the point disturbs the output in proportion to the function's gain.
        disturbance = divide(largest(estimate), largest(position)) * point_size
        change = jax.tree.map(
            lambda new, old, guess: accurate((new - old) / stride, guess, (jnp.abs(old) + disturbance) / stride),
            moved,
            output,
            estimate,
        )
        value = _total(lambda share, pull, gap: share * (pull + gap / 2), block.weighted(change), block.costate, change)
        return value, pull_back(block.weighted(jax.tree.map(jnp.add, block.costate, change)))[0]

    return evaluate
