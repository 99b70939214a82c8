"""Keeps an expression's derivatives finite where its value does not depend on a singular operand.

The chain rule gives NaN for zero times an infinite or undefined slope. That arises in a branch that is not taken, as
in `where(x > 0, sqrt(x), 0)` at -1, and at a cusp, as in `sqrt(a**2 + b**2)` at 0. A reverse pass finds the entries of
each operand that the result depends on, and a forward pass stops the derivatives of all others. No value changes, and
a slope that is infinite, as that of `sqrt(x)` at 0, stays so.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from graphlib import TopologicalSorter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moreau_compile.expressions.value import PRODUCTS, Value

_CUSPS = ("acos", "asin", "atan2", "pow", "sqrt")
_UNBOUNDED = ("cosh", "exp", "expm1", "log", "log1p", "sinh")
_DIVISIONS = ("floordiv", "mod", "truediv")

Flags = jax.Array | None
"""A boolean for each entry of a value. None means that all are true."""
Probes = Mapping[Value, Any]
"""Each value's derivative along one generic direction of the names that are being differentiated."""


def guard_derivatives(root: Value) -> Any:
    """Return the array of `root`, recomputed where that is necessary to keep its derivatives finite."""
    values = _sort_values(root)
    singular: set[Value] = set()
    for value in values:
        if _is_singular(value) or not singular.isdisjoint(value.operands):
            singular.add(value)
    probes = _compute_probes(values) if any(map(_has_cusp, singular)) else {}

    used: dict[Value, Flags] = {root: None}
    gates: dict[Value, list[Flags]] = {}
    for value in filter(singular.__contains__, reversed(values)):
        gates[value] = _find_used_entries(value, used[value], singular, probes)
        for operand, gate in zip(value.operands, gates[value], strict=True):
            flags = None if gate is None else _reduce_to_shape(gate, operand.shape)
            previous = used.get(operand, flags)
            used[operand] = None if flags is None or previous is None else flags | previous

    guarded: dict[Value, Any] = {}
    for value in filter(singular.__contains__, values):
        if any(gate is not None for gate in gates[value]) or not guarded.keys().isdisjoint(value.operands):
            arrays = [guarded.get(operand, operand.array) for operand in value.operands]
            guarded[value] = _recompute(value, arrays, gates[value], used[value])
    return guarded.get(root, root.array)


def _sort_values(root: Value) -> list[Value]:
    """Return the values that `root` is computed from, each after its operands, and then `root`."""
    operands, stack = {}, [root]
    while stack:
        if (value := stack.pop()) not in operands:
            operands[value] = value.operands
            stack += value.operands
    return list(TopologicalSorter(operands).static_order())


def _has_cusp(value: Value) -> bool:
    exponent = value.operands[1].array if value.operation == "pow" else None
    return value.operation in _CUSPS and not (isinstance(exponent, float) and (exponent.is_integer() or exponent < 0))


def _is_singular(value: Value) -> bool:
    """Whether the operation can give a value or a slope that is not finite from finite operands."""
    last = value.operands[-1].array if value.operands else None
    if value.operation == "pow":
        return not (isinstance(last, float) and last.is_integer() and last >= 0)
    return value.operation in _CUSPS + _UNBOUNDED or (value.operation in _DIVISIONS and not isinstance(last, float))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _draw_probe(array: jax.Array, seed: int) -> jax.Array:
    """Return zeros, or a generic direction if `array` is being differentiated. Only derivatives depend on it."""
    return jnp.zeros_like(array)


