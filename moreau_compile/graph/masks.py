"""Decides the masks of a node: those of its inputs, with its `mask` key applied, and those of its output."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from moreau_compile.errors import SpecError
from moreau_compile.graph.jaxpr_constants import list_constants
from moreau_compile.graph.shapes import infer_weights, trace_forward
from moreau_compile.graph.traced_masks import Abstract, MaskInterpreter
from moreau_compile.masks.axes import Masks, Positions, Unbound, list_sources
from moreau_compile.masks.indexing import derive_positions
from moreau_compile.ops.base import Context, Op
from moreau_compile.ops.losses import aligned
from moreau_compile.structure import PyTree, ValueType

Types = tuple[ValueType, ...]

_DECLARE = (
    "use built-in nodes for that step, or leave the padding out yourself and declare `keeps_positions`, as "
    "Function(f, keeps_positions=…) with f taking `mask`, or in an op's Structure with `context.mask`"
)
_LENGTH_INCREMENT = 7


@dataclass(frozen=True)
class MaskPlan:
    """How an op is applied to padded values."""

    output: Masks = ()
    packed_inputs: Types | None = None
    """The types that the inputs are moved to first, for an op that needs consecutive valid positions."""
    packed_output: Masks = ()
    """The masks of the op's output on `packed_inputs`. It is then moved to the positions of `output`."""
    pads_with_copies: bool = False
    """Whether the inputs' padding holds copies of valid entries, and not zeros, at which a slope may be infinite."""


class _Trace(NamedTuple):
    jaxpr: Any
    output: ValueType
    input_types: Types


def apply_declared_mask(types: Types, indices: Sequence[int], mask: Positions) -> Types:
    """Return `types` with the mask that a node's `mask` key names on the first axis of its sequences.

    The sequences are the inputs at `indices` that have a mask of this length on their first axis, or else the first
    one of highest rank that has this length. Other inputs take the mask where the op aligns them with a sequence.
    """
    if any(mask.source in list_sources(types[index].masks) for index in indices):
        fitting = [index for index in indices if types[index].shape[:1] == (mask.size,) and types[index].masks[0]]
        selected = [index for index in fitting if mask.source not in list_sources(types[index].masks)]
    else:
        fitting = [index for index in indices if types[index].shape[:1] == (mask.size,)]
        selected = [index for index in fitting if types[index].masks[0]]
        selected = selected or [max(fitting, key=lambda index: len(types[index].shape))]
    return tuple(x.with_masks((mask, *x.masks[1:])) if index in selected else x for index, x in enumerate(types))


def bind_masks[Result](context: Context, propagate: Callable[[Context], Result]) -> tuple[Context, Result, set[int]]:
    """Give each unmasked input axis the mask of the axis that an op aligns it with, as a loss does its target.

    Args:
        context: The op's inputs.
        propagate: Applies the op's mask rule to a context.

    Returns:
        The context with those masks, the rule's result for it, and the indices of the inputs whose first axis is
        unmasked and is aligned with no other axis.
    """
    while True:
        labeled = [x.with_masks(tuple(mask or Unbound() for mask in x.masks)) for x in context.types]
        # What fails before every axis is bound may succeed after, and otherwise fails again below.
        with suppress(SpecError):
            propagate(replace(context, types=tuple(labeled)))
        types = tuple(x.with_masks(tuple(map(_resolve_label, x.masks))) for x in labeled)
        if types == context.types:
            firsts = {index: x.masks[0] for index, x in enumerate(labeled) if x.masks}
            return context, propagate(context), {i for i, mask in firsts.items() if not (mask or mask.matches)}
        context = replace(context, types=types)


def _resolve_label(label: Any) -> Any:
    matches = {label} if label else label.matches - {None}
    return matches.pop() if len(matches) == 1 else None


