"""Activations. Each is an op by itself, and an elementwise one can also be a layer's `activation`."""

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from pydantic import BeforeValidator

from moreau_compile.errors import SpecError, suggest
from moreau_compile.masks.axes import Masks
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.settings import Real
from moreau_compile.structure import PiecewiseLinear, PyTree, Smooth, Structure


class Activation(Op):
    """One scalar function, applied to every entry."""

    function: ClassVar[Callable[[jax.Array], jax.Array]]
    pieces: ClassVar[PiecewiseLinear | None] = None
    max_slope: ClassVar[float] = 1.0
    max_curvature: ClassVar[float] = math.inf

    def __call__(self, x: jax.Array) -> jax.Array:
        return type(self).function(x)

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return self(inputs[0])

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return context.masks

    @property
    def structure(self) -> Structure:
        return Structure(elementwise=self.pieces or Smooth(self, self.max_slope, self.max_curvature))


@OPS.add("identity")
class Identity(Activation):
    function = jnp.asarray
    pieces = PiecewiseLinear((), (1.0,))


@OPS.add("relu")
class Relu(Activation):
    function = jax.nn.relu
    pieces = PiecewiseLinear((0.0,), (0.0, 1.0))


@OPS.add("relu6")
class Relu6(Activation):
    function = jax.nn.relu6
    pieces = PiecewiseLinear((0.0, 6.0), (0.0, 1.0, 0.0))


@OPS.add("hard_tanh")
class HardTanh(Activation):
    function = jax.nn.hard_tanh
    pieces = PiecewiseLinear((-1.0, 1.0), (0.0, 1.0, 0.0))


@OPS.add("abs")
class Abs(Activation):
    function = jnp.abs
    pieces = PiecewiseLinear((0.0,), (-1.0, 1.0))


@OPS.add("leaky_relu")
class LeakyRelu(Activation):
    slope: Real = 0.01

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.leaky_relu(x, self.slope)

    @property
    def structure(self) -> Structure:
        return Structure(elementwise=PiecewiseLinear((0.0,), (self.slope, 1.0)))


@OPS.add("tanh")
class Tanh(Activation):
    function = jnp.tanh
    max_curvature = 0.77


@OPS.add("sigmoid")
class Sigmoid(Activation):
    function = jax.nn.sigmoid
    max_slope, max_curvature = 0.25, 0.097


@OPS.add("softplus")
class Softplus(Activation):
    function = jax.nn.softplus
    max_curvature = 0.25


@OPS.add("elu")
class Elu(Activation):
    function = jax.nn.elu
    max_curvature = 1.0


@OPS.add("gelu")
class Gelu(Activation):
    """The tanh form, as in `jax.nn.gelu`."""

    function = jax.nn.gelu
    max_slope, max_curvature = 1.13, 0.8


@OPS.add("silu")
class Silu(Activation):
    function = jax.nn.silu
    max_slope, max_curvature = 1.1, 0.5


class _Normalization(Op):
    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        return context.masks


@OPS.add("softmax")
class Softmax(_Normalization):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return jax.nn.softmax(inputs[0], where=context.counted_entries)


@OPS.add("log_softmax")
class LogSoftmax(_Normalization):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return jax.nn.log_softmax(inputs[0], where=context.counted_entries)


def _read_activation(entry: Any) -> Activation | None:
    if entry is None or (isinstance(entry, str) and entry.lower() in ("none", "linear", "identity")):
        return None
    known = [name for name, kind in OPS.items() if issubclass(kind, Activation)]
    if isinstance(entry, str) and entry.strip().lower() not in OPS:
        raise SpecError(f"unknown activation '{entry}'", suggest(entry, known))
    if not isinstance(op := OPS.read(entry), Activation):
        raise SpecError(f"'{op.label}' is not elementwise", "make it a node of its own")
    return op


OptionalActivation = Annotated[Activation | None, BeforeValidator(_read_activation)]
