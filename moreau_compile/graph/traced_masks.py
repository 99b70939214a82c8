"""The masks of an op that has no rule for them, such as a plugin or a `Function`, found in its jaxpr."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from moreau_compile.masks.axes import Masks
from moreau_compile.masks.indexing import resize_positions
from moreau_compile.masks.propagation import broadcast_masks, reshape_masks, unify_masks

_ZERO_AT_ZERO = (
    "abs", "add", "add_any", "asin", "asinh", "atan", "atanh", "cbrt", "ceil", "conj", "convert_element_type", "copy",
    "erf", "erf_inv", "expm1", "floor", "imag", "log1p", "max", "min", "name", "neg", "or", "real", "reduce_precision",
    "round", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "sub", "tan", "tanh",
)  # fmt: skip
_OTHER_ELEMENTWISE = (
    "acos", "acosh", "and", "atan2", "bessel_i0e", "bessel_i1e", "clamp", "complex", "cos", "cosh", "digamma", "div",
    "eq", "erfc", "exp", "exp2", "ge", "gt", "igamma", "igammac", "integer_pow", "is_finite", "le", "lgamma", "log",
    "log2", "logistic", "lt", "mul", "ne", "nextafter", "not", "one_minus_square", "polygamma", "pow", "rem", "rsqrt",
    "device_put", "sharding_constraint", "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "xor", "zeta",
)  # fmt: skip
_CALLS = ("closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2")
_REDUCTIONS = ("argmax", "argmin", *(f"reduce_{name}" for name in ("and", "max", "min", "or", "prod", "sum")))
_CUMULATIVE = ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")


class Abstract(NamedTuple):
    """What is known about one variable of a jaxpr."""

    shape: tuple[int, ...]
    masks: Masks
    is_zero_padded: bool = False
    """Whether its padding holds zeros. Without a masked axis: whether it is the constant zero."""
    failure: str = ""
    """The primitive through which it depends on the padding, if it does."""


@dataclass
class MaskInterpreter:
    """Propagates masks through a jaxpr, and records what the op requires of its inputs."""

    requires_zeros: bool = False
    """Whether the op is only correct with zeros in the padding of its inputs."""
    requires_packing: bool = False
    """Whether the op is only correct if each example's valid positions come first."""
    has_sum: bool = False
    """Whether the op sums over positions, and so may divide by their padded count."""
    offsets: list[tuple[int, int]] = field(default_factory=list)
    """For each resized masked axis, the entries added before and after it. They must not depend on its length."""

    def interpret(self, jaxpr: Any, arguments: Sequence[Abstract]) -> list[Abstract]:
        """Return what is known about the outputs of `jaxpr`, given `arguments` for its inputs."""
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def read_variable(variable: Any) -> Abstract:
            if isinstance(variable, Literal):
                return _create_unmasked(variable)._replace(is_zero_padded=not np.any(variable.val))
            return known.get(variable) or _create_unmasked(variable)

        for equation in jaxpr.eqns:
            operands = [read_variable(variable) for variable in equation.invars]
            known.update(zip(equation.outvars, self._apply_equation(equation, operands), strict=True))
        return [read_variable(variable) for variable in jaxpr.outvars]

    def _apply_equation(self, equation: Any, operands: list[Abstract]) -> list[Abstract]:
        name, outputs = equation.primitive.name, [_create_unmasked(variable) for variable in equation.outvars]
        if name in _CALLS:
            return self.interpret(equation.params.get("call_jaxpr") or equation.params["jaxpr"], operands)
        if failure := next((operand.failure for operand in operands if operand.failure), ""):
            return [output._replace(failure=failure) for output in outputs]
        # An index along the positions, as in a positional encoding, must count the valid ones.
        self.requires_packing |= name == "iota"
        if all(mask is None for operand in operands for mask in operand.masks):
            is_zero = name in ("broadcast_in_dim", "convert_element_type") and operands[0].is_zero_padded
            return [output._replace(is_zero_padded=is_zero) for output in outputs]
        if name == "cond":
            branches = [self.interpret(branch, operands[1:]) for branch in equation.params["branches"]]
            return [_merge_alternatives(*results) for results in zip(*branches, strict=True)]
        if name == "scan":
            return self._apply_scan(equation.params, operands, outputs)
        if resized := self._apply_resize(name, equation.params, operands, outputs[0].shape):
            return [resized]
        if (masks := self._propagate_masks(name, equation.params, operands, outputs[0].shape)) is None:
            failure = name if any(mask for operand in operands for mask in operand.masks) else ""
            return [output._replace(failure=failure) for output in outputs]
        is_zero = any(masks) and _preserves_zeros(name, equation.params, operands, masks)
        return [output._replace(masks=masks, is_zero_padded=is_zero) for output in outputs]

    def _apply_resize(self, name: str, params: Any, operands: list[Abstract], shape: tuple[int, ...]) -> Any:
        """Return the result of a primitive that adds or removes positions at the ends of a sequence, or None."""
        if name not in ("concatenate", "pad", "slice"):
            return None
        array, *others = operands[::-1] if name == "concatenate" else operands
        offsets = _find_offsets(name, params, array, others)
        axes = [axis for axis, mask in enumerate(array.masks) if mask and offsets and any(offsets[axis])]
        if not offsets or len(axes) != 1 or sum(map(bool, array.masks)) > 1:
            return None
        (axis,), is_zero = axes, array.is_zero_padded and (name != "pad" or others[0].is_zero_padded)
        before, after = offsets[axis]
        if (after > 0 and not is_zero) or not (mask := resize_positions(array.masks[axis], shape[axis])):
            return None
        self.offsets.append((before, after))
        self.requires_packing, self.requires_zeros = True, self.requires_zeros or after > 0
        masks = tuple(mask if other == axis else None for other in range(len(shape)))
        return Abstract(shape, masks, is_zero_padded=is_zero and after >= 0)

    def _propagate_masks(self, name: str, params: Any, operands: list[Abstract], shape: tuple[int, ...]) -> Any:
        """Return the masks of the primitive's outputs, or None if their valid entries may depend on the padding."""
        first, rank = operands[0], len(operands[0].shape)
        if name in _ZERO_AT_ZERO or name in _OTHER_ELEMENTWISE:
            return broadcast_masks([x.masks for x in operands], [x.shape for x in operands])
        if name in _REDUCTIONS:
            if any(first.masks[axis] for axis in params["axes"]):
                if not (name == "reduce_sum" and first.is_zero_padded):
                    return None
                self.requires_zeros = self.has_sum = True
            return _drop_axes(first.masks, params["axes"])
        if name in _CUMULATIVE and first.masks[params["axis"]]:
            self.requires_packing |= not params["reverse"]
            return None if params["reverse"] else first.masks
        match name:
            case "broadcast_in_dim":
                moved = dict(
                    zip(params["broadcast_dimensions"], zip(first.masks, first.shape, strict=True), strict=True)
                )
                return tuple(
                    moved[axis][0] if axis in moved and moved[axis][1] == size else None
                    for axis, size in enumerate(shape)
                )
            case "transpose":
                return tuple(first.masks[axis] for axis in params["permutation"])
            case "reshape" if params["dimensions"] is None:
                return reshape_masks(first.masks, first.shape, shape)
            case "squeeze":
                return _drop_axes(first.masks, params["dimensions"])
            case "stack":
                masks = broadcast_masks([x.masks for x in operands], [x.shape for x in operands])
                return (*masks[: params["axis"]], None, *masks[params["axis"] :])
            case "unstack":
                return None if first.masks[params["axis"]] else _drop_axes(first.masks, [params["axis"]])
            case "dot_general":
                return self._propagate_product(params["dimension_numbers"], *operands)
            case "conv_general_dilated":
                return self._propagate_convolution(params, first, operands[1], shape)
            case "gather":
                return _propagate_gather(params, first, operands[1], shape)
            case "scatter" | "scatter-add" | "scatter-mul":
                return _propagate_scatter(params, *operands)
        resized = [axis for axis in range(min(rank, len(shape))) if shape[axis] != first.shape[axis]]
        if name == "slice" and any(first.masks[axis] for axis in resized):
            # The first position exists in every sequence.
            if any(first.masks[axis] and params["limit_indices"][axis] > 1 for axis in resized):
                return None
            self.requires_packing = True
            return tuple(None if axis in resized else mask for axis, mask in enumerate(first.masks))
        match name:
            case "dynamic_slice" | "slice" | "tile":
                axes, operands = resized, operands[:1]
            case "pad":
                axes, operands = [axis for axis in range(rank) if any(params["padding_config"][axis])], operands[:1]
            case "dynamic_update_slice":
                operands = operands[:2]
                axes = [axis for axis in range(rank) if operands[1].shape[axis] != shape[axis]]
            case "fft":
                axes = list(range(rank - len(params["fft_lengths"]), rank))
            case "rev":
                axes = params["dimensions"]
            case "concatenate" | "sort":
                axes = [params["dimension"]]
            case _ if name in (*_CUMULATIVE, "split", "top_k"):
                axes = [params["axis"]]
            case _:
                return None
        columns = list(zip(*(operand.masks for operand in operands), strict=True))
        if any(any(columns[axis]) for axis in axes):
            return None
        return tuple(None if axis in axes else unify_masks(*column) for axis, column in enumerate(columns))

    def _propagate_product(self, dimensions: Any, left: Abstract, right: Abstract) -> Masks | None:
        (left_summed, right_summed), (left_batch, right_batch) = dimensions
        for pair in zip(left_summed, right_summed, strict=True):
            if unify_masks(left.masks[pair[0]], right.masks[pair[1]]):
                if not any(x.is_zero_padded and x.masks[axis] for x, axis in zip((left, right), pair, strict=True)):
                    return None
                self.requires_zeros = True
        batch = [unify_masks(left.masks[i], right.masks[j]) for i, j in zip(left_batch, right_batch, strict=True)]
        rows = _drop_axes(left.masks, [*left_summed, *left_batch])
        return (*batch, *rows, *_drop_axes(right.masks, [*right_summed, *right_batch]))

    def _propagate_convolution(self, params: Any, image: Abstract, kernel: Abstract, shape: tuple[int, ...]) -> Any:
        """A convolution along the positions must have stride 1, and zeros wherever it reads past the last one."""
        image_axes, _, output_axes = params["dimension_numbers"]
        if any(kernel.masks) or image.masks[image_axes[1]]:
            return None
        masks = {target: image.masks[source] or None for source, target in zip(image_axes, output_axes, strict=True)}
        for index, (source, target) in enumerate(zip(image_axes[2:], output_axes[2:], strict=True)):
            if image.masks[source]:
                if shape[target] != image.shape[source]:
                    masks[target] = resize_positions(image.masks[source], shape[target])
                    self.offsets.append((0, shape[target] - image.shape[source]))
                needs_zeros = params["padding"][index][1] > 0
                has_unit_steps = params["window_strides"][index] == params["lhs_dilation"][index] == 1
                if not (has_unit_steps and masks[target] and (image.is_zero_padded or not needs_zeros)):
                    return None
                self.requires_packing, self.requires_zeros = True, self.requires_zeros or needs_zeros
        return tuple(masks[axis] for axis in range(len(shape)))

    def _apply_scan(self, params: Any, operands: list[Abstract], outputs: list[Abstract]) -> list[Abstract]:
        """A forward scan over the positions emits valid steps before it reads any padding, but its carry reads it."""
        body, failed = params["jaxpr"], [output._replace(failure="scan") for output in outputs]
        is_scanned = [len(x.shape) > inner.aval.ndim for x, inner in zip(operands, body.invars, strict=True)]
        mask = unify_masks(*(x.masks[0] for x, scanned in zip(operands, is_scanned, strict=True) if scanned))
        is_stacked = [len(x.shape) > inner.aval.ndim for x, inner in zip(outputs, body.outvars, strict=True)]
        arguments = [
            Abstract(x.shape[scanned:], x.masks[scanned:]) for x, scanned in zip(operands, is_scanned, strict=True)
        ]
        carry = slice(is_scanned.count(False) - is_stacked.count(False), is_scanned.count(False))
        while True:
            results = self.interpret(body, arguments)
            carried = list(map(_merge_alternatives, arguments[carry], results, strict=False))
            if carried == arguments[carry]:
                break
            arguments[carry] = carried
        self.requires_packing |= bool(mask)
        results[: len(carried)] = carried
        return [
            failure
            if mask and (params["reverse"] or not stacked)
            else Abstract(failure.shape, (mask,) * stacked + result.masks, failure=result.failure)
            for result, failure, stacked in zip(results, failed, is_stacked, strict=True)
        ]