def resolve_unaligned(context: Context, indices: Collection[int], mask: Positions | None) -> Types:
    """Return the input types after a decision on each input that could be a sequence but is aligned with none.

    Args:
        context: The node's inputs.
        indices: Those of the inputs to decide on, whose first axis is unmasked and aligned with no other axis.
        mask: The mask that the node's `mask` key names. It covers every input that has the shape of a sequence.
    """
    types = list(context.types)
    sequences = [x for x in types if any(x.masks[:1]) and x.shape[0] > 1]
    for index in sorted(indices):
        name, shape = context.names[index], types[index].shape
        similar = [x for x in sequences if x.shape[0] == shape[0] and name not in list_sources(x.masks)]
        if mask and any(x.masks[0] == mask and aligned(x.shape, shape) for x in similar):
            types[index] = types[index].with_masks((mask, *types[index].masks[1:]))
        elif similar:
            alternative = "move `mask` to a node that reads only the sequence" if mask else "read it through `identity`"
            raise SpecError(
                f"'{name}' has no mask, and its first axis is as long as a masked one but is aligned with no other "
                "axis, so it is not known whether it holds positions",
                f"if it does, give it a `mask` where it is declared or computed; if not, {alternative}",
            )
    return tuple(types)


def plan_masks(op: Op, weights: PyTree, context: Context) -> MaskPlan:
    """Return the masks of the output of `op`, or raise `SpecError` if its result would depend on the padding."""
    if op.structure.keeps_positions is not None:
        return MaskPlan(_get_declared_masks(op, weights, context))
    if _overrides_forward(op) or (output := op.propagate_masks(weights, context)) is None:
        return _plan_from_jaxpr(op, weights, context)
    if (packed := op.pack_inputs(context)) is None:
        return MaskPlan(output)
    return MaskPlan(output, packed, op.propagate_masks(weights, replace(context, types=packed)) or ())


def plan_untracked_masks(op: Op, context: Context, unmasked_types: Types, output: ValueType) -> MaskPlan:
    """Return the plan for an op of an existing run that `plan_masks` refuses, as release 0.1.0 applied it.

    The op reads the padding as zeros. Its output keeps the mask of the first axis if that axis keeps its length.
    A built-in op is applied to `unmasked_types`, since it refuses its masks, while a plugin may read `context.mask`.
    """
    unmasked = (None,) * len(output.shape)
    sequences = [x for x in context.types if any(x.masks[:1])]
    kept = [x.masks[0] for x in sequences if x.shape[:1] == output.shape[:1] and len(x.shape) <= len(output.shape)]
    masks = (kept[0], *unmasked[1:]) if kept and op.structure.keeps_positions is not False else unmasked
    return MaskPlan(masks, unmasked_types, masks) if _is_built_in(type(op)) else MaskPlan(masks)


def _is_built_in(op_class: type) -> bool:
    return op_class.__module__.startswith("moreau_compile.")


def _overrides_forward(op: Op) -> bool:
    """Whether a user's subclass replaces the `forward` for which its inherited `propagate_masks` was written."""
    owner = next(cls for cls in type(op).__mro__ if vars(cls).keys() & {"forward", "propagate_masks"})
    return "propagate_masks" not in vars(owner) and not _is_built_in(owner)


def _get_declared_masks(op: Op, weights: PyTree, context: Context) -> Masks:
    masks = {mask for x in context.types for mask in x.masks if mask}
    fits = len(masks) == 1 and not any(any(x.masks[1:]) for x in context.types)
    context.require(fits, "one mask, on first axes only", "transpose the positions to the first axis")
    (mask,), shape = masks, trace_forward(op, weights, context)[1].shape
    if not op.structure.keeps_positions:
        return (None,) * len(shape)
    if shape[:1] != (mask.size,):
        cause = f"it declares `keeps_positions` but returns shape {shape} for {mask.size} positions"
        raise SpecError(cause, "return one entry for each position along the first axis, or declare it false")
    return (mask, *[None] * (len(shape) - 1))


def _interpret_jaxpr(jaxpr: Any, weight_count: int, types: Types) -> tuple[MaskInterpreter, Abstract]:
    arguments = [Abstract(x.aval.shape, (None,) * x.aval.ndim) for x in jaxpr.invars]
    arguments[weight_count : weight_count + len(types)] = [
        Abstract(x.shape, x.masks, is_zero_padded=any(x.masks)) for x in types
    ]
    interpreter = MaskInterpreter()
    return interpreter, interpreter.interpret(jaxpr, arguments)[0]


