"""A differential equation, stepped in time, with controls to choose or weights to fit."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from pydantic import model_validator

from moreau_compile.errors import SpecError, suggest
from moreau_compile.masks.axes import Masks
from moreau_compile.ops.base import OPS, Context, Inputs, Op
from moreau_compile.ops.expr import (
    Expression,
    compute_value,
    mentioned,
    split_fields,
    to_array,
    trace_inputs,
    visible_values,
)
from moreau_compile.ops.initializers import Weight, bounds_of
from moreau_compile.ops.recurrence import Recurrence, Unfolding
from moreau_compile.settings import Count, Name, Names, Positive, choice
from moreau_compile.structure import PyTree, Structure, ValueType


def _compute_state(text: str, values: Mapping[str, Any], context: Context, *address: str) -> jax.Array:
    """Return the value of a state's start or derivative, which must have no masked axis."""
    if any((value := compute_value(text, values, context, *address)).masks):
        remedy = "reduce the positions, as in mean(x, 0), or list the sequence in `along`"
        raise SpecError(f"'{text[:80]}' has a masked axis, which a state cannot have", remedy, *address)
    return to_array(value, context)


@OPS.add("ode")
class ODE(Recurrence):
    """Its output is the states side by side, in the order of `start`. An `expr` that reads it can name them."""

    arity: ClassVar[tuple[int, int | None]] = (0, None)
    takes_integers: ClassVar[bool] = True

    dt: Positive
    start: dict[Name, Expression]
    derivatives: dict[Name, Expression]
    length: Count | None = None
    """By default the length of the sequences in `along`."""
    integrator: Annotated[str, choice("euler", "rk4")] = "euler"
    substeps: Count = 1
    controls: dict[Name, Weight] = {}  # noqa: RUF012
    weights: dict[Name, Weight] = {}  # noqa: RUF012
    let: dict[Name, Expression] = {}  # noqa: RUF012
    along: Names = ()
    running_cost: Expression | None = None

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        if not self.start:
            raise SpecError("there is no state", "give each state a start, as in {theta: 0}", "start")
        for name in self.derivatives.keys() - self.start.keys():
            remedy = suggest(name, self.start) if len(self.derivatives) <= len(self.start) else "add it to `start`"
            raise SpecError(f"'{name}' has a derivative but no start", remedy, "derivatives", name)
        for name in self.start.keys() - self.derivatives.keys():
            raise SpecError(f"the state '{name}' has no derivative", "add it to `derivatives`", "start", name)
        seen = set(self.along)
        for section in ("start", "controls", "weights", "let"):
            for name in getattr(self, section):
                if name in seen or name == "t":
                    raise SpecError(f"'{name}' already means something in this ode", "rename it", section, name)
                seen.add(name)
        return self

    def reads(self) -> tuple[str, ...]:
        return self.along

    def free_names(self) -> tuple[str, ...]:
        own = {"t", *self.start, *self.controls, *self.weights, *self.let, *self.along}
        in_steps = mentioned([*self.derivatives.values(), *self.let.values(), self.running_cost or "0"])
        at_start = [name for name in mentioned(self.start.values()) if name not in self.weights]
        return (*at_start, *(name for name in in_steps if name not in own))

    def bounds(self) -> Mapping[str, tuple[float, float]]:
        return bounds_of(self.controls | self.weights)

    def steps(self, context: Context) -> int:
        lengths = {
            kind.shape[:1] for name, kind in zip(context.names, context.types, strict=True) if name in self.along
        }
        lengths |= {(self.length,)} if self.length else set()
        if not lengths:
            raise SpecError("'length' is missing", "give the number of steps, or a sequence to run `along`")
        context.require(len(lengths) == 1 and () not in lengths, f"sequences of {self.length or 'equally many'} steps")
        return lengths.pop()[0]

    def initial_weights(self, key: jax.Array, context: Context) -> PyTree:
        leading = dict.fromkeys(self.controls, (self.steps(context),))
        return {
            name: spec.draw(jax.random.fold_in(key, index), context.dtype, leading.get(name, ()))
            for index, (name, spec) in enumerate((self.controls | self.weights).items())
        }

    def first_states(self, weights: PyTree, inputs: Inputs, context: Context) -> dict[str, jax.Array]:
        values = visible_values(context.names, inputs, context)
        values |= {name: weights[name] for name in self.weights if name in weights}
        return {name: _compute_state(text, values, context, "start", name) for name, text in self.start.items()}

    def unfold(self, context: Context) -> Unfolding:
        weights = {name: jax.ShapeDtypeStruct(spec.shape, context.dtype) for name, spec in self.weights.items()}
        states = trace_inputs(
            lambda *arguments: jax.tree.map(jax.typeof, self.first_states(*arguments)), weights, context
        )
        fields = tuple((name, states[name].shape) for name in self.start)
        in_cost = self.dependencies(self.running_cost or "0")
        return Unfolding(
            start=Start(ode=self),
            cell=TimeStep(ode=self),
            carry=ValueType((sum(math.prod(shape) for _, shape in fields),), fields=fields),
            length=self.steps(context),
            along=self.along,
            timed=True,
            per_step=tuple(self.controls),
            start_has_weights=any(name in self.weights for name in mentioned(self.start.values())),
            cost=None if self.running_cost is None else RunningCost(ode=self),
            cost_weights=tuple(name for name in self.controls | self.weights if name in in_cost),
        )

    def propagate_masks(self, weights: PyTree, context: Context) -> Masks:
        # Tracing the expressions records the axes of the inputs that they align.
        loop = self.unfold(context)
        trace_inputs(loop.cell.forward, loop.one_step(weights), loop.cell_context(context))
        if loop.cost:
            trace_inputs(loop.cost.forward, {}, loop.cost_context(context, weights))
        return super().propagate_masks(weights, context)

    def dependencies(self, *expressions: str) -> set[str]:
        """The names that these expressions read, directly or through `let`."""
        needed = set(mentioned(expressions))
        for name, text in reversed(self.let.items()):
            needed |= set(mentioned([text])) if name in needed else set()
        return needed

    def moment(self, state: jax.Array, time: Any, fixed: Mapping[str, Any], context: Context, *wanted: str) -> Any:
        """Everything that the `wanted` expressions can name, at one state and time."""
        values = {"x": state, **fixed, "t": time, **split_fields(state, context.types[0].fields)}
        needed = self.dependencies(*wanted)
        for name, text in self.let.items():
            if name in needed:
                values[name] = compute_value(text, values, context, "let", name)
        return values


