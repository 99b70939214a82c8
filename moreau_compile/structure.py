"""The words in which an op describes itself. The planner reads them to choose shortcuts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import jax

from moreau_compile.masks.axes import Masks, list_sources

PyTree = Any
Kind = Literal["float", "int", "bool"]

EXAMPLES = "examples"
"""The name of the batch axis, for `jax.lax.psum` in ops that couple examples."""


@dataclass(frozen=True)
class ValueType:
    """One example of a value that flows along an edge."""

    shape: tuple[int, ...] = ()
    kind: Kind = "float"
    masks: Masks = ()
    """For each axis the mask of its padding, or None. Empty stands for None on every axis."""
    fields: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Named parts of the last axis, with their shapes: the states of an `ode`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "masks", self.masks or (None,) * len(self.shape))

    @property
    def mask(self) -> str | None:
        """The name of the input that masks the first axis."""
        return next(iter(list_sources(self.masks[:1])), None)

    def with_masks(self, masks: Masks) -> ValueType:
        return replace(self, masks=masks)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def dtype(self, floats: Any) -> Any:
        return {"float": floats, "int": "int32", "bool": "bool"}[self.kind]

    def element(self) -> ValueType:
        """The type of one position of this sequence."""
        return ValueType(self.shape[1:], self.kind, self.masks[1:], self.fields)

    def __str__(self) -> str:
        return str(self.shape) + ("" if self.kind == "float" else f" {self.kind}")


@dataclass(frozen=True)
class PiecewiseLinear:
    """A continuous scalar function with one more slope than it has kinks."""

    kinks: tuple[float, ...]
    slopes: tuple[float, ...]


@dataclass(frozen=True)
class Smooth:
    """A scalar function that bends only near zero, with bounds on its first two derivatives."""

    function: Callable[[jax.Array], jax.Array]
    max_slope: float
    max_curvature: float


@dataclass(frozen=True)
class Structure:
    """What an op promises about its φ. With no promise it gets every rule through the generic solvers."""

    affine_in_inputs: bool = False
    affine_in_weights: bool = False
    selects_weights: bool = False
    """Each entry of the output is one weight plus a constant, so the Gram matrix is diagonal."""
    elementwise: PiecewiseLinear | Smooth | None = None
    proximal: bool = False
    """The op implements `moreau_gradient`."""
    convex: bool = False
    """It is convex in its first input. Unless it is an objective, no two outputs read the same entry of that."""
    wiring: bool = False
    """The op only moves values about, so it ignores the graph's default rules."""
    couples_examples: bool = False
    random: bool = False
    keeps_positions: bool | None = None
    """Declares that the op leaves out the padding that `context.mask` marks, and whether the first axis of its output
    holds the positions. By default the masks are tracked through the op."""
    carry: bool = False
    """The first input is a recurrent state, which is a block of its own."""