def _find_offsets(name: str, params: Any, array: Abstract, others: list[Abstract]) -> list[tuple[int, int]] | None:
    """Return how many entries a primitive adds before and after each axis of `array`, or None if it does more."""
    if any(any(other.masks) for other in others):
        return None
    if name == "pad":
        config = params["padding_config"]
        return None if any(interior for *_, interior in config) else [(low, high) for low, high, _ in config]
    if name == "concatenate":
        count = sum(other.shape[params["dimension"]] for other in others)
        return [(count * (axis == params["dimension"]), 0) for axis in range(len(array.shape))]
    ranges = list(zip(params["start_indices"], params["limit_indices"], array.shape, array.masks, strict=True))
    # A slice of the first position alone is an index.
    if max(params["strides"] or (1,)) > 1 or any(mask and limit <= 1 for _, limit, _, mask in ranges):
        return None
    return [(-start, limit - size) for start, limit, size, _ in ranges]


def _merge_alternatives(*values: Abstract) -> Abstract:
    """Return what is known about a variable that holds any one of `values`."""
    masks = broadcast_masks([value.masks for value in values], [value.shape for value in values])
    return Abstract(values[0].shape, masks, failure=max(value.failure for value in values))


def _create_unmasked(variable: Any) -> Abstract:
    shape = tuple(getattr(variable.aval, "shape", ()))
    return Abstract(shape, (None,) * len(shape))