class _Part(Op):
    ode: ODE

    def unpack(self, inputs: Inputs, context: Context) -> tuple[jax.Array, jax.Array, dict[str, Any]]:
        """The state, the time at which the step begins, and the values that hold for the whole step."""
        state, step, *others = inputs
        fixed = visible_values(context.names[2:], others, replace(context, types=context.types[2:]))
        return state, step.astype(context.dtype) * self.ode.dt, fixed


class Start(_Part):
    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        return jnp.concatenate([state.ravel() for state in self.ode.first_states(weights, inputs, context).values()])

    @property
    def structure(self) -> Structure:
        return Structure(wiring=True)


class TimeStep(_Part):
    """One step of length `dt`, with the controls held."""

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        ode = self.ode
        state, start_time, fixed = self.unpack(inputs, context)
        dt = ode.dt / ode.substeps

        def velocity(at: jax.Array, time: jax.Array) -> jax.Array:
            values = ode.moment(at, time, fixed | weights, context, *ode.derivatives.values())
            rates = []
            for name, shape in context.types[0].fields:
                rate = _compute_state(ode.derivatives[name], values, context, "derivatives", name)
                if rate.shape != shape and rate.size != 1:
                    cause = f"the state '{name}' has shape {shape} but its derivative has shape {rate.shape}"
                    raise SpecError(cause, "give its start that shape, as in [0, 0]", "derivatives", name)
                rates.append(jnp.broadcast_to(rate.ravel(), math.prod(shape)))
            return jnp.concatenate(rates)

        def advance(substep: Any, at: jax.Array) -> jax.Array:
            time = start_time + dt * jnp.asarray(substep, at.dtype)
            first = velocity(at, time)
            if ode.integrator == "euler":
                return at + dt * first
            second = velocity(at + dt / 2 * first, time + dt / 2)
            third = velocity(at + dt / 2 * second, time + dt / 2)
            return at + dt / 6 * (first + 2 * second + 2 * third + velocity(at + dt * third, time + dt))

        return advance(0, state) if ode.substeps == 1 else jax.lax.fori_loop(0, ode.substeps, advance, state)

    @property
    def structure(self) -> Structure:
        return Structure(carry=True)


class RunningCost(_Part):
    """The cost of a step's controls and of the state that they lead to, at the time of that state."""

    def forward(self, weights: PyTree, inputs: Inputs, context: Context) -> jax.Array:
        state, start_time, fixed = self.unpack(inputs, context)
        cost = self.ode.running_cost or "0"
        values = self.ode.moment(state, start_time + self.ode.dt, fixed, context, cost)
        return to_array(compute_value(cost, values, context, "running_cost"), context)
