"""A compiled graph, as users call it."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import jax

from moreau_compile.compiler.alpha_sign import validate_cotangent
from moreau_compile.compiler.diagnosis import diagnose, unbounded
from moreau_compile.compiler.initialise import initial_weights
from moreau_compile.compiler.lowering import Arguments, Lowering, Result
from moreau_compile.compiler.sharding import apply_to_whole_batch, prepare_shard, require_whole_batch, use_auto_axes
from moreau_compile.errors import RunError, SpecError, inside
from moreau_compile.graph.graph import Graph
from moreau_compile.report.explain import explain, written_ops
from moreau_compile.settings import count, non_negative
from moreau_compile.structure import PyTree
from moreau_compile.training.optimizer import Optimizer
from moreau_compile.training.settings import DEFAULT_STEPS, Train
from moreau_compile.training.solve import Solution, solve
from moreau_compile.training.step import Stepper
from moreau_compile.training.updates import apply_updates

Batch = Mapping[str, Any] | None


def compile(graph: Graph, *, shortcuts: bool = True) -> Program:
    """Lower a graph to JAX functions. Without `shortcuts` every rule goes through the generic solvers."""
    if not isinstance(graph, Graph):
        raise SpecError(f"compile needs a graph, not {type(graph).__name__}", "read a spec with mc.load or mc.loads")
    return Program(graph, shortcuts)


def _arguments(weights: PyTree, batch: Batch, more: Mapping[str, Any]) -> Arguments:
    for name in more.keys() - Arguments._fields[2:]:
        raise TypeError(f"unexpected argument '{name}'; a program takes {', '.join(Arguments._fields[2:])}")
    return Arguments(weights, {} if batch is None else batch, **more)


def _read(name: str, reader: Callable[[Any], Any], value: Any) -> Any:
    """A checked number. One that is absent, or may be traced, passes as it is."""
    with inside(about=name):
        return value if value is None or isinstance(value, jax.Array) else reader(value)


class Program:
    """Every call is jitted, and is a view of `apply`.

    Besides the weights and the batch each takes, by keyword: `key`, for random nodes; `buffers`, the running
    statistics and kept factors; `mask`, which marks the real rows; and `settings`, new values for any of
    `program.settings`, which cause no new compile.
    """

    def __init__(self, graph: Graph, shortcuts: bool = True) -> None:
        self.lowering = lowering = Lowering(graph, shortcuts)
        self._ops = written_ops(graph)
        self._optimizer: Any = graph.sections.get("optimizer", {})
        self._train = Train.read(graph.sections.get("train", {}))
        self._init = jax.jit(partial(initial_weights, list(graph.placed.values()), dtype=graph.method.dtype))

        def compute_output(arguments: Arguments) -> jax.Array:
            return lowering.output(prepare_shard(lowering, arguments, training=False, uses_rules=False))

        def compute_objective(arguments: Arguments, *, training: bool) -> jax.Array:
            arguments = prepare_shard(lowering, arguments, training=training, uses_rules=False)
            return lowering.evaluate(arguments, training)[0]

        def compute_loss(arguments: Arguments) -> jax.Array:
            return lowering.loss(prepare_shard(lowering, arguments, training=True, uses_rules=True))

        self._output = jax.jit(use_auto_axes(compute_output, is_per_row=True))
        self._objective = jax.jit(use_auto_axes(compute_objective), static_argnames="training")
        self._loss = jax.jit(use_auto_axes(compute_loss))
        self._apply = jax.jit(use_auto_axes(partial(apply_to_whole_batch, lowering)))

    def _read_arguments(self, weights: PyTree, batch: Batch, more: Mapping[str, Any]) -> Arguments:
        arguments = _arguments(weights, batch, more)
        self.lowering.validate_settings(arguments.settings)
        return arguments

    @property
    def settings(self) -> dict[str, float]:
        """α and each rule's numbers, by name."""
        return dict(self.lowering.settings)

    def init(self, key: jax.Array) -> PyTree:
        """The first weights, by node. Tied nodes hold none."""
        self.lowering.check_precision()
        return self._init(key)

    def init_buffers(self) -> dict[str, PyTree]:
        return self.lowering.initial_buffers()

    def forward(self, weights: PyTree, batch: Batch = None, **more: Any) -> jax.Array:
        """The last node's output, in evaluation mode."""
        return self._output(_arguments(weights, batch, more))

    def objective(self, weights: PyTree, batch: Batch = None, *, training: bool = True, **more: Any) -> jax.Array:
        """F, as an ordinary function with true derivatives of every order."""
        return self._objective(_arguments(weights, batch, more), training=training)

    def loss(self, weights: PyTree, batch: Batch = None, **more: Any) -> jax.Array:
        """F, as a function of which `jax.grad` returns the directions."""
        loss = self._loss(self._read_arguments(weights, batch, more))
        return validate_cotangent(loss) if self.lowering.needs_positive_alpha else loss

    def apply(self, weights: PyTree, batch: Batch = None, **more: Any) -> Result:
        """The general call. It never raises for a failed solve: that shows in the result's `reports`."""
        return self._apply(self._read_arguments(weights, batch, more))

    def value_and_directions(self, weights: PyTree, batch: Batch = None, **more: Any) -> tuple[jax.Array, PyTree]:
        """F and the directions. A subproblem with no minimiser raises `RunError`, or gives NaN under `jit`."""
        given = self._read_arguments(weights, batch, more)
        result = self._apply(given)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(result.reports))
        if not is_traced and (failure := unbounded(result.reports)):
            raise RunError(diagnose(self.lowering, given) or failure)
        return result.loss, result.directions

    def diagnose(self, weights: PyTree, batch: Batch = None, **more: Any) -> str | None:
        """The first node at which a step on this batch fails, with the cause and a remedy; None if none does."""
        return diagnose(self.lowering, _arguments(weights, batch, more))

    def apply_updates(self, weights: PyTree, updates: PyTree) -> PyTree:
        """Like `optax.apply_updates`, but it honours each node's `rate`, `frozen` and `bounds`."""
        return apply_updates(self.lowering.layout, weights, self.lowering.layout.by_owner(updates))

    @cached_property
    def stepper(self) -> Stepper:
        """One step with the spec's optimizer."""
        return Stepper(self.lowering, Optimizer.read(self._optimizer))

    @cached_property
    def _solve(self) -> Any:
        # The optimizer's numbers are constants here: passing each one costs as much as a step of a small problem.
        def run(given: Arguments, steps: Any, tol: Any) -> Solution:
            given = require_whole_batch(self.lowering, given)
            numbers = self.stepper.numbers(steps, self._train.tol if tol is None else tol)
            return solve(self.stepper, given, numbers._replace(settings=self.lowering.numbers(given.settings)))

        return jax.jit(use_auto_axes(run))

    def solve(
        self, weights: PyTree, batch: Batch = None, steps: int | None = None, tol: float | None = None, **more: Any
    ) -> Solution:
        """Take up to `steps` steps from `weights`, all on this batch, in one compiled loop."""
        if steps is None:
            steps = self._train.steps or self._train.epochs or DEFAULT_STEPS
        return self._solve(
            self._read_arguments(weights, batch, more), _read("steps", count, steps), _read("tol", non_negative, tol)
        )

    def explain(self, batch_size: int | None = None) -> str:
        """For each node: its shape, its rules, how each is computed and why, and the cost relative to `gbp`."""
        return explain(self.lowering, self._ops, _read("batch_size", count, batch_size) or self._train.batch_size)
