"""One training step as a pure function. Every loop, from `program.solve` to `run`, repeats this one."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from moreau_compile.arrays import select
from moreau_compile.compiler.lowering import Arguments, Lowering, Result
from moreau_compile.compiler.oracles import ORACLE
from moreau_compile.errors import SpecError
from moreau_compile.graph.method import Backprop
from moreau_compile.solvers import Report
from moreau_compile.structure import PyTree
from moreau_compile.training.auto_alpha import compute_next_alpha, limit_alpha
from moreau_compile.training.muon import find_hidden_kernels
from moreau_compile.training.optimality import Analysis, OptimalityTest
from moreau_compile.training.optimizer import Optimizer
from moreau_compile.training.updates import apply_updates, select_trained

DEFAULT_TOLERANCE = 1e-10
STATUSES = ("max_steps", "converged", "diverged", "unbounded")
RUNNING, CONVERGED, DIVERGED, UNBOUNDED = range(len(STATUSES))


class Numbers(NamedTuple):
    """Everything that may change without a new compile."""

    settings: dict[str, Any]
    optimizer: dict[str, Any]
    steps: Any
    """The length of the run, for the schedule."""
    tol: Any
    """None where the run has no convergence test."""


class State(NamedTuple):
    weights: PyTree
    optimizer: PyTree
    buffers: dict[str, PyTree]
    step: jax.Array
    alpha: jax.Array
    """The current α of `alpha: auto`, relative to `scales`."""
    loss: jax.Array
    """The last step's loss, before its update."""
    change: jax.Array
    """How much the cost last changed, less its rounding error."""
    scales: jax.Array | None
    """Under `alpha: auto`, the scale of each trained weight, flattened, from the last analysis."""


class Progress(NamedTuple):
    """What one step says about itself."""

    loss: jax.Array
    """Before the update."""
    reports: dict[str, Report]
    converged: jax.Array
    """It means something only where every step sees the same batch."""


