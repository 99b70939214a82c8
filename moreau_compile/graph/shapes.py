"""Shape inference: an op's own forward function is traced on shapes, so nothing is allocated."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moreau_compile.errors import SpecError, first_line
from moreau_compile.ops.base import Context, Op
from moreau_compile.ops.recurrence import Recurrence
from moreau_compile.structure import EXAMPLES, Kind, PyTree, ValueType


def enable_dtype(dtype: str) -> AbstractContextManager[Any]:
    """Return a context in which JAX can trace `dtype`, whatever its global 64-bit mode."""
    return jax.enable_x64(True) if dtype == "float64" else nullcontext()


@contextmanager
def tracing(context: Context) -> Iterator[None]:
    """Trace in the graph's dtype within this block, and report JAX's errors about shapes as `SpecError`."""
    try:
        with enable_dtype(context.dtype), np.errstate(over="ignore"):
            yield
    except SpecError:
        raise
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        cause = f"cannot be applied to {context.describe() or 'its weights'}: {first_line(error)}"
        raise SpecError(cause, "change its settings or what it reads") from error


def validate_inputs(op: Op, context: Context) -> None:
    """Raise `SpecError` unless the number and the dtypes of the inputs in `context` suit `op`."""
    least, most = op.arity
    if not least <= len(context.types) <= (len(context.types) if most is None else most):
        expected = f"{least}" if least == most else f"at least {least}" if most is None else f"{least} to {most}"
        remedy = "join several with a concat node" if len(context.types) > least else "name them in `from` or `target`"
        raise SpecError(f"{op.label} takes {expected} input(s) but is given {len(context.types)}", remedy, "from")
    floats = op.takes_integers or all(kind.kind == "float" for kind in context.types)
    context.require(floats, "real numbers", "declare the input as float, or look ids up with an embedding")


def infer_weights(op: Op, context: Context) -> PyTree:
    """Check the inputs in `context`, and return the shapes of the op's weights."""
    op.check(context)
    return jax.eval_shape(lambda: op.initial_weights(jax.random.key(0), context))


def infer_output(op: Op, weights: PyTree, context: Context) -> ValueType:
    """Return the type of the op's output, without masks."""
    if not isinstance(op, Recurrence):
        return trace_forward(op, weights, context)[1]
    loop = op.unfold(context)
    trace_forward(loop.cell, loop.one_step(weights), loop.cell_context(context))
    if loop.cost:
        trace_forward(loop.cost, {}, loop.cost_context(context, weights))
    output = sequence_of(loop.carry, loop.length) if op.output == "all" else loop.carry
    return trace_forward(loop.readout, {}, Context(("",), (output,), context.dtype))[1] if loop.readout else output


def trace_forward(op: Op, weights: PyTree, context: Context) -> tuple[Any, ValueType]:
    """Return the jaxpr of `op.forward`, whose arguments are the weights, inputs and masks, and its output type."""

    def apply_op(weights: PyTree, inputs: list[jax.Array], mask_arrays: dict[str, jax.Array]) -> jax.Array:
        extras = {"key": jax.random.key(0), "mask_arrays": mask_arrays, "buffers": op.initial_buffers(context)}
        return op.forward(weights, inputs, replace(context, training=True, **extras))

    inputs = [jax.ShapeDtypeStruct(kind.shape, kind.dtype(context.dtype)) for kind in context.types]
    mask_arrays = {name: jax.ShapeDtypeStruct((size,), bool) for name, size in context.mask_sizes.items()}
    traced = jax.make_jaxpr(apply_op, axis_env=[(EXAMPLES, 1)], return_shape=True)
    jaxpr, output = traced(weights, inputs, mask_arrays)
    if not isinstance(output, jax.ShapeDtypeStruct) or 0 in output.shape:
        raise SpecError(f"it returns {jax.tree.map(jnp.shape, output)}", "return one array that is not empty")
    kind: Kind = "bool" if output.dtype == bool else "int" if jnp.issubdtype(output.dtype, jnp.integer) else "float"
    return jaxpr, ValueType(output.shape, kind)


def sequence_of(element: ValueType, length: int, mask: Any = None) -> ValueType:
    return replace(element, shape=(length, *element.shape), masks=(mask, *element.masks))


def stacked(shapes: PyTree, length: int) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((length, *leaf.shape), leaf.dtype), shapes)
