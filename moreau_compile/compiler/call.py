"""A step together with the batch of values that it was applied to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from moreau_compile.compiler.layout import Layout, Step, note
from moreau_compile.masks.axes import fill_padding
from moreau_compile.ops.base import Context, Op
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.padding import pad_with_copies
from moreau_compile.structure import EXAMPLES, PyTree

Tape = dict[str, Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Call:
    """Every array has the batch axis first, so mapping over a call gives the call of one example."""

    inputs: dict[str, jax.Array]
    rows: jax.Array
    mask_arrays: dict[str, jax.Array]
    keys: jax.Array | None
    buffers: PyTree
    preactivation: jax.Array | None
    step: Step = field(metadata={"static": True})
    training: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, step: Step, find: Callable[[str], Any], training: bool) -> Call:
        notes = {topic: find(note(step.key, topic)) for topic in ("keys", "buffers", "preactivation")}
        inputs, mask_arrays = (
            {key: find(key) for key in step.inputs},
            {key: find(key) != 0 for key in step.mask_sources},
        )
        return cls(inputs, find(step.rows), mask_arrays, step=step, training=training, **notes)

    @classmethod
    def over_loops(cls, step: Step, layout: Layout, tape: Tape, training: bool) -> Call:
        """All of a step's calls at once, with one more leading axis for each loop around it."""
        lengths = tuple(loop.length for loop in step.loops)

        def repeated(key: str) -> PyTree:
            depth = len(layout.loops_around(key))

            def repeat(leaf: jax.Array) -> jax.Array:
                return jnp.broadcast_to(jnp.expand_dims(leaf, range(depth, len(lengths))), lengths + leaf.shape[depth:])

            return jax.tree.map(repeat, tape.get(key))

        return cls.of(step, repeated, training)

    @property
    def layer(self) -> Layer:
        """The op, where the planner has made sure that it is a layer."""
        assert isinstance(self.step.op, Layer)
        return self.step.op

    def with_inputs(self, inputs: Mapping[str, jax.Array]) -> Call:
        return replace(self, inputs={**self.inputs, **inputs})

    def with_op(self, op: Op) -> Call:
        return replace(self, step=replace(self.step, op=op))

    def through_activation(self, costate: jax.Array) -> tuple[Call, jax.Array]:
        """`gbp` as far as a layer's stored pre-activation, so that its product is never computed again."""
        op = self.step.op
        if not (isinstance(op, Layer) and op.activation):
            return self, costate
        return self.with_op(op.linear_part()), jax.vjp(op.activation, self.preactivation)[1](costate)[0]

    def each(self, function: Callable[..., PyTree], *batches: PyTree) -> PyTree:
        """`function(call, *examples)` for every example."""
        return jax.vmap(function, axis_name=EXAMPLES)(self, *batches)

    def outputs(self, weights: PyTree) -> jax.Array:
        return self.each(lambda example: example.output(weights))

    def cleared(self, output: jax.Array) -> jax.Array:
        """Something shaped like the op's output, with zeros at its masked positions."""
        return fill_padding(output, self.step.type.masks, self.mask_arrays)

    # The rest are for the call of one example.

    @property
    def arguments(self) -> list[jax.Array]:
        step, arguments = self.step, [self.inputs[key] for key in self.step.inputs]
        overwrite_padding = pad_with_copies if step.pads_with_copies else fill_padding
        for index in step.cleared_inputs:
            arguments[index] = overwrite_padding(arguments[index], step.context.types[index].masks, self.mask_arrays)
        return arguments

    @property
    def context(self) -> Context:
        own = {"key": self.keys, "mask_arrays": self.mask_arrays, "real": self.rows, "buffers": self.buffers}
        return replace(self.step.context, training=self.training, **own)

    def output(self, weights: PyTree) -> jax.Array:
        """φ."""
        step = self.step
        output = jnp.asarray(step.op.forward(weights, self.arguments, self.context))
        output = self.cleared(output.astype(step.type.dtype(step.context.dtype)))
        return output if step.coefficient is None else step.coefficient * output.sum(dtype=step.context.dtype)