@dataclass(frozen=True)
class Stepper:
    lowering: Lowering
    optimizer: Optimizer

    def __post_init__(self) -> None:
        self.optimizer.validate_schedule()
        if self.adapts_alpha and (self.optimizer.name != "sgd" or self.optimizer.weight_decay):
            cause = (
                "`alpha: auto` shrinks α until a step lowers the cost, but this optimizer's step does not shrink too"
            )
            raise SpecError(cause, "use `sgd` without weight_decay, or give alpha a number", "optimizer")

    @property
    def adapts_alpha(self) -> bool:
        return self.lowering.method.alpha == "auto"

    def numbers(self, steps: int, tol: float | None = None) -> Numbers:
        if tol is None and self.adapts_alpha:
            tol = DEFAULT_TOLERANCE
        return Numbers(dict(self.lowering.settings), self.optimizer.numbers, steps, tol)

    @cached_property
    def _optimality(self) -> OptimalityTest:
        return OptimalityTest(self.lowering)

    @cached_property
    def _muon_axes(self) -> PyTree:
        layout = self.lowering.layout
        return find_hidden_kernels(layout, layout.by_owner(self.lowering.shapes))

    def _build_transformation(self, numbers: Numbers, step: Any) -> optax.GradientTransformation:
        muon_axes = self._muon_axes if self.optimizer.name == "muon" else None
        return self.optimizer.at_step(numbers.optimizer, step, numbers.steps, self.lowering.layout.dtype, muon_axes)

    def init(self, weights: PyTree, numbers: Numbers, buffers: Mapping[str, PyTree] | None = None) -> State:
        dtype = self.lowering.layout.dtype
        weights = self.lowering.checked(weights)
        memory = self._build_transformation(numbers, 0).init(select_trained(self.lowering.layout, weights))
        alpha, loss, change = (jnp.array(value, dtype) for value in (numbers.settings["alpha"], jnp.inf, jnp.inf))
        buffers = self.lowering.initial_buffers() | dict(buffers or {})
        scales = self._optimality.make_unit_scales() if self.adapts_alpha else None
        return State(weights, memory, buffers, jnp.int32(0), alpha, loss, change, scales)

    def step(
        self, state: State, batch: Mapping[str, Any], numbers: Numbers, key: Any = None, mask: Any = None
    ) -> tuple[State, Progress]:
        """Take one step on `batch`. `key` is this step's own, and `mask` marks the valid rows of a padded batch."""
        arguments = Arguments(state.weights, batch, key, state.buffers, mask, numbers.settings)
        if numbers.tol is None:
            is_converged = jnp.array(False)
            result = self.lowering.apply(arguments)
            new = self._update(state, result, numbers)
        else:
            take_step = self._take_adaptive_step if self.adapts_alpha else self._take_fixed_step
            # Costs are compared to within the dtype's rounding error, which a GPU's default products exceed.
            with jax.default_matmul_precision("highest"):
                analysis = self._analyse(state, arguments, numbers.tol)
                analysed = state._replace(weights=analysis.weights)
                new, result = take_step(analysed, analysis, arguments._replace(weights=analysis.weights), numbers)
            # The test was of the weights before this step.
            is_converged, new = analysis.is_converged, select(analysis.is_converged, state, new)
        return new._replace(step=state.step + 1, loss=result.loss), Progress(result.loss, result.reports, is_converged)

    def _analyse(self, state: State, arguments: Arguments, tol: Any) -> Analysis:
        """Test for convergence and update the scales, on the steps where that is worth its Hessian products."""
        optimality, step = self._optimality, state.step
        # On a long plateau the test runs ever more rarely. The stride varies, so that no cycle of α escapes it.
        stride = 1 + step // 32
        is_due = (step > 0) & ~(state.change > tol * jnp.abs(state.loss)) & (step % stride == 0)
        if self.adapts_alpha:
            # The scales are renewed whenever the step count doubles. A single scale matters less, as α adapts to it.
            is_due |= (step & (step - 1) == 0) & ((step == 0) | (step >= 16) | (optimality.group_count > 1))

        def run_analysis(loop: tuple[jax.Array, Analysis]) -> tuple[jax.Array, Analysis]:
            weights, scales, *_ = loop[1]
            return jnp.array(False), optimality.analyse(arguments._replace(weights=weights), scales, tol)

        scales = optimality.make_unit_scales() if state.scales is None else state.scales
        # Unlike `cond`, a loop of at most one iteration is skipped under `vmap` when no instance needs it.
        first = is_due, Analysis(state.weights, scales, jnp.array(False), jnp.array(False))
        return jax.lax.while_loop(lambda loop: loop[0], run_analysis, first)[1]

    def _update(self, state: State, result: Result, numbers: Numbers) -> State:
        layout = self.lowering.layout
        directions, weights = select_trained(layout, result.directions), select_trained(layout, state.weights)
        transformation = self._build_transformation(numbers, state.step)
        updates, opt_state = transformation.update(directions, state.optimizer, weights)
        weights = apply_updates(layout, state.weights, updates)
        return state._replace(weights=weights, optimizer=opt_state, buffers=result.buffers)

    def _take_fixed_step(
        self, state: State, _: Analysis, arguments: Arguments, numbers: Numbers
    ) -> tuple[State, Result]:
        result = self.lowering.apply(arguments)
        new = self._update(state, result, numbers)
        change = jnp.abs(result.loss - state.loss) - jnp.finfo(result.loss.dtype).eps * jnp.abs(result.loss)
        return new._replace(change=change), result

    def _apply_scaled(self, arguments: Arguments, alpha: jax.Array, scales: jax.Array) -> Result:
        """Return the directions for the weights divided by `scales`, in the weights' own units."""
        lowering, layout, settings = self.lowering, self.lowering.layout, dict(arguments.settings or {})
        if not self._optimality.has_scaled_steps:
            return lowering.apply(arguments._replace(settings=settings | {"alpha": alpha * scales[0] * scales[0]}))
        result = lowering.apply(arguments._replace(settings=settings | {"alpha": alpha}), scales)
        if not isinstance(lowering.method.oracle, Backprop):
            return result
        gradient, unflatten = ravel_pytree(select_trained(layout, result.directions))
        directions = layout.by_owner(result.directions) | unflatten(gradient * scales * scales)
        return result._replace(directions=layout.nested(directions))

    def _take_adaptive_step(
        self, state: State, analysis: Analysis, arguments: Arguments, numbers: Numbers
    ) -> tuple[State, Result]:
        """Undo a step that raises the cost, and choose the next α."""
        assert state.scales is not None
        old_scales = jnp.where(state.step == 0, analysis.scales, state.scales)
        alpha = limit_alpha(state.alpha, old_scales / analysis.scales, analysis.is_concave)
        state = state._replace(scales=analysis.scales)
        result = self._apply_scaled(arguments, alpha, analysis.scales)
        new = self._update(state, result, numbers)
        cost, tape = self.lowering.evaluate(arguments._replace(weights=new.weights), training=True)
        rounding_error = self._optimality.estimate_rounding_error(cost, tape, new.weights, analysis.scales)
        # The margin lets α settle on steps that are still needed to pass the convergence test.
        change, is_accepted = jnp.abs(cost - result.loss) - rounding_error / 4, cost <= result.loss
        alpha = compute_next_alpha(alpha, is_accepted, change, state.change, result.reports.get(ORACLE))
        # The momentum is reset too: if that is what raises the cost, no α would ever help.
        trained = select_trained(self.lowering.layout, state.weights)
        undone = state._replace(optimizer=self._build_transformation(numbers, state.step).init(trained))
        # A change of zero makes the next step repeat the analysis, until the cost is convex again.
        change = jnp.where(analysis.is_concave, 0, change)
        return select(is_accepted, new, undone)._replace(alpha=alpha, change=change), result

    def code(self, progress: Progress, ceiling: Any = jnp.inf) -> jax.Array:
        """Whether a loop should go on after this step. A loss above `ceiling` has diverged."""
        code = jnp.where(progress.converged, CONVERGED, RUNNING)
        # `alpha: auto` undoes such a step and tries a smaller α.
        if progress.reports and not self.adapts_alpha:
            code = jnp.where(jnp.array([r.unbounded for r in progress.reports.values()]).any(), UNBOUNDED, code)
        return jnp.where(jnp.isfinite(progress.loss) & (progress.loss <= ceiling), code, DIVERGED).astype(jnp.int32)
