"""Diagnostics for a negative α, for which a proximal step on the objective has no minimizer."""

import warnings

import jax
import numpy as np
from jax.extend.core import Literal

from moreau_compile.errors import SpecError

NEGATIVE_ALPHA = "alpha is negative, so the objective's rule or oracle has no solution"
NEGATIVE_FACTOR = "program.loss is multiplied by a negative factor, which makes alpha negative"
MAXIMIZE_HINT = "to maximize, negate the objective in the graph, or differentiate program.objective"


@jax.custom_vjp
def validate_cotangent(loss: jax.Array) -> jax.Array:
    """Return `loss`. A negative cotangent raises `SpecError`, or gives a `RuntimeWarning` if it is traced."""
    return loss


def _warn_if_negative(cotangent: jax.Array) -> None:
    # Under `vmap` the conditional around this callback runs for every element.
    if np.any(cotangent < 0):
        warnings.warn(f"{NEGATIVE_FACTOR}, so the directions are NaN; {MAXIMIZE_HINT}", RuntimeWarning, stacklevel=1)


def _check_sign(_: None, cotangent: jax.Array) -> tuple[jax.Array]:
    # The cotangent of a plain `jax.grad` is a literal even under `jit`, so that step gets no callback.
    atom = getattr(cotangent, "val", None)
    value = atom.val if isinstance(atom, Literal) else cotangent
    if isinstance(value, jax.core.Tracer):
        jax.lax.cond(cotangent < 0, lambda: jax.debug.callback(_warn_if_negative, cotangent), lambda: None)
    elif np.any(np.asarray(value) < 0):
        raise SpecError(NEGATIVE_FACTOR, MAXIMIZE_HINT)
    return (cotangent,)


validate_cotangent.defvjp(lambda loss: (loss, None), _check_sign)