def _drop_axes(masks: Masks, axes: Sequence[int]) -> Masks:
    return tuple(mask for axis, mask in enumerate(masks) if axis not in axes)


def _propagate_gather(params: Any, table: Abstract, indices: Abstract, shape: tuple[int, ...]) -> Masks | None:
    numbers = params["dimension_numbers"]
    indexed = [*numbers.start_index_map, *numbers.collapsed_slice_dims]
    for axis, (mask, size) in enumerate(zip(table.masks, params["slice_sizes"], strict=True)):
        if mask and axis not in numbers.operand_batching_dims and (axis in indexed or size != mask.size):
            return None
    batch = list(indices.masks[:-1])
    for table_axis, index_axis in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        batch[index_axis] = unify_masks(batch[index_axis], table.masks[table_axis])
    offsets = _drop_axes(table.masks, [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims])
    sliced = dict(zip(numbers.offset_dims, offsets, strict=True))
    return tuple((sliced[axis] or None) if axis in sliced else batch.pop(0) for axis in range(len(shape)))


def _propagate_scatter(params: Any, array: Abstract, indices: Abstract, updates: Abstract) -> Masks | None:
    """Only a scatter at fixed indices along unmasked axes, as in `x.at[:, 0].set(y)`, is supported."""
    numbers, masks = params["dimension_numbers"], list(array.masks)
    indexed = [*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims]
    scattered = _drop_axes(updates.masks, numbers.update_window_dims)
    if any(indices.masks) or any(scattered) or any(masks[axis] for axis in indexed):
        return None
    window_axes = _drop_axes(tuple(range(len(masks))), [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    for axis, update_axis in zip(window_axes, numbers.update_window_dims, strict=True):
        if updates.shape[update_axis] == array.shape[axis]:
            masks[axis] = unify_masks(masks[axis], updates.masks[update_axis])
        elif masks[axis] or updates.masks[update_axis]:
            return None
    return tuple(masks)


def _preserves_zeros(name: str, params: Any, operands: list[Abstract], masks: Masks) -> bool:
    """Whether the padding of the primitive's output, which has `masks`, holds zeros."""
    masked_axes = {axis for axis, mask in enumerate(masks) if mask}

    def find_zero_axes(operand: Abstract) -> set[int]:
        if not operand.is_zero_padded:
            return set()
        return {axis for axis, mask in enumerate(operand.masks) if mask} or masked_axes

    if name == "mul":
        return find_zero_axes(operands[0]) | find_zero_axes(operands[1]) >= masked_axes
    if name == "div" or (name == "integer_pow" and params["y"] > 0):
        return find_zero_axes(operands[0]) >= masked_axes and not any(mask for x in operands[1:] for mask in x.masks)
    if name in (*_ZERO_AT_ZERO, "concatenate", "select_n"):
        return all(find_zero_axes(operand) >= masked_axes for operand in operands[name == "select_n" :])
    if name == "dot_general":
        return all(operand.is_zero_padded for operand in operands if any(operand.masks))
    moves = ("broadcast_in_dim", "reduce_sum", "reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack")
    return name in moves and operands[0].is_zero_padded