def _plan_from_jaxpr(op: Op, weights: PyTree, context: Context) -> MaskPlan:
    jaxpr, output = trace_forward(op, weights, context.without_labels())
    weight_count, input_count = len(jax.tree.leaves(weights)), len(context.types)
    interpreter, result = _interpret_jaxpr(jaxpr, weight_count, context.types)
    if any(isinstance(mask, Unbound) for x in context.types for mask in x.masks):
        return MaskPlan()
    longer = _trace_longer(op, context)
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    mask_variables = jaxpr.invars[weight_count + input_count :]
    if result.failure:
        mask_variables = [*mask_variables, *(jaxpr.invars[weight_count + i] for i in context.mask_input_indices)]
    if any(id(variable) in read for variable in mask_variables):
        # An op that reads `context.mask`, or the mask as an input, leaves the padding out itself.
        is_tracked = not (result.failure or interpreter.offsets)
        return MaskPlan(result.masks if is_tracked else _compare_shapes(context, output, longer))
    if result.failure:
        raise SpecError(f"it applies `{result.failure}` to a masked value, and may read the padding", _DECLARE)
    if longer is None:
        reads_length = interpreter.has_sum or bool(interpreter.offsets)
    else:
        longer_offsets = _interpret_jaxpr(longer.jaxpr, weight_count, longer.input_types)[0].offsets
        reads_length = interpreter.offsets != longer_offsets or not _has_same_constants(jaxpr, longer.jaxpr)
    if reads_length:
        raise SpecError("its result may depend on the padded length, as that of `mean` does", _DECLARE)
    plan = MaskPlan(result.masks, pads_with_copies=not interpreter.requires_zeros)
    constant_shapes = [
        list(map(np.shape, list_constants(traced))) for traced in (jaxpr, longer.jaxpr if longer else jaxpr)
    ]
    if not interpreter.requires_packing and constant_shapes[0] == constant_shapes[1]:
        return plan
    packed = tuple(x.with_masks(_pack_masks(x.masks)) for x in context.types)
    return replace(plan, packed_inputs=packed, packed_output=_pack_masks(result.masks))


def _pack_masks(masks: Masks) -> Masks:
    return tuple(mask and derive_positions(mask, mask.size, lambda count: count, lambda _: 0) for mask in masks)


def _trace_longer(op: Op, context: Context) -> _Trace | None:
    """Return the op's jaxpr and output type with more padding, or None if it accepts only its present length."""
    types = []
    for index, x in enumerate(context.types):
        if index in context.mask_input_indices and not any(x.masks):
            x = x.with_masks((Positions(context.names[index], x.size),))
        masks = tuple(mask and Positions(str(mask), mask.size + _LENGTH_INCREMENT) for mask in x.masks)
        shape = tuple(mask.size if mask else size for mask, size in zip(masks, x.shape, strict=True))
        types.append(replace(x, shape=shape, masks=masks))
    longer = replace(context, types=tuple(types))
    try:
        return _Trace(*trace_forward(op, infer_weights(op, longer), longer), longer.types)
    except Exception:  # User code may reject a shape with any exception.
        return None


def _compare_shapes(context: Context, output: ValueType, longer: _Trace | None) -> Masks:
    """Return the masks of the axes of `output` that grow with the padding of the inputs."""
    masks = {mask for x in context.types for mask in x.masks if mask}
    if longer and len(masks) == 1 and len(longer.output.shape) == len(output.shape):
        (mask,), sizes = masks, list(zip(output.shape, longer.output.shape, strict=True))
        if all(old == new or (old, new) == (mask.size, mask.size + _LENGTH_INCREMENT) for old, new in sizes):
            return tuple(None if old == new else mask for old, new in sizes)
    cause = f"it is not known which axes of its output, of shape {output}, hold the positions of {context.describe()}"
    raise SpecError(cause, "declare `keeps_positions` in its Structure")


def _has_same_constants(jaxpr: Any, longer_jaxpr: Any) -> bool:
    """Whether each constant of `jaxpr` is the same in `longer_jaxpr`, or is a prefix of it."""
    constants, longer_constants = list_constants(jaxpr), list_constants(longer_jaxpr)
    if list(map(np.ndim, constants)) != list(map(np.ndim, longer_constants)):
        return False
    return all(
        old is new or np.array_equal(old, np.asarray(new)[tuple(map(slice, np.shape(old)))], equal_nan=True)
        for old, new in zip(constants, longer_constants, strict=True)
    )
