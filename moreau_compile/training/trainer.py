"""The compiled functions of a run, with its data on the device. One trainer serves many runs."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moreau_compile.compiler.initialise import initial_weights
from moreau_compile.compiler.lowering import Arguments, Lowering
from moreau_compile.data import Dataset, load_dataset
from moreau_compile.errors import SpecError, inside
from moreau_compile.graph.graph import Graph
from moreau_compile.structure import PyTree
from moreau_compile.training.batch_statistics import weight_running_statistics
from moreau_compile.training.batches import PADDING
from moreau_compile.training.compiled import Compiled
from moreau_compile.training.course import Course, batches_of, optimizer_of, train_of
from moreau_compile.training.devices import Devices
from moreau_compile.training.evaluation import Evaluator
from moreau_compile.training.feeder import Feeder, Stretch
from moreau_compile.training.metrics import validate_monitor
from moreau_compile.training.skeleton import model_skeleton, optimizer_skeleton
from moreau_compile.training.step import RUNNING, Numbers, State, Stepper
from moreau_compile.training.user_code import holds_user_code, traced_digest


class Controls(NamedTuple):
    """What tells one run of a trainer from another."""

    numbers: Numbers
    seed: Any
    ceiling: Any
    """A loss above this has diverged."""


class Advance(NamedTuple):
    """What one dispatch did."""

    step: int
    code: int
    """A position in `STATUSES`."""
    history: np.ndarray
    """A row for each step taken: its loss, its α, and then each of `Trainer.solvers`' iterations and residual."""


def skeleton(graph: Graph) -> Any:
    train = train_of(graph)
    feeding = graph.sections.get("data"), train.batch_size, train.devices, train.tol is None
    return model_skeleton(graph), optimizer_skeleton(optimizer_of(graph)), feeding


def dataset_of(graph: Graph) -> Dataset | None:
    if "data" in graph.sections:
        return load_dataset(graph.sections["data"], graph)  # type: ignore[arg-type]
    if graph.given:
        remedy = "add a `data` section, or pass arrays to mc.run as data="
        raise SpecError(f"nothing feeds the inputs {', '.join(graph.given)}", remedy, "inputs")
    return None


