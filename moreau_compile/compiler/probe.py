"""A closer look at one step, for the report. It is compiled apart from training, which it cannot change."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from moreau_compile.compiler.forward import forward
from moreau_compile.compiler.layout import Layout, Loop, Step, note
from moreau_compile.compiler.lowering import Arguments, Lowering
from moreau_compile.ops.losses import Loss
from moreau_compile.ops.ode import TimeStep
from moreau_compile.structure import PyTree


class Sample(NamedTuple):
    costates: dict[str, PyTree]
    """By node: its co-states, and which of their rows are real."""
    directions: dict[str, PyTree]
    gradients: dict[str, PyTree]
    paths: dict[str, jax.Array]
    """For the first example: the start, results and elements of each loop in `dynamics`, and any target for them."""


class Probed(NamedTuple):
    nodes: dict[str, dict[str, float]]
    """By node: the root mean square of an example's co-state norm, and the degrees between the direction of its
    weights and their gradient. A zero direction or gradient has no angle."""
    paths: dict[str, Any]


def quick_compile() -> dict[str, Any]:
    """XLA's options for code that runs only a few times."""
    return {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}


def dynamics(layout: Layout) -> list[tuple[Loop, Step]]:
    """The loops whose states are worth drawing, each with its last step: every ode, and any loop of a graph that has
    no inputs and so is a control problem."""
    steps = {step.key: step for step in layout.steps}
    loops = [(loop, steps[loop.result]) for loop in layout.stages if isinstance(loop, Loop) and loop.result in steps]
    return [(loop, last) for loop, last in loops if isinstance(last.op, TimeStep) or not layout.inputs]


def sample(lowering: Lowering, given: Arguments) -> Sample:
    layout = lowering.layout
    weights, feed = lowering.prepare(given, layout.stages, training=True)
    trained = {key: own for key, own in weights.items() if layout.trains(key)}
    gradients, tape = jax.grad(lambda moved: forward(layout, weights | moved, feed, True), has_aux=True)(trained)
    outcome = lowering.oracle(weights, tape, lowering.numbers(given.settings))
    # A recurrence is several steps under one label, and the one inside its loop speaks for it.
    costates = {
        step.label: (outcome.costates[step.key], tape[step.rows])
        for step in sorted(layout.steps, key=lambda step: len(step.loops))
        if step.key in outcome.costates and step.coefficient is None and not step.reads_weight
    }
    paths: dict[str, jax.Array] = {}
    for loop, _ in dynamics(layout):
        paths |= {loop.start: tape[loop.start][0]} | {key: tape[key][:, 0] for key in (loop.result, *loop.along)}
        for term in layout.terms:
            if isinstance(term.op, Loss) and term.inputs[0] == loop.key and loop.emits_all and not term.mask_sources:
                paths[note(loop.key, "target")] = tape[term.inputs[-1]][0]
    return Sample(costates, {key: outcome.directions[key] for key in trained}, gradients, paths)


@np.errstate(all="ignore")
def _inner(left: PyTree, right: PyTree) -> float:
    """In float64 on the host, where a vanishing co-state does not underflow and nothing needs compiling."""
    pairs: Iterable[tuple[PyTree, PyTree]] = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return float(sum(np.einsum("i,i", np.ravel(a), np.ravel(b), dtype=np.float64) for a, b in pairs))


def measured(layout: Layout, found: Sample) -> Probed:
    nodes: dict[str, dict[str, float]] = {step.label: {} for step in layout.steps}
    for name, (costates, rows) in found.costates.items():
        nodes[name]["costate_norm"] = math.sqrt(_inner(costates, costates) / max(int(rows.sum()), 1))
    for name, direction in found.directions.items():
        gradient = found.gradients[name]
        if 0 < (lengths := math.sqrt(_inner(direction, direction) * _inner(gradient, gradient))) < math.inf:
            cosine = np.clip(_inner(direction, gradient) / lengths, -1, 1)
            nodes.setdefault(name, {})["angle"] = math.degrees(math.acos(cosine))
    return Probed({name: measures for name, measures in nodes.items() if measures}, found.paths)
