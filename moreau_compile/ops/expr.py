"""A φ or an objective written as arithmetic in the spec."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from pydantic import BeforeValidator

from moreau_compile.errors import SpecError, suggest
from moreau_compile.expressions.evaluate import interpret
from moreau_compile.expressions.singularities import guard_derivatives
from moreau_compile.expressions.syntax import NAMED_NUMBERS, degree, names_in, parse
from moreau_compile.expressions.value import Value
from moreau_compile.masks.axes import Masks
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.ops.initializers import Weight, bounds_of
from moreau_compile.settings import Name, Names, shown
from moreau_compile.structure import PyTree, Structure


def _read_expression(entry: Any) -> str:
    if isinstance(entry, list | tuple):
        entry = f"[{', '.join(map(_read_expression, entry))}]"
    if not isinstance(entry, str | Real):
        raise SpecError(f"{shown(entry)} is not an expression", 'write one in quotes, such as "2 * x"')
    parse(str(entry))
    return str(entry)


Expression = Annotated[str, BeforeValidator(_read_expression)]


def mentioned(expressions: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for text in expressions for name in names_in(parse(text))))


def split_fields(value: jax.Array, fields: Iterable[tuple[str, tuple[int, ...]]]) -> dict[str, jax.Array]:
    parts, start = {}, 0
    for name, shape in fields:
        stop = start + math.prod(shape)
        parts[name], start = value[..., start:stop].reshape(value.shape[:-1] + shape), stop
    return parts


def visible_values(names: Iterable[str], inputs: Inputs, context: Context) -> dict[str, Any]:
    """What an expression can name. Each kind hides those before it: constants, `x`, states, then inputs."""
    operands = [Value(array, kind.masks) for array, kind in zip(inputs, context.types, strict=True)]
    values = NAMED_NUMBERS | dict(context.constants) | ({"x": operands[0]} if inputs else {})
    for array, kind in reversed(list(zip(inputs, context.types, strict=True))):
        for name, part in split_fields(array, kind.fields).items():
            values[name] = Value(part, kind.masks[:-1] + (None,) * (part.ndim - array.ndim + 1))
    return values | dict(zip(names, operands, strict=False))


def compute_value(text: str, values: Mapping[str, Any], context: Context, *address: str) -> Value:
    """Return the value of the expression `text`, whose key path in the op's settings is `address`."""
    for name in mentioned([text]):
        if name not in values:
            known = [other for other in values if other.isidentifier()]
            raise SpecError(f"unknown name '{name}' in '{text[:80]}'", suggest(name, known), *address)
    return interpret(parse(text), values, context.dtype, context.mask_arrays)


def to_array(value: Value, context: Context) -> jax.Array:
    return jnp.asarray(guard_derivatives(value), context.dtype)


def trace_inputs[Result](function: Callable[..., Result], weights: PyTree, context: Context) -> Result:
    """Return the static result of `function(weights, inputs, context)` on abstract weights and inputs."""
    results = []
    inputs = [jax.ShapeDtypeStruct(kind.shape, kind.dtype(context.dtype)) for kind in context.types]
    jax.eval_shape(lambda *arrays: results.append(function(*arrays, context.with_full_masks())), weights, inputs)
    return results[0]


@OPS.add("expr")
class Expr(Op):
    """Arithmetic over `x` (the first input), the names in `from`, its `weights` and the spec's `constants`."""

    arity: ClassVar[tuple[int, int | None]] = (0, None)
    takes_integers: ClassVar[bool] = True

    expr: Expression
    weights: dict[Name, Weight] = {}  # noqa: RUF012
    names: Names = ()
    """Other names for the inputs in `from`, in order."""

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        keys = jax.random.split(key, len(self.weights))
        return {
            name: spec.draw(own, context.dtype) for (name, spec), own in zip(self.weights.items(), keys, strict=True)
        }

    def list_input_names(self, context: Context) -> tuple[str, ...]:
        return self.names + context.names[len(self.names) :]

    def _compute_value(self, weights: PyTree, inputs: Inputs, context: Context) -> Value:
        values = visible_values(self.list_input_names(context), inputs, context) | weights
        return compute_value(self.expr, values, context, "expr")

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return to_array(self._compute_value(weights, inputs, context), context)

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return trace_inputs(lambda *arguments: self._compute_value(*arguments).masks, weights, context)

    def bounds(self) -> Mapping[str, tuple[float, float]]:
        return bounds_of(self.weights)

    def free_names(self) -> tuple[str, ...]:
        return tuple(name for name in mentioned([self.expr]) if name not in self.weights)

    @property
    def structure(self) -> Structure:
        tree = parse(self.expr)
        return Structure(
            affine_in_inputs=degree(tree, self.free_names()) < 2, affine_in_weights=degree(tree, self.weights) < 2
        )
