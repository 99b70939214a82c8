"""Recurrent networks. Each step is one φ, and the state starts at zero."""

from dataclasses import replace
from typing import ClassVar

import jax
import jax.numpy as jnp

from moreau_compile.ops.activations import OptionalActivation, Tanh
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.ops.initializers import AnyInit, Init
from moreau_compile.ops.layer import Layer
from moreau_compile.ops.recurrence import Recurrence, Unfolding, Zeros
from moreau_compile.ops.wiring import Slice
from moreau_compile.settings import Count
from moreau_compile.structure import PyTree, Structure, ValueType


class PlainCell(Layer):
    """activation(x·input_kernel + h·kernel + bias), for the inputs (h, x)."""

    def product(self, weights: PyTree, inputs: Inputs) -> jax.Array:
        return jnp.atleast_1d(inputs[1]) @ weights["input_kernel"] + inputs[0] @ weights["kernel"]

    def columns(self, inputs: Inputs) -> dict[str, jax.Array]:
        return {"kernel": inputs[0], "input_kernel": jnp.atleast_1d(inputs[1])}

    def kernel_of_input(self, position: int) -> str:
        return ("kernel", "input_kernel")[position]

    @property
    def structure(self) -> Structure:
        return replace(super().structure, carry=True)


class GatedCell(Op):
    @property
    def structure(self) -> Structure:
        return Structure(carry=True)

    @staticmethod
    def driven(weights: PyTree, x: jax.Array) -> jax.Array:
        return jnp.atleast_1d(x) @ weights["input_kernel"] + weights.get("bias", 0)


class GRUCell(GatedCell):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        state, x = inputs
        driven, recurrent = jnp.split(self.driven(weights, x), 3), jnp.split(state @ weights["kernel"], 3)
        reset, update = jax.nn.sigmoid(driven[0] + recurrent[0]), jax.nn.sigmoid(driven[1] + recurrent[1])
        return update * state + (1 - update) * jnp.tanh(driven[2] + reset * recurrent[2])


class LSTMCell(GatedCell):
    """Its carry is the state followed by the memory."""

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        state, memory = jnp.split(inputs[0], 2)
        admit, forget, news, emit = jnp.split(self.driven(weights, inputs[1]) + state @ weights["kernel"], 4)
        memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(admit) * jnp.tanh(news)
        return jnp.concatenate([jax.nn.sigmoid(emit) * jnp.tanh(memory), memory])


class Recurrent(Recurrence):
    """Runs along the first axis of its input. The gates lie side by side in each weight's last axis."""

    gate_biases: ClassVar[tuple[float, ...]] = (0.0,)

    features: Count
    bias: bool = True
    reverse: bool = False
    init: AnyInit = Init(name="lecun_normal")
    recurrent_init: AnyInit = Init(name="orthogonal")

    def check(self, context: Context) -> None:
        context.require(len(context.shape) in (1, 2), "a sequence of shape (steps, features)")

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        gates, inputs = len(self.gate_biases), context.shape[1:] or (1,)
        input_key, *gate_keys = jax.random.split(key, 1 + gates)
        squares = [self.recurrent_init.draw(own, (self.features,) * 2, context.dtype) for own in gate_keys]
        bias = jnp.repeat(jnp.array(self.gate_biases, context.dtype), self.features)
        return {
            "input_kernel": self.init.draw(input_key, (*inputs, gates * self.features), context.dtype),
            "kernel": jnp.concatenate(squares, axis=1),
        } | ({"bias": bias} if self.bias else {})

    def loop(self, context: Context, cell: Op, width: int) -> Unfolding:
        start, carry = Zeros(shape=width), ValueType((width,))
        return Unfolding(start, cell, carry, context.shape[0], context.names, reverse=self.reverse)


@OPS.add("rnn")
class RNN(Recurrent):
    activation: OptionalActivation = Tanh()

    def unfold(self, context: Context) -> Unfolding:
        cell = PlainCell(features=self.features, bias=self.bias, activation=self.activation)
        return self.loop(context, cell, self.features)


@OPS.add("gru")
class GRU(Recurrent):
    """Gates in the order reset, update, candidate. The reset gate acts after the recurrent product."""

    gate_biases: ClassVar[tuple[float, ...]] = (0.0, 0.0, 0.0)

    def unfold(self, context: Context) -> Unfolding:
        return self.loop(context, GRUCell(), self.features)


@OPS.add("lstm")
class LSTM(Recurrent):
    """Gates in the order input, forget, candidate, output. The forget gate's bias starts at 1."""

    gate_biases: ClassVar[tuple[float, ...]] = (0.0, 1.0, 0.0, 0.0)

    def unfold(self, context: Context) -> Unfolding:
        return replace(self.loop(context, LSTMCell(), 2 * self.features), readout=Slice(stop=self.features))
