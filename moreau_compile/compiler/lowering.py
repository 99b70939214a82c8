"""A graph as JAX functions: the one general call, and the views of it that need no backward pass."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from moreau_compile.compiler.alpha_sign import MAXIMIZE_HINT, NEGATIVE_ALPHA
from moreau_compile.compiler.backward import Outcome, backward
from moreau_compile.compiler.call import Tape
from moreau_compile.compiler.feed import checked_weights, initial_buffers, make_feed
from moreau_compile.compiler.forward import forward, run
from moreau_compile.compiler.layout import ROWS, Stage, note, reads_of, steps_in
from moreau_compile.compiler.oracles import moreau_gradient
from moreau_compile.compiler.plan import Plan, make_plan
from moreau_compile.compiler.unfold import unfold
from moreau_compile.errors import SpecError, suggest
from moreau_compile.graph.graph import Graph
from moreau_compile.graph.method import Backprop, Direct, Dual
from moreau_compile.rules import IterativeRule
from moreau_compile.solvers import Report
from moreau_compile.structure import PyTree

FIRST_ALPHA = 1.0
"""What `alpha: auto` means for a single call."""


class Result(NamedTuple):
    """What the general call returns."""

    loss: jax.Array
    directions: PyTree
    buffers: dict[str, PyTree]
    reports: dict[str, Report]
    """For each block that was solved by iteration, the worst case over its examples and steps."""


class Arguments(NamedTuple):
    weights: PyTree
    batch: Mapping[str, Any]
    key: Any = None
    buffers: Mapping[str, PyTree] | None = None
    mask: Any = None
    settings: Mapping[str, Any] | None = None


class Lowering:
    """Holds no reference to the graph, so adding nodes later changes no program."""

    def __init__(self, graph: Graph, shortcuts: bool) -> None:
        graph.check()
        self.method, self.shapes, self.layout = graph.method, graph.weight_shapes(), unfold(graph)
        self.plan = cache(lambda batch_size: make_plan(self.layout, batch_size, shortcuts))
        alpha = FIRST_ALPHA if self.method.alpha == "auto" else self.method.alpha
        self.settings: dict[str, float] = {"alpha": alpha}
        for site, _ in self.plan(1).choices:
            self.settings |= site.settings
        self._positive_settings = {
            name for site, _ in self.plan(1).choices if isinstance(site.rule, IterativeRule) for name in site.settings
        }
        # With `gbp` on every term, a negative α is the same method applied to −F.
        self.needs_positive_alpha = not isinstance(self.method.oracle, Backprop) or any(
            site.step.coefficient is not None and not strategy.is_gradient for site, strategy in self.plan(1).choices
        )
        self.check_precision()

    def check_precision(self) -> None:
        if self.layout.dtype == "float64" and jax.dtypes.canonicalize_dtype("float64") != "float64":
            remedy = 'call jax.config.update("jax_enable_x64", True) first, or set JAX_ENABLE_X64=1'
            raise SpecError("the graph is float64 but JAX's 64-bit mode is off", remedy, "dtype")

    def checked(self, weights: PyTree) -> PyTree:
        self.check_precision()
        return checked_weights(weights, self.shapes, self.layout.dtype)

    def initial_buffers(self) -> dict[str, PyTree]:
        return initial_buffers(self.layout) | self._first_kept()

    def _first_kept(self) -> dict[str, PyTree]:
        choices = self.plan(1).weights if isinstance(self.method.oracle, Backprop) else []
        return {site.name: strategy.first_kept(site) for site, strategy in choices if strategy.first_kept}

    def leading_to(self, keys: set[str]) -> list[Stage]:
        """The stages that these values need."""
        needed, stages = set(keys), []
        for stage in reversed(self.layout.stages):
            if stage.key in needed:
                needed.update(reads_of([stage]))
                stages.append(stage)
        return stages[::-1]

    def prepare(self, given: Arguments, stages: list[Stage], training: bool) -> tuple[dict[str, PyTree], Tape]:
        """The weights by owner and the feed; or an error that says what else the graph needs."""
        layout, steps = self.layout, list(steps_in(stages))
        weights, buffers = layout.by_owner(self.checked(given.weights)), self.initial_buffers()
        for step in steps:
            if training and given.key is None and step.op.structure.random:
                raise SpecError(f"node '{step.label}' is random while training", "pass key=jax.random.key(…)")
            is_frozen = step.weights_key is not None and not layout.trains(step.weights_key)
            if (is_frozen or not training) and step.key in buffers and step.key not in (given.buffers or ()):
                remedy = "pass buffers=, from program.init_buffers() or as program.apply last returned them"
                raise SpecError(f"node '{step.label}' needs its running statistics", remedy)
        needed = set(reads_of(stages))
        needed |= {kind.mask for name, kind in layout.inputs.items() if name in needed and kind.mask}
        buffers |= given.buffers or {}
        kept = {note(name, "kept"): buffers.pop(name) for name in self._first_kept()}
        return weights, make_feed(layout, given.batch, needed, given.key, buffers, given.mask) | kept

    def numbers(self, settings: Mapping[str, Any] | None) -> dict[str, Any]:
        for name in (settings or {}).keys() - self.settings.keys():
            raise SpecError(f"there is no setting '{name}'", suggest(name, self.settings))
        return self.settings | {name: jnp.asarray(value, self.layout.dtype) for name, value in (settings or {}).items()}

    def validate_settings(self, settings: Mapping[str, Any] | None) -> None:
        """Raise `SpecError` for a value in `settings` that is out of range. Traced values cannot be checked."""
        for name, value in (settings or {}).items():
            if isinstance(value, jax.core.Tracer):
                continue
            if name == "alpha" and self.needs_positive_alpha and value < 0:
                raise SpecError(NEGATIVE_ALPHA, MAXIMIZE_HINT, "settings", name)
            if name in self._positive_settings and value <= 0:
                raise SpecError(f"the setting '{name}' is {value}", "pass a number greater than 0", "settings")

    def output(self, given: Arguments) -> jax.Array:
        stages = self.leading_to({self.layout.output})
        weights, feed = self.prepare(given, stages, training=False)
        output = run(self.layout, stages, weights, feed, training=False)[self.layout.output]
        return output if self.layout.inputs else output[0]

    def evaluate(self, given: Arguments, training: bool) -> tuple[jax.Array, Tape]:
        return forward(self.layout, *self.prepare(given, self.layout.stages, training), training)

    def oracle(
        self, weights: Mapping[str, PyTree], tape: Tape, settings: Mapping[str, Any], scales: jax.Array | None = None
    ) -> Outcome:
        """The directions of all weights: zeros for those that are frozen or that the objective does not read."""
        plan: Plan = self.plan(len(tape[ROWS]))
        if self.needs_positive_alpha:
            alpha = jnp.asarray(settings["alpha"], self.layout.dtype)
            settings = {**settings, "alpha": jnp.where(alpha < 0, jnp.nan, alpha)}
        if isinstance(self.method.oracle, Direct | Dual):
            outcome = moreau_gradient(self.method.oracle, plan, weights, tape, settings["alpha"], scales)
        else:
            outcome = backward(plan, weights, tape, settings)
        return outcome._replace(directions=jax.tree.map(jnp.zeros_like, dict(weights)) | outcome.directions)

    def apply(self, given: Arguments, scales: jax.Array | None = None) -> Result:
        """`scales` gives the norm of the proximal term under `direct` and `dual`. See `moreau_gradient`."""
        weights, feed = self.prepare(given, self.layout.stages, training=True)
        loss, tape = forward(self.layout, weights, feed, training=True)
        directions, reports, _, kept = self.oracle(weights, tape, self.numbers(given.settings), scales)
        updated = {step.key: tape.get(note(step.key, "next_buffers")) for step in self.layout.steps}
        buffers = {key: own for key, own in updated.items() if own is not None}
        return Result(loss, self.layout.nested(directions), {**buffers, **kept}, reports)

    def loss(self, given: Arguments) -> jax.Array:
        """The objective, with the oracle as its reverse rule."""

        def keep_tape(weights: PyTree, feed: Tape, settings: PyTree) -> tuple[jax.Array, PyTree]:
            loss, tape = forward(self.layout, weights, feed, training=True)
            return loss, (weights, tape, settings)

        def use_oracle(kept: PyTree, cotangent: jax.Array) -> tuple[PyTree, None, None]:
            weights, tape, settings = kept
            return (
                self.oracle(weights, tape, settings | {"alpha": cotangent * settings["alpha"]}).directions,
                None,
                None,
            )

        wrapped = jax.custom_vjp(lambda *arguments: keep_tape(*arguments)[0])
        wrapped.defvjp(keep_tape, use_oracle)
        weights, feed = self.prepare(given, self.layout.stages, training=True)
        return wrapped(weights, *_not_differentiable((feed, self.numbers(given.settings))))


@jax.custom_jvp
def _not_differentiable(values: PyTree) -> PyTree:
    return values


@_not_differentiable.defjvp
def _refuse(primals: PyTree, tangents: PyTree) -> PyTree:
    raise SpecError(
        "program.loss has directions for the weights alone, and no derivative with respect to the batch",
        "differentiate program.objective, which is an ordinary function",
    )
