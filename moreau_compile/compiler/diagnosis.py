"""Finds where a step went wrong. It runs only after a failure, so the passes themselves check nothing."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from moreau_compile.compiler.alpha_sign import MAXIMIZE_HINT, NEGATIVE_ALPHA
from moreau_compile.compiler.forward import forward
from moreau_compile.compiler.lowering import Arguments, Lowering
from moreau_compile.compiler.oracles import ORACLE
from moreau_compile.compiler.sharding import use_auto_axes
from moreau_compile.solvers import Report
from moreau_compile.structure import PyTree

LOWER_THE_STEP = "lower optimizer.learning_rate or alpha, or raise the damping"


def unbounded(reports: Mapping[str, Report]) -> str | None:
    """The message for a subproblem that has no minimiser, if there is one."""
    for name, report in reports.items():
        if report.unbounded and name == ORACLE:
            return "αF(w − y) + ‖y‖²/2 has no minimiser; use a smaller alpha"
        if report.unbounded:
            node, _, block = name.rpartition(".")
            return (
                f"the {block} subproblem of node '{node}' has no minimiser, because its φ grows faster than "
                "linearly; use a smaller `scale` or alpha"
            )
    return None


def diagnose(lowering: Lowering, given: Arguments) -> str | None:
    """The first thing that fails in one step, as `cause; remedy`."""
    layout = lowering.layout
    if lowering.needs_positive_alpha and lowering.numbers(given.settings)["alpha"] < 0:
        return f"{NEGATIVE_ALPHA}; {MAXIMIZE_HINT}"

    def finite(tree: PyTree) -> jax.Array:
        return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()

    def inspect(given: Arguments) -> PyTree:
        weights, feed = lowering.prepare(given, layout.stages, training=True)
        _, tape = forward(layout, weights, feed, training=True)
        outcome = lowering.oracle(weights, tape, lowering.numbers(given.settings))
        # Within a loop, what failed at an earlier step comes first, wherever it stands in the body.
        by_step = {
            step.key: jnp.isfinite(tape[step.key]).reshape(*(loop.length for loop in step.loops), -1).all(-1)
            for step in layout.steps
        }
        groups = (
            {name: feed[name] for name in layout.inputs if name in feed},
            weights,
            outcome.costates,
            outcome.directions,
        )
        return by_step, outcome.reports, [{key: finite(own) for key, own in group.items()} for group in groups]

    values, reports, (inputs, weights, costates, directions) = jax.device_get(jax.jit(use_auto_axes(inspect))(given))

    def findings() -> Iterator[str | None]:
        for name in (name for name, good in inputs.items() if not good):
            yield f"the input '{name}' is not finite; fill or drop those values"
        for key in (key for key, good in weights.items() if not good):
            yield f"the weights of node '{key}' are not finite; {LOWER_THE_STEP}"
        failed = [step for step in layout.steps if not values[step.key].all()]
        if failed:
            together = [step for step in failed if step.loops == failed[0].loops]
            backwards = tuple(axis for axis, loop in enumerate(failed[0].loops) if loop.reverse)
            first = min(together, key=lambda step: np.flip(values[step.key], backwards).argmin())
            looks_up = any(kind.kind == "int" for kind in first.context.types)
            check = "check that its ids or labels are in range" if looks_up else "check what it reads"
            yield f"node '{first.label}' is the first whose value is not finite; {check}, or {LOWER_THE_STEP}"
        yield unbounded(reports)
        for step in reversed(layout.steps):
            sent = [costates.get(key, True) for key in step.inputs] + [directions.get(step.weights_key, True)]
            if costates.get(step.key, False) and not all(sent):
                cause = f"node '{step.label}' has a derivative that is not finite"
                yield f"{cause}; check what it reads, or {LOWER_THE_STEP}"
        for key in (key for key, good in directions.items() if not good):
            yield f"the direction of node '{key}' is not finite; {LOWER_THE_STEP}"

    return next(filter(None, findings()), None)
