"""What a solver is given, and what it says about its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile import arrays

ERROR_BOUND_FACTOR = 100
"""A solve with a known `convexity` also continues until its relative error is at most this multiple of `tol`."""


def compute_reference_norm(initial_norm: jax.Array, ridge_norm: jax.Array | float) -> jax.Array:
    """Return the norm relative to which a gradient is measured.

    A gradient g puts y within ‖g‖/convexity of the minimizer of a strongly convex function, so ‖g‖/`ridge_norm`
    bounds the relative error. ‖g‖/`initial_norm` does not: it is tiny once the steepest directions are solved.

    Args:
        initial_norm: The norm of the gradient at zero.
        ridge_norm: convexity·‖y‖, or zero if the convexity is unknown.
    """
    return jnp.where(ridge_norm > 0, jnp.minimum(initial_norm, ridge_norm), initial_norm)


class Iterate(NamedTuple):
    position: jax.Array
    value: jax.Array
    gradient: jax.Array


class Report(NamedTuple):
    """How a solve ended. Failures inside `jit` come back here and are not raised."""

    iterations: jax.Array
    residual: jax.Array
    """The norm of the subproblem's gradient at the answer, relative to `compute_reference_norm`."""
    unbounded: jax.Array
    """The subproblem has no minimiser."""
    shortened: jax.Array
    """The line search cut the last step short."""

    @classmethod
    def of(cls, iterations: Any, residual: jax.Array, unbounded: Any = False, shortened: Any = False) -> Report:
        return cls(jnp.asarray(iterations, jnp.int32), residual, jnp.asarray(unbounded), jnp.asarray(shortened))

    def worst(self) -> Report:
        """One report for a batch of solves."""
        return Report(*(jnp.max(entry) for entry in self))


@dataclass(frozen=True)
class Problem:
    """Minimise a function of one array, starting at zero, where its value is zero."""

    value_and_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]]
    gradient_at_zero: jax.Array
    inner: Callable[[jax.Array, jax.Array], jax.Array] = arrays.inner
    bounds: tuple[jax.Array, jax.Array] | None = None
    reach: jax.Array | float = jnp.inf
    """A descent that gets this far from zero shows that there is no minimiser."""
    smooth: bool = True
    """Slopes may stand in for a change of value that is too small to measure. Across a kink they cannot."""
    convexity: Any = None
    """The coefficient of the ridge term, if the stopping test and the residual should bound the relative error."""

    def norm(self, vector: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.maximum(self.inner(vector, vector), 0))

    def start(self) -> Iterate:
        zero = jnp.zeros_like(self.gradient_at_zero)
        return self._iterate(zero, jnp.zeros((), zero.dtype), self.gradient_at_zero)

    def at(self, position: jax.Array) -> Iterate:
        position = self.project(position)
        return self._iterate(position, *self.value_and_gradient(position))

    def project(self, position: jax.Array) -> jax.Array:
        return position if self.bounds is None else jnp.clip(position, *self.bounds)

    def hessian(self, here: Iterate) -> Callable[[jax.Array], jax.Array]:
        """The product with the Hessian at `here`, restricted to the entries that no bound holds."""
        _, product = jax.linearize(lambda position: self.value_and_gradient(position)[1], here.position)
        return product if self.bounds is None else lambda vector: jnp.where(self.held(here), 0, product(vector))

    def held(self, here: Iterate) -> jax.Array:
        """The entries that lie on a bound which the gradient presses them against."""
        low, high = self.bounds or (-jnp.inf, jnp.inf)
        return ((here.position <= low) | (here.position >= high)) & (here.gradient == 0)

    def blocked(self, position: jax.Array, direction: jax.Array) -> jax.Array:
        """The entries that a bound stops from moving along `direction`."""
        low, high = self.bounds or (-jnp.inf, jnp.inf)
        return ((position <= low) & (direction < 0)) | ((position >= high) & (direction > 0))

    def _iterate(self, position: jax.Array, value: jax.Array, gradient: jax.Array) -> Iterate:
        # Solvers see the projected gradient, which vanishes at a constrained minimiser.
        if self.bounds is not None:
            gradient = jnp.where(self.blocked(position, -gradient), 0, gradient)
        return Iterate(position, value, gradient)
