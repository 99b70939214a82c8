"""The constants of a traced function."""

from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


def list_constants(part: Any) -> list[Any]:
    """Return the literals and constant arrays of the jaxpr `part`, in order, with those of its loops and branches."""
    if isinstance(part, Literal):
        return [part.val]
    if isinstance(part, list | tuple):
        return [constant for inner in part for constant in list_constants(inner)]
    if isinstance(part, Jaxpr | ClosedJaxpr):
        operands = [[*equation.invars, *equation.params.values()] for equation in part.eqns]
        return [*getattr(part, "consts", ()), *list_constants([operands, getattr(part, "jaxpr", part).outvars])]
    return []