class Trainer:
    def __init__(self, graph: Graph, dataset: Dataset | None) -> None:
        self.dataset, self._skeleton, self._nodes = dataset, skeleton(graph), list(graph.placed.values())
        self.lowering, self._holds_user_code = Lowering(graph, shortcuts=True), holds_user_code(graph)
        self.stepper = Stepper(self.lowering, optimizer_of(graph))
        self.batches = batches_of(graph, dataset)
        with inside("train"):
            self.devices = Devices(train_of(graph).devices)
        self.feeder = Feeder(dataset.train if dataset else None, self.batches, self.devices)
        self.evaluate = Evaluator(self.lowering, dataset, self.batches.size, self.devices)
        self.solvers: list[str] = []
        """The blocks that are solved by iteration. They are known once the loop is compiled."""
        self.start = Compiled(self._start, self.devices)
        self.restart = Compiled(self._restart, self.devices)
        self.loop = Compiled(self._loop, self.devices, donates_first=True)

    def fits(self, graph: Graph) -> bool:
        """Whether `graph` differs from this trainer's in nothing that needs a new compile or other data."""
        return skeleton(graph) == self._skeleton

    @property
    def compile_seconds(self) -> float:
        return sum(each.seconds for each in (self.start, self.restart, self.loop, self.evaluate.compiled))

    @cached_property
    def code(self) -> str | None:
        """A digest of what the graph computes, if it holds code of the user's, which can change under one spec."""

        def computed(batch: dict[str, Any], seed: Any, settings: dict[str, Any]) -> PyTree:
            weights = initial_weights(self._nodes, jax.random.key(seed), self.lowering.layout.dtype)
            given = Arguments(weights, *self._varied(batch, seed, 0), self.lowering.initial_buffers(), None, settings)
            return self.lowering.apply(given), self.lowering.evaluate(given, training=False)[0]

        if not self._holds_user_code:
            return None
        batch = self.dataset.train.take(slice(self.batches.size)) if self.dataset else {}
        return traced_digest(computed, batch, np.uint32(0), jax.tree.map(self.real, self.lowering.settings))

    def course(self, graph: Graph) -> Course:
        train = train_of(graph)
        batches_of(graph, self.dataset)
        validate_monitor(train.monitor, getattr(self.evaluate.metrics, "names", ()))
        return Course.of(train, self.batches, self.dataset)

    def controls(self, graph: Graph, course: Course) -> Controls:
        """The numbers of a graph that `fits`, on the device."""
        stepper = Stepper(Lowering(graph, shortcuts=True), optimizer_of(graph))
        numbers = stepper.numbers(course.steps, course.train.tol)
        numbers = jax.tree.map(self.real, numbers)._replace(steps=np.int32(course.steps))
        return self.devices.put(Controls(numbers, np.uint32(course.train.seed), self.real(np.inf)))

    def real(self, value: float) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray(value, self.lowering.layout.dtype)

    def prepare(self, state: State, controls: Controls, course: Course, step: int) -> None:
        """Compile the loop, so that no step's time includes that."""
        self.loop.compile(state, controls, self.feeder.at(step, course.train.seed, course.steps), np.int32(step))

    def advance(self, state: State, controls: Controls, course: Course, first: int, last: int) -> tuple[State, Advance]:
        """One dispatch, which uses `state` up. It ends early at a failure, on convergence, or with its stretch."""
        length = self.feeder.length
        stretch = self.feeder.at(first, course.train.seed, course.steps)
        state, *outcome = self.loop(state, controls, stretch, np.int32(min(last, first - first % length + length)))
        step, code, history = map(np.asarray, (state.step, *outcome))
        return state, Advance(int(step), int(code), history[first % length :][: int(step) - first].astype(np.float64))

    def arguments(self, state: State, controls: Controls) -> Arguments:
        """What the next step would pass to the program, for a closer look at it."""
        state, controls = jax.device_get((state._replace(optimizer=None), controls))
        batch, mask = {}, None
        if self.dataset:
            (rows,) = self.batches.order(int(controls.seed), int(state.step), int(state.step) + 1)
            batch, mask = self.dataset.train.take(np.maximum(rows, 0)), rows != PADDING
        batch, key = self._varied(batch, controls.seed, state.step)
        settings = controls.numbers.settings | ({"alpha": state.alpha} if self.stepper.adapts_alpha else {})
        return Arguments(state.weights, batch, key, state.buffers, mask if self.batches.is_padded else None, settings)

    def _start(self, controls: Controls) -> State:
        weights = initial_weights(self._nodes, jax.random.key(controls.seed), self.lowering.layout.dtype)
        return self.stepper.init(weights, controls.numbers)

    def _restart(self, controls: Controls, weights: PyTree, buffers: PyTree) -> State:
        return self.stepper.init(weights, controls.numbers, buffers)

    def _varied(self, batch: dict[str, Any], seed: Any, step: Any) -> tuple[dict[str, Any], jax.Array]:
        """A step's batch after flips and crops, and the key for its random nodes."""
        for_data, for_nodes = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))
        augment = self.dataset and self.dataset.augment
        return augment(batch, for_data) if augment else batch, for_nodes

    def _step(self, state: State, controls: Controls, stretch: Stretch) -> tuple[State, jax.Array, jax.Array]:
        batch, mask = self.feeder.batch(stretch, self._place(state))
        batch, key = self._varied(batch, controls.seed, state.step)
        new, progress = self.stepper.step(state, batch, controls.numbers, key, mask)
        buffers = weight_running_statistics(self.lowering.layout, self.batches, mask, state.buffers, new.buffers)
        new = new._replace(buffers=buffers)
        self.solvers = list(progress.reports)
        code = self.stepper.code(progress, controls.ceiling)
        row = [progress.loss, state.alpha, *(entry for report in progress.reports.values() for entry in report[:2])]
        return self.devices.whole(new), code, jnp.array(row, state.loss.dtype)

    def _place(self, state: State) -> jax.Array:
        """Unsigned, so that no code is made for negative indices."""
        return state.step.astype(jnp.uint32) % jnp.uint32(self.feeder.length)

    def _loop(self, state: State, controls: Controls, stretch: Stretch, last: jax.Array) -> PyTree:
        # The history's width is known only from tracing the step. Under `jit` the loop reuses that trace.
        step = jax.jit(self._step, inline=True)
        row = step.eval_shape(state, controls, stretch)[2]

        def unfinished(loop: tuple[State, jax.Array, jax.Array]) -> jax.Array:
            state, code, _ = loop
            return (code == RUNNING) & (state.step < last)

        def advance(loop: tuple[State, jax.Array, jax.Array]) -> tuple[State, jax.Array, jax.Array]:
            state, _, history = loop
            new, code, row = step(state, controls, stretch)
            return new, code, jax.lax.dynamic_update_index_in_dim(history, row, self._place(state), 0)

        history = jnp.zeros((self.feeder.length, *row.shape), row.dtype)
        return jax.lax.while_loop(unfinished, advance, (state, jnp.int32(RUNNING), history))
