"""Interprets a parsed expression on JAX arrays."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.expressions.masked import mask_operation
from moreau_compile.expressions.singularities import guard_derivatives
from moreau_compile.expressions.syntax import OPERATORS, Operation, Tree, substitute
from moreau_compile.expressions.value import Value
from moreau_compile.masks.axes import MaskArrays, Masks
from moreau_compile.masks.indexing import index_array


def _reduction(reduce: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    return lambda x, axis=None: reduce(x, None if axis is None else int(axis))


def _power(base: Any, exponent: Any) -> Any:
    # A whole exponent is a product, which is quicker and has every derivative at zero.
    whole = isinstance(exponent, float) and exponent.is_integer() and abs(exponent) <= 64
    return base ** (int(exponent) if whole else exponent)


def _norm(x: jax.Array) -> jax.Array:
    """The Euclidean norm, with derivative zero at zero and not NaN."""
    square = jnp.sum(jnp.square(x))
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


_IMPLEMENTED: dict[str, Callable[..., Any]] = {name: getattr(operator, name) for name in OPERATORS.values()} | {
    "pow": _power,
    "list": lambda *items: jnp.stack(jnp.broadcast_arrays(*items)),
    "concat": lambda *items: jnp.concatenate([jnp.atleast_1d(item) for item in items], axis=-1),
    "max": lambda x, other=None: jnp.max(x) if other is None else jnp.maximum(x, other),
    "min": lambda x, other=None: jnp.min(x) if other is None else jnp.minimum(x, other),
    "sum": _reduction(jnp.sum),
    "mean": _reduction(jnp.mean),
    "cumsum": lambda x: jnp.cumsum(x, axis=0),
    "diff": lambda x: jnp.diff(x, axis=0),
    "logsumexp": lambda x: jax.nn.logsumexp(x, axis=-1),
    "norm": _norm,
    "erf": jax.lax.erf,
    **{name: getattr(jax.nn, name) for name in ("gelu", "relu", "sigmoid", "silu", "softmax", "softplus")},
}


def interpret(tree: Tree, values: Mapping[str, Any], dtype: Any, mask_arrays: MaskArrays | None = None) -> Value:
    """Return the value of `tree` with its masks. `guard_derivatives` turns it into an array.

    Args:
        tree: The parsed expression.
        values: For each name a `Value`, an array, or a constant as a float or nested tuples.
        dtype: The floating-point type of every result.
        mask_arrays: The example's mask inputs, if a `Value` has masks.
    """
    variables: dict[str, Value] = {}

    def read_variable(name: str) -> Value:
        value = values[name] if isinstance(values[name], Value) else Value(jnp.asarray(values[name], dtype))
        return value if value.operation else Value(jnp.asarray(value.array, dtype), value.masks)

    def visit(part: Tree) -> Value:
        if isinstance(part, str):
            return variables.get(part) or variables.setdefault(part, read_variable(part))
        if not isinstance(part, Operation):
            return Value(part)

        def apply_operation(*arrays: Any) -> jax.Array:
            if part.name == "index":
                return index_array(jnp.asarray(arrays[0], dtype), (), {}, part.index)
            return jnp.asarray((_IMPLEMENTED.get(part.name) or getattr(jnp, part.name))(*arrays), dtype)

        operands = tuple([visit(operand) for operand in part.operands])
        function: Callable[..., Any] = apply_operation
        masks: Masks = ()
        if any(mask is not None for operand in operands for mask in operand.masks):
            function, masks = mask_operation(part, function, operands, mask_arrays or {})
        return Value(function(*(operand.array for operand in operands)), masks, part.name, operands, function)

    return visit(substitute(tree, values))


def evaluate(tree: Tree, values: Mapping[str, Any], dtype: Any, mask_arrays: MaskArrays | None = None) -> jax.Array:
    """Return the value of `tree` as an array. The arguments are those of `interpret`."""
    return jnp.asarray(guard_derivatives(interpret(tree, values, dtype, mask_arrays)), dtype)
