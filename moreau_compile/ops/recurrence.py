"""Short forms of a scan: ops that tell the compiler which loop they stand for."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import jax
import jax.numpy as jnp

from moreau_compile.masks.axes import Masks
from moreau_compile.masks.propagation import unify_masks
from moreau_compile.ops.base import Context, Inputs, Op
from moreau_compile.settings import Shape, choice
from moreau_compile.structure import PyTree, Structure, ValueType

Output = Annotated[str, choice("last", "all")]


@dataclass(frozen=True)
class Unfolding:
    """A loop over one `cell`, which holds the node's weights.

    `start` reads the node's inputs. `cell` reads the carry, then the step's number if it is `timed`, then the
    node's inputs, with one position of each that is in `along`. `cost` reads what the cell reads, but with the
    new carry, and then each weight in `cost_weights`. `readout` reads the loop's output.
    """

    start: Op
    cell: Op
    carry: ValueType
    length: int
    along: tuple[str, ...]
    timed: bool = False
    reverse: bool = False
    per_step: tuple[str, ...] = ()
    """The weights that have one value for each step, along their first axis."""
    start_has_weights: bool = False
    cost: Op | None = None
    cost_weights: tuple[str, ...] = ()
    readout: Op | None = None

    def unify_step_masks(self, outer: Context) -> Any:
        """Return the mask of the loop's steps: that of the first axis of the sequences in `along`."""
        return unify_masks(
            *(x.masks[0] for name, x in zip(outer.names, outer.types, strict=True) if name in self.along)
        )

    def cell_context(self, outer: Context) -> Context:
        types = [
            kind.element() if name in self.along else kind for name, kind in zip(outer.names, outer.types, strict=True)
        ]
        own = {".carry": self.carry} | ({".step": ValueType(kind="int")} if self.timed else {})
        return replace(outer, names=(*own, *outer.names), types=(*own.values(), *types))

    def cost_context(self, outer: Context, weights: PyTree) -> Context:
        inner = self.cell_context(outer)
        read = tuple(ValueType(self.one_step(weights)[name].shape) for name in self.cost_weights)
        return replace(inner, names=inner.names + self.cost_weights, types=inner.types + read)

    def one_step(self, shapes: PyTree) -> PyTree:
        """The shapes of the weights that one step sees."""
        return {name: leaf.update(shape=leaf.shape[name in self.per_step :]) for name, leaf in shapes.items()}


class Recurrence(Op):
    output: Output = "last"

    def unfold(self, context: Context) -> Unfolding:
        raise NotImplementedError

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        mask = self.unfold(context).unify_step_masks(context)
        return (mask, None) if self.output == "all" else (None,)


class Zeros(Op):
    """The start of a loop that is given none."""

    shape: Shape

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return jnp.zeros(self.shape, context.dtype)

    @property
    def structure(self) -> Structure:
        return Structure(wiring=True)