@_draw_probe.defjvp
def _draw_probe_jvp(seed: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    zeros = jnp.zeros_like(primals[0])
    indices = jnp.arange(zeros.size, dtype=zeros.dtype).reshape(zeros.shape)
    return zeros + 2 + jnp.sin(indices + np.random.default_rng(seed).uniform(0, 6)), zeros


def _compute_probes(values: Sequence[Value]) -> Probes:
    probes: dict[Value, Any] = {}
    for seed, value in enumerate(values):
        if value.function is None:
            probes[value] = 0.0 if isinstance(value.array, float) else _draw_probe(value.array, seed)
        else:
            probes[value] = _propagate_probe(value, probes)
        probes[value] = jax.lax.stop_gradient(probes[value])
    return probes


def _bind_constants(value: Value) -> tuple[Any, list[int]]:
    """Return the value's function of those operands that are arrays, and their indices."""
    indices = [index for index, operand in enumerate(value.operands) if not isinstance(operand.array, float)]

    def apply_function(*arrays: jax.Array) -> jax.Array:
        assert value.function is not None
        replaced = dict(zip(indices, arrays, strict=True))
        return value.function(*(replaced.get(index, operand.array) for index, operand in enumerate(value.operands)))

    return apply_function, indices


def _propagate_probe(value: Value, probes: Probes) -> jax.Array:
    function, indices = _bind_constants(value)
    variables = [value.operands[index] for index in indices]
    primals = [jax.lax.stop_gradient(operand.array) for operand in variables]
    probe = jax.jvp(function, primals, [probes[operand] for operand in variables])[1]
    # At a kink the flat side is chosen, and at a minimum of `abs` the subgradient zero.
    if value.operation == "abs":
        is_flat = value.array == 0
    elif value.operation in ("clip", "max", "min") and value.is_elementwise:
        is_flat = reduce(jnp.logical_or, [(x.array == value.array) & (probes[x] == 0) for x in value.operands])
    else:
        is_flat = _find_cusps(value, probes) if _has_cusp(value) else False
    return jnp.where(is_flat, 0, probe)


def _find_cusps(value: Value, probes: Probes) -> jax.Array:
    """Return where the first operand is at the edge of the function's domain, and is stationary there."""
    first, last = value.operands[0].array, value.operands[-1].array
    if value.operation == "atan2":
        return jnp.asarray((first == 0) & (last == 0))
    is_at_edge = abs(first) == 1 if value.operation in ("acos", "asin") else first == 0
    return is_at_edge & (probes[value.operands[0]] == 0) & (last > 0 if value.operation == "pow" else True)


def _find_used_entries(value: Value, used: Flags, singular: set[Value], probes: Probes) -> list[Flags]:
    """Return for each operand the entries on which the `used` entries of `value` depend."""
    has_singular_operand = not singular.isdisjoint(value.operands)
    if not value.is_elementwise:
        selects = value.operation in ("index", "max", "min") and has_singular_operand
        return _trace_dependence(value, used) if selects or used is not None else [None] * len(value.operands)
    selected: list[Any] = [None] * len(value.operands)
    if _has_cusp(value):
        selected = [~_find_cusps(value, probes)] * len(selected)
    elif has_singular_operand:
        selected = _find_selected_entries(value, probes)
    return [used if flags is None else flags if used is None else flags & used for flags in selected]


def _find_selected_entries(value: Value, probes: Probes) -> list[Flags]:
    arrays = [operand.array for operand in value.operands]
    match value.operation:
        case "where":
            condition = jnp.asarray(arrays[0] != 0)
            return [jnp.zeros((), bool), condition, ~condition]
        case "clip" | "max" | "min" | "relu":
            return [(array == value.array) | jnp.isnan(value.array) for array in arrays]
        case "eq" | "floor" | "floordiv" | "ge" | "gt" | "le" | "lt" | "ne" | "sign":
            return [jnp.zeros((), bool)] * len(arrays)
        case "mul" if probes:
            # Where one factor is zero with a finite slope, the product does not depend on the other's slope.
            pairs = (value.operands, value.operands[::-1])
            return [jnp.isfinite(probes[a]) | (b.array != 0) | ~jnp.isfinite(probes[b]) for a, b in pairs]
    return [None] * len(arrays)


def _trace_dependence(value: Value, used: Flags) -> list[Flags]:
    """Return the entries of each operand that a pullback of the `used` entries reaches."""
    flags = jnp.broadcast_to(True if used is None else used, value.shape)
    # The pullbacks of these two cancel for a constant cotangent.
    if value.operation == "softmax":
        return [flags.any(-1, keepdims=True)]
    if value.operation == "diff":
        return [flags.any(0, keepdims=True)]
    function, indices = _bind_constants(value)
    arrays = [jax.lax.stop_gradient(value.operands[index].array) for index in indices]
    point = arrays if value.operation in ("max", "min") else map(jnp.ones_like, arrays)
    output, pull_back = jax.vjp(function, *point)
    reached = dict(zip(indices, pull_back(jnp.zeros_like(output) + flags), strict=True))
    return [reached[index] != 0 if index in reached else None for index in range(len(value.operands))]


def _reduce_to_shape(flags: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return `flags` combined over the axes along which a value of `shape` is broadcast against it."""
    flags = flags.any(tuple(range(flags.ndim - len(shape))))
    return flags.any([axis for axis in range(-flags.ndim, 0) if shape[axis] == 1], keepdims=True)


def _recompute(value: Value, arrays: Sequence[Any], gates: Sequence[Any], used: Any) -> jax.Array:
    assert value.function is not None
    # A product multiplies each operand's cotangent by the other's entries, so its unused entries must be finite.
    is_product = value.operation in PRODUCTS and used is not None
    operands = [
        array
        if gate is None or isinstance(array, float)
        else jnp.where(gate, array, 0 if is_product else jax.lax.stop_gradient(array))
        for array, gate in zip(arrays, gates, strict=True)
    ]
    result = value.function(*operands)
    if not (is_product or _has_cusp(value)):
        return result
    return jnp.where(used if is_product else gates[0], result, jax.lax.stop_gradient(value.array))
