"""An expression's operations on padded values: the masks of each result, and a function that ignores the padding."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.expressions.syntax import Operation
from moreau_compile.expressions.value import PRODUCTS, REDUCTIONS, Value, is_elementwise
from moreau_compile.masks.axes import MaskArrays, Masks, compute_validity, fill_padding, keep_axes
from moreau_compile.masks.indexing import index_array, index_masks
from moreau_compile.masks.propagation import broadcast_masks, concatenate_masks, unify_masks

Function = Callable[..., Any]


def mask_operation(
    operation: Operation, function: Function, operands: Sequence[Value], arrays: MaskArrays
) -> tuple[Function, Masks]:
    """Return a function that applies `operation` to padded operands, and the masks of its result.

    Args:
        operation: The operation to apply.
        function: The operation on arrays without padding.
        operands: Its operands, whose padding holds zeros. So does the padding of the result.
        arrays: The example's mask inputs.
    """
    name, first = operation.name, operands[0]
    # Operands that do not fit each other are reported by the operation itself.
    jax.eval_shape(lambda: function(*(operand.array for operand in operands)))
    masks, shapes = [operand.masks for operand in operands], [operand.shape for operand in operands]
    if is_elementwise(name, len(operands)) or (name == "dot" and () in shapes):
        result = broadcast_masks(masks, shapes)
        function = _mask_elementwise(function, result, arrays)
    elif name in PRODUCTS:
        function, result = _mask_product(name, function, *operands, arrays=arrays)
    elif name in REDUCTIONS:
        function, result = _mask_reduction(name, function, operands, arrays)
    elif name == "index":
        return lambda x: index_array(x, first.masks, arrays, operation.index), index_masks(first.masks, operation.index)
    elif name == "diff":
        function, result = _mask_difference(first.masks, arrays), index_masks(first.masks, slice(1, None))
    elif name == "softmax":
        function, result = _mask_softmax(first.masks, arrays), first.masks
    elif name == "concat":
        result = concatenate_masks(masks, shapes)
    elif name == "list":
        result = (None, *broadcast_masks(masks, shapes))
    else:
        result = {"transpose": first.masks[::-1], "cumsum": first.masks}[name]
    return lambda *values: fill_padding(function(*values), result, arrays), result


def _mask_elementwise(function: Function, masks: Masks, arrays: MaskArrays) -> Function:
    """Operands are replaced at the padding after they are broadcast, so a NaN there reaches no cotangent."""
    if (is_valid := compute_validity(masks, arrays)) is None:
        return function
    return lambda *values: function(*(x if isinstance(x, float) else jnp.where(is_valid, x, 0.5) for x in values))


def _mask_product(name: str, function: Function, *operands: Value, arrays: MaskArrays) -> tuple[Function, Masks]:
    left, right = operands
    right_axis = max(len(right.shape) - 2, 0)
    contracted = unify_masks(left.masks[-1], right.masks[right_axis])
    columns = right.masks[right_axis + 1 :]
    if name == "dot":
        result = left.masks[:-1] + right.masks[:-2] + columns
    else:
        batch = broadcast_masks([left.masks[:-2], right.masks[:-2]], [left.shape[:-2], right.shape[:-2]])
        result = batch + left.masks[-2:-1] + columns
    # An operand without a mask may hold anything where the other has padding.
    left_masks = (None if left.masks[-1] else contracted,)
    right_masks = (None if right.masks[right_axis] else contracted, *(None for _ in columns))
    return lambda a, b: function(fill_padding(a, left_masks, arrays), fill_padding(b, right_masks, arrays)), result


def _mask_reduction(
    name: str, function: Function, operands: Sequence[Value], arrays: MaskArrays
) -> tuple[Function, Masks]:
    first, *arguments = operands
    rank = len(first.shape)
    axes = [int(arguments[0].array) % rank] if arguments else range(rank)[-1 if name == "logsumexp" else 0 :]
    result = tuple(mask for axis, mask in enumerate(first.masks) if axis not in axes)
    is_valid = compute_validity(keep_axes(first.masks, *axes), arrays)
    if is_valid is None or name in ("sum", "norm"):
        return function, result
    if name == "mean":
        scale = math.prod(is_valid.shape) / jnp.maximum(is_valid.sum(dtype=first.array.dtype), 1)
        return lambda *values: function(*values) * scale, result
    # An example without valid positions is reduced over its padding, which is finite.
    is_included, identity = is_valid | ~is_valid.any(), jnp.inf if name == "min" else -jnp.inf
    return lambda x: function(jnp.where(is_included, x, identity)), result


def _mask_difference(masks: Masks, arrays: MaskArrays) -> Function:
    return lambda x: index_array(x, masks, arrays, slice(1, None)) - index_array(x, masks, arrays, slice(None, -1))


def _mask_softmax(masks: Masks, arrays: MaskArrays) -> Function:
    is_valid = compute_validity(masks[-1:], arrays)
    return lambda x: jax.nn.softmax(x, where=None if is_valid is None else is_valid | ~is_valid.any())
